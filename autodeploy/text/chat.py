"""Turn a conversation into a prompt with the model's chat template."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from reprlib import repr as brief
from typing import Any

from autodeploy.errors import RequestError


def chat_template(tokenizer: Any, tools: Sequence[Any] | None) -> str:
    """The template's source. Some models have a separate one for tools."""
    if not tokenizer.chat_template:
        raise RequestError(
            "This model has no chat template. Give it a plain prompt, or use an instruction-tuned model."
        )
    try:
        return tokenizer.get_chat_template(tools=tools or None)
    except ValueError as error:
        raise RequestError("This model has several chat templates, and none is the default. Name one so.") from error


def render_chat(
    tokenizer: Any,
    messages: Sequence[Any],
    tools: Sequence[Any] | None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    variables: Mapping[str, Any] | None = None,
) -> str:
    """`variables` are the template's own, such as enable_thinking."""
    template = chat_template(tokenizer, tools)
    if tools and "tools" not in template:
        raise RequestError("This model's chat template has no place for tools. Leave them out, or use another model.")
    # transformers takes them beside its own options, one of which is a template to run.
    for name in (variables or {}).keys() & inspect.signature(tokenizer.apply_chat_template).parameters.keys():
        raise RequestError(f"chat_template_kwargs may hold only the template's variables, not {name}.")
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError(f"A conversation must be a non-empty list of messages, not {brief(messages)}.")
    conversation = [_plain(message) for message in messages]
    if not re.search("""['"]developer['"]""", template):
        # OpenAI's newer name for system. A template that does not know it may drop the message without a word.
        conversation = [each | {"role": "system"} if each["role"] == "developer" else each for each in conversation]
    try:
        return tokenizer.apply_chat_template(
            conversation,
            tools=tools or None,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **variables or {},
        )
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
    # Templates test for a key, so one that is null must go.
    plain = {key: value for key, value in message.items() if value is not None} | {"content": content}
    if isinstance(calls := plain.pop("tool_calls", None), list | tuple) and calls:
        plain["tool_calls"] = list(map(_with_parsed_arguments, calls))
    elif calls:
        raise RequestError(f"A message's tool_calls must be a list, not {brief(calls)}.")
    return plain


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's clients send a call's arguments as JSON text, which a template would quote a second time."""
    with suppress(TypeError, KeyError, ValueError, RecursionError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
