"""/v1/chat/completions"""

from typing import Annotated, Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import AfterValidator, Field

from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.engine.request import Request
from autodeploy.server import limits
from autodeploy.server.answer import Answer, Sent
from autodeploy.server.bodies import Body, Generation, Json, LogprobCount
from autodeploy.server.errors import ApiError
from autodeploy.server.service import Service, WhileConnected, service_of
from autodeploy.text import tool_calls
from autodeploy.text.chat import chat_template
from autodeploy.text.prompts import need_tokenizer

router = APIRouter()


def _function_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Left as a dict, since a template prints it with the keys that the client sent."""
    match tool:
        case {"type": "function", "function": {"name": str(name), **rest}} if name:
            if isinstance(rest.get("parameters") or {}, dict):
                return tool
    raise ValueError('it should be {"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}')


class Conversation(Body):
    """What goes through the chat template."""

    messages: list[Any]
    tools: list[Annotated[Json, AfterValidator(_function_tool)]] = Field(default=[], max_length=limits.TOOLS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field(default={})

    def template_options(self) -> dict[str, Any]:
        add, resume = self.add_generation_prompt, self.continue_final_message
        return {
            "add_generation_prompt": not resume if add is None else add,
            "continue_final_message": resume,
            "variables": self.chat_template_kwargs,
        }


class ChatBody(Generation, Conversation):
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False  # beside those that the template writes


@router.post("/v1/chat/completions")
async def chat(http: HttpRequest) -> Response:
    return WhileConnected(ChatAnswer(service_of(http), await ChatBody.read(http)))


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    has_one_prompt = True

    def __init__(self, service: Service, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        self.body, (self._mode, self._callable) = body, _callable_tools(body)
        self._several = body.parallel_tool_calls and self._mode != "named"
        super().__init__(service, body)

    def requests(self) -> list[Request]:
        body, intake, tools = self.body, self.service.intake, self.body.tools
        own: dict[str, Any] = {
            "max_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
        }
        if tools and self._mode != "auto":
            template = chat_template(tokenizer := need_tokenizer(intake.tokenizer, "A chat"), tools)
            if "tools" not in template:
                tools = []  # only `auto` leaves the choice to the model; otherwise the grammar can show it the tools
            if self._callable:
                if body.structure():
                    message = "A tool_choice that forces a call leaves no room for another output format. Drop one."
                    raise ApiError(400, message, "tool_choice")
                grammar = tool_calls.grammar(self._callable, self._several, template, tokenizer.get_added_vocab())
                own["structured_outputs"] = {"grammar": grammar}
        params, options = body.params(**own), body.template_options()
        return [intake.prepare_chat(body.messages, params, tools, body.add_special_tokens, **options)]

    def choice(self, whole: RequestOutput, output: CompletionOutput, text: str, sent: Sent) -> dict[str, Any]:
        stream, calls = self.body.stream, list[dict[str, Any]]()
        if self._callable and output.finish_reason:
            text, calls = tool_calls.split(text, self._callable)
        elif self._callable:
            text = text[: tool_calls.plain_length(text)]
        message: dict[str, Any] = {} if sent.tokens else {"role": "assistant", "refusal": None}
        message["content"], sent.characters = text[sent.characters :], len(text)
        choice: dict[str, Any] = {"delta" if stream else "message": message, "logprobs": None}
        if calls:
            calls = calls if self._several else calls[:1]
            message["content"] = message["content"] or None
            message["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)] if stream else calls
            if output.finish_reason == "stop":
                choice["finish_reason"] = "tool_calls"
        if output.logprobs is not None:
            choice["logprobs"] = self.speller.for_chat(output.logprobs[sent.tokens :], self.body.top_logprobs)
        return choice


def _callable_tools(body: ChatBody) -> tuple[str, dict[str, Any]]:
    """The mode (none, auto, required or named), and the schema of each tool that the answer may call."""
    match body.tool_choice:
        case "none" | "auto" | "required" as mode:
            chosen = [] if mode == "none" else body.tools
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(chosen)}}:
            pass
        case other:
            mode, chosen = "named", [other]
    try:
        names = [_function_tool(tool)["function"]["name"] for tool in chosen]
    except ValueError:
        wanted = 'none, auto, required, {"type": "function", "function": {"name": NAME}}, or allowed_tools of those'
        raise ApiError(400, f"tool_choice must be {wanted}.", "tool_choice") from None
    functions = {tool["function"]["name"]: tool["function"] for tool in body.tools}
    if unknown := [name for name in names if name not in functions]:
        raise ApiError(400, f"tool_choice names {unknown[0]!r}, which is not in tools.", "tool_choice")
    if mode == "required" and not names:
        raise ApiError(400, "tool_choice is required, but there are no tools.", "tool_choice")
    return mode, {name: functions[name].get("parameters") or {"additionalProperties": False} for name in names}
