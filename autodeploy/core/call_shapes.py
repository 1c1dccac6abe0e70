"""vLLM's ways of calling, which `LLM` and `AsyncLLM` take beside their own."""

from collections.abc import Mapping, Sequence
from reprlib import repr as brief
from typing import Any, NamedTuple, TypeVar

from autodeploy.errors import RequestError

Params = TypeVar("Params")

# vLLM's keywords that we cannot honour, each with its remedy. None asks for nothing, and is accepted.
NOT_HERE = {
    "lora_request": "Only generate and chat take one. Give the adapter as the model, which merges it.",
    "priority": "Requests run in the order that they came.",
    "chat_template_content_format": "It is read from the template.",
    "tokenization_kwargs": "Give token ids for a prompt that is tokenized in another way.",
    "mm_processor_kwargs": "The model's processor follows its own config. Scale the images before you send them.",
    "pooling_params": "Call encode, with pooling and normalize.",
    "pooling_task": "Call embed or classify, or encode with pooling.",
}


def refuse_others(others: Mapping[str, Any]) -> None:
    for name, value in others.items():
        if name not in NOT_HERE:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value is not None:
            raise RequestError(f"{name} is not supported. {NOT_HERE[name]}", name)


def either(params: Params | None, sampling_params: Params | None) -> Params | None:
    if params is not None and sampling_params is not None:
        raise RequestError("sampling_params is another name for params. Give one of them.")
    return sampling_params if params is None else params


def truncation(truncate_prompt_tokens: int | None, others: Mapping[str, Any]) -> int | None:
    """vLLM gives the length inside tokenization_kwargs. The rest of `others` is refused."""
    tokenization = dict(others.get("tokenization_kwargs") or {})
    theirs = tokenization.pop("truncate_prompt_tokens", None)
    refuse_others({**others, "tokenization_kwargs": tokenization or None})
    if None not in (truncate_prompt_tokens, theirs) and truncate_prompt_tokens != theirs:
        raise RequestError("truncate_prompt_tokens is given twice. Remove one.", "truncate_prompt_tokens")
    return theirs if truncate_prompt_tokens is None else truncate_prompt_tokens


class Unpacked(NamedTuple):
    prompt: Any  # It is a text or token ids.
    cache_salt: str | None = None
    images: Sequence[object] = ()


def unpacked(prompt: Any) -> Unpacked:
    """The parts of a prompt that may be a dict. Ids win over a text beside them."""
    if not isinstance(prompt, Mapping):
        return Unpacked(prompt)
    given = {key: value for key, value in prompt.items() if value is not None}
    images = _images(given.pop("multi_modal_data", {}))
    cache_salt = given.pop("cache_salt", None)
    text = given.pop("prompt", None)
    ids = given.pop("prompt_token_ids", None)
    if given or (text is None and ids is None) or isinstance(ids, str):
        wanted = '"prompt" or a list "prompt_token_ids", and may have "cache_salt" and "multi_modal_data"'
        raise RequestError(f"A prompt's dict has {wanted}, not {brief(prompt)}.")
    return Unpacked(text if ids is None else ids, cache_salt, images)


def without_images(prompt: Any) -> Any:
    """The text or ids of a prompt that is to be encoded."""
    bare, _, images = unpacked(prompt)
    if images:
        raise RequestError("Only generate and chat take images. Leave out multi_modal_data.", "multi_modal_data")
    return bare


def _images(data: object) -> Sequence[object]:
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        message = f'multi_modal_data must be {{"image": ...}}, not {brief(data)}. Video and sound are not served.'
        raise RequestError(message, "multi_modal_data")
    images = data.get("image")
    if images is None:
        return []
    return images if isinstance(images, list | tuple) else [images]
