"""The grammar of a whole reply: free reasoning, and then calls in the model's own syntax, or an answer."""

import re
from collections.abc import Collection, Mapping
from dataclasses import astuple

from autodeploy.core.sampling_params import StructuredOutputsParams
from autodeploy.text.conversation.markers import Markers
from autodeploy.text.grammar import as_lark
from autodeploy.text.json_schema import Json
from autodeploy.text.reply.argument_grammar import ArgumentGrammar
from autodeploy.text.reply.lark import ANYTHING, Lark, quoted, text_before_slots
from autodeploy.text.reply.rules import Start
from autodeploy.text.syntax import markup
from autodeploy.text.syntax.markup import NAME, TOKEN_START, WORD
from autodeploy.text.syntax.spec import Syntax

_SPACE = r"/[ \n]{1,4}/?"  # between two parts of a reply
_JSON_PIECE = re.compile(r'("[^"]*"|[{\[])')


class ReplyGrammar:
    """`schemas` has the parameters of each tool that may be called."""

    def __init__(
        self,
        syntax: Syntax,
        start: Start,
        markers: Markers,
        stop_tokens: Collection[str],
        schemas: Mapping[str, Json],
        several_calls: bool,
    ) -> None:
        self._syntax = syntax
        self._start = start
        self._stop_tokens = stop_tokens
        self._schemas = schemas
        self._several_calls = several_calls
        meaningful = markers.found_in(markup.unmarked(str(astuple(syntax)))) | set(stop_tokens)
        self._lark = Lark(markers, [token for text, token in markers.ids.items() if text not in meaningful])
        self._arguments: dict[str, str] = {}
        self._beside_json = False

    def forced_calls(self) -> str:
        return self._after_thinking(f"{_SPACE} {self._calls_at_start()}")

    def text_or_calls(self) -> str:
        """The text is free, but a call that has begun must go on as one."""
        lark = self._lark
        syntax = self._syntax
        calls = syntax.calls
        assert calls
        answer = lark.new_name()
        opener = calls.after_text or calls.opener
        texts = [lark.terminal(ANYTHING)]
        if markup.starts_strong(opener):
            before, rest = lark.until(opener)
            texts.append(f"{before} {self._calls(rest)}")
        elif not self._text_openers():
            # Without a tag, only the very start of a reply can be a call.
            heads = [quoted(text_before_slots(calls.opener.lstrip().replace(NAME, name))) for name in self._schemas]
            texts = [lark.terminal(rf"{ANYTHING} & ~(/\s*/ ({' | '.join(heads)}) {ANYTHING})")]
        for text in filter(markup.starts_strong, syntax.breaks):
            before, rest = lark.until(text)
            texts.append(f"{before} {lark.markup(rest)} {answer}")
        if (end := self._text_end()).startswith(TOKEN_START):
            texts.append(f"{texts[0]} {lark.markup(end)}")
        lark.define(answer, f"{_SPACE} {self._calls_at_start()} | {self._text_opener()} {lark.rule(*texts)}")
        return self._after_thinking(answer, may_stop=True)

    def structured(self, wanted: StructuredOutputsParams, or_calls: bool) -> str:
        is_json = wanted.json is not None or bool(wanted.json_object)
        thinking = self._syntax.thinking
        # The reader removes the template's own padding. Any other would become part of the answer.
        padding = markup.trailing_space(thinking.closer) if thinking else ""
        answer = f"{self._text_opener()} {self._lark.rule(f'%lark {{{chr(10)}{as_lark(wanted)}{chr(10)}}}')}"
        if not or_calls:
            return self._after_thinking(answer, padding=_SPACE if is_json else self._lark.markup(padding))
        self._beside_json = True
        calls = self._calls_at_start()
        if self._syntax.calls and self._syntax.calls.opener[:1].isspace():
            calls = f"{_SPACE} {calls}"
        return self._after_thinking(self._lark.rule(answer, calls), padding=_SPACE)

    def _after_thinking(self, answer: str, padding: str = "", may_stop: bool = False) -> str:
        lark = self._lark
        thinking = self._syntax.thinking
        if thinking is None or self._start in (Start.ANSWERING, Start.CONTINUING):
            return lark.finish(answer)
        before, rest = lark.until(thinking.closer.rstrip())
        thought = lark.rule(f"{before} {lark.markup(rest)} {padding} {answer}", *[lark.terminal(ANYTHING)] * may_stop)
        if self._start is Start.THINKING:
            return lark.finish(thought)
        space = _SPACE if thinking.opener[0].isspace() else ""
        starts = [f"{space} {lark.markup(thinking.opener.strip())} {thought}", answer]
        if self._syntax.skips_with_closer:
            starts.append(f"{lark.markup(thinking.closer.strip())} {padding} {answer}")
        return lark.finish(" | ".join(starts))

    def _text_openers(self) -> list[str]:
        openers = self._syntax.text_openers
        return [each for each in openers if each.strip() and WORD not in each] if openers[0].strip() else []

    def _text_opener(self) -> str:
        lark = self._lark
        openers = [
            f"{_SPACE if each[0].isspace() else ''} {lark.markup(each.lstrip())}" for each in self._text_openers()
        ]
        if self._start is Start.CONTINUING:
            openers.append("")
        return lark.rule(*openers) if openers else ""

    def _text_end(self) -> str:
        """What closes a text before the token that ends the turn."""
        end = self._syntax.text_end.lstrip()
        for token in markup.TOKEN.finditer(end):
            if markup.unmarked(token[0]) in self._stop_tokens:
                return end[: token.start()]
        return end

    def _calls_at_start(self) -> str:
        calls = self._syntax.calls
        assert calls
        openers = [each for each in calls.other_openers if WORD not in each and markup.FILLER in each]
        return self._lark.rule(*(self._calls(each.lstrip()) for each in (calls.opener, *openers)))

    def _calls(self, opener: str) -> str:
        lark = self._lark
        calls = self._syntax.calls
        assert calls
        others = f"{self._call(calls.between)}*" if self._several_calls and calls.between is not None else ""
        return f"{self._call(opener)} {others} {lark.markup(calls.section_closer)}"

    def _call(self, lead: str) -> str:
        lark = self._lark
        # Lexemes are matched greedily and never given back, so a lead that looks like JSON is cut as JSON is.
        pieces = _JSON_PIECE.split(lead) if self._beside_json and lead.startswith(("{", "[{")) else [lead]
        alternatives = []
        for name in self._schemas:
            alternatives.append(" ".join([*(lark.markup(piece, name) for piece in pieces), self._arguments_of(name)]))
        return lark.rule(*alternatives)

    def _arguments_of(self, name: str) -> str:
        """Through the call's closer."""
        calls = self._syntax.calls
        assert calls
        if name not in self._arguments:
            schema = self._schemas[name]
            if calls.tagged:
                self._arguments[name] = ArgumentGrammar(self._lark, calls.tagged, calls.closer, name, schema).rule()
            else:
                arguments = self._lark.json({"type": "object", **schema}, calls.is_compact)
                self._arguments[name] = f"{arguments} {self._lark.markup(calls.closer, name)}"
        return self._arguments[name]
