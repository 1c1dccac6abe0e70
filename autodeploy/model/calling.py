"""Call a model's forward pass, whichever arguments it takes and however it returns its result."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def is_own_code(model: nn.Module) -> bool:
    """Whether the model's class is the user's or a checkpoint's, and not one of transformers'."""
    return not type(model).__module__.startswith("transformers.")


def call_model(model: nn.Module, tokens: Tensor, **optional: Any) -> Tensor:
    """The logits of a language model, or an encoder's hidden states, for `tokens` of [1, length].

    Each `optional` keyword is given only if the model takes it.
    """
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = {
        name: item for name, item in {"use_cache": False, **optional}.items() if takes_any or name in parameters
    }
    mask = parameters.get("attention_mask")
    if mask and mask.default is mask.empty:
        keywords["attention_mask"] = torch.ones_like(tokens)
    if is_own_code(model):  # Its author has only ever seen int64.
        tokens = tokens.long()
        keywords = {name: item.long() if isinstance(item, Tensor) else item for name, item in keywords.items()}

    def call(given: dict[str, Any]) -> object:
        return model(input_ids=tokens, **given) if "input_ids" in parameters else model(tokens, **given)

    try:
        return _main_tensor(call(keywords))
    except TypeError as error:
        # A wrapper may hand its **kwargs on to a model that takes none.
        if not takes_any or "unexpected keyword argument" not in str(error):
            raise
    return _main_tensor(call({name: item for name, item in keywords.items() if name in parameters}))


def _main_tensor(result: object) -> Tensor:
    """A tuple may hold a loss too, before or after it."""
    if isinstance(result, Mapping):
        result = result.get("logits", tuple(result.values()))
    result = getattr(result, "logits", result)
    for item in result if isinstance(result, tuple | list) else [result]:
        if isinstance(item, Tensor) and item.ndim > 1:
            return item
    raise TypeError(f"forward returns a {type(result).__name__} with no logits in it")
