"""Faster ways to the same results, for the parts of a vision tower that plain PyTorch runs slowly.

Each is found by what a part takes or computes, and a part that fits none runs as transformers wrote it.
"""

import inspect
from collections.abc import Callable, Collection
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import sdpa_mask

from autodeploy.custom_ops.vision.packed_attention import packed_attention
from autodeploy.custom_ops.vision.rotate_patches import fits, rotate_patches

# A tower hands over all of its parts and their bounds at once only if the name has "flash" in it.
_PACKED = "autodeploy_packed_flash"
# These options of transformers' attention functions change the result, and packed_attention has none of them.
_NOT_PACKED = ("position_bias", "s_aux", "sliding_window", "softcap", "window_size")

Rope = Callable[..., tuple[Tensor, Tensor]]


class NotPackedError(Exception):
    """A tower asks for more than packed_attention does. `Shortcuts.unpack_attention` is the remedy."""


class Shortcuts:
    def __init__(self, modules: Collection[nn.Module]) -> None:
        """Change `modules`, which are those of a model apart from its decoder."""
        self._packed: list[PreTrainedConfig] = []
        for module in modules:
            if isinstance(module, nn.Conv3d):
                module.forward = partial(_convolve, module)  # type: ignore[method-assign]
            _fuse_rope(module)
            self._pack_attention(module)

    def unpack_attention(self) -> None:
        for config in self._packed:
            config._attn_implementation = "sdpa"

    def _pack_attention(self, module: nn.Module) -> None:
        """Otherwise each layer waits for the device to learn the bounds, and then attends to one window at a time."""
        config = getattr(module, "config", None)
        if not isinstance(config, PreTrainedConfig) or config.sub_configs or config._attn_implementation != "sdpa":
            return
        if "cu_seqlens" in inspect.signature(module.forward).parameters:
            config._attn_implementation = _PACKED
            self._packed.append(config)


def _attend_packed(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """One of transformers' attention functions, which take [batch, heads, patches, head_dim]."""
    bounds = options.get("cu_seq_lens_q")
    is_causal = options.get("is_causal", getattr(module, "is_causal", True))
    is_masked = is_causal or attention_mask is not None or any(options.get(name) is not None for name in _NOT_PACKED)
    is_self_attention = bounds is options.get("cu_seq_lens_k") and key.shape == value.shape
    if bounds is None or is_masked or not is_self_attention or len(query) != 1:
        raise NotPackedError
    _, _, patches, head_dim = query.shape
    longest = options.get("max_length_q")
    longest = longest if isinstance(longest, int) else patches  # Reading a tensor would wait for the device.
    scale = options.get("scaling") or head_dim**-0.5
    patches_first = [each[0].transpose(0, 1) for each in (query, key, value)]
    return packed_attention(*patches_first, bounds, longest, scale)[None], None


AttentionInterface.register(_PACKED, _attend_packed)
AttentionMaskInterface.register(_PACKED, sdpa_mask)  # Without this, transformers would drop a tower's mask.


def _fuse_rope(module: nn.Module) -> None:
    """Give the module a `forward` of its own, in which each function that computes rope is rotate_patches."""
    forward = type(module).forward
    if not isinstance(forward, FunctionType):
        return
    called = {name: forward.__globals__.get(name) for name in forward.__code__.co_names}
    ropes = {name: each for name, each in called.items() if isinstance(each, FunctionType) and _is_rope(each)}
    if ropes:
        names = forward.__globals__ | {name: partial(_rotate, rope) for name, rope in ropes.items()}
        own = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
        own.__kwdefaults__ = forward.__kwdefaults__
        module.forward = MethodType(own, module)


@cache
def _is_rope(function: Rope) -> bool:
    if list(inspect.signature(function).parameters)[2:4] != ["cos", "sin"]:
        return False
    generator = torch.Generator().manual_seed(0)
    query, key = torch.randn(2, 5, 3, 24, generator=generator)
    cos, sin = torch.randn(2, 5, 24, generator=generator)
    try:
        torch.testing.assert_close(function(query, key, cos, sin), rotate_patches(query, key, cos, sin))
    except Exception:  # A function for another layout can raise anything.
        return False
    return True


def _rotate(own: Rope, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """Only the kind of call that `_is_rope` has tried goes to the op."""
    if len(arguments) == 4 and not options and fits(*arguments):
        return rotate_patches(*arguments)
    return own(*arguments, **options)


def _convolve(layer: nn.Conv3d, patches: Tensor) -> Tensor:
    """A kernel as large as its input is a matrix product, for which cuDNN's convolution is many times slower."""
    if patches.shape[1:] != layer.weight.shape[1:] or any(layer.padding):
        return type(layer).forward(layer, patches)
    return nn.functional.linear(patches.flatten(1), layer.weight.flatten(1), layer.bias)[..., None, None, None]
