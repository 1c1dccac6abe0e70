"""A request to /v1/responses, as a chat."""

import base64
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from reprlib import repr as brief
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from autodeploy.server import limits
from autodeploy.server.agents import AgentBody, function_tool, ignore
from autodeploy.server.bodies import Json, JsonSchema
from autodeploy.server.chat import ReasoningOptions
from autodeploy.server.errors import ApiError
from autodeploy.text.chat import Chat, ToolChoice
from autodeploy.text.conversation.messages import checked_name

CUSTOM_KEY = "input"  # A custom tool takes free text. The model sees a function with this one string.
_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_KEY: {"type": "string"}}, "required": [CUSTOM_KEY]}
_TOOL_LIST: TypeAdapter[list[Json]] = TypeAdapter(Annotated[list[Json], Field(max_length=limits.TOOLS)])
_OUR_REASONING = "autodeploy:"
_STATELESS = "Nothing is stored here. Send the whole conversation as input."


@dataclass(frozen=True)
class ClientTool:
    """How the client knows a tool."""

    name: str
    namespace: str | None
    is_custom: bool
    definition: Json  # as the model is shown it


def packed(reasoning: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. It is not secret: they have the text too."""
    return _OUR_REASONING + base64.b64encode(reasoning.encode()).decode()


def _model_name(namespace: object, name: object) -> Any:
    return checked_name(f"{namespace}__{name}") if namespace else name


class ResponsesBody(AgentBody):
    input: str | list[Any] = Field(default=[])
    instructions: str | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(default=None, ge=1)
    reasoning: ReasoningOptions = ReasoningOptions()
    text: Json = Field(default={})
    include: list[Any] = Field(default=[])

    # To ignore these would change what the answer is about.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False

    @cached_property
    def client_tools(self) -> dict[str, ClientTool]:
        """By the name that the model calls."""
        found: dict[str, ClientTool] = {}
        for outer in [*self.tools, *self._added_tools()]:
            namespace = outer.get("name") if outer.get("type") == "namespace" else None
            inner = outer.get("tools") if namespace else [outer]
            for tool in inner if isinstance(inner, list) else [None]:
                if known := _client_tool(tool, namespace):
                    name = _model_name(namespace, known.name)
                    if name in found and found[name].namespace != namespace:
                        message = f"Two tools would both be shown to the model as {name}. Rename one of them."
                        raise ApiError(400, message, "tools")
                    found[name] = known
        return found

    def chat(self) -> Chat:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, name):
                raise ApiError(400, f"{name} is not supported. {_STATELESS}", name, "unsupported_parameter")
        if "message.output_text.logprobs" in self.include:
            message = "include asks for log-probabilities, which only /v1/chat/completions gives. Leave that entry out."
            raise ApiError(400, message, "include", "unsupported_parameter")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input:
            _add_item(messages, item)
        for turn in messages:
            if thoughts := turn.pop("thoughts", None):
                turn["reasoning_content"] = "\n".join(thoughts)
        tools = [tool.definition for tool in self.client_tools.values()]
        return Chat(messages, tools, self._tool_choice(), self.reasoning.effort, self.chat_template_kwargs)

    def schema_of_text(self) -> JsonSchema | None:
        match self.text.get("format"):
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return JsonSchema()
            case {"type": "json_schema", "schema": dict(schema), **rest}:
                return JsonSchema(schema=schema, strict=rest.get("strict") is True)
        raise ApiError(400, "text.format must have the type text, json_object, or json_schema with a schema.", "text")

    def _added_tools(self) -> list[Json]:
        """A client may declare tools among the items of its input."""
        added = []
        for item in self.input if isinstance(self.input, list) else ():
            if isinstance(item, dict) and item.get("type") == "additional_tools":
                try:
                    added += _TOOL_LIST.validate_python(item.get("tools"))
                except ValidationError:
                    raise ApiError(400, "An additional_tools item must have a list of tools.", "input") from None
        return added

    def _tool_choice(self) -> ToolChoice:
        match self.tool_choice:
            case "none" | "auto" | "required" as mode:
                return ToolChoice(mode, None, self.parallel_tool_calls)
            case {"type": "function" | "custom", "name": str(name), **rest}:
                return ToolChoice("required", [_model_name(rest.get("namespace"), name)], several=False)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*tools]}:
                named = [tool for tool in tools if isinstance(tool, dict) and isinstance(tool.get("name"), str)]
                names = [_model_name(tool.get("namespace"), tool["name"]) for tool in named]
                return ToolChoice(mode, names, self.parallel_tool_calls)
        wanted = 'none, auto, required, {"type": "function", "name": NAME}, or allowed_tools of those'
        raise ApiError(400, f"tool_choice must be {wanted}.", "tool_choice")


def _client_tool(tool: object, namespace: str | None) -> ClientTool | None:
    match tool:
        case {"type": "function", "name": str(name), **rest}:
            fields = rest.get("description"), rest.get("parameters"), rest.get("strict")
            return ClientTool(name, namespace, False, function_tool(_model_name(namespace, name), *fields))
        case {"type": "custom", "name": str(name), **rest}:
            description = str(rest.get("description") or "")
            if isinstance(rules := rest.get("format"), dict) and (grammar := rules.get("definition")):
                description += f"\n\nThe {CUSTOM_KEY} must follow this grammar:\n{grammar}"
            definition = function_tool(_model_name(namespace, name), description, _CUSTOM_PARAMETERS, False)
            return ClientTool(name, namespace, True, definition)
        case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
            ignore("tool type", kind)  # OpenAI's service runs it.
            return None
    raise ApiError(400, f"A tool must have a type and a name, not {brief(tool)}.", "tools")


def _add_item(messages: list[Json], item: object) -> None:
    """The items of one turn of the model become one message."""
    match item:
        case {"type": "additional_tools"}:
            pass  # The model is shown these with the request's tools.
        case {"type": "reasoning"}:
            if text := _reasoning_of(item):  # type: ignore[arg-type]
                _turn(messages, is_new=False).setdefault("thoughts", []).append(text)
        case {"type": "function_call" | "custom_tool_call" as kind, "name": str(name), **rest}:
            arguments = rest.get("arguments") if kind == "function_call" else {CUSTOM_KEY: rest.get("input", "")}
            function = {"name": _model_name(rest.get("namespace"), name), "arguments": arguments}
            calls = _turn(messages, is_new=False).setdefault("tool_calls", [])
            calls.append({"id": rest.get("call_id"), "function": function})
        case {"type": "function_call_output" | "custom_tool_call_output", **rest}:
            messages.append({"role": "tool", "tool_call_id": rest.get("call_id"), "content": rest.get("output")})
        case {"role": "assistant", "content": content}:
            turn = _turn(messages, is_new=False)
            if "content" in turn and "tool_calls" in turn:
                # The model wrote more text after its calls, whose results must follow this turn.
                turn["content"] = _parts(turn["content"])
                turn["content"] += _parts(content)
            else:
                _turn(messages, is_new="content" in turn)["content"] = copy(content)  # It may grow, as above.
        case {"role": str(role), "content": content}:
            messages.append({"role": role, "content": content})
        case {"type": str(kind)} if kind.endswith(("_call", "_call_output", "_list_tools")) and "function" not in kind:
            ignore("input item", kind)  # It records the use of a tool that OpenAI's service ran.
        case {"type": "item_reference"}:
            raise ApiError(400, f"An item_reference is not supported. {_STATELESS}", "input")
        case _:
            raise ApiError(400, f"An item of input cannot be read: {brief(item)}.", "input")


def _turn(messages: list[Json], is_new: bool) -> Json:
    if is_new or not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    return messages[-1]


def _parts(content: object) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _reasoning_of(item: Json) -> str:
    def texts(key: str) -> str:
        parts = item[key] if isinstance(item.get(key), list) else []
        return "\n".join(part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str))

    encrypted = item.get("encrypted_content")
    if not texts("content") and isinstance(encrypted, str) and encrypted.startswith(_OUR_REASONING):
        with suppress(ValueError):
            return base64.b64decode(encrypted.removeprefix(_OUR_REASONING)).decode()
    return texts("content") or texts("summary")
