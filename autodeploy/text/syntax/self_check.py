"""Read back what the template itself prints. Wrong arguments are worse than none, so any miss refuses tools."""

import json

from autodeploy.text.conversation.messages import Call, Json, read_tools
from autodeploy.text.conversation.template import IDS, KEYS, REASONING, TEXT, TOOLS, probe_tool
from autodeploy.text.reply.events import Reply
from autodeploy.text.reply.reader import ReplyReader
from autodeploy.text.reply.rules import Landmarks, ReplyRules, Start
from autodeploy.text.syntax import markup
from autodeploy.text.syntax.probe import NotLearned, Probe
from autodeploy.text.syntax.spec import CallSyntax, Syntax

_CODE = 'def f(x):\n\tif x < 1 and y > "a\\n": # é & ü\n        print(\'it\\\'s\', end="")\n'
_NESTED = {"list": [1, -2.5], "rows": [{"flag": True, "word": "007"}, {"flag": False, "word": "a, b"}]}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


def reads_reasoning(probe: Probe, syntax: Syntax) -> bool:
    turn = probe.turn(TEXT, REASONING)
    if REASONING not in turn:
        return True  # the template prints reasoning only beside a call
    reply = _read(probe, syntax, turn, [])
    return (reply.reasoning, reply.text.strip()) == (REASONING, TEXT)


def check_calls(probe: Probe, syntax: Syntax) -> None:
    calls = syntax.calls
    if calls is None or not calls.is_printed:
        return
    plain: Json = {KEYS[0]: "Paris", KEYS[1]: 3}
    second: list[Json] = [] if calls.between is None else [{KEYS[0]: "Rome"}]
    cases: dict[str, list[Json]] = {
        "two calls": [plain, *second],
        "a call without arguments": [{}],
        "strings that look like other types": [dict(zip("abcde", ["007", "true", "3", "null", "[1]"], strict=True))],
        "numbers and booleans": [{"a": -7, "b": 0.25, "c": True, "d": False}],
        "nested values": [{"a": _NESTED, "b": ["x", "1"], "c": [], "d": ""}],
        "code with quotes and indentation": [{"a": "    " + _CODE, "b": "\n"}],
        "markup inside a value": [{"a": _markup_of(probe, syntax, calls), "b": 1}],
    }
    for what, arguments in cases.items():
        _round_trip(probe, syntax, what, arguments)
    _round_trip(probe, syntax, "a call after text", [plain], text=TEXT)
    _round_trip(probe, syntax, "a call after reasoning", [plain], reasoning=REASONING)


def _round_trip(
    probe: Probe, syntax: Syntax, what: str, arguments: list[Json], text: str = "", reasoning: str = ""
) -> None:
    calls = [Call(*each) for each in zip(IDS, TOOLS, arguments, strict=False)]
    tools = [probe_tool(call.name, _schema(call.arguments)["properties"]) for call in calls]
    turn = probe.turn(text, reasoning, calls, tools) or probe.turn(text, reasoning, calls)
    if (text or reasoning) and TOOLS[0] not in turn:
        return  # the template does not print them together
    reply = _read(probe, syntax, turn, tools)
    # As text, since Python takes True for 1.
    read = [(call.name, json.dumps(json.loads(call.arguments), sort_keys=True)) for call in reply.calls]
    if read != [(call.name, json.dumps(call.arguments, sort_keys=True)) for call in calls]:
        raise NotLearned(f"what its template prints for {what} cannot be read back exactly")


def _read(probe: Probe, syntax: Syntax, turn: str, tools: list[Json]) -> Reply:
    thinking = syntax.thinking
    # The opener of the reasoning may be in the prompt.
    is_open = REASONING in turn and thinking is not None and thinking.opener.strip() not in turn
    start = Start.THINKING if is_open else Start.OPEN
    reader = ReplyReader(ReplyRules(syntax, Landmarks(syntax, bool(tools), probe.markers), start, read_tools(tools)))
    reader.feed(turn)
    reader.finish()
    return Reply.of(reader.events)


def _markup_of(probe: Probe, syntax: Syntax, calls: CallSyntax) -> str:
    """Each closing tag, apart from the others."""
    closers = calls.closer + (calls.tagged.forms["string"].after if calls.tagged else "")
    if syntax.thinking:
        closers += syntax.thinking.closer
    tags = [tag for tag in markup.TAG.findall(closers) if not (calls.tagged and tag == calls.tagged.quote)]
    # A template may defuse a tag, which loses nothing that a model writes.
    kept = [tag for tag in tags if f"x {tag} y" in probe.calls({KEYS[0]: markup.unmarked(f"x {tag} y")})]
    return markup.unmarked("x " + " and ".join(kept) + " y")


def _schema(value: object) -> Json:
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: _schema(item) for key, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": _schema(value[-1] if value else "")}
    return {"type": _TYPES[type(value)]}
