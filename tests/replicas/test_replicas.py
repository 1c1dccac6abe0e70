"""Two replicas on a real local Ray. The tests share them, in this order, and the last one stops them."""

import ipaddress
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from autodeploy.server import limits
from tests.helpers import random_tokens, reference_logits
from tests.server.running import eventually, refusal, serving

pytest.importorskip("ray")
pytestmark = pytest.mark.xdist_group("replicas")

ENDLESS = {"prompt": [5, 6], "max_tokens": 60_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def checkpoint(tiny):
    return tiny("llama", num_hidden_layers=1, max_position_embeddings=65_536)


@pytest.fixture(scope="module")
def server(checkpoint):
    folder = Path(tempfile.mkdtemp())  # pytest's are too long for the paths of Ray's sockets
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", str(folder))
        with serving(folder, checkpoint[0], "--replicas=2", "--skip-tokenizer-init", "--max-queue=16") as running:
            yield running
    shutil.rmtree(folder, ignore_errors=True)


def by_replica(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {sample.labels["replica"]: sample.value for sample in samples if sample.name == f"autodeploy:{name}"}


def running(server):
    return sorted(by_replica(server, "num_requests_running").values())


def processes(server):
    command = psutil.Process(server.process.pid)
    return [command, *command.children(recursive=True)]


def test_answers_are_the_models_whole_and_streamed(server, checkpoint):
    prompt, fields = random_tokens(9), {"max_tokens": 6, "extra": {"ignore_eos": True}}
    tokens = server.complete(prompt, **fields).choices[0].token_ids
    assert tokens == reference_logits(checkpoint[1], prompt + tokens[:-1])[-6:].argmax(-1).tolist()
    chunks = server.complete(prompt, stream=True, **fields)
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == tokens


def test_the_replicas_run_at_the_commands_priority(server):
    command = psutil.Process(server.process.pid)
    replicas = [each for each in command.children(recursive=True) if "Replica" in " ".join(each.cmdline())]
    assert {replica.nice() for replica in replicas} == {command.nice()}


def test_the_key_and_the_limits_hold(server):
    assert httpx.get(f"{server.url}/health").status_code == 200
    assert httpx.post(f"{server.url}/ping").status_code == 200
    assert eventually(lambda: server.http.get("/load").json() == {"server_load": 0})
    for path in "/v1/models", "/metrics", "/load":
        assert refusal(httpx.get(server.url + path), 401)["code"] == "invalid_api_key"
    assert refusal(server.http.post("/v1/completions", json={"prompt": [5], "n": limits.N + 1}))["param"] == "n"
    assert "not valid JSON" in refusal(server.http.post("/v1/completions", content=b"{"))["message"]
    refusal(server.http.get("/no/such/route"), 404)
    with server.post_without_reading({}, length=limits.BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_prefix_stays_on_its_replica_and_others_spread(server):
    before = by_replica(server, "prompt_tokens_total")
    for seed in range(20):
        prefix = random_tokens(96, seed)
        server.complete([*prefix, 3], max_tokens=1)
        assert server.complete([*prefix, 4], max_tokens=1).usage.prompt_tokens_details.cached_tokens == 96
    assert all(count > before[replica] for replica, count in by_replica(server, "prompt_tokens_total").items())


def test_a_popular_prefix_spills_over_until_all_is_full_and_hanging_up_frees_it(server):
    with ExitStack() as clients:
        for count in range(32):
            clients.enter_context(server.post_without_reading(ENDLESS | {"stream": count % 2 == 0}))
        eventually(lambda: running(server) == [16, 16])
        assert refusal(server.http.post("/v1/completions", json=ENDLESS), 429)["code"] == "queue_full"
    eventually(lambda: running(server) == [0, 0])
    assert set(by_replica(server, "kv_pool_blocks_in_use").values()) == {0}


def test_a_replica_killed_under_load_loses_only_its_streams_and_comes_back(server):
    first, stop, answered = by_replica(server, "prompt_tokens_total").keys(), threading.Event(), []

    def client(number):
        while not stop.wait(0.2):
            prompt = random_tokens(8, seed=1000 * number + len(answered))
            answered.append(server.complete(prompt, max_tokens=8, extra={"ignore_eos": True}).usage.completion_tokens)

    stream = server.complete([5, 6], max_tokens=60_000, stream=True, extra={"ignore_eos": True})
    [doomed] = [replica for replica, count in by_replica(server, "num_requests_running").items() if count]
    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client, number) for number in range(3)]

        def wait_until(check):
            eventually(lambda: [each.result() for each in clients if each.done()] or check())

        try:
            wait_until(lambda: len(answered) > 6)
            actor_of(server, doomed).kill()
            with pytest.raises(openai.APIError, match="replica that ran this request died"):
                list(stream)
            so_far = len(answered)
            wait_until(lambda: len(answered) > so_far + 6)
            assert server.http.get("/health").status_code == 200
            while not stop.wait(0.5):
                served = {replica for replica, count in by_replica(server, "prompt_tokens_total").items() if count}
                if served - first or any(each.done() for each in clients):
                    break
        finally:
            stop.set()
    assert [each.result() for each in clients] == [None] * 3
    assert set(answered) == {8}
    assert len(served) == 2 and doomed not in served


def actor_of(server, replica):
    """A replica's log file has its id in its name."""
    [actor] = [each for each in processes(server) if any(f"_{replica}." in file.path for file in each.open_files())]
    return actor


def test_everything_is_on_loopback_and_sigterm_leaves_no_process(server):
    everyone = processes(server)
    assert not [
        each for each in everyone if "dashboard.py" in " ".join(each.cmdline())
    ]  # it asks cloud metadata servers
    ends = [end for each in everyone for link in each.net_connections() for end in (link.laddr, link.raddr) if end]
    assert ends and all(ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback for end in ends)
    server.process.terminate()
    assert server.process.wait() == 0
    eventually(lambda: all(map(has_ended, everyone)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
