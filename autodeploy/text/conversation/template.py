"""A chat template, and the form in which it wants each part of a message."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from autodeploy.errors import RequestError
from autodeploy.text.conversation.images import IMAGE_PART, labels_in, spelled, with_image_parts
from autodeploy.text.conversation.messages import Call, Json, Message, text_part
from autodeploy.text.conversation.metered import TooMuchWorkError, metered

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The values of a probe. No template has them, and no filter but one that changes case can alter them.
QUESTION = "Zquestionz"
TEXT = "Zanswerz"
REASONING = "Zreasoningz"
TOOLS = ("Ztoolonez", "Ztooltwoz")
KEYS = ("Zkeyaz", "Zkeybz")
VALUES = ("Zvalueaz", "Zvaluebz")
IDS = ("Zidonezzz", "Zidtwozzz")

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan", "thought")
_AS_PART = "part"
_LONG_ID = "call_0123456789abcdef01234567"


def probe_tool(name: str, properties: Mapping[str, Json]) -> Json:
    described = {key: {**schema, "description": "A value."} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


PROBE_TOOLS = [probe_tool(name, {key: {"type": "string"} for key in KEYS}) for name in TOOLS]
PROBE_CALL = Call(IDS[0], TOOLS[0], {KEYS[0]: VALUES[0]})
ASKED = Message("user", QUESTION)


@dataclass(frozen=True)
class Habits:
    reasoning_field: str = "reasoning_content"
    needs_reasoning: bool = False  # even if it is empty
    arguments_as_text: bool = False
    no_text: str | None = ""  # the content of a turn that has only calls
    short_ids: bool = False  # nine letters and digits
    name_in_id: bool = False  # the template prints a call's id and not its name


class _Takes(NamedTuple):
    """The forms of content that a template reads for one role."""

    string: bool
    one_part: bool
    parts: bool


class Template:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", source: str, image_marker: str = "") -> None:
        self.source = source
        self.image_marker = image_marker
        self.habits = Habits()
        self._tokenizer = tokenizer
        self._takes = cache(self._probe_content)
        self._with_an_image = cache(self._probe_image)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Json] = (),
        variables: Mapping[str, object] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
    ) -> str:
        conversation = [self._plain(message) for message in self._with_own_ids(messages)]
        with metered(len(conversation)):
            return self._apply(
                conversation,
                tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables or {},
            )

    def attempt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Json] = (),
        variables: Mapping[str, object] | None = None,
        add_generation_prompt: bool = False,
    ) -> str:
        """The prompt, which is empty if the template rejects the conversation."""
        try:
            return self.render(messages, tools, variables, add_generation_prompt)
        except TooMuchWorkError:
            raise
        except RequestError:
            return ""

    def shows_images(self, role: str) -> bool:
        return bool(self.image_marker) and self._with_an_image(role).count(self.image_marker) == 1

    def learn_habits(self, thinking_on: Mapping[str, object]) -> None:
        """A habit is taken up only if a probe comes out better with it than without."""

        def turn(message: Message, **habits: object) -> str:
            kept = self.habits
            self.habits = replace(kept, **habits)  # type: ignore[arg-type]
            prompt = self.attempt([ASKED, message], PROBE_TOOLS, thinking_on)
            self.habits = kept
            return prompt.rpartition(QUESTION)[2]

        answer = Message("assistant", TEXT)
        call = Message("assistant", calls=(PROBE_CALL,))
        if TEXT not in turn(answer) and TEXT in turn(answer, needs_reasoning=True):
            self.habits = replace(self.habits, needs_reasoning=True)
        as_json = json.dumps(PROBE_CALL.arguments)
        as_object = turn(call)
        if (VALUES[0] not in as_object or repr(PROBE_CALL.arguments) in as_object) and (
            as_json in turn(call, arguments_as_text=True)
        ):
            self.habits = replace(self.habits, arguments_as_text=True)
        for as_text in (False, True):
            if VALUES[0] not in turn(call) and as_json in turn(call, no_text=None, arguments_as_text=as_text):
                self.habits = replace(self.habits, no_text=None, arguments_as_text=as_text)
        printed = turn(call)
        without_text = turn(call, no_text=None)
        if VALUES[0] in without_text and len("".join(without_text.split())) < len("".join(printed.split())):
            # An empty text gets a block of its own, which the model does not write.
            self.habits = replace(self.habits, no_text=None)
        if IDS[0] in printed and TOOLS[0] not in printed:
            self.habits = replace(self.habits, name_in_id=True)
        if printed and not turn(replace(call, calls=(replace(PROBE_CALL, id=_LONG_ID),))):
            self.habits = replace(self.habits, short_ids=True)
        for name in (*_REASONING_FIELDS, _AS_PART):
            prompts = [turn(replace(each, reasoning=REASONING), reasoning_field=name) for each in (answer, call)]
            if any(REASONING in prompt and not _is_dumped(REASONING, prompt) for prompt in prompts):
                self.habits = replace(self.habits, reasoning_field=name)
                break

    def _apply(self, conversation: list[Json], tools: Sequence[Json], **options: object) -> str:
        from transformers import PreTrainedTokenizerBase
        from transformers.utils.chat_template_utils import render_jinja_template

        tokenizer = self._tokenizer
        options |= {"chat_template": self.source, "tools": list(tools) or None}
        try:
            if type(tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template:
                return tokenizer.apply_chat_template(conversation, tokenize=False, **options)
            # apply_chat_template would drop a null content, without which some templates print no call.
            [prompt], _ = render_jinja_template([conversation], **tokenizer.special_tokens_map | options)
        except Exception as error:  # a template can raise anything
            raise RequestError(f"The model's chat template rejects this conversation: {error}", "messages") from error
        return prompt

    def _plain(self, message: Message) -> Json:
        habits = self.habits
        plain: Json = {"role": message.role, "content": self._content(message), **message.extra}
        if message.call_id:
            plain["tool_call_id"] = message.call_id
        if message.calls:
            plain["tool_calls"] = [self._plain_call(call) for call in message.calls]
            if not message.content and habits.no_text is None:
                plain["content"] = None
        if message.reasoning and habits.reasoning_field == _AS_PART:
            thought = {"type": "thinking", "thinking": message.reasoning}
            plain["content"] = [thought, *(message.parts if message.content else ())]
        elif message.reasoning or (habits.needs_reasoning and message.role == "assistant"):
            plain["reasoning_content"] = plain[habits.reasoning_field] = message.reasoning
        return plain

    def _plain_call(self, call: Call) -> Json:
        as_text = self.habits.arguments_as_text
        arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _content(self, message: Message) -> str | list[Json]:
        """As it was given, if the template takes that."""
        role = message.role if message.role in ("system", "assistant", "tool") else "user"
        if labels_in(message.text):
            if self.shows_images(role):
                return with_image_parts(message.parts)
            # Many templates show a user's images and not a tool's, which are then written as a user's would be.
            between = self._with_an_image("user").partition(VALUES[0])[2].partition(VALUES[1])[0]
            spelling = between if self.image_marker in between else self.image_marker
            message = replace(message, content=spelled(message.text, spelling))
        takes = self._takes(role)
        if takes.parts and not (takes.string and isinstance(message.content, str)):
            return list(message.parts)
        return [text_part(message.text)] if takes.one_part and not takes.string else message.text

    def _probe_content(self, role: str) -> _Takes:
        def prints(content: str | list[Json], *texts: str) -> bool:
            message = {"role": role, "content": content}
            conversation = [message] if role == "user" else self._around(message)
            try:
                prompt = self._apply(conversation, ())
            except RequestError:
                return False
            return all(text in prompt for text in texts) and (
                isinstance(content, str) or not _is_dumped(texts[-1], prompt)
            )

        parts = list(map(text_part, VALUES))
        return _Takes(prints(VALUES[0], VALUES[0]), prints(parts[:1], VALUES[0]), prints(parts, *VALUES))

    def _probe_image(self, role: str) -> str:
        """The prompt for an image between two texts, which is empty if the template drops a text or rejects it."""
        message = {"role": role, "content": [text_part(VALUES[0]), IMAGE_PART, text_part(VALUES[1])]}
        try:
            prompt = self._apply([message] if role == "user" else self._around(message), ())
        except RequestError:
            return ""
        return prompt if VALUES[1] in prompt and not _is_dumped(VALUES[1], prompt) else ""

    def _around(self, message: Json) -> list[Json]:
        """The shortest conversation that has a place for the message."""
        asked = self._plain(ASKED)
        if message["role"] == "system":
            return [message, asked]
        if message["role"] == "tool":
            call = {"role": "assistant", "content": "", "tool_calls": [self._plain_call(PROBE_CALL)]}
            return [asked, call, message | {"tool_call_id": PROBE_CALL.id}]
        return [asked, message]

    def _with_own_ids(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Calls and results under ids that the template takes. A longer conversation gives them the same ids."""
        if not (self.habits.short_ids or self.habits.name_in_id):
            return messages
        renamed: dict[str, str] = {}
        count = 0
        rewritten = []
        for message in messages:
            calls = []
            for call in message.calls:
                renamed[call.id] = f"functions.{call.name}:{count}" if self.habits.name_in_id else _short(call.id)
                calls.append(replace(call, id=renamed[call.id]))
                count += 1
            call_id = message.call_id and renamed.get(message.call_id, _short(message.call_id))
            rewritten.append(replace(message, calls=tuple(calls), call_id=call_id))
        return rewritten


def _is_dumped(value: str, prompt: str) -> bool:
    """A template that does not know parts prints the list itself."""
    return re.search(rf"""{value}\\?['"]\s*\}}""", prompt) is not None


def _short(call_id: str) -> str:
    if len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
