import json
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
from huggingface_hub import snapshot_download
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from tests.server.running import PARIS, SMOLLM2, serving

TOOLS_PROMPT = (
    "{% if tools %}<|im_start|>system\nCall one as <tool_call>JSON</tool_call>: {{ tools | tojson }}<|im_end|>\n"
    "{% endif %}{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.arguments.city }}{% endfor %}"
    "{{ greeting }}"
)
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Paris", "Rome"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """SmolLM2, with a place for tools in front of its own template, and a tokenizer that adds BOS."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_bos_token = True
    tokenizer.chat_template = TOOLS_PROMPT + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    names = ["config.json", "generation_config.json", "model.safetensors"]
    for name in names:
        (folder / name).symlink_to(Path(snapshot_download(SMOLLM2, allow_patterns=names)) / name)
    with serving(tmp_path_factory.mktemp("log"), folder, "--max-seq-len=512") as running:
        yield running


def both_ways(server, **fields):
    """The content, calls and finish reason."""

    def summary(choice):
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
        return choice.message.content or "", calls, choice.finish_reason

    return server.chat_both_ways(summary, **fields)


def test_paris(server):
    nulls = {"stop": None, "logprobs": None, "extra": {"top_k": -1, "top_p": None, "audio": None}, "user": "me"}
    assert both_ways(server, **nulls) == ("The capital of France is Paris.", [], "stop")
    assert server.chat(temperature=None, max_tokens=1).usage.completion_tokens == 1


def test_text_parts_and_max_completion_tokens(server):
    messages = [{"role": "user", "content": [{"type": "text", "text": PARIS[0]["content"]}]}]
    assert both_ways(server, messages=messages, max_completion_tokens=3) == ("The capital of", [], "length")


def test_developer_means_system_to_a_template_that_does_not_know_it(server):
    def tokens(role):
        body = {"messages": [{"role": role, "content": "Be brief."}, *PARIS], "prompt_cache_options": {"ttl": "30m"}}
        return server.http.post("/tokenize", json=body).json()["tokens"]

    assert tokens("developer") == tokens("system") != tokens("user")


def test_the_role_comes_with_the_first_token_and_usage_last(server):
    first, *others, last = server.chat(
        stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True}
    )
    assert first.choices[0].delta.role == "assistant"
    assert first.choices[0].delta.content.startswith("The")
    assert first.usage.completion_tokens >= 1
    assert not any(chunk.choices[0].delta.role for chunk in others)
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 37, 8)


def test_chunks_before_the_usage_have_a_null_one(server):
    *others, _ = server.chat(stream=True, stream_options={"include_usage": True})
    assert {chunk.to_dict()["usage"] for chunk in others} == {None}


def test_logprobs(server):
    content = server.chat(logprobs=True, top_logprobs=3, max_tokens=2).choices[0].logprobs.content
    assert [(entry.token, bytes(entry.bytes)) for entry in content] == [("The", b"The"), (" capital", b" capital")]
    for entry in content:
        values = [top.logprob for top in entry.top_logprobs]
        assert len(values) == 3
        assert values == sorted(values, reverse=True)
        assert values[0] == entry.logprob


def test_answers_have_openais_types(server):
    body = {"messages": PARIS, "tools": TOOLS[1:], "tool_choice": TOOLS[1], "logprobs": True, "top_logprobs": 1}
    whole = server.http.post("/v1/chat/completions", json=body).json()
    assert ChatCompletion.model_validate(whole, strict=True).choices[0].message.tool_calls
    assert whole["choices"][0]["message"]["refusal"] is whole["choices"][0]["logprobs"]["refusal"] is None
    stream = server.http.post("/v1/chat/completions", json=body | {"stream": True}).text
    *events, done = stream.removesuffix("\n\n").split("\n\n")
    chunks = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: "), strict=True) for event in events]
    assert (len({(chunk.id, chunk.created) for chunk in chunks}), done) == (1, "data: [DONE]")


def test_defaults_of_unsupported_fields_are_accepted(server):
    vllms = {"bad_words": [], "priority": 0, "spaces_between_special_tokens": True, "include_reasoning": True}
    vllms |= {"return_token_offsets": False, "return_assistant_tokens_mask": False, "request_id": "a"}
    hints = {"verbosity": "medium", "prediction": {"type": "content", "content": "Rome"}}
    answer = server.chat(max_tokens=1, extra=vllms | {"functions": [], "function_call": "none"}, **hints)
    assert answer.choices[0].message.content == "The"


def test_the_prompts_fields_are_where_vllm_puts_them(server):
    fields = {"max_tokens": 1, "extra": {"return_token_ids": True, "prompt_logprobs": 0}}
    for answer in server.chat(**fields), *server.chat(stream=True, **fields):
        assert len(answer.prompt_token_ids) == len(answer.prompt_logprobs) == 37
    assert server.chat(max_tokens=1, extra={"add_special_tokens": True}).usage.prompt_tokens == 38


def test_offsets_point_into_an_echoed_text_that_lacks_bos(server):
    [choice] = server.complete("The capital of", echo=True, logprobs=0, max_tokens=1).choices
    assert choice.logprobs.tokens[:2] == ["<|im_start|>", "The"]
    assert choice.logprobs.text_offset == [0, 0, 3, 11, 14]


def test_an_answer_can_be_continued(server):
    messages = [*PARIS, {"role": "assistant", "content": "The capital of France is"}]
    answer = server.chat(messages, extra={"continue_final_message": True})
    assert answer.choices[0].message.content == " Paris."


def test_a_pydantic_model_as_response_format(server):
    class Capital(pydantic.BaseModel):
        city: Literal["Rome", "Paris"]

    answer = server.client.chat.completions.parse(model="m", messages=PARIS, temperature=0, response_format=Capital)
    assert answer.choices[0].message.parsed == Capital(city="Paris")


@pytest.mark.parametrize("wanted", [{"type": "json_object"}, {"type": "json_schema", "json_schema": {"name": "any"}}])
def test_json_object(server, wanted):
    [_, braces] = server.http.post("/tokenize", json={"prompt": "{}"}).json()["tokens"]
    answer = server.chat(response_format=wanted, logit_bias={str(braces): 100}, max_tokens=4)
    assert answer.choices[0].message.content == "{}"  # left free, it would write that four times


def test_a_named_tool_is_called(server):
    choice = {"type": "function", "function": {"name": "weather"}}
    assert both_ways(server, tools=TOOLS, tool_choice=choice) == ("", [("weather", {"city": "Paris"})], "tool_calls")


def test_a_required_call_fits_its_schema(server):
    [choice] = server.chat(tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False).choices
    assert choice.message.content is None
    assert [(call.function.name, call.function.arguments) for call in choice.message.tool_calls] == [("time", "{}")]


def test_only_allowed_tools_are_called(server):
    def allowing(mode):
        allowed = {"mode": mode, "tools": TOOLS[1:]}
        return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

    [call] = server.chat(parallel_tool_calls=False, **allowing("required")).choices[0].message.tool_calls
    assert call.function.name == "time"
    for name, finish_reason in ("time", "tool_calls"), ("weather", "stop"):
        forced = {"structured_outputs": {"choice": [json.dumps({"name": name})]}}
        assert server.chat(extra=forced, **allowing("auto")).choices[0].finish_reason == finish_reason


def test_auto_finds_calls_and_none_does_not(server):
    text = 'Hm.\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    fields = {"tools": TOOLS, "extra": {"structured_outputs": {"choice": [text]}}}  # makes the model write that
    assert both_ways(server, **fields) == ("Hm.", [("time", {})], "tool_calls")
    assert server.chat(tool_choice="none", **fields).choices[0].message.content == text


def test_tools_calls_and_variables_reach_the_template(server):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    messages = [*PARIS, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "9"}]
    body = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"greeting": "Ciao"}}
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert f"{json.dumps(TOOLS)}<|im_end|>\nRomeCiao" in prompt


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"messages": []}, "non-empty"),
        ({"messages": ["hello"]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]}, "text"),
        ({"extra": {"chat_template": "{{ 1 }}"}}, "chat_template is not supported"),
        ({"extra": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}}, "only the template's variables"),
        ({"reasoning_effort": "a lot"}, "reasoning_effort is invalid"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"tools": [{"type": "function"}]}, "tools.0"),
        ({"extra": {"priority": 1}}, "priority is not supported"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": {"type": "custom", "custom": {"name": "time"}}}, "tool_choice must be"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": "required", "response_format": {"type": "json_object"}}, "Drop one"),
    ],
)
def test_a_bad_chat_is_refused(server, fields, says):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(**fields)
    assert says in caught.value.body["message"]
