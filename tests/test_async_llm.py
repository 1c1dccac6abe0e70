import asyncio
import copy
import random
import subprocess
import sys
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from enum import StrEnum
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
from fastapi.testclient import TestClient
from transformers import AutoModelForCausalLM, AutoTokenizer

from autodeploy import LLM, AsyncLLM, AutoDeployError, CheckpointError, ConfigError, RequestError, SamplingParams
from autodeploy.configs.schema import ServerConfig
from autodeploy.engine import calls
from autodeploy.engine.child import Call
from autodeploy.engine.engine_process import _Worker
from autodeploy.engine.messages import Add, Cancel
from autodeploy.scheduling.sequence import Sequence
from autodeploy.server.access import guarded
from autodeploy.server.app import create_app
from autodeploy.server.exchange import with_exchanges
from autodeploy.server.root_path import also_under
from autodeploy.server.run import serve_http
from autodeploy.server.service import Service
from tests.helpers import save_tiny
from tests.server.running import PARIS, SMOLLM2, eventually, refusal

SETTINGS = {"device": "cpu", "max_batch_size": 8}
ENDLESS = SamplingParams(max_tokens=60_000, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny(folder, "llama", vocab_size=49_152, num_hidden_layers=1, max_position_embeddings=65_536)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with AsyncLLM(folder, **SETTINGS) as llm:
        yield llm


async def last(stream):
    return [output async for output in stream][-1]


def test_new_weights_wait_for_running_requests_and_later_ones_wait_for_them(llm, folder):
    new = {name: -weight for name, weight in AutoModelForCausalLM.from_pretrained(folder).named_parameters()}
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)

    async def tokens():
        return (await last(llm.generate([5, 6], params))).outputs[0].token_ids

    async def run():
        old = await tokens()
        await llm.update_weights(new)
        updated = await tokens()
        running = llm.generate([5, 6], params)
        first = await anext(running)
        restored = llm._client.call(calls.update_weights, str(folder))
        later = await tokens()
        rest = [first, *[output async for output in running]]
        assert restored.done()
        assert rest[-1].outputs[0].token_ids == updated != old == later

    asyncio.run(run())


def test_the_admin_routes(llm, folder):
    service = Service(llm._client, "m", ServerConfig())
    assert TestClient(with_exchanges(create_app(service))).post("/sleep").status_code == 404
    http = TestClient(with_exchanges(create_app(service, with_admin_routes=True)))

    def completes():
        return http.post("/v1/completions", json={"prompt": [5], "max_tokens": 1}).status_code

    assert [http.post(f"/sleep?{query}").status_code for query in ("level=3", "mode=x", "level=2")] == [400, 400, 200]
    assert (http.get("/is_sleeping").json(), completes()) == ({"is_sleeping": True}, 503)
    assert 'sleep_state="discard_all"} 1.0' in http.get("/metrics").text
    assert (http.post("/wake_up").status_code, completes()) == (200, 503)
    updates = [http.post("/update_weights_from_disk", json={"model_path": str(path)}) for path in ("./gone", folder)]
    assert [response.status_code for response in updates] == [400, 200]
    assert (http.post("/reset_prefix_cache").status_code, completes()) == (200, 200)


def routes(llm, **settings):
    service = Service(llm._client, "m", ServerConfig(**settings))
    app = also_under(service.settings.root_path, with_exchanges(guarded(create_app(service), "key", [], None)))
    return TestClient(app, headers={"x-api-key": "key"})


def test_a_root_path_has_the_same_routes_behind_the_same_key(llm):
    http = routes(llm, root_path="/llm/")
    assert [http.get(path).status_code for path in ("/load", "/llm/load", "/llmload")] == [200, 200, 404]
    without_key = [http.get(path, headers={"x-api-key": "no"}).status_code for path in ("/llm/load", "/llm/ping")]
    assert without_key == [401, 200]
    assert http.get("/load").json() == {"server_load": 0}


def test_the_servers_settings_for_answers(llm):
    plain = routes(llm)
    settings = ("return_tokens_as_token_ids", "enable_force_include_usage", "enable_tokenizer_info_endpoint")
    changed = routes(llm, max_logprobs=-1, **dict.fromkeys(settings, True))
    body = {"messages": PARIS, "max_tokens": 1, "logprobs": True, "top_logprobs": -1}
    assert refusal(plain.post("/invocations", json=body))["param"] == "top_logprobs"
    [position] = changed.post("/invocations", json=body).json()["choices"][0]["logprobs"]["content"]
    assert {each["token"] for each in position["top_logprobs"]} == {f"token_id:{token}" for token in range(49_152)}

    stream = {"prompt": "a", "max_tokens": 1, "stream": True}
    assert [http.post("/invocations", json=stream).text.count('"usage"') for http in (plain, changed)] == [0, 2]
    assert "--enable-tokenizer-info-endpoint" in refusal(plain.get("/tokenizer_info"), 404)["message"]
    assert changed.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


def test_a_chat_lists_the_named_tokens_and_takes_an_allowed_one(llm):
    body = {"messages": PARIS, "max_tokens": 1, "allowed_token_ids": [42], "logprob_token_ids": [7, 900]}
    http = routes(llm, return_tokens_as_token_ids=True)
    assert refusal(http.post("/v1/chat/completions", json=body))["param"] == "logprob_token_ids"
    answer = http.post("/v1/chat/completions", json=body | {"logprobs": True}).json()
    [position] = answer["choices"][0]["logprobs"]["content"]
    assert position["token"] == "token_id:42"
    assert {each["token"] for each in position["top_logprobs"]} == {"token_id:42", "token_id:7", "token_id:900"}


def test_the_admin_routes_are_refused_to_the_network_without_a_key():
    listener = SimpleNamespace(getsockname=lambda: ("192.0.2.1", 80))
    with pytest.raises(ConfigError, match="Set AUTODEPLOY_API_KEY"):
        serve_http(None, listener, "m", ServerConfig(enable_admin_routes=True), api_key=None)


def test_concurrent_requests_equal_the_blocking_ones(llm, folder):
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 49_152), k=rng.randint(1, 40)) for _ in range(16)]
    params = [
        SamplingParams(
            max_tokens=rng.randint(1, 12),
            seed=index,
            n=rng.choice([1, 3]),
            stop=rng.choice([(), "e"]),
            logprobs=rng.choice([None, 2]),
            prompt_logprobs=rng.choice([None, 1]),
            structured_outputs=rng.choice([None, None, {"regex": "[a-f]{9}"}]),
        )
        for index in range(len(prompts))
    ]

    async def run():
        streams = [*map(llm.generate, prompts, params), llm.chat(PARIS, params[0])]
        return await asyncio.gather(*map(last, streams))

    def summary(result):
        def ranked(positions):
            return positions and [list(scores or ()) for scores in positions]

        outputs = [(o.text, o.token_ids, o.finish_reason, o.stop_reason, ranked(o.logprobs)) for o in result.outputs]
        return result.prompt, result.finished, ranked(result.prompt_logprobs), outputs

    with LLM(folder, **SETTINGS) as blocking:
        expected = blocking.generate(prompts, params, use_tqdm=False) + blocking.chat(PARIS, params[0], use_tqdm=False)
        [encoded] = blocking.encode("Hello", pooling="mean")
    torch.testing.assert_close(asyncio.run(llm.encode("Hello", pooling="mean"))[0].data, encoded.data)
    assert list(map(summary, asyncio.run(run()))) == list(map(summary, expected))
    assert llm.stats()["kv_pools"][0]["blocks_in_use"] == 0


def test_a_slow_reader_skips_ahead_and_its_snapshots_stay_put(llm):
    async def run():
        stream = llm.generate("Hello", SamplingParams(max_tokens=200, ignore_eos=True, logprobs=0))
        first = await anext(stream)
        before = copy.deepcopy(first)
        eventually(lambda: not llm.stats()["running"] and not llm.stats()["running"])
        return before, [first] + [output async for output in stream]

    before, outputs = asyncio.run(run())
    assert outputs[0] == before
    assert len(outputs) <= 3
    assert len(outputs[-1].outputs[0].token_ids) == 200


@pytest.mark.parametrize("how", ["close", "cancel"])
def test_leaving_a_stream_aborts_its_request(llm, how):
    async def run():
        async with aclosing(llm.generate("Hello", ENDLESS)) as stream:
            await anext(stream)
            assert llm.stats()["running"] == 1
            if how == "cancel":
                task = asyncio.create_task(last(stream))
                await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
                assert llm.stats()["running"] == 0

    asyncio.run(run())
    assert llm.stats()["running"] == llm.stats()["kv_pools"][0]["blocks_in_use"] == 0


def test_a_bad_request_harms_no_other(llm):
    async def run():
        streams = llm.generate(""), llm.generate("Hello", SamplingParams(max_tokens=2))
        return await asyncio.gather(*map(last, streams), return_exceptions=True)

    bad, good = asyncio.run(run())
    assert isinstance(bad, RequestError)
    assert good.finished
    with pytest.raises(RequestError, match="Scoring needs"):
        asyncio.run(llm.score("a", ["b"]))


def test_a_scripts_own_classes_do_not_end_the_engine(llm, monkeypatch):
    """The engine's process cannot import the script."""
    color, thing = StrEnum("Color", ["red"], module="__main__"), type("Thing", (), {"__module__": "__main__"})
    for kind in color, thing:
        monkeypatch.setattr(sys.modules["__main__"], kind.__name__, kind, raising=False)
    with pytest.raises(RequestError, match="Thing"):
        asyncio.run(llm.encode([thing()]))
    assert asyncio.run(llm.encode(color.red))[0].prompt == "red"
    params = SamplingParams(structured_outputs={"choice": list(color)})
    assert asyncio.run(last(llm.generate("Hello", params))).outputs[0].text == "red"


def test_a_grammar_that_fails_in_the_engines_process_is_answered():
    deployment, parent = Mock(threads=ThreadPoolExecutor(1)), SimpleNamespace(inbox=SimpleQueue(), send=Mock())
    deployment.intake.matcher.side_effect = OSError("Cannot allocate memory")
    worker = _Worker(deployment, parent)
    worker.take(Add([Sequence(7, array("I", [1]), SamplingParams(structured_outputs={"regex": "a"}), 2)]))
    worker.take(parent.inbox.get(timeout=20))
    [failure] = parent.send.call_args.args[0].events
    assert failure.sequence_id == 7
    assert "Cannot allocate memory" in str(failure.error)


def test_an_abandoned_grammar_that_is_still_waiting_is_never_compiled():
    deployment = Mock(threads=ThreadPoolExecutor(1))
    parent = SimpleNamespace(send=Mock())
    may_end = threading.Event()
    deployment.threads.submit(may_end.wait)
    worker = _Worker(deployment, parent)
    for ticket in (1, 2):
        worker.take(Call(ticket, calls.check_grammar, ({"regex": str(ticket)},), {}))
    worker.take(Cancel(1))
    may_end.set()
    deployment.threads.shutdown()
    [compiled] = deployment.intake.grammars.matcher.call_args_list
    assert compiled.args[0].structured_outputs.regex == "2"
    assert [sent.args[0].ticket for sent in parent.send.call_args_list] == [1, 2]


def test_a_start_up_error_keeps_its_class_and_leaves_no_process(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(CheckpointError, match="has no config"):
        AsyncLLM(tmp_path)
    assert psutil.Process().children() == before


def test_closing_fails_unfinished_streams(folder, caplog):
    async def run():
        async with AsyncLLM(folder, skip_tokenizer_init=True, **SETTINGS) as llm:
            await anext(stream := llm.generate([1], ENDLESS))
        for unfinished in (stream, llm.generate([1])):
            with pytest.raises(AutoDeployError, match="is closed"):
                await last(unfinished)
        llm.close()

    with caplog.at_level("INFO", "autodeploy"):
        asyncio.run(run())
    assert "is ready on cpu" in caplog.text


def test_a_script_needs_no_main_guard_and_its_engine_ends_with_it(folder, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
        f"import autodeploy; llm = autodeploy.AsyncLLM({str(folder)!r}, skip_tokenizer_init=True, device='cpu')\n"
        "print('ready', flush=True); input()"
    )
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.kill()
        assert process.stdout.read() == b""  # which ends only once the engine, too, has closed the pipe
