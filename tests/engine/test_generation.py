"""Generation with real weights. The expected texts and numbers are transformers', in float32."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers.processors import TemplateProcessing

from autodeploy import LLM, AutoDeployError, RequestError, SamplingParams
from autodeploy.model.files import locate
from tests.helpers import deploy, greedy

ABC = "A, B, C, D,"
PARIS = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def gpt2():
    with LLM("openai-community/gpt2", device="cpu", kv_cache_config={"tokens_per_block": 4}) as llm:
        yield llm


@pytest.fixture(scope="module")
def smollm2():
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu") as llm:
        yield llm


def complete(llm, prompt, **fields):
    [result] = llm.generate(prompt, SamplingParams(**{"temperature": 0, **fields}), use_tqdm=False)
    return result.outputs[0]


def streamed(llm, prompt, **fields):
    return [result.outputs[0].text for result in llm.stream([llm.prepare(prompt, greedy(**fields))])]


def test_paris(smollm2):
    [result] = smollm2.chat(PARIS, SamplingParams(temperature=0), use_tqdm=False)
    [output] = result.outputs
    assert (output.text, output.finish_reason, output.stop_reason) == ("The capital of France is Paris.", "stop", None)
    assert (len(result.prompt_token_ids), len(output.token_ids), result.finished) == (37, 8, True)


def test_a_chat_gives_its_message_and_so_does_parse_reply(smollm2):
    thinker = smollm2.get_tokenizer().chat_template + "{% if opens %}<think>{% endif %}{# </think> #}"
    params = SamplingParams(structured_outputs={"choice": ["Hm</think>Yes"]})
    [result] = smollm2.chat(PARIS, params, False, chat_template=thinker, chat_template_kwargs={"opens": True})
    assert result.outputs[0].text == "Hm</think>Yes"
    assert result.outputs[0].message == {
        "role": "assistant",
        "content": "Yes",
        "reasoning_content": "Hm",
        "tool_calls": [],
    }
    message = smollm2.parse_reply(result.prompt, '{"name": "f"}<|im_end|>', [{"function": {"name": "f"}}])
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "f", "arguments": "{}"}]


def test_a_chat_gets_no_second_bos(smollm2, monkeypatch):
    adds_bos = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    monkeypatch.setattr(smollm2._deployment.intake.tokenizer.backend_tokenizer, "post_processor", adds_bos)
    assert smollm2.prepare("Hi").output.prompt_token_ids[0] == 1
    assert len(smollm2.prepare_chat(PARIS).output.prompt_token_ids) == 37


def test_several_conversations_and_content_parts(smollm2):
    parts = [{"role": "user", "content": [{"type": "text", "text": PARIS[0]["content"]}]}]
    results = smollm2.chat([PARIS, parts], greedy(3), use_tqdm=False)
    assert [(r.outputs[0].text, r.outputs[0].finish_reason) for r in results] == [("The capital of", "length")] * 2


@pytest.mark.parametrize(
    "messages", [[], "Hi", [{"content": "Hi"}], [{"role": "user"}], [{"role": "user", "content": [{"type": "image"}]}]]
)
def test_a_malformed_conversation_is_refused(smollm2, messages):
    with pytest.raises(RequestError, match="must"):
        smollm2.chat(messages, use_tqdm=False)


def test_a_chat_needs_a_template(gpt2):
    with pytest.raises(RequestError, match="no chat template"):
        gpt2.chat(PARIS, use_tqdm=False)


def test_every_end_token_in_the_generation_config_stops(gpt2, tmp_path):
    for file in locate("openai-community/gpt2", None, with_code=False).folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [50256, 376]}))
    with LLM(tmp_path, device="cpu") as llm:
        output = complete(llm, ABC, max_tokens=8)
        assert (output.token_ids, output.finish_reason) == ([412, 11, 376], "stop")
        assert complete(llm, ABC, max_tokens=8, ignore_eos=True).text == " E, F, G, H,"
        assert len(complete(llm, ABC, max_tokens=8, min_tokens=5).token_ids) >= 5


def test_a_stop_token_is_reported(gpt2):
    output = complete(gpt2, ABC, stop_token_ids=[376])
    assert (output.text, output.token_ids, output.stop_reason) == (" E,", [412, 11, 376], 376)


def test_no_part_of_a_stop_string_leaks_into_a_stream(gpt2):
    texts = streamed(gpt2, ABC, stop="F, G")
    assert texts[-1] == " E, "
    assert not any("F" in text for text in texts)
    assert streamed(gpt2, ABC, stop="F, X", max_tokens=4)[-1] == " E, F,"


def test_emoji_are_never_cut_in_a_stream(gpt2):
    texts = streamed(gpt2, "\N{GRINNING FACE}" * 4)
    assert texts[-1] == "\N{GRINNING FACE}" * 4
    assert not any("\ufffd" in text for text in texts)


def test_seeded_samples_differ_from_each_other_but_not_from_run_to_run(gpt2):
    seeded = SamplingParams(n=4, seed=7, temperature=1, max_tokens=8)
    [alone] = gpt2.generate("Once upon a time", seeded, use_tqdm=False)
    _, batched = gpt2.generate([ABC, "Once upon a time"], [SamplingParams(max_tokens=5), seeded], use_tqdm=False)
    assert [output.index for output in alone.outputs] == [0, 1, 2, 3]
    assert len({output.text for output in alone.outputs}) == 4
    assert batched.outputs == alone.outputs


def test_prompt_logprobs_survive_block_reuse(gpt2):
    for _ in range(2):
        [result] = gpt2.generate(ABC, greedy(1, prompt_logprobs=0), use_tqdm=False)
        first, *rest = result.prompt_logprobs
        values = [top[token].logprob for top, token in zip(rest, result.prompt_token_ids[1:], strict=True)]
        assert first is None
        assert values[:3] == pytest.approx([-3.3782, -3.6290, -0.6533], abs=1e-3)


def test_the_end_of_the_context(gpt2):
    prompt = [[11] * 1020]
    assert len(complete(gpt2, prompt, max_tokens=4, ignore_eos=True).token_ids) == 4
    assert len(complete(gpt2, prompt, ignore_eos=True).token_ids) == 4
    with pytest.raises(RequestError, match="1024"):
        complete(gpt2, prompt, max_tokens=5)


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ("", {}, "empty"),
        ([[]], {}, "empty"),
        ([[5, 50257]], {}, "50257"),
        ([[-1]], {}, "-1"),
        ([[1.5]], {}, "token ids"),
        (None, {}, "must be a string"),
        ("\ud800", {}, "Unicode"),
        (ABC, {"logit_bias": {50257: 1}}, "logit_bias"),
        (ABC, {"stop_token_ids": [50257]}, "stop_token_ids"),
        ([ABC, ""], {}, "Prompt 1"),
    ],
    ids=lambda value: ascii(value),
)
def test_a_bad_request_harms_no_other(gpt2, prompt, fields, cause):
    with pytest.raises(RequestError, match=cause):
        complete(gpt2, prompt, **fields)
    assert complete(gpt2, ABC, max_tokens=2).text == " E,"


def test_calls_from_several_threads(gpt2):
    with ThreadPoolExecutor(3) as threads:
        texts = threads.map(lambda count: complete(gpt2, ABC, max_tokens=count).text, [2, 4, 1])
        assert list(texts) == [" E,", " E, F,", " E"]


def test_unset_fields_come_from_the_generation_config(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama")[0], tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 3}))
    llm = deploy(folder)
    unset, explicit = llm.generate([[5, 6]] * 2, [SamplingParams(ignore_eos=True), greedy(3)], use_tqdm=False)
    assert unset.outputs == explicit.outputs


def test_without_a_tokenizer_text_is_refused(tiny):
    llm = deploy(tiny("llama")[0])
    with pytest.raises(RequestError, match="skip_tokenizer_init"):
        llm.generate("Hi", use_tqdm=False)
    with pytest.raises(RequestError, match="skip_tokenizer_init"):
        llm.generate([[5]], greedy(stop="x"), use_tqdm=False)


def test_a_closed_llm_says_so(tiny):
    with deploy(tiny("llama")[0]) as llm:
        pass
    llm.close()
    with pytest.raises(AutoDeployError, match="closed"):
        llm.generate([[5]])
