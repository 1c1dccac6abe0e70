"""A linear layer together with the norm before it and the activation after it."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.library import cuda, cuda_paths, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import VECTOR, as_rows, ceil_div, next_power_of_two, obstacle
from autodeploy.custom_ops.linear.activation import ACTIVATION_NUMBERS, activate
from autodeploy.custom_ops.linear.norm import Norms
from autodeploy.custom_ops.linear.tiled_linear import tiling_for

MAX_ROWS = 16  # of fused_linear.cu
FEW_ROWS = 8  # beyond this, tiled_linear is faster where it can run
MAX_NORM_ROWS = 2  # every block repeats the norm, so beyond this a kernel of its own is faster
# These two must equal fused_linear.cu's.
TILE = 8
PIECE = 64
NO_NORMS = Norms(None, None, None, None, 0.0, False)


class Layout(NamedTuple):
    blocks: int  # on each SM
    warps: int
    stages: int

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def shared_memory(self, rows: int, width: int) -> int:
        """The kernel's `Shared`, and x."""
        ring = self.stages * (2 * TILE * PIECE + 4)  # A stage may hold a scale too.
        sums = 2 * 4 * TILE * MAX_ROWS
        return self.warps * (ring + sums) + 2 * rows * _pitch(width)

    def fits(self, rows: int, width: int) -> bool:
        room = current_gpu().shared_memory  # of which a block's static share and the driver's take up to 2 KiB
        return self.shared_memory(rows, width) <= room // self.blocks - 2048

    def launch(self, out: Tensor, operands: tuple[Any, ...], width: int, *rest: Any, **defines: int) -> None:
        """The kernel takes `operands` before its sizes, and the `rest` after them."""
        outputs = out.shape[-1]
        gpu = current_gpu()
        rows = out.numel() // outputs
        # Blocks start wherever the last kernel leaves room. If one more fitted, some multiprocessors would get none.
        crowding_out = gpu.shared_memory // (self.blocks + 1) + 1024
        kernel("fused_linear", WARPS=self.warps, STAGES=self.stages, **defines).launch(
            (min(ceil_div(outputs, TILE), self.blocks * gpu.multiprocessors),),
            self.threads,
            *(out, *operands, rows, outputs, _pitch(width), *rest),
            shared=max(self.shared_memory(rows, width), crowding_out),
        )


LAYOUTS = Layout(2, 8, 8), Layout(1, 16, 6)  # the first that has room for x
_SMALL_LAYOUTS = Layout(2, 8, 3), Layout(1, 8, 6)  # These are for the cards that have 99 KB of shared memory.


@op()
def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    gated: bool,
    residual: Tensor | None,
    inner_weight: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    center: bool,
) -> tuple[Tensor, Tensor]:
    """add_norm, linear, then the activation, which is gated_activation if `gated`.

    Returns the result and add_norm's total. Without a residual the total is empty.
    """
    x, total = Norms(residual, inner_weight, norm_weight, norm_bias, eps, center).reference(x)
    x = activate(F.linear(x, weight, bias), activation, gated)
    return x, x.new_empty(0) if residual is None else total


@fake(fused_linear)
def _empty_results(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gated: bool, residual: Tensor | None, *rest: object
) -> tuple[Tensor, Tensor]:
    return x.new_empty((*x.shape[:-1], len(weight) // (1 + gated))), x.new_empty(0 if residual is None else x.shape)


@cuda(fused_linear)
def _(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gated: bool, *norm_args: Any
) -> tuple[Tensor, Tensor]:
    norms = Norms(*norm_args)
    width = x.shape[-1]
    if reason := (norms.obstacle(x) if norms.present else obstacle(x, width)) or _obstacle(x, weight, bias, gated):
        return torch_path(fused_linear, reason)(x, weight, bias, activation, gated, *norm_args)

    # Choosing by the next power of two means that warming up on those has compiled all there is.
    rows = x.numel() // width
    bucket = next_power_of_two(rows)
    layout = _layout(bucket, width) if 0 < rows <= MAX_ROWS else None
    if layout and bucket <= MAX_NORM_ROWS:
        return _launch(layout, x, weight, bias, activation, gated, norms)
    x, total = norms.launch(x) if norms.present else (x, x)
    tiling = tiling_for(rows, weight, gated)
    if layout and (rows <= FEW_ROWS or not tiling):
        x, _ = _launch(layout, x, weight, bias, activation, gated, NO_NORMS)
    elif tiling:
        out, _ = _empty_results(x, weight, bias, activation, gated, None)
        tiling.launch(out, as_rows(x), weight, bias, activation)
        x = out
    else:
        x = activate(F.linear(x, weight, bias), activation, gated, cuda_paths)
    return x, x.new_empty(0) if norms.residual is None else total


def _obstacle(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> str | None:
    fits = weight.shape[1:] == x.shape[-1:] and weight.dtype == x.dtype and len(weight) % (1 + gated) == 0
    if not fits or (bias is not None and (bias.shape, bias.dtype) != (weight.shape[:1], x.dtype)):
        return "the weights' shapes or dtypes do not fit the input"
    dense = weight.is_contiguous() and weight.storage_offset() % VECTOR == 0 and (bias is None or bias.is_contiguous())
    return None if dense else "the weights are not contiguous and aligned"


def _pitch(width: int) -> int:
    """Of x in shared memory. One vector more puts neighbouring rows in different banks."""
    return ceil_div(width, PIECE) * PIECE + VECTOR


def _layout(rows: int, width: int) -> Layout | None:
    layouts = LAYOUTS if current_gpu().shared_memory > 100 * 1024 else _SMALL_LAYOUTS
    return next((layout for layout in layouts if layout.fits(rows, width)), None)


def _launch(
    layout: Layout, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gated: bool, norms: Norms
) -> tuple[Tensor, Tensor]:
    out, total = _empty_results(x, weight, bias, activation, gated, norms.residual)
    defines = norms.defines(x, layout.threads) | ({} if norms.present else {"VECTORS": 1})  # one variant for all widths
    operands = norms.arguments(x, total), weight, bias
    layout.launch(out, operands, x.shape[-1], ACTIVATION_NUMBERS[activation], gated, PROLOGUE=norms.present, **defines)
    return out, total
