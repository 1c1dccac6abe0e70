"""The grammars that follow from a template."""

import json
import logging
import random

import jsonschema
import numpy as np
import pytest

from autodeploy import RequestError, SamplingParams
from autodeploy.text.chat import ToolChoice
from autodeploy.text.grammar import masks
from tests.text.templates import CASES, QUESTION, STRING, TOOLS, Model, model, summary, tool
from tests.text.test_syntax import MADE_UP

REQUIRED = ToolChoice("required")
SHAPES = [
    "qwen3",
    "llama3_1",
    "mistral_nemo",
    "gptoss",
    "qwen3_6",
    "glm4moe",
    "deepseekv4_1_flash",
    "gemma4",
    "lfm2_2_5",
]
POINT = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}}, "required": ["x"]}
PROPERTIES = {
    "unit": {"enum": ["C", "F"]},
    "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
    "sure": {"type": "boolean"},
}
RULES = {"required": ["code", "points"], "additionalProperties": False}
RULES |= {"$defs": {"point": POINT | {"additionalProperties": False}}}
STRICT = [tool("plot", PROPERTIES, strict=True, **RULES), TOOLS[1]]
CITY = {"type": "object", "properties": {"city": STRING}, "required": ["city"], "additionalProperties": False}


def calls_only(chat, turn):
    """A turn's reply, without what ends the turn."""
    syntax = chat.format.syntax.calls
    ending = syntax.tail.removeprefix(syntax.section_closer).replace("\ud800", "").replace("\ud801", "")
    return turn.reply.removesuffix(ending)


def wander(chat, seed, **fields):
    """What a model that picks any allowed token writes. It likes markers, so that free text soon ends."""
    rng = random.Random(seed)
    matcher = chat.matcher(**fields)
    tokens = []
    while len(tokens) < 2000:
        allowed = np.unpackbits(masks([matcher]).view(np.uint8), bitorder="little").nonzero()[0].tolist()
        markers = [token for token in allowed if token in chat.format.markers.texts]
        tokens.append(rng.choice(markers if markers and rng.random() < 0.7 else allowed))
        if tokens[-1] == chat.tokenizer.eos_token_id:
            return tokens[:-1]
        if matcher.advance(tokens[-1]):
            return tokens
    raise AssertionError(chat.tokenizer.decode(tokens))


@pytest.mark.parametrize("name", SHAPES)
def test_a_forced_call_is_in_the_models_own_syntax_and_comes_after_the_thinking(name):
    chat = model(name)
    fields = {"tools": TOOLS, "tool_choice": REQUIRED, "effort": "on"}
    for case in ("reasoning and two calls", "no arguments", "nested values"):
        assert chat.allows(calls_only(chat, chat.turn(*CASES[case])), **fields), case
    reply = calls_only(chat, chat.turn(*CASES["reasoning and two calls"]))
    for right, wrong in (("get_weather", "get_wet"), ("city", "town"), ("3", "x")):
        assert not chat.allows(reply.replace(right, wrong), **fields)
    assert not chat.allows(chat.turn(*CASES["reasoning and text"]).reply, **fields)


@pytest.mark.parametrize("name", [*SHAPES, "tags within tags"])
def test_whatever_the_grammar_allows_is_read_as_calls_that_fit(name):
    chat = Model(MADE_UP[name]) if name in MADE_UP else model(name)
    fields = {"tools": STRICT, "tool_choice": ToolChoice("required", ["plot"], several=False)}
    for seed in range(3):
        tokens = wander(chat, seed, **fields)
        _, text, calls = summary(chat.read(tokens, **fields))
        assert (text, [name for name, _ in calls]) == ("", ["plot"]), chat.tokenizer.decode(tokens)
        jsonschema.validate(calls[0][1], STRICT[0]["function"]["parameters"])


@pytest.mark.parametrize(("name", "with_tokens"), [*((name, True) for name in SHAPES), ("qwen3", False)])
def test_under_auto_text_is_free_and_a_strict_call_is_held_to_its_schema(name, with_tokens):
    chat = model(name, with_tokens)
    fields = {
        "tools": [tool("get_weather", {"city": STRING, "days": {"type": "integer"}}, strict=True)],
        "effort": "on",
    }
    answer = chat.turn(*CASES["reasoning and text"])
    assert chat.allows(answer.reply[: answer.reply.index("{x}.") + 4], **fields)
    reply = calls_only(chat, chat.turn(*CASES["reasoning and two calls"]))
    assert chat.allows(reply, **fields)
    assert not chat.allows(reply.replace("3", '"all"'), **fields)


def test_a_model_may_think_again_after_a_result_that_opens_no_new_turn():
    call = {"id": "1", "function": {"name": "get-time", "arguments": "{}"}}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "9"}]
    assert model("gemma4").allows("<|channel>thought\nHm.<channel|>Nine.", messages=messages, tools=STRICT)


def test_a_strict_tool_is_still_checked_where_no_grammar_can_be_used():
    chat = model("qwen3")
    params = SamplingParams(min_tokens=3)
    assert chat.format.constrain(chat.prompt(tools=STRICT), params) is params
    odd = [tool("plot", {"tags": {"type": "array", "uniqueItems": True}}, strict=True)]
    with pytest.raises(RequestError, match="uniqueItems"):
        chat.format.constrain(chat.prompt(tools=odd), params)


def test_what_a_template_puts_before_a_quoted_turn_is_not_asked_of_the_model():
    chat = Model("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}Is it safe? <think></think>")
    assert chat.allows("yes", SamplingParams(structured_outputs={"choice": ["yes"]}))


def test_a_header_in_another_order_is_allowed():
    reply = "<|channel|>commentary to=functions.get-time json<|message|>{}<|call|>"
    assert model("gptoss").allows(reply, tools=STRICT)


@pytest.mark.parametrize(
    ("name", "thought"),
    [
        ("qwen3", "<think>\n{ Hm.\n</think>\n\n"),
        ("qwen3_6", "{ Hm.\n</think>\n\n"),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
@pytest.mark.parametrize("with_tokens", [True, False])
def test_a_structured_output_binds_only_after_the_thinking(name, thought, with_tokens):
    chat = model(name, with_tokens)
    for wanted, answer in (({"json": CITY}, '{"city": "Rome"}'), ({"regex": "a/+"}, "a//"), ({"choice": ["b"]}, "b")):
        params = SamplingParams(structured_outputs=wanted)
        assert chat.allows(thought + answer, params)
        assert not chat.allows(thought + "Rome", params)
        assert summary(chat.read(thought + answer))[1] == answer


def test_without_thinking_or_with_its_markers_a_grammar_holds_the_whole_reply():
    params = SamplingParams(structured_outputs={"choice": ["a"]})
    assert model("qwen3").allows("a", params)
    assert not model("qwen3").allows("<think></think>a", params, effort="none")
    assert not model("qwen3", parse_reasoning=False).allows("<think></think>a", params)
    own = SamplingParams(structured_outputs={"regex": "<think>.</think>a"})
    assert model("qwen3").allows("<think>.</think>a", own)
    assert not model("qwen3").allows("<think>long</think>a", own)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_a_response_format_leaves_room_for_a_call(name):
    chat = model(name)
    params = SamplingParams(structured_outputs={"json": CITY})
    call = calls_only(chat, chat.turn(*CASES["no arguments"]))
    for reply, allowed in ((call, True), ('{"city": "Rome"}', True), ("Rome", False)):
        assert chat.allows(reply, params, tools=TOOLS, format_allows_calls=True) == allowed
    assert not chat.allows(call, params, tools=TOOLS)


@pytest.mark.parametrize("marker", ["<think>", "<|im_start|>"])
def test_a_grammar_may_dictate_the_text_of_an_added_token(marker):
    chat = model("qwen3")
    for wanted in ({"grammar": f'start: "a {marker} b"'}, {"json": {"const": f"a {marker} b"}}):
        tokens = wander(chat, 0, params=SamplingParams(structured_outputs=wanted), effort="none")
        assert chat.tokenizer.decode(tokens, skip_special_tokens=True).strip('"') == f"a {marker} b"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder"])
def test_what_cannot_be_enforced_is_logged_unless_the_tool_is_strict(name, caplog):
    odd = {"type": "string", "format": name, "pattern": "^(?!x)", "maxLength": 4}
    properties = {"path": odd, "text": {"type": "object", "propertyNames": {"pattern": name}, "not": {"const": name}}}
    if name == "qwen3":
        del properties["text"]["not"]  # Each notice is logged only once.
    chat = model(name)
    with caplog.at_level(logging.WARNING, "autodeploy"):
        for path, allowed in (("abcd", True), ("abcde", False)):
            reply = calls_only(chat, chat.turn("", "", [("write", {"path": path})]))
            assert chat.allows(reply, tools=[tool("write", properties)], tool_choice=REQUIRED) == allowed
    assert "not enforced: format" in caplog.text
    assert "pattern, propertyNames" in caplog.text
    with pytest.raises(RequestError, match=r"look-around|propertyNames"):
        chat.matcher(tools=[tool("write", properties, strict=True)])


def test_512_tools_compile_however_long_that_takes_on_the_wall():
    tools = [tool(f"tool_{index}", {f"key_{index}": STRING, "count": {"type": "integer"}}) for index in range(512)]
    call = json.dumps({"name": "tool_511", "arguments": {"count": 1}})
    assert model("qwen3").allows(f"<tool_call>\n{call}\n</tool_call>", tools=tools, tool_choice=REQUIRED)
