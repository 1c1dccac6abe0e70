"""Learn how calls and their arguments are written."""

import re
from collections.abc import Collection
from dataclasses import replace

from autodeploy.text.conversation.template import ASKED, KEYS, PROBE_TOOLS, REASONING, TEXT, VALUES
from autodeploy.text.syntax import markup
from autodeploy.text.syntax.markup import ID, KEY, NAME, TAG, common_prefix, common_suffix
from autodeploy.text.syntax.probe import NotLearned, Probe, gaps, with_number_slots
from autodeploy.text.syntax.spec import CallSyntax, TaggedArguments, Typing, ValueForm

_ONE = {KEYS[0]: VALUES[0]}
_OBJECT = re.compile(rf"""\{{\s*(["']){KEYS[0]}\1\s*:\s*\1{VALUES[0]}\1\s*\}}""")
_CALL_TAG = re.compile(r"<([\w|:]*(?:tool|function)_?call[\w|:]*)>")
_ARGUMENTS = "\0"  # stands for all of a call's arguments
_AWKWARD = "<&\"'\\\n"


def learn_calls(probe: Probe, text_end: str, stop_tokens: Collection[str]) -> CallSyntax:
    one = probe.calls(_ONE)
    if not one and "tool_calls" in probe.template.source:
        raise NotLearned("its template fails when it prints a call")
    if NAME not in one:
        return _convention(probe)
    is_json = bool(_OBJECT.search(one))

    def outline(count: int, text: str = "", reasoning: str = "") -> list[str]:
        """The markup of a turn, cut where each call's arguments are."""
        if is_json:
            turn = _OBJECT.sub(_ARGUMENTS, probe.calls(*[_ONE] * count, text=text, reasoning=reasoning))
        else:
            # Tagged arguments follow the name. Where a call repeats its name, they follow the last one.
            turn = probe.calls(*[{}] * count, text=text, reasoning=reasoning)
            repeats = one.partition(KEYS[0])[0].count(NAME)
            turn = re.sub(f"(?:[^{NAME}]*{NAME}){{{max(repeats, 1)}}}", rf"\g<0>{_ARGUMENTS}", turn, count=count)
        return with_number_slots(turn).split(_ARGUMENTS)

    single = outline(1)
    if len(single) != 2:
        raise NotLearned("its template does not print a call's name and then its arguments")
    opener, ending = single
    closer, between, tail = _split_ending(ending, outline(2), text_end, stop_tokens)
    section_closer = ""
    if between is not None and not between.strip().endswith(opener.strip()):
        section_closer = _before_turn_end(tail, text_end, stop_tokens)
    calls = CallSyntax(opener, closer, between, tail, section_closer, is_compact=f'":"{VALUES[0]}' in one)

    before_call = outline(1, text=TEXT)
    if len(before_call) == 2 and TEXT in before_call[0]:
        calls = replace(calls, after_text=before_call[0].partition(TEXT)[2])
    others = [re.sub(f"(?:{TAG.pattern}){ID}", "", opener)]  # models often leave the id out
    after_reasoning = outline(1, reasoning=REASONING)
    if probe.thinking and len(after_reasoning) == 2 and REASONING in after_reasoning[0]:
        others.append(markup.without_prefix(after_reasoning[0].partition(REASONING)[2], probe.thinking.closer))
    calls = replace(calls, other_openers=tuple(other for other in others if other.strip() != opener.strip()))
    return calls if is_json else _with_tagged_arguments(probe, calls)


def _split_ending(
    ending: str, pair: list[str], text_end: str, stop_tokens: Collection[str]
) -> tuple[str, str | None, str]:
    """A call's closer, what leads from it to a second call's arguments, and what leads to the end of the turn."""
    if len(pair) != 3:
        closer = _before_turn_end(ending, text_end, stop_tokens)
        return closer, None, ending.removeprefix(closer)
    closer = common_prefix(ending, pair[1]).rstrip()
    # Some templates forget to close a section that has only one call.
    return closer, pair[1].removeprefix(closer), max(ending, pair[2], key=len).removeprefix(closer)


def _before_turn_end(ending: str, text_end: str, stop_tokens: Collection[str]) -> str:
    if text_end.strip() and text_end.strip() in ending:
        ending = ending.partition(text_end.strip())[0]
    shared = common_suffix(ending, text_end)
    # Markup of the form "close, word, separator" shares its last tag by chance.
    if shared and ending.removesuffix(shared)[-1:].isalpha():
        shared = shared.removeprefix(markup.atoms(shared)[0])
    own = ending.removesuffix(shared)
    for tag in TAG.finditer(own):
        if markup.unmarked(tag[0]) in stop_tokens:
            return own[: tag.start()].rstrip()
    return own.rstrip()


def _with_tagged_arguments(probe: Probe, calls: CallSyntax) -> CallSyntax:
    def around(value: object) -> tuple[str, str]:
        """The markup up to the only key, and all from there to the end of the call."""
        start, rest = gaps(probe.calls({KEYS[0]: value}), KEYS[0])
        start = with_number_slots(start)
        if not start.startswith(calls.opener):
            raise NotLearned("its template starts a call differently when that has arguments")
        rest = rest.replace(KEYS[0], KEY)
        return start.removeprefix(calls.opener), rest.removesuffix(calls.tail)

    first, rest = around(VALUES[0])
    before, last = gaps(rest, VALUES[0])
    to_next = gaps(probe.calls(dict(zip(KEYS, VALUES, strict=True))), VALUES[0], KEYS[1])[1].replace(KEYS[0], KEY)
    after = min(common_prefix(to_next, last), to_next.removesuffix(common_suffix(first, to_next)), key=len)
    if after.endswith(KEY):
        after = to_next[: len(after) + 1]  # the bracket that closes the tag
    closer = last.removeprefix(after)

    def printed(value: object) -> str:
        return around(value)[1].removesuffix(closer)

    string = ValueForm(before, after, Typing.STRING)
    forms = {"string": string}
    spellings = {}
    for kind, value, pattern in _SAMPLES:
        try:
            text = printed(value)
        except NotLearned:
            if value is None:
                continue  # some templates leave a null out
            raise
        # The markup may have the same word, as in string="false", but the value comes last.
        if found := list(re.finditer(pattern, text, re.DOTALL)):
            forms[kind] = ValueForm(text[: found[-1].start()], text[found[-1].end() :], Typing.LITERAL)
            spellings[kind] = found[-1][0]
    if "integer" not in forms:
        raise NotLearned("its template does not print a number as it is given")
    integer = forms["integer"]
    tagged = TaggedArguments(first, to_next.removeprefix(after), calls.closer, forms)
    if spellings.get("boolean") == "True":
        tagged = replace(tagged, constants=("True", "False", spellings.get("null", "None")))

    opening, inside, ending = gaps(printed(VALUES[0] + _AWKWARD + VALUES[1]), *VALUES)
    if "\\\\" in inside:
        forms["string"] = integer  # it is a literal like any other
    elif (opening, ending) != (before, after):
        tagged = replace(tagged, other_forms=(ValueForm(opening, ending, Typing.STRING),))
    if "&amp;" in inside:
        tagged = replace(tagged, has_entities=True)
    if before == integer.before and forms["string"] is string:
        forms.update(dict.fromkeys(forms, replace(string, typing=Typing.UNTYPED)))
        if before.endswith(("'", '"')) and after == before[-1]:
            # The template quotes numbers too, but a model that writes Python does not.
            tagged = replace(tagged, other_forms=(ValueForm(before[:-1], "", Typing.LITERAL),))

    in_list = gaps(printed([VALUES[0]]), VALUES[0])[0].removeprefix(forms.get("array", string).before)
    if item := re.fullmatch(rf"{re.escape(tagged.separator)}(\w+){re.escape(before)}", in_list):
        tagged = replace(tagged, item_key=item[1])
    elif TAG.fullmatch(in_list[1:].strip()):
        tagged = replace(tagged, quote=in_list[1:].strip())
    tagged = replace(tagged, has_single_quotes="'" in (before[-1:], in_list[-1:]))
    for kind, _, _ in _SAMPLES:
        forms.setdefault(kind, forms["integer"])
    return replace(calls, closer=closer, tagged=tagged)


# A JSON type, a value of it, and how any template prints that value.
_SAMPLES: list[tuple[str, object, str]] = [
    ("integer", 7531, "7531"),
    ("number", 75.31, r"75\.31"),
    ("boolean", True, "[Tt]rue"),
    ("null", None, "null|None"),
    ("array", [7531], r"\[\s*7531\s*\]"),
    ("object", {KEYS[1]: 7531}, rf"\{{[^{{}}]*{KEYS[1]}[^{{}}]*7531\s*\}}"),
]


def _convention(probe: Probe) -> CallSyntax:
    """For a template that prints no call: a JSON object, in the tag that its instructions name, if they name one."""
    mark = probe.markers.mark
    instructions = probe.template.attempt([ASKED], PROBE_TOOLS, add_generation_prompt=True) + probe.template.source
    head = f'{{"name": "{NAME}", "arguments": '
    tag = _CALL_TAG.search(instructions)
    if tag and f"</{tag[1]}>" in instructions:
        opener = f"{mark(tag[0])}\n{head}"
        calls = CallSyntax(opener, "}\n" + mark(f"</{tag[1]}>"), "\n" + opener, "", "", after_text="\n" + opener)
    elif tag:
        calls = CallSyntax(f"{mark(tag[0])}[{head}", "}", f", {head}", "]", "]")
    else:
        head = head.replace("arguments", "parameters")
        calls = CallSyntax(head, "}", f"; {head}", "", "")
    return replace(calls, is_printed=False)
