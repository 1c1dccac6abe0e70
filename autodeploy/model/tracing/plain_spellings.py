"""While a user's model is traced, some of torch's functions are written out in ops whose meaning we can find."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import flex_attention as flex
from torch.overrides import TorchFunctionMode

from autodeploy.model.tracing.obstacles import Obstacle


@contextmanager
def plain_spellings(model: nn.Module) -> Iterator[None]:
    stand_ins = {flex.flex_attention: _flex_attention, flex.create_block_mask: _block_mask}
    names = {kind.__module__ for part in model.modules() for kind in type(part).__mro__} & sys.modules.keys()
    files = [sys.modules[name] for name in names if not name.startswith(("builtins", "torch.", "transformers."))]
    # A model holds these under names of its own, often wrapped by torch.compile.
    swaps: list[AbstractContextManager[Any]] = [
        patch.object(holder, name, stand_ins[inspect.unwrap(function)])
        for holder in (flex, *files, *model.modules())
        for name, function in vars(holder).items()
        if inspect.isfunction(function) and inspect.unwrap(function) in stand_ins
    ]
    swaps += [patch.object(file, "len", _length, create=True) for file in files if "len" not in vars(file)]
    swaps.append(patch.object(nn.modules.transformer, "_detect_is_causal_mask", _is_said_to_be_causal))
    with ExitStack() as stack:
        for swap in swaps:
            stack.enter_context(swap)
        with _WriteOutWindows():
            yield


def _length(sized: Any) -> int:
    """Python's own `len` must give an int, which would fix the number of tokens."""
    return sized.shape[0] if isinstance(sized, Tensor) else len(sized)


def _is_said_to_be_causal(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """nn.TransformerEncoder would read the mask's values, only to choose a faster kernel."""
    return bool(is_causal)


def _block_mask(mask_mod: Callable[..., Tensor], *sizes: Any, **options: Any) -> SimpleNamespace:
    """Its blocks only tell the kernel where the mask hides everything."""
    return SimpleNamespace(mask_mod=mask_mod)


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    return_aux: object = None,
) -> Tensor:
    if return_lse or return_aux:
        raise Obstacle("It asks flex_attention for more than the result", "Leave out `return_lse` and `return_aux`.")
    if enable_gqa:
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    # These are the batch, the head, the query and the key, each along its own axis of the scores.
    indices = [
        torch.arange(size, device=scores.device).view(-1, *[1] * (scores.ndim - 1 - axis))
        for axis, size in enumerate(scores.shape)
    ]
    if score_mod:
        scores = score_mod(scores, *indices)
    if block_mask is not None:
        scores = scores.masked_fill(~block_mask.mask_mod(*indices), -math.inf)
    return scores.softmax(-1) @ value


class _WriteOutWindows(TorchFunctionMode):
    """Differences and averages of neighbours become slices and windows, which shifts.py follows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _WRITTEN_OUT.get(func, func)(*args, **(kwargs or {}))


def _diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    joined = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    for _ in range(n):
        length = joined.shape[dim] - 1
        joined = joined.narrow(dim, 1, length) - joined.narrow(dim, 0, length)
    return joined


def _average(
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    if stride not in (1, (1,)) or padding not in (0, (0,)):
        return F.avg_pool1d(input, kernel_size, stride, padding, ceil_mode, count_include_pad)
    size = kernel_size if isinstance(kernel_size, int) else kernel_size[0]
    return input.unfold(input.ndim - 1, size, 1).mean(-1)


_WRITTEN_OUT: dict[Any, Any] = {torch.diff: _diff, Tensor.diff: _diff, F.avg_pool1d: _average}
