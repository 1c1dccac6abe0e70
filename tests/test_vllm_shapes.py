"""What vLLM's basic offline examples do, on tiny models."""

import argparse
import json

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

from autodeploy import LLM, EngineArgs, RequestError
from tests.helpers import greedy, reference_logits, save_model, save_tiny
from tests.tiny import tiny_config

TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}{{ extra }}{{ ' w9' if add_generation_prompt }}"


def save_tokenizer(folder):
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(256)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def from_flags(*flags, **defaults):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.set_defaults(device="cpu", **defaults)
    return LLM(**vars(parser.parse_args(flags)))


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    """The whole deployment is in one file, whose model has no tokenizer of its own."""
    folder = tmp_path_factory.mktemp("deployment")
    model = save_tiny(folder / "weights", "llama", num_hidden_layers=1)
    (folder / "weights" / "generation_config.json").write_text(json.dumps({"temperature": 0.5}))
    save_tokenizer(folder / "words")
    (folder / "chat.jinja").write_text(TEMPLATE)
    (folder / "deploy.yaml").write_text("model: weights\ntokenizer: words\nchat_template: chat.jinja\nblock_size: 4")
    with from_flags("--max-model-len", "64", "--enforce-eager", config=folder / "deploy.yaml") as llm:
        yield llm, model


def test_generate(deployed):
    llm, model = deployed
    params = llm.get_default_sampling_params()
    assert (params.temperature, llm.get_tokenizer().encode("w5 w6")) == (0.5, [5, 6])
    params.temperature = 0
    params.max_tokens = 1
    params.logprobs = 0
    results = llm.generate([{"prompt": "w5 w6"}, {"prompt_token_ids": [5, 6]}], sampling_params=params, priority=None)
    best = reference_logits(model, [5, 6])[-1].log_softmax(-1).max(-1)
    for result in results:
        assert result.outputs[0].token_ids == [best.indices]
        assert result.outputs[0].cumulative_logprob == pytest.approx(best.values.item(), abs=1e-4)


def test_a_salt_keeps_callers_apart(deployed):
    prompts = [{"prompt_token_ids": [7] * 9, "cache_salt": salt} for salt in "aba"]
    assert [deployed[0].generate(each, greedy(1))[0].num_cached_tokens for each in prompts] == [0, 0, 8]


def test_chat(deployed):
    messages = [{"role": "user", "content": "w5"}]
    [result] = deployed[0].chat(messages, sampling_params=greedy(1), chat_template_kwargs={"extra": "w8"})
    assert result.prompt_token_ids == [5, 8, 9]


def test_embed(deployed):
    llm, model = deployed
    [result] = llm.embed("w5 w6 w7", tokenization_kwargs={"truncate_prompt_tokens": 2})
    state = model.model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0, -1]
    assert len(result.prompt_token_ids) == 2
    assert result.outputs.embedding == pytest.approx((state / state.norm()).tolist(), abs=1e-4)


def test_classify_and_score(tmp_path):
    config = tiny_config("bert", num_labels=1, num_hidden_layers=1, initializer_range=0.2)
    model = save_model(tmp_path, config, auto_class=AutoModelForSequenceClassification)
    save_tokenizer(tmp_path)
    with from_flags(model=tmp_path, runner="pooling", enforce_eager=True) as llm:
        [result] = llm.classify(["w5 w6"])
        [score] = llm.score("w5", ["w6"], use_tqdm=False)
        assert llm.get_tokenizer().encode("w5") == [5]
    assert result.outputs.probs == pytest.approx(model(torch.tensor([[5, 6]])).logits[0].sigmoid().tolist(), abs=1e-4)
    assert json.dumps(score) == json.dumps(score.outputs.score)


@pytest.mark.parametrize(
    ("prompt", "keywords", "message"),
    [
        ({"prompts": "w5"}, {}, "A prompt's dict has"),
        ({"prompt_token_ids": "w5"}, {}, "A prompt's dict has"),
        ({"prompt": "w5", "multi_modal_data": {"image": 1}}, {}, "takes no images, since it reads only text"),
        ("w5", {"priority": [1]}, "priority is not supported. Requests run"),
        ("w5", {"params": greedy(), "sampling_params": greedy()}, "Give one"),
    ],
)
def test_what_we_cannot_honour_is_refused(deployed, prompt, keywords, message):
    with pytest.raises(RequestError, match=message):
        deployed[0].generate(prompt, **keywords)
