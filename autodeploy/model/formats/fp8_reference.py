"""Make a transformers model round where a deployment does, to learn how large an error FP8 explains."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from autodeploy.custom_ops.attention.write_kv import as_stored
from autodeploy.custom_ops.linear.fp8 import FP8, quantize, quantize_weight

# Where a product has its input. The weight comes next, and only a linear layer's has a row for each output.
_INPUT = {F.linear: 0, torch.matmul: 0, Tensor.matmul: 0, Tensor.__matmul__: 0, torch.addmm: 1}


class RoundedProducts(TorchFunctionMode):
    """Within it, a product with one of the named weights, or with one expert of it, has both operands rounded."""

    def __init__(self, model: Any, names: Collection[str]) -> None:
        super().__init__()
        self._weights = {model.get_parameter(name) for name in names}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        at = _INPUT.get(function, len(args))
        if at + 1 < len(args) and not self._weights.isdisjoint([args[at + 1], args[at + 1]._base]):
            x, weight = args[at : at + 2]
            weight = _round(weight, quantize_weight) if function is F.linear else _round(weight.mT, quantize_weight).mT
            args = (*args[:at], _round(x, quantize), weight, *args[at + 2 :])
        return function(*args, **(kwargs or {}))


def _round(x: Tensor, quantizer: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    codes, scales = quantizer(x)
    return (codes.float() * scales[..., None]).to(x.dtype)


def rounded_cache(model: Any) -> dict[str, Any]:
    """The keyword arguments with which one forward pass rounds its keys and values."""
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {keyword: _RoundedCache(config=model.config), "use_cache": True}


class _RoundedCache(DynamicCache):  # type: ignore[misc]
    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(*(as_stored(x, FP8).to(x.dtype) for x in (keys, values)), *args, **kwargs)
