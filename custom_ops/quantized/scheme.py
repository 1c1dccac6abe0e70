"""The one form into which every checkpoint's quantised matrices are repacked, with no value changed.

A packed matrix is a tensor of bytes [..., outputs, bytes of a row]. Each row holds its own codes, scales and zero
points. So whatever joins, cuts or reorders a matrix's rows does the same to its packed form, with torch's own ops.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.launch.library import fake, op
from autodeploy.custom_ops.launch.vectors import ceil_div
from autodeploy.custom_ops.take import Take

Code = Literal["int4", "int8", "e2m1", "e4m3"]

SHARING_ROWS = 8  # No kernel gains from knowing that more rows than these share their scales.

_E2M1_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # These are of a code's low three bits. The fourth is the sign.
_CHUNK_BYTES = 1 << 22  # Work on a matrix goes chunk by chunk, since its intermediates are far larger than it is.


@dataclass(frozen=True)
class Scheme:
    """A weight is (code - zero point) * scale * row scale. An op takes a scheme as its text."""

    code: Code
    columns: int
    group: int  # So many neighbouring columns share a scale. The last group may be short.
    zeros: bool = False  # Without stored zero points, that of an integer code is the middle of its range.
    row_scale: bool = False
    rows: int = 1  # So many neighbouring rows are known to have equal scales.
    scale_dtype: str = "float32"  # The checkpoint is expected to store its scales in this.

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    @cache
    def parse(text: str) -> "Scheme":
        return Scheme(**json.loads(text))

    @property
    def bits(self) -> int:
        return 4 if self.code in ("int4", "e2m1") else 8

    @property
    def groups(self) -> int:
        return ceil_div(self.columns, self.group)

    @property
    def field_bytes(self) -> list[int]:
        """The size of each of `Parts` in a packed row."""
        return [ceil_div(self.columns * self.bits, 8), 4 * self.groups, self.zeros * self.groups, self.row_scale * 4]

    @property
    def row_bytes(self) -> int:
        return sum(self.field_bytes)

    def with_rows_cut_at(self, *places: int) -> "Scheme":
        return replace(self, rows=math.gcd(self.rows, *places))

    def with_columns(self, part: Take) -> "Scheme":
        """That of some columns. A cut through a group leaves smaller groups, which repeat its scale."""
        columns = sum(map(len, part.runs))
        if self.groups == 1:
            return replace(self, columns=columns, group=columns)
        # Only the last run may end within a group.
        return replace(self, columns=columns, group=min(columns, math.gcd(self.group, *part.bounds[:-1])))


class Parts(NamedTuple):
    """The fields of a packed matrix, each with the axes [..., outputs] first."""

    codes: Tensor  # These are bytes. Of two 4-bit codes, the first is in the low bits.
    scales: Tensor  # There is one for each group.
    zeros: Tensor | None = None  # There is a byte for each group.
    row_scales: Tensor | None = None  # The last axis has one entry.

    def packed(self) -> Tensor:
        fields = [self.codes, _float_bytes(self.scales)]
        if self.zeros is not None:
            fields.append(self.zeros)
        if self.row_scales is not None:
            fields.append(_float_bytes(self.row_scales))
        return torch.cat(fields, -1)

    @staticmethod
    def of(packed: Tensor, scheme: Scheme) -> "Parts":
        codes, scales, zeros, row_scales = packed.split(scheme.field_bytes, -1)
        return Parts(
            codes,
            reinterpret(scales, torch.float32),
            zeros if scheme.zeros else None,
            reinterpret(row_scales, torch.float32) if scheme.row_scale else None,
        )

    def values(self, scheme: Scheme) -> Tensor:
        """The weights in float32."""

        def by_column(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(scheme.group, -1)[..., : scheme.columns]

        codes = split_nibbles(self.codes) if scheme.bits == 4 else self.codes
        codes = codes[..., : scheme.columns]
        if scheme.code == "e4m3":
            values = codes.view(torch.float8_e4m3fn).float()
        elif scheme.code == "e2m1":
            magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32, device=codes.device)
            values = torch.cat([magnitudes, -magnitudes])[codes.int()]
        elif self.zeros is None:
            values = codes.float() - 2 ** (scheme.bits - 1)
        else:
            values = codes.float() - by_column(self.zeros)
        scales = self.scales if self.row_scales is None else self.scales * self.row_scales
        return values * by_column(scales)


def reinterpret(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of the tensor's bytes as another dtype. A view would need them dense and aligned."""
    dense = tensor.new_empty(tensor.shape).copy_(tensor)
    return dense.view(dtype)


def _float_bytes(values: Tensor) -> Tensor:
    return reinterpret(values.float(), torch.uint8)


def split_nibbles(pairs: Tensor) -> Tensor:
    """A byte for each 4-bit code along the last axis."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def row_chunks(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of the same few rows of each matrix. All but the first must be contiguous."""
    rows = ceil_div(_CHUNK_BYTES, matrices[0].shape[-1])
    return zip(*(matrix.flatten(0, -2).split(rows) for matrix in matrices), strict=True)


@op()
def dequantize(packed: Tensor, scheme: str, dtype: torch.dtype) -> Tensor:
    """The matrix that `packed` stands for.

    It is a constant of the graph. So it is computed at load, unless a transform gives its layer the packed matrix.
    """
    parsed = Scheme.parse(scheme)
    weight = _empty_weight(packed, scheme, dtype)
    for rows, result in row_chunks(packed, weight):
        result.copy_(Parts.of(rows, parsed).values(parsed))
    return weight


@fake(dequantize)
def _empty_weight(packed: Tensor, scheme: str, dtype: torch.dtype) -> Tensor:
    return packed.new_empty((*packed.shape[:-1], Scheme.parse(scheme).columns), dtype=dtype)


@op()
def take_columns(packed: Tensor, scheme: str, bounds: Sequence[int]) -> Tensor:
    """Some stretches of a packed matrix's columns, packed by `Scheme.with_columns`."""
    part = Take(-1, bounds)
    whole = Scheme.parse(scheme)
    columns = part(torch.arange(whole.columns, device=packed.device))
    groups = columns[:: whole.with_columns(part).group] // whole.group
    taken = _empty_columns(packed, scheme, bounds)
    for rows, result in row_chunks(packed, taken):
        codes, scales, zeros, row_scales = Parts.of(rows, whole)
        codes = join_nibbles(part(split_nibbles(codes))) if whole.bits == 4 else part(codes)
        zeros = None if zeros is None else zeros[:, groups]
        result.copy_(Parts(codes, scales[:, groups], zeros, row_scales).packed())
    return taken


@fake(take_columns)
def _empty_columns(packed: Tensor, scheme: str, bounds: Sequence[int]) -> Tensor:
    return packed.new_empty((*packed.shape[:-1], Scheme.parse(scheme).with_columns(Take(-1, bounds)).row_bytes))
