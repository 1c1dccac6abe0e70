"""What is learned from templates. scripts/sweep_templates.py takes all of trl's; these stand for each shape."""

import pytest

from autodeploy.errors import RequestError
from tests.text.templates import CASES, QUESTION, TOOLS, Model, model, same_calls

SHAPES = [
    *("qwen3", "llama3_1", "mistral_nemo", "inkling"),  # the name and the arguments in one JSON object
    *("deepseekv3_v5", "mistral_large_4", "gptoss"),  # the name in markup
    *("qwen3_6", "glm4moe", "muse_spark", "minicpm5"),  # tagged values, typed by the schema
    *("deepseekv4_1_flash", "gemma4", "lfm2_2_5", "olmo3_instruct"),  # tagged values, typed by the markup
]


def template(calls):
    """A template whose assistant prints `calls` for each call `c`, with its function `f`."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + calls + "{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def tagged(value, around="<p n='{{ k }}'>%s</p>"):
    return template(
        "<call n='{{ f.name }}'>{% for k, v in f.arguments.items() %}" + around % value + "{% endfor %}</call>"
    )


AS_TEXT = "{{ v if v is string else v | tojson }}"
TREE = (
    "{% macro tree(v) %}{% if v is mapping %}{% for k, x in v.items() %}<{{ k }}>{{ tree(x) }}</{{ k }}>{% endfor %}"
    "{% elif v is string %}{{ v }}{% elif v is iterable %}{% for x in v %}<li>{{ tree(x) }}</li>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
PYTHON = "{{ '[' if loop.first else ', ' }}{{ f.name }}({%% for k, v in f.arguments.items() %%}{{ k }}=%s"
PYTHON += "{{ '' if loop.last else ', ' }}{%% endfor %%}){{ ']' if loop.last }}"
MADE_UP = {
    "entities": tagged("{{ (v if v is string else v | tojson) | e }}"),
    "tags within tags": TREE + template("<call n='{{ f.name }}'>{{ tree(f.arguments) }}</call>"),
    "the name last": template('<c>{"args": {{ f.arguments | tojson }}, "tool": "{{ f.name }}"}</c>'),
    "the name as a key": template('<c>{"{{ f.name }}": {{ f.arguments | tojson(indent=2) }}}</c>'),
    "a wrapped object": template("<c>{{ c | tojson }}</c>"),
    "the name only in the id": template("<c>{{ c.id }}<args>{{ f.arguments | tojson }}</c>"),
    "a bare Python list": template(PYTHON % "{{ v | tojson }}"),
    "Python with every value quoted": template(PYTHON % '"{{ v }}"'),
}


def assert_round_trips(chat, but=()):
    for name, case in CASES.items():
        if name not in but:
            turn = chat.turn(*case)
            reasoning, text, calls = chat.parse(turn.prompt, turn.reply)
            assert (reasoning, text.strip()) == turn.expected[:2], name
            assert same_calls(calls, turn.expected[2]), name


@pytest.mark.parametrize("name", SHAPES)
def test_the_nine_turns_are_read_back(name):
    # This template prints the text beside a call as reasoning.
    assert_round_trips(model(name), but=["text and a call"] if name == "gptoss" else [])


@pytest.mark.parametrize("name", ["qwen3_6", "gemma4", "gptoss"])
def test_they_are_read_back_where_no_tag_is_a_token(name):
    assert_round_trips(model(name, with_tokens=False), but=["text and a call"] if name == "gptoss" else [])


@pytest.mark.parametrize("name", sorted(MADE_UP.keys() - {"the name only in the id"}))
def test_shapes_that_trl_lacks_are_read_back(name):
    assert_round_trips(Model(MADE_UP[name]))


def test_a_name_that_is_only_in_the_id_is_read_and_written_there():
    chat = Model(MADE_UP["the name only in the id"])
    message = chat.format.parse("", "<c>functions.get-time:0<args>{}</c>", TOOLS)
    assert message["tool_calls"][0]["function"] == {"name": "get-time", "arguments": "{}"}
    assert "<c>functions.get-time:0<args>" in chat.prompt([*QUESTION, message], tools=TOOLS).text


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (tagged("{{ (v if v is string else v | tojson) | trim }}"), "code with quotes"),
        (tagged("{{ v | string | upper }}"), "as they are given"),
        (tagged("{{ v if v is string else v | tojson | replace('true', '1') }}"), "numbers and booleans"),
        (tagged(AS_TEXT + "{{ [].append(1) }}"), "fails when it prints a call"),
    ],
)
def test_a_template_whose_calls_cannot_be_read_back_exactly_refuses_tools(source, cause):
    chat = Model(source)
    assert cause in chat.format.describe_calls()
    for use in (lambda: chat.prompt(tools=TOOLS), lambda: chat.parse("", "")):
        with pytest.raises(RequestError, match=f"Tools are refused .*{cause}"):
            use()
    assert chat.prompt().text.endswith("<|assistant|>")


def test_what_is_learned_is_described():
    assert model("qwen3").formats.describe() == {
        "Reasoning": "<think>...</think>",
        "Thinking is set by": "enable_thinking",
        "Tool calls": '<tool_call>\\n{"name": "NAME", "arguments": {"KEY": "VALUE"}}\\n</tool_call> '
        "(several a turn; read back exactly)",
    }


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3", "low", {"enable_thinking": True}),
        ("qwen3", None, {}),
        ("deepseekv3_v5", "high", {"thinking": True}),
        ("gptoss", "none", {"reasoning_effort": "low"}),
        ("gptoss", "xhigh", {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "low", {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "none", {"reasoning_effort": "none"}),
        ("llama3_1", "high", {}),
    ],
)
def test_an_effort_becomes_the_templates_own_switch(name, effort, variables):
    chat = model(name)
    assert chat.format.effort.variables(effort) == variables
    expected = chat.tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True, **variables)
    assert chat.prompt(effort=effort).text == expected


def test_the_templates_own_variable_wins_over_an_effort():
    chat = model("qwen3")
    assert chat.prompt(effort="none", variables={"enable_thinking": True}).text == chat.prompt().text
