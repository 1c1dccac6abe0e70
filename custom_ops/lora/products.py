"""The two halves of y + x @ A.T @ B.T, with each row's own A and B. The matmul that gives y runs between them.

That matmul may have merged several layers, such as Q, K and V. Each has an A of its own, and its own columns of B.

| Operand | Shape | |
|---|---|---|
| a | [slots, layers, max_rank, inputs] | |
| b | [slots, max_rank / GROUP, outputs, GROUP] | A low rank is thus one dense run |
| affine | [slots, 2, outputs] | A scale and an offset in float32, for DoRA and biases |
| usages | [slots, layers, 2] | How many groups of ranks count, and whether `affine` does. The rest may hold anything |
| assignment | See tiles.py | |
"""

import ctypes
from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import aligned, as_rows, ceil_div, obstacle
from autodeploy.custom_ops.linear.activation import ACTIVATION_NUMBERS, activate
from autodeploy.custom_ops.lora.tiles import BASE, most_tiles, slots_of_rows

GROUP = 16  # Ranks are padded to a multiple of this.
MAX_LAYERS = 8
SHRINK = {"WARPS": 8, "STEPS": 4}
EXPAND_THREADS = 256  # A block of lora_expand.cu has as many columns.


class _Layers(ctypes.Structure):
    """`Layers` of lora_expand.cu."""

    _fields_ = (("count", ctypes.c_int), ("starts", ctypes.c_int * (MAX_LAYERS + 1)))


@op()
def lora_shrink(x: Tensor, a: Tensor, usages: Tensor, assignment: Tensor, repeats: int) -> Tensor:
    """x @ A.T in float32, as [rows, stretches, layers, max_rank], of which only the sum over the stretches counts.

    Each row of `x` stands for `repeats` rows in turn, as a token does for the experts that it has chosen.
    """
    sums = _empty_sums(x, a, usages, assignment, repeats).zero_()
    x = x.reshape(-1, x.shape[-1]).repeat_interleave(repeats, 0)
    slots = slots_of_rows(assignment, len(x))
    if not x.is_cpu:  # A CUDA graph cannot read the slots, so every slot sees every row.
        for slot in range(len(a)):
            own = F.linear(x, a[slot].flatten(0, 1)).view_as(sums[:, 0])
            sums[:, 0] = own.where((slots == slot)[:, None, None], sums[:, 0])
        return sums
    for slot in set(slots.tolist()) - {BASE}:
        if rank := GROUP * int(usages[slot, :, 0].max()):
            rows = slots == slot
            sums[rows, 0, :, :rank] = (x[rows] @ a[slot, :, :rank].mT).transpose(0, 1).float()
    return sums


@fake(lora_shrink)
def _empty_sums(x: Tensor, a: Tensor, usages: Tensor, assignment: Tensor, repeats: int) -> Tensor:
    _, layers, max_rank, width = a.shape
    stretches = ceil_div(width, 32 * SHRINK["WARPS"] * SHRINK["STEPS"])
    return x.new_empty((x.numel() // width * repeats, stretches, layers, max_rank), dtype=torch.float32)


@cuda(lora_shrink)
def _(x: Tensor, a: Tensor, usages: Tensor, assignment: Tensor, repeats: int) -> Tensor:
    if reason := obstacle(x, x.shape[-1]):
        return torch_path(lora_shrink, reason)(x, a, usages, assignment, repeats)
    sums = _empty_sums(x, a, usages, assignment, repeats)
    rows, stretches, layers, max_rank = sums.shape
    x = as_rows(x)
    kernel("lora_shrink", BF16=x.dtype == torch.bfloat16, BY_ROW=assignment.ndim == 1, **SHRINK).launch(
        (_tile_count(assignment, rows, len(a)), stretches, layers),
        32 * SHRINK["WARPS"],
        *(sums, x, a, usages, assignment, rows, x.shape[1], x.stride(0), max_rank, repeats),
    )
    return sums


@op()
def lora_lookup(ids: Tensor, a: Tensor, slots: Tensor) -> Tensor:
    """`lora_shrink` for an embedding, whose input is one-hot. The base model's rows get the last slot's, unread."""
    return a[slots, :, :, ids.flatten()].float().unsqueeze(1)


@op()
def lora_expand(
    y: Tensor,
    sums: Tensor,
    b: Tensor,
    affine: Tensor | None,
    usages: Tensor,
    assignment: Tensor,
    widths: Sequence[int],
    activation: str,
    gated: bool,
) -> Tensor:
    """activation((y + shrunk @ B.T) * scale + offset). `widths` are those of the merged layers."""
    result = y.reshape(-1, y.shape[-1]).to(torch.float32, copy=True)
    slots = slots_of_rows(assignment, len(result))
    shrunk = sums.sum(1).to(y.dtype).float()
    groups = torch.arange(b.shape[1], device=y.device)
    for slot in set(slots.tolist()) - {BASE} if y.is_cpu else range(len(b)):
        rows = (slots == slot)[:, None]
        for layer, (end, width) in enumerate(zip(accumulate(widths), widths, strict=True)):
            columns = slice(end - width, end)
            used, rescales = usages[slot, layer]
            if y.is_cpu and not used and not rescales:
                continue
            weights = b[slot, :, columns].where((groups < used)[:, None, None], 0).transpose(0, 1).flatten(1)
            own = shrunk[:, layer].where((groups < used).repeat_interleave(GROUP), 0)
            changed = result[:, columns] + F.linear(own, weights.float())
            if affine is not None:
                scale, offset = affine[slot, :, columns]
                changed = (changed * scale + offset).where(rescales != 0, changed)
            result[:, columns] = changed.where(rows, result[:, columns])
    return activate(result.view(y.shape), activation, gated).to(y.dtype)


@fake(lora_expand)
def _empty_result(y: Tensor, *rest: object) -> Tensor:
    gated = bool(rest[-1])
    return y.new_empty((*y.shape[:-1], y.shape[-1] // (1 + gated)))


@cuda(lora_expand)
def _(
    y: Tensor,
    sums: Tensor,
    b: Tensor,
    affine: Tensor | None,
    usages: Tensor,
    assignment: Tensor,
    widths: Sequence[int],
    activation: str,
    gated: bool,
) -> Tensor:
    arguments = y, sums, b, affine, usages, assignment, widths, activation, gated
    if reason := _expand_obstacle(y, widths, gated):
        return torch_path(lora_expand, reason)(*arguments)
    out = _empty_result(*arguments)
    rows, stretches, _, max_rank = sums.shape
    blocks = sum(ceil_div(width, EXPAND_THREADS) for width in (out.shape[-1:] if gated else widths))
    layers = _Layers(len(widths), tuple(accumulate(widths, initial=0)))
    defines = {"BF16": y.dtype == torch.bfloat16, "BY_ROW": assignment.ndim == 1, "GATED": gated}
    kernel("lora_expand", THREADS=EXPAND_THREADS, ACTIVATION=ACTIVATION_NUMBERS[activation], **defines).launch(
        (_tile_count(assignment, rows, len(b)), blocks),
        EXPAND_THREADS,
        *(out, aligned(y.contiguous()), sums.contiguous(), b, affine, usages, assignment, layers),
        *(rows, stretches, max_rank),
    )
    return out


def can_gate(widths: Sequence[int]) -> bool:
    """The kernel wants the gate and the up projection to be one layer, or one each."""
    return len(widths) == 1 or list(widths) == [widths[0]] * 2


def _expand_obstacle(y: Tensor, widths: Sequence[int], gated: bool) -> str | None:
    if len(widths) > MAX_LAYERS or (gated and not can_gate(widths)):
        return f"the kernel cannot take {len(widths)} layers that are merged so"
    sizes = [y.shape[-1] // 2] if gated else widths
    return next(filter(None, (obstacle(y, size) for size in sizes)), None)


def _tile_count(assignment: Tensor, rows: int, slots: int) -> int:
    return rows if assignment.ndim == 1 else min(len(assignment), most_tiles(rows, slots))
