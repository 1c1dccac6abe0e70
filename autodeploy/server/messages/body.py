"""A request to /v1/messages, as a chat."""

from reprlib import repr as brief
from typing import Any

from pydantic import ConfigDict, Field

from autodeploy.server.agents import AgentBody, function_tool, ignore
from autodeploy.server.bodies import Json, JsonSchema, Strict
from autodeploy.server.chat import Effort, ThinkingOptions
from autodeploy.server.errors import ApiError
from autodeploy.server.service import Service
from autodeploy.text.chat import Chat, ToolChoice
from autodeploy.text.syntax.effort import NONE, ON

# Claude Code starts its system prompt with a line for billing. It changes, so the prefix cache would always miss.
ATTRIBUTION = "x-anthropic-billing-header"


class OutputConfig(Strict):
    model_config = ConfigDict(extra="ignore")

    effort: Effort | None = None
    format: Json | None = None


class MessagesBody(AgentBody):
    messages: list[Any]
    system: str | list[Any] = ""
    stop_sequences: Any = None
    tool_choice: Json = Field(default={"type": "auto"})
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None  # the earlier place of output_config.format

    def model_to_check(self, service: Service) -> str | None:
        """Claude Code names several of Anthropic's, so any other name stands for the model.

        With adapters it must be one of those, or a misspelt adapter would get the base model's answers.
        """
        is_anthropics = (self.model or "").startswith("claude") and self.model not in service.adapters
        return self.model if service.engine.adapters.is_enabled and not is_anthropics else None

    def chat(self) -> Chat:
        messages = _system_messages(self.system)
        for message in self.messages:
            messages += _chat_messages(message)
        if not self.messages:
            raise ApiError(400, "messages must not be empty.", "messages")
        last = messages[-1] if messages else {"role": "user"}
        is_prefill = last["role"] == "assistant" and bool(last["content"]) and not last["tool_calls"]
        return Chat(
            messages,
            [definition for tool in self.tools if (definition := _definition(tool))],
            self._tool_choice(),
            self._effort(),
            self.chat_template_kwargs,
            add_generation_prompt=not is_prefill,
            continue_final_message=is_prefill,
        )

    def schema_of_output(self) -> JsonSchema | None:
        match self.output_config.format or self.output_format:
            case None:
                return None
            case {"type": "json_schema", "schema": dict(schema)}:
                return JsonSchema(schema=schema, strict=True)
        raise ApiError(400, "output_config.format must have the type json_schema, and a schema.", "output_config")

    def _effort(self) -> str | None:
        if self.thinking and self.thinking.type == "disabled":
            return NONE
        return self.output_config.effort or (ON if self.thinking else None)

    def _tool_choice(self) -> ToolChoice:
        several = not self.tool_choice.get("disable_parallel_tool_use")
        match self.tool_choice:
            case {"type": "auto" | "none" as mode}:
                return ToolChoice(mode, None, several)
            case {"type": "any"}:
                return ToolChoice("required", None, several)
            case {"type": "tool", "name": str(name)}:
                return ToolChoice("required", [name], several=False)
        raise ApiError(400, "tool_choice must have the type auto, any, none, or tool with a name.", "tool_choice")


def _definition(tool: Json) -> Json | None:
    if "input_schema" not in tool and tool.get("type", "custom") != "custom":
        ignore("tool type", tool["type"])  # Anthropic's service runs it, or Claude alone knows its schema.
        return None
    return function_tool(tool.get("name"), tool.get("description"), tool.get("input_schema"), tool.get("strict"))


def _system_messages(system: object) -> list[Json]:
    blocks = []
    for block in _blocks(system):
        text = block.get("text")
        if not (isinstance(text, str) and text.startswith(ATTRIBUTION)):
            blocks.append(block)
        elif rest := text.partition("\n")[2].lstrip("\n"):  # A proxy may have joined all blocks into one.
            blocks.append(block | {"text": rest})
    content = _content(blocks)
    return [{"role": "system", "content": content}] if content else []


def _chat_messages(message: object) -> list[Json]:
    match message:
        case {"role": "system", "content": content}:
            return _system_messages(content)
        case {"role": "assistant", "content": content}:
            return [_assistant_message(_blocks(content))]
        case {"role": "user", "content": content}:
            blocks = _blocks(content)
            results = [_tool_message(block) for block in blocks if block.get("type") == "tool_result"]
            said = _content([block for block in blocks if block.get("type") != "tool_result"])
            return results + ([{"role": "user", "content": said}] if said or not results else [])
    raise ApiError(400, f"A message must have content, and the role user or assistant, not {brief(message)}.")


def _assistant_message(blocks: list[Json]) -> Json:
    thoughts = []
    calls = []
    others = []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "tool_use"}:
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "function": function})
            case {"type": str(kind)} if kind.endswith(("redacted_thinking", "_tool_use", "_tool_result")):
                ignore("content block", kind)  # Only Anthropic's service can read it.
            case _:
                others.append(block)
    reasoning = "\n".join(thoughts)
    return {"role": "assistant", "content": _content(others), "reasoning_content": reasoning, "tool_calls": calls}


def _tool_message(block: Json) -> Json:
    blocks = _blocks(block.get("content") or "")
    if block.get("is_error"):
        blocks = [{"type": "text", "text": "Error:"}, *blocks]
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": _content(blocks)}


def _blocks(content: object) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise ApiError(400, f"Content must be a string or a list of blocks, not {brief(content)}.")
    return content


def _content(blocks: list[Json]) -> str | list[Json]:
    """A chat's content. Blocks are apart from each other, so texts are joined by a line break in every template."""
    parts = list(map(_part, blocks))
    if all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _part(block: Json) -> Json:
    match block:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            about = [block[key] for key in ("title", "context") if isinstance(block.get(key), str)]
            return {"type": "text", "text": "\n".join([*about, text])}
        case {"type": "tool_reference", "tool_name": str(name)}:
            return {"type": "text", "text": name}
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": {"url": url}}
    return block
