"""Reading replies, as models write them and as they stray."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autodeploy import SamplingParams
from autodeploy.text.chat import ToolChoice
from autodeploy.text.reply.events import Arguments, CallEnd, CallFailed, CallStart, joined
from autodeploy.text.reply.reader import PATIENCE, ReplyReader
from autodeploy.text.syntax import markup
from tests.text.templates import CASES, PARIS, STRING, TOOLS, Model, model, same_calls, summary, tool

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris", "days": 3}}\n</tool_call>'
BARE = '{"name": "get_weather", "parameters": {"city": "Paris", "days": 3}}'
TIME = ("get-time", {})


def xml(name="write", **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def read(name, reply, **fields):
    return summary(model(name).read(reply, **fields))


def events_of(chat, pieces, is_cut):
    reader = ReplyReader(chat.format.rules(chat.prompt(tools=TOOLS), SamplingParams()))
    for piece in pieces:
        reader.feed(piece)
    reader.finish(is_cut)
    return [event.name if isinstance(event, CallStart) else event for event in joined(reader.events)]


SHAPES = pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gemma4", "gptoss", "lfm2_2_5", "mistral_nemo"])


@SHAPES
@given(data=st.data())
def test_a_stream_cut_at_any_places_gives_the_whole_replys_events(name, data):
    chat = model(name, with_tokens=name not in ("qwen3_6", "gptoss"))
    reply = chat.turn(*CASES[data.draw(st.sampled_from(list(CASES)))]).reply
    atoms = markup.atoms(chat.format.markers.mark(reply))
    for _ in range(data.draw(st.integers(0, 2))):  # The model drops, repeats or misplaces something.
        start = data.draw(st.integers(0, len(atoms)))
        atoms[start : start + data.draw(st.integers(0, 3))] = data.draw(
            st.lists(st.sampled_from(atoms or [" "]), max_size=2)
        )
    text = "".join(atoms[: data.draw(st.integers(0, 2 * len(atoms)))])
    units = [unit for atom in markup.atoms(text) for unit in ([atom] if markup.TOKEN_START in atom else atom)]
    is_cut = data.draw(st.booleans())
    step = data.draw(st.integers(1, 7))
    pieces = ["".join(units[start : start + step]) for start in range(0, len(units), step)]
    assert events_of(chat, pieces, is_cut) == events_of(chat, [text], is_cut)


@SHAPES
def test_no_markup_leaks_wherever_the_limit_falls(name):
    chat = model(name)
    turn = chat.turn(*CASES["reasoning and two calls"])
    rules = chat.format.rules(chat.prompt(tools=TOOLS), SamplingParams())
    atoms = markup.atoms(chat.format.markers.mark(turn.reply))
    for end in range(len(atoms)):
        reader = ReplyReader(rules)
        reader.feed("".join(atoms[:end]))
        reader.finish(is_cut=True)
        reasoning, text, calls = summary(reader)
        assert turn.expected[0].startswith(reasoning.strip())
        assert not text.strip(), atoms[:end]
        assert calls == turn.expected[2][: len(calls)]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gemma4", "deepseekv4_1_flash", "minicpm5", "olmo3_instruct"])
@given(text=st.lists(st.sampled_from([*" \n\t\"'\\<>&,=(){}é😀a", "007", "null", "</think>"]), max_size=8).map("".join))
def test_a_string_is_kept_to_the_last_space(name, text):
    calls = [("write", {"path": text, "text": text[::-1]})]
    turn = model(name).turn("", "", calls)
    assert model(name).parse(turn.prompt, turn.reply)[2] == calls


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRING, "3", "3"),
        (STRING, '"quoted"', '"quoted"'),
        ({"type": "integer"}, "3", 3),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"anyOf": [{"type": "integer"}, STRING]}, "007", "007"),
        ({"anyOf": [{"$ref": "#/$defs/zip"}, {"type": "null"}]}, "12345", "12345"),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({}, '{"a": 1.5}', {"a": 1.5}),
        ({}, "{a}", "{a}"),
    ],
)
def test_a_tagged_value_takes_its_type_from_the_schema(schema, written, value):
    tools = [tool("write", {"x": schema}, **{"$defs": {"zip": STRING}})]
    assert same_calls(read("qwen3_coder", xml(x=written), tools=tools)[2], [("write", {"x": value})])


def test_a_value_may_hold_a_whole_call():
    inner = f"Call it as\n{xml(path='a')}\nand wait."
    assert read("qwen3_coder", xml(text=inner) + "\nDone.") == ("", "Done.", [("write", {"text": inner})])


def test_a_value_never_swallows_a_call_of_an_unknown_tool():
    other = xml("unknown", path="b")
    assert read("qwen3_coder", f"{xml(path='a')}\n{other}") == ("", other, [("write", {"path": "a"})])


def test_an_unknown_key_is_an_argument_only_if_nothing_speaks_against_that():
    reply = xml(path="a", mode="w")
    assert read("qwen3_coder", reply)[2] == [("write", {"path": "a", "mode": "w"})]
    closed = [tool("write", {"path": STRING}, additionalProperties=False)]
    assert read("qwen3_coder", reply, tools=closed) == ("", reply, [])
    irregular = xml(path="a</parameter><parameter=mode>w")
    assert read("qwen3_coder", irregular) == ("", irregular, [])


def test_python_arguments_that_can_be_read_in_two_ways_stay_text():
    reply = "[write(text='open('a', path='b')')]"
    assert read("lfm2_2_5", f"<|tool_call_start|>{reply}<|tool_call_end|>") == ("", reply, [])


@pytest.mark.parametrize(
    "reply",
    [
        "a < b \n",
        '{"city": "Paris"}',
        f"As in {BARE}",
        BARE[:-1],
        CALL.replace("get_weather", "unknown"),
        CALL.replace("arguments", "args"),
        CALL.replace('"Paris"', "Paris"),
        CALL.replace("3", "NaN"),
        CALL.replace("Paris", "\\ud800"),
        CALL.replace('"days"', '"city"'),
        CALL.replace("3}", "3"),
        CALL.replace("3", "[" * 5000),
        '<tool_call>{"name": "get-time", "arguments": 1}</tool_call>',
    ],
)
def test_a_malformed_call_stays_text(reply):
    assert read("qwen3", reply) == ("", reply, [])
    assert read("qwen3", f"Hm.\n\n{reply}") == ("", f"Hm.\n\n{reply}", [])


@pytest.mark.parametrize(
    ("name", "reply", "text", "calls"),
    [
        ("qwen3", f"Hm.\n{CALL}\n\nDone.", "Hm.\n\nDone.", [PARIS]),
        ("qwen3", CALL.removesuffix("\n</tool_call>"), "", [PARIS]),
        ("qwen3", BARE, "", [PARIS]),
        ("qwen3", '<tool_call>{"arguments":{},"id":"1","name":"get-time"}</tool_call>', "", [TIME]),
        ("qwen3", '<tool_call>{"name": "get-time", "arguments": "{}"}</tool_call>', "", [TIME]),
        ("qwen3", f"{CALL}<tool_call>{{", "<tool_call>{", [PARIS]),
        ("qwen3", f"<|im_start|>Hm.{CALL}", "Hm.", [PARIS]),
        ("qwen3_coder", "<function=get-time>\n</function>", "", [TIME]),
        ("llama3_1", f'<|python_tag|>{BARE}; {{"name": "get-time"}}', "", [PARIS, TIME]),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "get-time", "arguments": {}}]', "", [TIME]),
        ("lfm2_2_5", '<|tool_call_start|>[get_weather(city="Paris", days=3)]<|tool_call_end|>', "", [PARIS]),
        ("gptoss", "<|channel|>commentary to=functions.get-time <|constrain|>json<|message|>{}", "", [TIME]),
        ("gptoss", "<|channel|>analysis to=functions.get-time<|message|>{}", "", [TIME]),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Hm.<|end|><|start|>assistant to=functions.get-time"
            "<|channel|>commentary<|message|>{}",
            "Hm.",
            [TIME],
        ),
    ],
)
def test_calls_are_found_where_the_model_strays_from_its_template(name, reply, text, calls):
    assert read(name, reply) == ("", text, calls)


def test_a_prompt_that_opens_the_thinking_leaves_only_the_closer_to_the_reply():
    assert read("qwen3_6", "Hm.\n</think>\n\n    Yes.") == ("Hm.", "    Yes.", [])
    assert read("qwen3_6", "Yes.", effort="none") == ("", "Yes.", [])
    assert read("deepseek_r1_distill_v2", "<think>\nHm.\n</think>\n\nYes.", tools=None) == ("Hm.", "Yes.", [])


def test_a_user_cannot_open_the_thinking_and_a_continued_answer_keeps_its_space():
    assert read("qwen3", "Yes.", messages=[{"role": "user", "content": "<think>"}]) == ("", "Yes.", [])
    begun = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "It is"}]
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert read("qwen3", " Paris.", messages=begun, **options) == ("", " Paris.", [])


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("", ("Hm.", "", [PARIS])),
        ("\n</think>\n\n", ("Hm.", "", [PARIS])),
        ("\n</think>\n\nNo.", (f"Hm. {CALL}", "No.", [])),
        (" Or not.</think>", (f"Hm. {CALL} Or not.", "", [])),
        (f"</think>{CALL}", (f"Hm. {CALL}", "", [PARIS])),
    ],
)
def test_a_call_inside_the_thinking_counts_only_if_nothing_follows_it(rest, expected):
    assert read("qwen3", f"<think>Hm. {CALL}{rest}") == expected


def test_an_unfinished_call_in_the_thinking_does_not_swallow_the_answer():
    thought = "Maybe <tool_call><function=write><parameter=text>x"
    assert read("qwen3_6", f"{thought}</think>No.") == (thought, "No.", [])


def test_a_marker_that_is_spelled_out_stays_text():
    chat = model("qwen3")
    reply = f"<think>Hm.</think>{CALL}"
    spelled = [token for letter in reply for token in chat.encode(letter)]
    assert summary(chat.read(spelled)) == ("", reply, [])
    assert chat.read(reply).reasoning_tokens == len(chat.encode("<think>Hm.</think>"))


def test_thinking_can_be_left_in_the_content():
    reader = model("qwen3", parse_reasoning=False).read(f"<think>\nHm.\n</think>\n\nSo.\n{CALL}")
    assert (summary(reader), reader.reasoning_tokens) == (("", "<think>\nHm.\n</think>\n\nSo.", [PARIS]), 0)


def test_only_the_tools_and_the_number_of_calls_that_are_allowed_come_back():
    assert read("qwen3", CALL * 2, tool_choice=ToolChoice(several=False))[2] == [PARIS]
    assert read("qwen3", CALL, tool_choice=ToolChoice("none")) == ("", CALL, [])
    assert read("qwen3", CALL, tool_choice=ToolChoice(names=["write"])) == ("", CALL, [])


@pytest.mark.parametrize(("name", "call"), [("qwen3", CALL.replace("Paris", "%s")), ("qwen3_coder", xml(text="%s"))])
def test_a_long_call_is_streamed_and_is_not_json_until_it_is_whole(name, call):
    def kinds_and_arguments(reply, is_cut=False):
        events = model(name).read(reply, is_cut).events
        return list(map(type, events)), "".join(event.text for event in events if isinstance(event, Arguments))

    long = call % ("a" * 3 * PATIENCE)
    kinds, arguments = kinds_and_arguments(long)
    assert (kinds[0], kinds[-1]) == (CallStart, CallEnd)
    assert kinds.count(Arguments) > PATIENCE
    assert "a" * 3 * PATIENCE in json.loads(arguments).values()
    broken = long[:-40]
    for is_cut in (False, True):
        kinds, start = kinds_and_arguments(broken, is_cut)
        assert (CallFailed in kinds, CallEnd in kinds) == (not is_cut, False)
        assert arguments[:-1].startswith(start)
    assert read(name, broken) == ("", broken, [])


def test_a_strict_tools_arguments_fit_its_schema_however_the_call_is_spelled():
    tools = [tool("drop", {"id": {"type": "integer"}, "why": {"type": "string", "pattern": "^a+$"}}, strict=True)]
    for arguments in ({"id": "all"}, {"id": 1, "why": "b"}):
        reply = json.dumps({"name": "drop", "arguments": arguments})
        assert read("qwen3", reply, tools=tools) == ("", reply, [])
    reply = '{"name": "drop", "arguments": {"why": "aa", "id": 1}}'
    assert read("qwen3", reply, tools=tools)[2] == [("drop", {"why": "aa", "id": 1})]


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("</think>", "word <b> "),
        ("", " \n"),
        ("</think>" + xml(text="%s").partition("%s")[0], "x </parameter> "),
        ("</think>", xml(text="a") + " and "),
        ("</think>", "<tool_call><function=write><parameter=text>"),
        ("", "<tool_call><function=write><parameter=text>"),
    ],
)
def test_the_work_is_linear_in_the_reply(start, repeated):
    """Counted as calls of Python functions, and as characters that the cursor copies."""
    chat = model("qwen3_6")
    rules = chat.format.rules(chat.prompt(tools=TOOLS), SamplingParams())

    def work(count):
        total = 0

        def tally(frame, event, argument):
            nonlocal total
            total += 1

        reader = ReplyReader(rules)
        pieces = markup.atoms(chat.format.markers.mark(start + repeated * count))
        sys.setprofile(tally)
        try:
            for piece in pieces:
                reader.feed(piece)
                total += len(reader._cursor.text)
            reader.finish()
        finally:
            sys.setprofile(None)
        return total

    assert work(100) < 11 * work(10)


def test_default_template_variables_give_way_to_a_requests_own():
    plain = model("qwen3")
    quiet = Model(plain.source, default_chat_template_kwargs={"enable_thinking": False})
    assert quiet.prompt().text == plain.prompt(effort="none").text != plain.prompt().text
    assert quiet.prompt(effort="on").text == plain.prompt().text
    assert quiet.prompt(variables={"enable_thinking": True}).text == plain.prompt().text
