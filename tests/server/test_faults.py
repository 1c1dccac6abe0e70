"""A tiny model with a long context, so that a request can run for as long as a test needs."""

import os
import socket
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import psutil
import pytest
from fastapi.testclient import TestClient

from autodeploy.configs.schema import ServerConfig
from autodeploy.server.app import create_app
from autodeploy.server.exchange import with_exchanges
from autodeploy.server.limits import LOGPROBS_IN_ALL, STALLED_SECONDS
from tests.server.running import ROOT, command, eventually, refusal, serving

ENDLESS = {"prompt": [5, 6], "max_tokens": 60_000, "ignore_eos": True}
SETTINGS = ["--skip-tokenizer-init", "--max-batch-size=2", "--max-queue=3"]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama", num_hidden_layers=1, max_position_embeddings=65_536)[0]


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("log"), model, *SETTINGS) as running:
        yield running


def wait_for(server, running, waiting=0):
    names = "num_requests_running", "num_requests_waiting"
    eventually(lambda: tuple(map(server.metric, names)) == (running, waiting))


def test_a_full_queue_refuses_and_hanging_up_frees_everything(server):
    with ExitStack() as clients:
        for stream in (True, False):
            clients.enter_context(server.post_without_reading(ENDLESS | {"stream": stream}))
        wait_for(server, 2)
        with server.post_without_reading(ENDLESS):
            wait_for(server, 2, 1)
            response = server.http.post("/v1/completions", json=ENDLESS)
            assert refusal(response, 429)["code"] == "queue_full"
            assert response.headers["Retry-After"] == "1"
        wait_for(server, 2)
        assert server.metric("kv_pool_blocks_in_use") > 0
    wait_for(server, 0)
    assert server.metric("kv_pool_blocks_in_use") == 0
    assert server.metric("request_success_total", finished_reason="abort") == 3


def test_a_client_that_does_not_read_holds_up_no_one(server):
    def undelivered_tokens():
        return 32 * server.metric("kv_pool_blocks_in_use") - (server.metric("generation_tokens_total") - before)

    before = server.metric("generation_tokens_total")
    most = ServerConfig().max_logprobs
    largest = {"stream": True, "logprobs": most, "max_tokens": LOGPROBS_IN_ALL // (most + 1)}
    with server.post_without_reading(ENDLESS | largest):
        eventually(lambda: undelivered_tokens() > 200)
        assert len(server.complete([5, 6], max_tokens=4, extra={"ignore_eos": True}).choices[0].token_ids) == 4
    wait_for(server, 0)


def test_sigterm_finishes_running_requests(model, tmp_path):
    with serving(tmp_path, model, *SETTINGS) as server:
        [engine] = psutil.Process(server.process.pid).children()
        engine.suspend()  # so that the request is sure to be unfinished
        stream = server.complete([5, 6], max_tokens=50, stream=True, extra={"ignore_eos": True})
        server.process.terminate()
        engine.terminate()  # as when a service manager signals the whole group
        eventually(lambda: is_refused(server.http.base_url.port))
        engine.resume()
        assert sum(len(chunk.choices[0].token_ids) for chunk in stream) == 50
        assert server.process.wait() == 0
        assert not engine.is_running()


def is_refused(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) != 0


def test_a_dead_engine_fails_requests_and_the_process(model, tmp_path):
    with serving(tmp_path, model, *SETTINGS) as server, server.post_without_reading(ENDLESS) as plain:
        stream = server.complete([5, 6], max_tokens=60_000, stream=True, extra={"ignore_eos": True})
        wait_for(server, 2)
        [engine] = psutil.Process(server.process.pid).children()
        engine.kill()
        with pytest.raises(openai.APIError, match="ended with status -9"):
            list(stream)
        assert plain.recv(12) == b"HTTP/1.1 500"
        assert server.process.wait() == 1


@pytest.mark.parametrize(("silent_seconds", "status"), [(1, 200), (STALLED_SECONDS + 1, 503)])
def test_health_follows_the_engines_progress(silent_seconds, status):
    service = SimpleNamespace(engine=SimpleNamespace(error=None, silent_seconds=silent_seconds))
    assert TestClient(with_exchanges(create_app(service))).get("/health").status_code == status


def failure(*arguments, **environment):
    result = subprocess.run(command(*arguments), cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 2
    return result.stderr


def test_a_port_in_use_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in failure("./no-such-model", "--port", taken.getsockname()[1])


def test_an_empty_key_does_not_open_the_server():
    assert "key is empty" in failure("./no-such-model", "--port=0", AUTODEPLOY_API_KEY="")
