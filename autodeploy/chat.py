"""Turn a conversation into a prompt with the model's chat template."""

from collections.abc import Mapping, Sequence
from reprlib import repr as brief
from typing import Any

from autodeploy.errors import RequestError


def render_chat(tokenizer: Any, messages: Sequence[Any], tools: Sequence[Any] | None) -> str:
    if not tokenizer.chat_template:
        raise RequestError(
            "This model has no chat template. Give it a plain prompt, or use an instruction-tuned model."
        )
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError(f"A conversation must be a non-empty list of messages, not {brief(messages)}.")
    conversation = [_plain(message) for message in messages]
    try:
        if tools and "tools" not in tokenizer.get_chat_template(tools=tools):
            raise RequestError(
                "This model's chat template has no place for tools. Leave them out, or use another model."
            )
        return tokenizer.apply_chat_template(
            conversation, tools=tools or None, tokenize=False, add_generation_prompt=True
        )
    except RequestError:
        raise
    except Exception as error:  # a template can raise anything
        raise RequestError(f"The model's chat template rejects this conversation: {error}") from error


def _plain(message: Any) -> dict[str, Any]:
    """The message with its content as one string, which is all that many templates take."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"A message must have a role and content, not {brief(message)}.")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(map(_is_text, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError(f"A message's content must be a string or a list of text parts, not {brief(content)}.")
    return {**message, "content": content}


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
