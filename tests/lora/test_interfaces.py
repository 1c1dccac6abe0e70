import asyncio
import gc
import json

import pytest
from peft import LoraConfig
from starlette.testclient import TestClient

from autodeploy import LLM, AsyncLLM, CheckpointError, LoRARequest
from autodeploy.cli import main
from autodeploy.configs.schema import ServerConfig
from autodeploy.server.app import create_app
from autodeploy.server.exchange import with_exchanges
from autodeploy.server.service import Service
from tests.helpers import greedy, reference_logits
from tests.lora.adapters import adapters
from tests.model.test_adapters import LINEARS, TIED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    """The base's folder, two adapters' folders, and the greedy tokens of those two and of the base."""
    base = tiny("llama", **TIED)
    pairs = adapters(base, tmp_path_factory.mktemp("adapters"), LoraConfig(**LINEARS), LoraConfig(**LINEARS, r=4))
    answers = []
    for _, model in pairs:
        tokens = PROMPT.copy()
        for _ in range(3):
            tokens.append(int(reference_logits(model, tokens)[-1].argmax()))
        answers.append(tokens[len(PROMPT) :])
    assert len(set(map(tuple, answers))) == 3
    return base[0], [str(request.lora_path) for request, _ in pairs[:2]], answers


def test_an_adapter_is_a_model_name(made):
    base, (first, second), answers = made
    with AsyncLLM(base, device="cpu", skip_tokenizer_init=True, max_seq_len=64, lora_modules={"a": first}) as llm:
        service = Service(llm._client, "m", ServerConfig())
        http = TestClient(with_exchanges(create_app(service, with_admin_routes=True)))

        def answer(model):
            body = {"model": model, "prompt": PROMPT, "max_tokens": 3, "temperature": 0, "ignore_eos": True}
            response = http.post("/v1/completions", json=body)
            if response.is_error:
                return response.status_code
            assert response.json()["model"] == model
            return response.json()["choices"][0]["token_ids"]

        def load(name, path, **more):
            return http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path, **more}).status_code

        assert [answer(name) for name in "abm"] == [answers[0], 404, answers[2]]
        assert [load("b", second), load("a", second), load("m", second), load("c", str(base))] == [200, 400, 400, 400]
        assert [answer(name) for name in "ab"] == answers[:2]
        assert load("c", f"{base}/absent") == 404
        cards = [(card["id"], card["parent"], card["root"]) for card in http.get("/v1/models").json()["data"]]
        assert cards == [("m", None, "m"), ("a", "m", "m"), ("b", "m", "m")]
        service.settings = ServerConfig(enable_admin_routes=True)
        assert http.get("/v1/models/b").json()["root"] == second
        assert (load("a", second, load_inplace=True), answer("a")) == (200, answers[1])
        unloads = [http.post("/v1/unload_lora_adapter", json={"lora_name": "b"}).status_code for _ in range(2)]
        assert (unloads, answer("b"), answer("a")) == ([200, 404], 404, answers[1])
        misspelt = {"model": "b", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
        assert http.post("/v1/messages", json=misspelt).status_code == 404
        gc.collect()
        assert llm.stats()["loaded_adapters"] == 1

        async def last():
            return [each async for each in llm.generate(PROMPT, greedy(3), lora_request=LoRARequest("x", 1, first))][-1]

        assert asyncio.run(last()).outputs[0].token_ids == answers[0]


def test_an_adapters_wrong_path_shows_before_the_model_is_read():
    with pytest.raises(CheckpointError, match="absent-adapter is not a folder"):
        LLM("./absent-model", lora_modules={"a": "./absent-adapter"})


def test_a_batch_file_names_its_adapters(made, tmp_path):
    base, (first, second), answers = made
    lines = [{"prompt": PROMPT, **more} for more in ({}, {"adapter": "b"}, {"adapter": "c"})]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    flags = "--device=cpu --skip-tokenizer-init --max-seq-len=64 --max-tokens=3 --temperature=0 --adapter=a".split()  # noqa: SIM905
    files = f"--input={tmp_path / 'in'}", f"--output={tmp_path / 'out'}"
    with pytest.raises(SystemExit, match="2"):
        main(["generate", str(base), "--lora-modules", f"a={first}", f"b={second}", *flags, *files])
    *results, unknown = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [result["outputs"][0]["token_ids"] for result in results] == answers[:2]
    assert "no adapter 'c'" in unknown["error"]
