"""Learn how a turn is laid out: its header, its reasoning and its text. learn_calls.py adds the calls."""

import re
from collections.abc import Collection
from dataclasses import replace

from autodeploy.text.conversation.markers import Markers
from autodeploy.text.conversation.template import PROBE_CALL, REASONING, TEXT, TOOLS, Template
from autodeploy.text.syntax import markup
from autodeploy.text.syntax.effort import Effort
from autodeploy.text.syntax.learn_calls import learn_calls
from autodeploy.text.syntax.markup import FILLER, NAME, TAG, WORD, common_prefix, common_suffix
from autodeploy.text.syntax.probe import NotLearned, Probe
from autodeploy.text.syntax.self_check import check_calls, reads_reasoning
from autodeploy.text.syntax.spec import CallSyntax, Syntax, Thinking

_THINK_TAG = re.compile(r"</?([\w:|]*(?:think|thought|reasoning)[\w:|]*)>|\[/?(THINK\w*)\]")


def learn_syntax(template: Template, markers: Markers, effort: Effort, stop_tokens: Collection[str]) -> Syntax:
    probe = Probe(template, markers, effort.on)
    probe.header = _header(probe, effort)
    syntax = _learn_text(probe, _printed_thinking(probe))
    if syntax.thinking is None or not reads_reasoning(probe, syntax):
        syntax = _learn_text(probe, _unprinted_thinking(probe, effort))
    try:
        calls = learn_calls(probe, syntax.text_end, stop_tokens)
        syntax = _with_calls(probe, syntax, calls)
        check_calls(probe, syntax)
    except NotLearned as cause:
        return replace(syntax, calls=None, refusal=str(cause))
    return syntax


def _header(probe: Probe, effort: Effort) -> str:
    """What all prompts and all turns start with."""
    prompt = probe.prompt()
    turns = [probe.past_turn(TEXT), probe.turn(TEXT, REASONING), probe.turn(TEXT), probe.turn(calls=[PROBE_CALL])]
    turns = [turn for turn in turns if turn]
    of_turns = common_prefix(*turns) if turns else prompt
    header = common_prefix(prompt, of_turns)
    # A template may put more before the header in a prompt than in a past turn.
    if header != of_turns and prompt.endswith(of_turns.removeprefix(header)):
        return of_turns
    # To turn thinking off, a template may change the question instead.
    return common_prefix(header, probe.prompt(effort.off)) or header


def _printed_thinking(probe: Probe) -> Thinking | None:
    with_text = probe.turn(TEXT, REASONING)
    with_call = probe.turn("", REASONING, [PROBE_CALL])
    text_only = probe.turn(TEXT).partition(TEXT)[0]
    to_text = _between(with_text, REASONING, TEXT)
    to_call = _between(with_call, REASONING, TOOLS[0])
    gap = to_text or to_call
    if not gap.strip():
        return None
    opener = (with_text if to_text else with_call).partition(REASONING)[0]
    if text_only.strip() and to_text.endswith(text_only) and to_text.removesuffix(text_only).strip():
        closer = to_text.removesuffix(text_only)
    elif to_text and to_call:
        closer = common_prefix(to_text, to_call)
    else:
        closer = to_text or markup.through_each_tag(to_call)[0]
    if not closer.strip():
        return None
    if not opener.strip():
        opener = probe.prompt()
    if not opener.strip() and closer.strip() in text_only:
        # Every turn has the block, so its opener was taken for the end of the header.
        opener = markup.from_last_tag(probe.header) + opener
        probe.header = probe.header.removesuffix(markup.from_last_tag(probe.header))
    return Thinking(opener, closer) if opener.strip() else None


def _unprinted_thinking(probe: Probe, effort: Effort) -> Thinking | None:
    """The model may think although its template never prints that. This is a convention, not a derivation."""
    mentions = " ".join([probe.template.source, *probe.markers.ids])
    for found in _THINK_TAG.finditer(mentions):
        closer = f"</{found[1]}>" if found[1] else f"[/{found[2]}]"
        opener = probe.markers.mark(closer.replace("/", "", 1))
        if closer in mentions or opener in probe.header + probe.prompt():
            probe.header = probe.header.partition(opener)[0]
            return Thinking(opener, probe.markers.mark(closer))
    # With thinking off, a prompt ends with an empty block.
    empty = probe.prompt(effort.off).removeprefix(probe.prompt())
    closer = markup.from_last_tag(empty)
    opener = empty.removesuffix(closer)
    return Thinking(opener, closer) if effort.off and TAG.match(opener) and probe.header else None


def _learn_text(probe: Probe, thinking: Thinking | None) -> Syntax:
    probe.thinking = thinking
    before, printed, text_end = probe.turn(TEXT).partition(TEXT)
    # A classifier's template, say, quotes past turns, and its prompt leads somewhere else.
    leads_here = printed and not probe.without_empty_thinking(probe.prompt()).strip()
    openers = [probe.without_empty_thinking(before) if leads_here else ""]
    breaks = []
    if thinking:
        openers.append(markup.without_prefix(_between(probe.turn(TEXT, REASONING), REASONING, TEXT), thinking.closer))
        if _channel(thinking.opener, openers[0]):
            # Reasoning and text are messages with a header, whose one word says which is which.
            openers.append(_channel(thinking.opener, openers[0]))
            breaks.append(thinking.closer)
    skips = thinking is not None and before.lstrip().startswith(thinking.closer.strip())
    return Syntax(markup.from_last_tag(probe.header), thinking, _distinct(openers), tuple(breaks), text_end, skips)


def _channel(think_opener: str, text_opener: str) -> str:
    """The header with any word, if the two differ in just one."""
    start = common_prefix(think_opener, text_opener)
    end = common_suffix(think_opener, text_opener)
    words = [opener.removeprefix(start).removesuffix(end) for opener in (think_opener, text_opener)]
    if start.strip() and markup.is_strong(end) and all(word.isidentifier() for word in words):
        return start + WORD + end
    return ""


def _with_calls(probe: Probe, syntax: Syntax, calls: CallSyntax) -> Syntax:
    """Adds what only a turn with both text and calls shows, and the ways in which models stray from a header."""
    openers = list(syntax.text_openers)
    breaks = list(syntax.breaks)
    others = list(calls.other_openers)
    if calls.after_text is not None:
        openers.append(probe.calls(PROBE_CALL.arguments, text=TEXT).partition(TEXT)[0])
        if calls.after_text.endswith(calls.opener):
            breaks.append(calls.after_text.removesuffix(calls.opener))
    channels = [opener for opener in openers if WORD in opener]
    if channels:
        start, end = channels[0].split(WORD)
        recipient, _, rest = calls.opener.partition(start)
        if NAME in recipient and rest.endswith(end) and rest != end:
            channel = start + markup.atoms(rest)[0]
            others += [channel + recipient + FILLER + end, recipient + channel + FILLER + end]
            others.append(start + WORD + recipient + FILLER + end)
            openers.append(channel + end)
    calls = replace(calls, other_openers=_distinct(others))
    return replace(syntax, text_openers=_distinct(openers), breaks=_distinct(breaks), calls=calls)


def _between(turn: str, first: str, second: str) -> str:
    gap, found, _ = turn.partition(first)[2].partition(second)
    return gap if found else ""


def _distinct(markups: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(markups))
