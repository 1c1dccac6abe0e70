"""An adapter that teaches a base model to chat brings its template and its end of turn."""

import pytest
from peft import LoraConfig
from starlette.testclient import TestClient
from transformers import AutoTokenizer

from autodeploy import LLM, AsyncLLM, LoRARequest, SamplingParams
from autodeploy.configs.schema import ServerConfig
from autodeploy.server.app import create_app
from autodeploy.server.exchange import with_exchanges
from autodeploy.server.service import Service
from tests.helpers import save_tiny
from tests.model.test_adapters import train
from tests.text.templates import QUESTION, byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}<|assistant|>"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    base = tmp_path_factory.mktemp("base")
    adapter = tmp_path_factory.mktemp("adapter")
    tokenizer = byte_tokenizer("<|user|><|assistant|><|done|>", with_tokens=True)
    tokenizer.chat_template = "Question: {{ messages[0].content }}"
    tokenizer.save_pretrained(base)
    model = save_tiny(
        base, "llama", vocab_size=len(tokenizer), num_hidden_layers=1, eos_token_id=tokenizer.eos_token_id
    )
    train(model, LoraConfig(target_modules=["q_proj"]), adapter)
    tokenizer.chat_template = TEMPLATE
    tokenizer.eos_token = "<|done|>"
    tokenizer.save_pretrained(adapter)
    return base, adapter


def test_a_chat_has_the_adapters_prompt_and_ends_at_its_token(folders):
    base, adapter = folders
    theirs = AutoTokenizer.from_pretrained(adapter)
    llm = LLM(base, device="cpu", max_seq_len=64, enable_lora=True)
    wanted = LoRARequest("a", 1, adapter)

    def chat(adapter, **fields):
        params = SamplingParams(max_tokens=4, logit_bias={theirs.eos_token_id: 100}, **fields)
        [result] = llm.chat(QUESTION, params, use_tqdm=False, lora_request=adapter)
        return result.prompt, len(result.outputs[0].token_ids)

    prompt = theirs.apply_chat_template(QUESTION, tokenize=False)
    assert chat(wanted) == (prompt, 1)
    assert chat(wanted, min_tokens=2) == (prompt, 3)
    assert chat(wanted, ignore_eos=True) == (prompt, 4)
    assert chat(None) == ("Question: What now?", 4)


def test_so_it_does_on_each_route(folders):
    base, adapter = folders
    theirs = AutoTokenizer.from_pretrained(adapter)
    tokens = theirs.apply_chat_template(QUESTION)["input_ids"]
    with AsyncLLM(base, device="cpu", max_seq_len=64, lora_modules={"a": adapter}) as llm:
        http = TestClient(with_exchanges(create_app(Service(llm._client, "m", ServerConfig()))))
        body = {"model": "a", "messages": QUESTION}
        assert http.post("/tokenize", json=body).json()["tokens"] == tokens
        body |= {"max_tokens": 4, "logit_bias": {theirs.eos_token_id: 100}}
        usage = http.post("/v1/chat/completions", json=body).json()["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(tokens), 1)
        usage = http.post("/v1/messages", json=body).json()["usage"]
        assert (usage["input_tokens"], usage["output_tokens"]) == (len(tokens), 1)
