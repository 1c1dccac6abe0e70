"""How far a result is from its reference, and how far rounding could have moved it."""

from typing import Any

import torch
from torch import Tensor

_FINEST = 2.0**-18  # stands in for float32's precision, since long sums depend on their order
_FP8_ROUNDING = 2.0**-4
_MARGIN = 3


def precision(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps, _FINEST)


def jittered(values: Any, generator: torch.Generator, fp8: bool) -> Any:
    """Each number moved at random: by up to the last place of its dtype, or as far as rounding to FP8 moves it."""
    if isinstance(values, list | tuple):
        return [jittered(part, generator, fp8) for part in values]
    if not isinstance(values, Tensor) or not values.is_floating_point():
        return values
    step = (_FP8_ROUNDING if fp8 else precision(values.dtype)) * (values.float().abs() + torch.finfo(values.dtype).tiny)
    noise = torch.empty_like(step).uniform_(-1, 1, generator=generator)
    return torch.where(values.isfinite(), values + step * noise, values).to(values.dtype)


def compare(
    actual: Tensor, noisy: Tensor, expected: Tensor, axis: int | None, dtype: torch.dtype
) -> tuple[float, float]:
    """The relative error of the worst token, and its bound. `noisy` is `actual` as computed from jittered inputs."""
    if actual.shape != expected.shape:
        return torch.inf, 0.0
    actual, noisy, expected = map(_as_floats, (actual, noisy, expected))
    finite = expected.isfinite()

    def lengths(tensor: Tensor) -> Tensor:
        rows = tensor.where(finite, 0).flatten()[None] if axis is None else tensor.where(finite, 0).movedim(axis, 0)
        return torch.linalg.vector_norm(rows.reshape(len(rows), -1), dim=1, dtype=torch.float64)

    sizes = lengths(expected.abs() + torch.finfo(dtype).tiny)
    sizes = sizes.clamp(min=sizes.median())  # a row that is nearly zero is no more precise than the others
    error = (lengths(actual - expected) / sizes).nan_to_num(nan=torch.inf, posinf=torch.inf).max()
    sensitivity = (lengths(noisy - actual) / sizes).nan_to_num(nan=0, posinf=0).max()
    return float(error), _MARGIN * float(sensitivity) + precision(dtype)


def _as_floats(tensor: Tensor) -> Tensor:
    """A complex number becomes two, since a cast would drop its imaginary part."""
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).float()
