"""Round to FP8 where a deployment does, to learn how large an error that explains.

This shares no code with the deployment's rounding, and always takes the scale that suits its values. So a fault in
ours, or a cache that saturates, shows as an error that FP8 does not explain.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, PreTrainedModel

from autodeploy.custom_ops.attention.attention import attention
from autodeploy.custom_ops.experts.experts import expert_linear
from autodeploy.model.formats.quantized_model import QuantizedModel
from autodeploy.transforms.quantized import stored_names

aten = torch.ops.aten

_FP8 = torch.float8_e4m3fn
# A product's input is at this place, and its weight at the next. The weight's inputs are along this axis.
_PRODUCTS: dict[Callable[..., Any], tuple[int, int]] = {
    F.linear: (0, -1),
    aten.linear.default: (0, -1),
    expert_linear: (0, -1),
    torch.matmul: (0, -2),
    Tensor.matmul: (0, -2),
    Tensor.__matmul__: (0, -2),
    torch.bmm: (0, -2),
    aten.bmm.default: (0, -2),
    torch.addmm: (1, -2),
    aten.addmm.default: (1, -2),
}


def _rounded(x: Tensor, axis: int | None = None) -> Tensor:
    """With one scale along `axis`, or for all of x."""
    wide = x.float()
    largest = wide.abs().amax(() if axis is None else axis, keepdim=True)
    scale = largest.clamp(min=torch.finfo(torch.float32).tiny ** 0.5) / torch.finfo(_FP8).max
    return ((wide / scale).to(_FP8).float() * scale).to(x.dtype)


def _rounded_operands(product: Callable[..., Any], args: Sequence[Any], is_stored: bool) -> tuple[Any, ...]:
    """A weight that `is_stored` in FP8 is used as it is."""
    place, inputs_axis = _PRODUCTS[product]
    x, weight = args[place : place + 2]
    return *args[:place], _rounded(x, -1), weight if is_stored else _rounded(weight, inputs_axis), *args[place + 2 :]


class RoundedProducts(TorchFunctionMode):
    """Within it, a transformers model rounds the operands of each product with an FP8 weight, or one expert of it."""

    def __init__(self, model: PreTrainedModel, quantized: QuantizedModel) -> None:
        super().__init__()
        self._is_stored = {model.get_parameter(name): name in quantized.packed for name in quantized.fp8_weights}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _PRODUCTS and (place := _PRODUCTS[function][0] + 1) < len(args):
            for weight in (args[place], args[place]._base):
                if weight in self._is_stored:
                    return function(*_rounded_operands(function, args, self._is_stored[weight]), **kwargs or {})
        return function(*args, **kwargs or {})


def rounded_arguments(node: Node, args: Sequence[Any], quantized: QuantizedModel, fp8_cache: bool) -> Sequence[Any]:
    """The same for a node of the traced graph, whose arguments have the values `args`."""
    if node.target is attention and fp8_cache:
        return args[0], _rounded(args[1]), _rounded(args[2]), *args[3:]
    if callable(node.target) and node.target in _PRODUCTS:
        weight = node.args[_PRODUCTS[node.target][0] + 1]
        names = stored_names(weight) if isinstance(weight, Node) else set()
        if names and names <= quantized.fp8_weights:
            return _rounded_operands(node.target, args, names <= quantized.packed.keys())
    return args


def rounded_cache(model: PreTrainedModel) -> dict[str, Any]:
    """The keyword arguments with which one forward pass rounds its keys and values."""
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {keyword: _RoundedCache(config=model.config), "use_cache": True}


class _RoundedCache(DynamicCache):  # type: ignore[misc]
    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(_rounded(keys), _rounded(values), *args, **kwargs)
