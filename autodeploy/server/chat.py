"""/v1/chat/completions"""

from collections import Counter
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import AfterValidator, ConfigDict, Field

from autodeploy.engine.adapters.catalog import for_adapter
from autodeploy.engine.request import Request
from autodeploy.server import limits
from autodeploy.server.answer import Delta
from autodeploy.server.bodies import Body, Generation, Json, LogprobCount, Strict
from autodeploy.server.choices import Choices
from autodeploy.server.errors import ApiError
from autodeploy.server.exchange import current_exchange
from autodeploy.server.service import Service, WhileConnected, service_of
from autodeploy.text.chat import Chat, ToolChoice
from autodeploy.text.conversation.messages import read_messages
from autodeploy.text.reply.events import Arguments, CallStart, Reasoning, Reply, Text
from autodeploy.text.syntax.effort import NONE, ON

router = APIRouter()

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _function_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Left as a dict, since a template prints it with the keys that the client sent."""
    match tool:
        case {"type": "function", "function": {"name": str(name), **rest}} if name:
            if isinstance(rest.get("parameters") or {}, dict):
                return tool
    raise ValueError('it should be {"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}')


def _with_url_objects(messages: list[Any]) -> list[Any]:
    """Only Responses has a bare string there. OpenAI and vLLM refuse one in a chat, so it must not pass here alone."""
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    for part in (part for content in contents if isinstance(content, list) for part in content):
        match part:
            case {"type": "image_url", "image_url": str()}:
                raise ValueError('an image should be {"type": "image_url", "image_url": {"url": URL}}')
    return messages


class ReasoningOptions(Strict):
    """As OpenRouter and OpenAI's Responses spell them."""

    model_config = ConfigDict(extra="ignore")

    effort: Effort | None = None
    enabled: bool | None = None
    exclude: bool = False


class ThinkingOptions(Strict):
    """As Anthropic, DeepSeek and Z.ai spell them."""

    model_config = ConfigDict(extra="ignore")

    type: Literal["enabled", "adaptive", "disabled"]


class Conversation(Body):
    """What goes through the chat template."""

    messages: Annotated[list[Any], AfterValidator(_with_url_objects)]
    tools: list[Annotated[Json, AfterValidator(_function_tool)]] = Field(default=[], max_length=limits.TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field(default={})
    add_special_tokens: bool | None = None  # beside those that the template writes

    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: ThinkingOptions | bool | None = None
    enable_thinking: bool | None = None

    def chat(self) -> Chat:
        resumes = self.continue_final_message
        return Chat(
            self.messages,
            self.tools,
            self._tool_choice(),
            self._effort(),
            self.chat_template_kwargs,
            add_generation_prompt=not resumes if self.add_generation_prompt is None else self.add_generation_prompt,
            continue_final_message=resumes,
            add_special_tokens=bool(self.add_special_tokens),
        )

    def _effort(self) -> str | None:
        thinking = self.thinking.type != "disabled" if isinstance(self.thinking, ThinkingOptions) else self.thinking
        switches = (thinking, self.enable_thinking, self.reasoning.enabled)
        if False in switches:
            return NONE
        return self.reasoning_effort or self.reasoning.effort or (ON if True in switches else None)

    def _tool_choice(self) -> ToolChoice:
        several = self.parallel_tool_calls
        try:
            match self.tool_choice:
                case "none" | "auto" | "required" as mode:
                    return ToolChoice(mode, None, several)
                case {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]},
                }:
                    return ToolChoice(mode, [_function_tool(tool)["function"]["name"] for tool in tools], several)
                case named:
                    return ToolChoice("required", [_function_tool(named)["function"]["name"]], several=False)
        except ValueError:
            wanted = 'none, auto, required, {"type": "function", "function": {"name": NAME}}, or allowed_tools of those'
            raise ApiError(400, f"tool_choice must be {wanted}.", "tool_choice") from None


class ChatBody(Generation, Conversation):
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    include_reasoning: bool = True
    echo: bool = False  # whether a final assistant message comes back in front of its continuation


@router.post("/v1/chat/completions")
async def chat(http: HttpRequest) -> Response:
    return WhileConnected(ChatAnswer(service_of(http), await ChatBody.read(http)))


class ChatAnswer(Choices):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    has_one_prompt = True

    def __init__(self, service: Service, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        super().__init__(service, body)
        self._chat_body = body
        self._shows_reasoning = body.include_reasoning and not body.reasoning.exclude
        self._calls = Counter[int]()  # announced in each choice
        self._echo = ""
        self._top = 0  # how many entries of a position are shown as its top_logprobs

    def prompts(self) -> list[Request]:
        body = self._chat_body
        max_tokens = body.max_completion_tokens or body.max_tokens
        params = body.params(
            max_tokens=max_tokens,
            logprobs=self.logprob_count("top_logprobs", body.top_logprobs) if body.logprobs else None,
            prompt_logprobs=self.logprob_count("prompt_logprobs", body.prompt_logprobs),
        )
        self._top = len(params.logprob_token_ids) + 1 if params.logprob_token_ids else params.logprobs or 0
        conversation = replace(body.chat(), format_allows_calls=body.response_format.type != "text")
        conversation = for_adapter(conversation, current_exchange().adapter)
        request = self.service.intake.prepare_chat(conversation, params, body.cache_salt, body.cut())
        if body.echo:
            [last] = read_messages(body.messages[-1:])
            self._echo = last.text if last.role == "assistant" else ""
        return [request]

    def choice(self, delta: Delta) -> Json:
        if self._echo and not delta.start:
            delta.events.insert(0, Text(self._echo))
        choice: Json = {"delta": self._delta(delta)} if self.stream else {"message": self._message(delta)}
        if delta.has_calls and delta.output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        choice["logprobs"] = self.formatter.for_chat(delta.rows, self._top) if self._chat_body.logprobs else None
        return choice

    def usage_fields(self) -> Json:
        return super().usage_fields() | {"completion_tokens_details": {"reasoning_tokens": self.usage.reasoning_tokens}}

    def _message(self, delta: Delta) -> Json:
        message = Reply.of(delta.events).message()
        reasoning = message["reasoning_content"] if self._shows_reasoning else None
        if not message["tool_calls"]:
            del message["tool_calls"]
        return message | {"refusal": None, "reasoning": reasoning, "reasoning_content": reasoning}

    def _delta(self, delta: Delta) -> Json:
        fields: Json = {"content": ""} if delta.start else {"role": "assistant", "refusal": None, "content": ""}
        calls: list[Json] = []
        for event in delta.events:
            match event:
                case Text(text):
                    fields["content"] += text
                case Reasoning(text) if self._shows_reasoning:
                    fields["reasoning"] = fields["reasoning_content"] = fields.get("reasoning", "") + text
                case CallStart(call_id, name):
                    function = {"name": name, "arguments": ""}
                    index = self._calls[delta.index]
                    calls.append({"index": index, "id": call_id, "type": "function", "function": function})
                    self._calls[delta.index] += 1
                case Arguments(text) if calls:
                    calls[-1]["function"]["arguments"] += text
                case Arguments(text):
                    calls.append({"index": self._calls[delta.index] - 1, "function": {"arguments": text}})
        if calls:
            fields["tool_calls"] = calls
        if not fields["content"] and (calls or "reasoning" in fields):
            # Some clients take any content for the end of the reasoning.
            fields["content"] = None
        return fields
