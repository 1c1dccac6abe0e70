"""Lay a packed matrix out for the kernels that widen it in registers. slab.cuh describes the layout, and reads it.

`slabs` is [..., strips of 16 rows, slabs of 128 columns, one slab]. Its dtype says what the scales in it are.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.launch.library import fake, op
from autodeploy.custom_ops.launch.vectors import VECTOR, ceil_div
from autodeploy.custom_ops.quantized.scheme import Parts, Scheme, reinterpret, row_chunks

SLAB_ROWS = 16
SLAB_COLUMNS = 128

_SMALLEST_GROUP = 8  # A register holds two of eight neighbouring columns.
_CODE_NUMBERS = {"int4": 0, "int8": 1, "e2m1": 2, "e4m3": 3}
_SMALLEST_SCALE = 2.0**-126
_FLOAT32_EXPONENT = 0x7F800000
_SHRINKING = 128
_CHUNK_BYTES = 1 << 24


class _ScaleType(NamedTuple):
    dtype: torch.dtype
    tag: torch.dtype  # This is the dtype of the slabs that hold such scales.


# These are numbered as in slab.cuh.
_SCALE_TYPES = (
    _ScaleType(torch.float8_e8m0fnu, torch.uint8),
    _ScaleType(torch.float8_e4m3fn, torch.int8),
    _ScaleType(torch.bfloat16, torch.bfloat16),
    _ScaleType(torch.float16, torch.float16),
    _ScaleType(torch.float32, torch.float32),
)
_SCALE_NUMBERS = {kind.tag: number for number, kind in enumerate(_SCALE_TYPES)}

# Where the axes of a strip's codes go. Both kinds end as [strip, slab, vector, row, thread of the row, 16 bytes].
# 4 bits, from [strip, row, slab, vector, step, half of the step, thread, column]. A byte holds both halves' rows.
_NIBBLE_AXES = (8, -1, 2, 4, 2, 4, 2), (0, 2, 3, 1, 6, 4, 7, 5)
# 8 bits, from [strip, half of the rows, row, slab, vector, step, half of the step, thread, column].
_BYTE_AXES = (2, 8, -1, 4, 2, 2, 4, 2), (0, 3, 4, 2, 7, 5, 6, 8, 1)
# Where the four bits of each of four e2m1 codes go among 16, so that widening takes fewer instructions.
_E2M1_PLACES = 6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 13, 10, 11, 14


@dataclass(frozen=True)
class SlabLayout:
    """How a matrix of some scheme lies in slabs.

    A `gated` matrix is the gate's rows and then as many of the up projection. A strip then has eight rows of the gate
    above the same eight of the other, so that one thread has both sums.
    """

    scheme: Scheme
    outputs: int  # This counts the matrix's rows, and so both halves of a gated one.
    gated: bool

    @property
    def strips(self) -> int:
        return ceil_div(self.outputs, SLAB_ROWS)

    @property
    def slabs(self) -> int:
        """The number in a strip."""
        return ceil_div(self.scheme.columns, SLAB_COLUMNS)

    @property
    def group(self) -> int:
        return SLAB_COLUMNS if self.scheme.groups == 1 else math.gcd(self.scheme.group, SLAB_COLUMNS)

    @property
    def has_scales(self) -> bool:
        """A scale for a whole row is not in the slabs: it multiplies the row's sums."""
        return self.scheme.groups > 1

    @property
    def has_small_scales(self) -> bool:
        """MXFP4's scales are divided by the largest of their row, which saves a multiplication for every pair."""
        return self.has_scales and (self.scheme.code, self.scheme.scale_dtype) == ("e2m1", "float8_e8m0fnu")

    @property
    def has_row_scales(self) -> bool:
        return self.scheme.row_scale or not self.has_scales or self.has_small_scales

    def shrinks_scales(self, slabs: Tensor) -> bool:
        """NVFP4's scales count for 1 / 128 of their value, which saves the same multiplication. Row scales make up."""
        return self.has_scales and self.scheme.row_scale and (self.scheme.code, slabs.dtype) == ("e2m1", torch.int8)

    def parts(self, rows: Tensor) -> Parts:
        """Those of some packed rows, with the scales that the slabs and the row scales hold."""
        parts = Parts.of(rows, self.scheme)
        if not self.has_small_scales:
            return parts
        # Dividing by a power of two is exact, but for weights that vanish beside the row's largest.
        largest = parts.scales.amax(-1, keepdim=True).clamp(min=_SMALLEST_SCALE)
        divisor = (largest.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32)
        small = (parts.scales / divisor).clamp(min=_SMALLEST_SCALE)
        row_scales = divisor if parts.row_scales is None else divisor * parts.row_scales
        return parts._replace(scales=small, row_scales=row_scales)

    def obstacle(self) -> str | None:
        if self.group < _SMALLEST_GROUP:
            return f"groups of {self.scheme.group} weights are not a multiple of {_SMALLEST_GROUP}"
        if self.scheme.columns % VECTOR:
            return f"{self.scheme.columns} inputs are not a multiple of {VECTOR}"
        return None

    def field_bytes(self, scale_bytes: int) -> list[int]:
        """The sizes of a slab's codes, scales and zero points."""
        count = SLAB_ROWS * SLAB_COLUMNS // self.group
        codes = SLAB_ROWS * SLAB_COLUMNS * self.scheme.bits // 8
        return [codes, self.has_scales * count * scale_bytes, self.scheme.zeros * count]

    def defines(self, slabs: Tensor, dtype: torch.dtype) -> dict[str, int]:
        """The settings of slab.cuh."""
        return {
            "BF16": dtype == torch.bfloat16,
            "CODE": _CODE_NUMBERS[self.scheme.code],
            "GROUP": self.group,
            "SCALE": _SCALE_NUMBERS[slabs.dtype] if self.has_scales else -1,
            "ZEROS": self.scheme.zeros,
            "ROW_SCALES": self.has_row_scales,
            "SMALL_SCALES": self.has_small_scales and slabs.dtype == _SCALE_TYPES[0].tag,
            "SHRUNK_SCALES": self.shrinks_scales(slabs),
        }

    def row_order(self, device: torch.device) -> Tensor:
        """The matrix's row in each place of the strips. The padding repeats a row."""
        places = torch.arange(self.strips * SLAB_ROWS, device=device)
        if not self.gated:
            return places.clamp(max=self.outputs - 1)
        half = self.outputs // 2
        within_half = (places // 16 * 8 + places % 8).clamp(max=half - 1)
        return within_half + places // 8 % 2 * half

    def widen(self, slabs: Tensor, row_scales: Tensor, dtype: torch.dtype) -> Tensor:
        """The matrix again, in torch: [..., outputs, columns]."""
        strips = slabs.flatten(0, -3).view(torch.uint8)
        codes, scales, zeros = strips.split(self.field_bytes(slabs.itemsize), -1)
        scheme = replace(self.scheme, columns=self.slabs * SLAB_COLUMNS, group=self.group)
        if self.has_scales:
            scales = _from_threads(reinterpret(scales, _SCALE_TYPES[_SCALE_NUMBERS[slabs.dtype]].dtype).float())
            scales = scales / _SHRINKING if self.shrinks_scales(slabs) else scales
        else:
            scales = torch.ones(1, scheme.groups, device=slabs.device)
        if scheme.code == "e2m1":
            codes = _move_bits(codes, tuple(map(_E2M1_PLACES.index, range(16))))
        parts = Parts(_from_fragments(codes, scheme.bits), scales, _from_threads(zeros) if scheme.zeros else None)
        in_strips = parts.values(scheme).view(*slabs.shape[:-3], -1, scheme.columns)

        rows = torch.arange(self.outputs, device=slabs.device)
        if self.gated:
            within_half = rows % (self.outputs // 2)
            rows = within_half // 8 * 16 + within_half % 8 + rows // (self.outputs // 2) * 8
        weight = in_strips[..., rows, : self.scheme.columns]
        return (weight * row_scales[..., None] if self.has_row_scales else weight).to(dtype)


@op()
def arrange(packed: Tensor, scheme: str, gated: bool) -> tuple[Tensor, Tensor]:
    """The slabs, and the row scales [..., outputs], which are empty where the layout has none."""
    layout = SlabLayout(Scheme.parse(scheme), packed.shape[-2], gated)
    kind = _exact_scale_type(packed, layout)
    slabs, row_scales = _empty_slabs(packed, layout, kind)

    rows = packed.flatten(0, -2)
    first_rows = torch.arange(0, len(rows), layout.outputs, device=packed.device)
    order = (first_rows[:, None] + layout.row_order(packed.device)).view(-1, SLAB_ROWS)
    at_once = ceil_div(_CHUNK_BYTES, SLAB_ROWS * rows.shape[1])
    strips = slabs.flatten(0, -3).view(torch.uint8)
    for chosen, result in zip(order.split(at_once), strips.split(at_once), strict=True):
        result.copy_(_strips(layout.parts(rows[chosen.flatten()]), layout, kind))

    if layout.has_row_scales:
        row_scales.fill_(_SHRINKING if layout.shrinks_scales(slabs) else 1)
        for chunk, result in row_chunks(packed, row_scales[..., None]):
            parts = layout.parts(chunk)
            if not layout.has_scales:
                result.mul_(parts.scales)
            if parts.row_scales is not None:
                result.mul_(parts.row_scales)
    return slabs, row_scales


@fake(arrange)
def _(packed: Tensor, scheme: str, gated: bool) -> tuple[Tensor, Tensor]:
    layout = SlabLayout(Scheme.parse(scheme), packed.shape[-2], gated)
    return _empty_slabs(packed, layout, _expected_scale_type(layout.scheme))


def _empty_slabs(packed: Tensor, layout: SlabLayout, kind: _ScaleType) -> tuple[Tensor, Tensor]:
    size = sum(layout.field_bytes(kind.tag.itemsize)) // kind.tag.itemsize
    slabs = packed.new_empty((*packed.shape[:-2], layout.strips, layout.slabs, size), dtype=kind.tag)
    return slabs, packed.new_empty(packed.shape[:-1] if layout.has_row_scales else 0, dtype=torch.float32)


def _expected_scale_type(scheme: Scheme) -> _ScaleType:
    return next(kind for kind in _SCALE_TYPES if kind.dtype == getattr(torch, scheme.scale_dtype))


def _exact_scale_type(packed: Tensor, layout: SlabLayout) -> _ScaleType:
    """Configs do not always name the dtype that their scales are stored in, so their values decide."""

    def is_exact(kind: _ScaleType) -> bool:
        chunks = (layout.parts(rows).scales for [rows] in row_chunks(packed))
        # The kernels take a byte of scale to have no sign.
        stored = ((scales, scales.abs() if kind.tag.itemsize == 1 else scales) for scales in chunks)
        return bool(torch.stack([(held.to(kind.dtype).float() == scales).all() for scales, held in stored]).all())

    expected = _expected_scale_type(layout.scheme)
    return next(filter(is_exact, (expected, *_SCALE_TYPES)), _SCALE_TYPES[-1]) if layout.has_scales else expected


def _strips(parts: Parts, layout: SlabLayout, kind: _ScaleType) -> Tensor:
    """The bytes of the slabs of rows that are in the strips' order."""
    scheme = layout.scheme
    width = layout.slabs * SLAB_COLUMNS
    first_columns = torch.arange(0, width, layout.group, device=parts.codes.device)
    groups = (first_columns // scheme.group).clamp(max=scheme.groups - 1)
    codes = F.pad(parts.codes, (0, width * scheme.bits // 8 - parts.codes.shape[1]))
    fragments = _to_fragments(codes, scheme.bits)
    fields = [_move_bits(fragments, _E2M1_PLACES) if scheme.code == "e2m1" else fragments]
    if layout.has_scales:
        scales = parts.scales[:, groups] + 0.0  # This turns a negative zero into a positive one.
        fields.append(reinterpret(_to_threads(scales, layout.slabs).to(kind.dtype), torch.uint8))
    if parts.zeros is not None:
        fields.append(_to_threads(parts.zeros[:, groups], layout.slabs))
    return torch.cat(fields, -1)


def _move_bits(data: Tensor, places: tuple[int, ...]) -> Tensor:
    """In every two bytes, bit i goes to places[i]."""
    return _moved_bits(places, data.device)[reinterpret(data, torch.uint16).int()].view(torch.uint8)


@cache
def _moved_bits(places: tuple[int, ...], device: torch.device) -> Tensor:
    """The result of `_move_bits` for every 16 bits."""
    values = torch.arange(1 << 16, device=device)
    return torch.stack([(values >> bit & 1) << place for bit, place in enumerate(places)]).sum(0).to(torch.int16)


def _swap_nibbles(first: Tensor, second: Tensor) -> list[Tensor]:
    """The low nibbles of both, and the high nibbles of both. Doing this twice changes nothing."""
    return [first & 0x0F | second << 4, first >> 4 | second & 0xF0]


def _to_fragments(codes: Tensor, bits: int) -> Tensor:
    strips = len(codes) // SLAB_ROWS
    shape, order = _NIBBLE_AXES if bits == 4 else _BYTE_AXES
    if bits == 4:
        codes = torch.stack(_swap_nibbles(*codes.view(strips, 2, -1).unbind(1)), -1)
    return codes.view(strips, *shape).permute(order).flatten(2)


def _from_fragments(fragments: Tensor, bits: int) -> Tensor:
    strips = len(fragments)
    shape, order = _NIBBLE_AXES if bits == 4 else _BYTE_AXES
    permuted = fragments.reshape([(strips, *shape)[axis] for axis in order])
    codes = permuted.movedim(tuple(range(len(order))), order)
    if bits == 4:
        codes = torch.stack(_swap_nibbles(*codes.unbind(-1)), 1)
    return codes.reshape(strips * SLAB_ROWS, -1)


def _to_threads(by_group: Tensor, slabs: int) -> Tensor:
    """From [rows, groups] to [strips, slabs, ...], where a thread's values for its two rows lie together."""
    return by_group.view(len(by_group) // SLAB_ROWS, 2, 8, slabs, -1).permute(0, 3, 2, 4, 1).flatten(2)


def _from_threads(values: Tensor) -> Tensor:
    strips, slabs, _ = values.shape
    return values.reshape(strips, slabs, 8, -1, 2).permute(0, 4, 2, 1, 3).reshape(strips * SLAB_ROWS, -1)
