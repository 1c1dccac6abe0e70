"""A model's chat format: its template, and the syntax that is learned from it."""

import inspect
import json
import logging
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from reprlib import repr as brief
from typing import TYPE_CHECKING, Literal, Protocol

from autodeploy.configs.schema import ChatConfig
from autodeploy.core.sampling_params import SamplingParams, StructuredOutputsParams
from autodeploy.errors import RequestError
from autodeploy.text.conversation.control_tokens import ControlTokens, unguarded
from autodeploy.text.conversation.images import labels_in
from autodeploy.text.conversation.markers import markers_of
from autodeploy.text.conversation.messages import Json, Message, Tool, read_messages, read_tools
from autodeploy.text.conversation.repair import Repairs
from autodeploy.text.conversation.template import ASKED, PROBE_CALL, PROBE_TOOLS, TOOLS, Template
from autodeploy.text.json_schema import enforceable, mapped
from autodeploy.text.prompts import check_text
from autodeploy.text.reply.grammar import ReplyGrammar
from autodeploy.text.reply.reader import read_message
from autodeploy.text.reply.rules import Landmarks, ReplyRules, Start, start_after
from autodeploy.text.reply.strict import check_schemas, fits, strict_schema
from autodeploy.text.syntax import markup
from autodeploy.text.syntax.effort import NONE, learn_effort
from autodeploy.text.syntax.learn import learn_syntax

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("autodeploy")

CheckLength = Callable[[str], None]  # raises for a text that is far past the context

_TRUSTED_ROLES = ("system", "developer", "assistant")


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # of the tools that may be called, if not all
    several: bool = True


@dataclass(frozen=True)
class Chat:
    """A conversation to answer. Each API translates its request into this."""

    messages: object  # in OpenAI's chat form, not yet checked
    tools: object = None
    tool_choice: ToolChoice = ToolChoice()
    effort: str | None = None  # one of EFFORTS, or ON
    variables: Mapping[str, object] = field(default_factory=dict)  # the template's own, which win over `effort`
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # beside those that the template writes
    template: str | None = None  # the source of another than the model's; never from a client of the server
    format_allows_calls: bool = False  # whether the model may call a tool in place of giving a structured output


@dataclass(frozen=True)
class ChatPrompt:
    chat: Chat
    format: "ChatFormat"
    guarded: str
    callable: list[Tool]
    start: Start
    images: Sequence[object] = ()  # These are as they were given, in the order of their markers in the text.

    @property
    def text(self) -> str:
        return unguarded(self.guarded)

    def token_ids(self) -> list[int]:
        check_text(self.guarded)
        return self.format.controls.encode(self.guarded, self.chat.add_special_tokens)


class ImageFormat(Protocol):
    """How a model that takes images wants them in a chat."""

    marker: str
    chat_template: str | None


class ChatFormats:
    """Some models have a separate template for tools. Any thread may use this."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        config: ChatConfig,
        ends: Collection[int],
        images: ImageFormat | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._image_marker = images.marker if images else ""
        self._image_template = images.chat_template if images else None
        self._config = config
        self._ends = ends
        self._formats: dict[str, ChatFormat] = {}
        self._learning = threading.Lock()

    def of(self, with_tools: bool, template: str | None = None) -> "ChatFormat":
        if not (template or self._tokenizer.chat_template):
            template = self._image_template
        if not (template or self._tokenizer.chat_template):
            raise RequestError(
                "This model has no chat template. Give it a plain prompt, set chat_template, "
                "or use an instruction-tuned model."
            )
        try:
            source = self._tokenizer.get_chat_template(template, tools=PROBE_TOOLS if with_tools else None)
        except ValueError as error:
            message = "This model has several chat templates, and none is the default. Name one so."
            raise RequestError(message) from error
        with self._learning:
            if source not in self._formats:
                # An editor may have put a byte-order mark in front, which would start every prompt.
                clean = Template(self._tokenizer, source.removeprefix("\ufeff"), self._image_marker)
                self._formats[source] = ChatFormat(self._tokenizer, clean, self._config, self._ends)
            return self._formats[source]

    def describe(self) -> dict[str, str]:
        """What has been learned, for people. It is empty for a model that cannot chat."""
        try:
            plain = self.of(with_tools=False)
            with_tools = self.of(with_tools=True)
        except RequestError:
            return {}
        return {
            "Reasoning": plain.syntax.describe_reasoning(),
            "Thinking is set by": plain.effort.describe(),
            "Tool calls": with_tools.describe_calls(),
        }

    def prompt(self, chat: Chat, check_length: CheckLength | None = None) -> ChatPrompt:
        chosen = self.of(bool(chat.tools), chat.template)
        if self._image_template and not chat.template and not chosen.shows_images:
            has_images = any(message.images for message in read_messages(chat.messages))
            chosen = self.of(bool(chat.tools), self._image_template) if has_images else chosen
        return chosen.prompt(chat, check_length)


class ChatFormat:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", template: Template, config: ChatConfig, ends: Collection[int]
    ) -> None:
        self.markers = markers = markers_of(tokenizer)
        self._template = template
        self._config = config
        self._has_grammars = hasattr(tokenizer, "backend_tokenizer")
        self._stop_tokens = {markers.texts[token] for token in ends if token in markers.texts}
        self._options = set(inspect.signature(tokenizer.apply_chat_template).parameters)
        self._options |= {"messages", "conversations"}

        self.effort = learn_effort(template)
        template.learn_habits(self.effort.on)
        self.syntax = learn_syntax(template, markers, self.effort, self._stop_tokens)
        self._landmarks = {with_calls: Landmarks(self.syntax, with_calls, markers) for with_calls in (False, True)}
        self._repairs = Repairs(template)

        call = Message("assistant", calls=(PROBE_CALL,))
        result = Message("tool", "?", call_id=PROBE_CALL.id)
        conversations = ([ASKED], [Message("system", "?"), ASKED], [ASKED, call, result])
        samples = " ".join(template.attempt(each, PROBE_TOOLS, None, True) for each in conversations[:2])
        self._shows_tools = TOOLS[0] in samples
        samples += template.attempt(conversations[2], (), None, True)
        # A template may build a token's text from pieces, so its source does not have them all.
        samples += template.image_marker
        self.controls = ControlTokens(tokenizer, markers, markers.special | markers.found_in(template.source + samples))

    @property
    def shows_images(self) -> bool:
        return self._template.shows_images("user")

    def describe_calls(self) -> str:
        calls = self.syntax.calls
        if calls is None:
            return f"refused, since {self.syntax.refusal}"
        example = markup.shown(calls.example())
        if calls.is_printed:
            return f"{example} ({'one' if calls.between is None else 'several'} a turn; read back exactly)"
        if self._shows_tools:
            return f"{example} (assumed, since the template prints no call)"
        return "only forced ones, since the template has no place for tools"

    def prompt(self, chat: Chat, check_length: CheckLength | None = None) -> ChatPrompt:
        messages = read_messages(chat.messages)
        images = {label: image for message in messages for label, image in message.images.items()}
        if images:
            messages = [replace(message, images={}) for message in messages]
        if check_length:
            # This comes before the work on each message. A template may drop some of the model's own text.
            check_length("\n".join(message.text for message in messages if message.role != "assistant"))
        tools = read_tools(chat.tools)
        callable_tools = self._callable(tools, chat.tool_choice)
        variables = self._variables(chat)
        definitions = [tool.definition for tool in tools]
        if not self._config.allow_control_tokens:
            messages = list(map(self._guarded, messages))
            definitions = self.controls.guard(definitions)
        if not self._shows_tools:
            messages = self._with_tool_list(messages, definitions) if callable_tools else messages
            definitions = []
        messages = self._repairs.apply(messages, bool(definitions), variables)

        def render(shown_tools: Sequence[Json]) -> str:
            options = chat.add_generation_prompt, chat.continue_final_message
            return self._template.render(messages, shown_tools, variables, *options)

        try:
            guarded = render(definitions)
        except RequestError:
            if not definitions:
                raise
            guarded = render(list(map(_filled_in, definitions)))
        start = start_after(guarded, self.syntax, chat.continue_final_message)
        labels = [label for message in messages for label in labels_in(message.text)] if images else []
        return ChatPrompt(chat, self, guarded, callable_tools, start, [images[label] for label in labels])

    def constrain(self, prompt: ChatPrompt, params: SamplingParams) -> SamplingParams:
        """With the grammar that a forced call, a strict tool or a structured output needs."""
        choice = prompt.chat.tool_choice
        wanted = params.structured_outputs
        strict = [tool for tool in prompt.callable if tool.strict]
        if not (wanted or strict or choice.mode == "required"):
            return params
        if wanted and choice.mode == "required":
            message = "A tool_choice that forces a call leaves no room for another output format. Drop one."
            raise RequestError(message, "tool_choice")
        if not wanted and choice.mode == "auto" and (params.min_tokens or params.ignore_eos or not self._has_grammars):
            # No grammar can be used, but the reader still returns only calls that fit.
            check_schemas(strict)
            return params
        or_calls = bool(prompt.callable) and (not wanted or prompt.chat.format_allows_calls)
        schemas = {tool.name: self._schema(tool, choice) for tool in prompt.callable if or_calls}
        start = prompt.start
        if wanted and not self._config.parse_reasoning:
            start = Start.ANSWERING  # Reasoning would be part of the content, which would then not fit.
        grammar = ReplyGrammar(self.syntax, start, self.markers, self._stop_tokens, schemas, choice.several)
        if wanted and not or_calls:
            check_schemas(strict)
            if self._holds_whole_reply(wanted, start):
                return params
        try:
            if wanted:
                lark = grammar.structured(wanted, or_calls)
            else:
                lark = grammar.forced_calls() if choice.mode == "required" else grammar.text_or_calls()
        except RecursionError:
            raise RequestError("A tool's schema has too long a chain of references. Simplify it.", "tools") from None
        if params.min_tokens:
            raise RequestError("min_tokens cannot be set with a forced call. Leave it out.", "min_tokens")
        return params.unchecked(structured_outputs=StructuredOutputsParams(grammar=lark))

    def rules(self, prompt: ChatPrompt, params: SamplingParams) -> ReplyRules:
        choice = prompt.chat.tool_choice
        return replace(
            self._rules(prompt.start, prompt.callable),
            hidden=self.markers.special if params.skip_special_tokens else (),
            keeps_end=not params.skip_special_tokens,
            several_calls=choice.several,
            calls_are_forced=choice.mode == "required",
        )

    def parse(self, prompt: str, reply: str, tools: object) -> Json:
        """The assistant message for a reply's text, in which all that spells a marker token is taken for one."""
        for name, text in (("prompt", prompt), ("reply", reply)):
            if not isinstance(text, str):
                raise RequestError(f"{name} must be a string, not {brief(text)}.")
            check_text(text)
        known = read_tools(tools)
        self._need_readable_calls(known)
        check_schemas([tool for tool in known if tool.strict])
        return read_message(self._rules(start_after(prompt, self.syntax), known), self.markers.mark(reply))

    def _rules(self, start: Start, tools: Sequence[Tool]) -> ReplyRules:
        return ReplyRules(
            self.syntax,
            self._landmarks[bool(tools)],
            start,
            tools,
            hidden=self.markers.special,
            parse_reasoning=self._config.parse_reasoning,
            fits=fits,
        )

    def _callable(self, tools: list[Tool], choice: ToolChoice) -> list[Tool]:
        by_name = {tool.name: tool for tool in tools}
        if choice.mode == "none":
            return []
        names = by_name if choice.names is None else choice.names
        for name in names:
            if name not in by_name:
                raise RequestError(f"tool_choice names {brief(name)}, which is not in tools.", "tool_choice")
        chosen = [by_name[name] for name in dict.fromkeys(names)]
        if choice.mode == "required" and not chosen:
            raise RequestError("tool_choice is required, but there are no tools.", "tool_choice")
        self._need_readable_calls(chosen)
        calls = self.syntax.calls
        if chosen and calls and choice.mode == "auto" and not (self._shows_tools or calls.is_printed):
            message = "This model's chat template has no place for tools. Leave them out, or use another model."
            raise RequestError(message, "tools")
        return chosen

    def _need_readable_calls(self, tools: Sequence[Tool]) -> None:
        if tools and self.syntax.calls is None:
            message = f"Tools are refused for this model, since {self.syntax.refusal}."
            raise RequestError(f"{message} Leave them out, or set chat_template to another template.", "tools")

    def _variables(self, chat: Chat) -> dict[str, object]:
        if not isinstance(chat.variables, Mapping):
            raise RequestError(f"chat_template_kwargs must be a dict, not {brief(chat.variables)}.")
        defaults = self._config.default_chat_template_kwargs
        # transformers takes them beside its own options, one of which is a template to run.
        for name in (chat.variables.keys() | defaults.keys()) & self._options:
            field = "chat_template_kwargs" if name in chat.variables else "default_chat_template_kwargs"
            raise RequestError(f"{field} may hold only the template's variables, not {name}.", "chat_template_kwargs")
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError("Set add_generation_prompt or continue_final_message, not both.")
        variables = self.effort.variables(chat.effort)
        if chat.effort and not variables and (chat.effort == NONE) == bool(self.syntax.thinking):
            notice("A request sets how much the model thinks, but its chat template has no switch for that.")
        return {**defaults, **variables, **chat.variables}

    def _guarded(self, message: Message) -> Message:
        """Arguments and names often repeat what a user or a tool said, so they are guarded in any role."""
        guard = self.controls.guard
        calls = tuple(replace(call, **guard(vars(call))) for call in message.calls)
        if message.role in _TRUSTED_ROLES:
            return replace(message, calls=calls)
        return replace(Message(**guard(vars(replace(message, calls=())))), calls=calls)

    def _with_tool_list(self, messages: list[Message], definitions: Sequence[Json]) -> list[Message]:
        assert self.syntax.calls
        example = self.syntax.calls.example("TOOL_NAME", "ARGUMENT_NAME")
        lines = [json.dumps(each.get("function", each), ensure_ascii=False, default=str) for each in definitions]
        text = "\n".join(["You can call these tools:", *lines, "", "Write a call like this:", markup.filled(example)])
        if messages[0].role not in ("system", "developer"):
            return [Message("system", text), *messages]
        return [replace(messages[0], content=f"{messages[0].text}\n\n{text}"), *messages[1:]]

    def _schema(self, tool: Tool, choice: ToolChoice) -> Json:
        if tool.strict or not tool.parameters:
            return strict_schema(tool)
        if choice.mode == "auto" and self.syntax.calls and not self.syntax.calls.tagged:
            return {}  # A schema would also fix the order of the arguments.
        return loosened(tool.parameters, "A tool that is not strict")

    def _holds_whole_reply(self, wanted: StructuredOutputsParams, start: Start) -> bool:
        """True if nothing comes before the answer, or if the user's own grammar spells the model's markup."""
        syntax = self.syntax
        if syntax.thinking is None:
            return True
        may_think = start in (Start.OPEN, Start.THINKING)
        if not may_think and (start is Start.CONTINUING or not syntax.text_openers[0].strip()):
            return True
        own = syntax.thinking.closer + (syntax.calls.opener if syntax.calls else "")
        spelled = "".join(wanted.choice or ()) + (wanted.regex or "").replace("\\", "") + (wanted.grammar or "")
        return any(markup.unmarked(tag) in spelled for tag in markup.TAG.findall(own))


def loosened(schema: Json, whose: str) -> Json:
    """What can be enforced of a schema that need not be strict. The log says what cannot."""
    kept, dropped = enforceable(schema)
    if dropped:
        notice(f"{whose} has schema keywords that are not enforced: {', '.join(dropped)}.")
    return kept


@lru_cache(256)
def notice(message: str) -> None:
    """Each is logged once."""
    log.warning(message)


def _filled_in(definition: Json) -> Json:
    """With the keys that OpenAI's API lets a client leave out, and that some templates need."""

    def described(node: Json) -> Json:
        kind = node.get("type", "string")
        if isinstance(kind, list):
            kind = next((each for each in kind if each != "null"), "string")
        return {"description": "", **node, "type": kind}

    function = {key: value for key, value in definition.get("function", definition).items() if value is not None}
    parameters = {"type": "object", "properties": {}, "required": [], **function.get("parameters", {})}
    if isinstance(parameters["properties"], Mapping):
        parameters["properties"] = {key: mapped(node, described) for key, node in parameters["properties"].items()}
    return {"type": "function", "function": {"description": "", **function, "parameters": parameters}}
