"""Integer weights of 4 or 8 bits, as compressed-tensors, GPTQ and AWQ pack them into 32-bit words."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.vectors import ceil_div
from autodeploy.custom_ops.quantized.scheme import Code, Parts, Scheme, join_nibbles, reinterpret, split_nibbles
from autodeploy.model.formats.weight_format import FLOATS, Tensors, WeightFormat

_WORDS = [torch.int32]
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # These hold a word's eight outputs, in order.


@dataclass(frozen=True)
class _Integers(WeightFormat):
    bits: int
    group: int | None  # None means a scale for each row.
    symmetric: bool
    scale_dtype: str = "float16"

    library: ClassVar[str]

    @property
    def name(self) -> str:
        grouping = f"in groups of {self.group}" if self.group else "by channel"
        return f"{'symmetric' if self.symmetric else 'asymmetric'} {self.library} int{self.bits} {grouping}"

    def scheme(self, outputs: int, inputs: int) -> Scheme:
        code: Code = "int4" if self.bits == 4 else "int8"
        group = min(self.group or inputs, inputs)
        return Scheme(code, inputs, group, zeros=not self.symmetric, scale_dtype=self.scale_dtype)

    def _words(self, count: int) -> int:
        return ceil_div(count * self.bits, 32)

    def _split(self, words: Tensor) -> Tensor:
        """A byte for each code along the last axis, from each word's low bits up."""
        packed = reinterpret(words, torch.uint8)
        return split_nibbles(packed) if self.bits == 4 else packed

    def _kept_zeros(self, tensors: Tensors, zeros: Tensor) -> Tensor | None:
        if not self.symmetric:
            return zeros
        if (zeros != 2 ** (self.bits - 1)).any():
            raise tensors.fault("zeros", "is off the middle, but the config says that the weights are symmetric")
        return None

    def _check_order(self, tensors: Tensors, scheme: Scheme) -> None:
        if "order" not in tensors:
            return
        order = tensors.get("order", [torch.int32, torch.int64], (scheme.columns,))
        # compressed-tensors leaves -1 where there is no order.
        in_order = order == torch.arange(scheme.columns, device=order.device) // scheme.group
        if not in_order.all() and not (order == -1).all():
            raise tensors.fault("order", "puts the columns in another order (activation order by group)")


@dataclass(frozen=True)
class PackQuantized(_Integers):
    """Codes are packed along the inputs, and zero points along the outputs."""

    library: ClassVar[str] = "compressed-tensors"

    def required(self) -> dict[str, str]:
        zeros = {} if self.symmetric else {"zeros": "{weight}_zero_point"}
        return {"codes": "{weight}_packed", "scales": "{weight}_scale", "shape": "{weight}_shape", **zeros}

    def optional(self) -> dict[str, str]:
        return {"zeros": "{weight}_zero_point", "order": "{weight}_g_idx"}

    def unpack(self, tensors: Tensors) -> tuple[Parts, Scheme]:
        *experts, outputs, inputs = tensors.get("shape", [torch.int64, torch.int32], (2,), (3,)).tolist()
        scheme = self.scheme(outputs, inputs)
        words = tensors.get("codes", _WORDS, (*experts, outputs, self._words(inputs)))
        scales = tensors.scales("scales", FLOATS, (*experts, outputs, scheme.groups))
        self._check_order(tensors, scheme)
        codes = words.view(torch.uint8)[..., : scheme.field_bytes[0]]
        return Parts(codes, scales, self._zeros(tensors, scales.shape)), scheme

    def _zeros(self, tensors: Tensors, shape: torch.Size) -> Tensor | None:
        if "zeros" not in tensors:
            return None
        *experts, outputs, groups = shape
        if tensors.load(tensors.keys["zeros"]).dtype == torch.int8:  # Early versions did not pack them.
            signed = tensors.get("zeros", [torch.int8], shape)
            return self._kept_zeros(tensors, (signed.short() + 2 ** (self.bits - 1)).byte())
        words = tensors.get("zeros", _WORDS, (*experts, self._words(outputs), groups))
        return self._kept_zeros(tensors, self._split(words.mT).mT[..., :outputs, :])


@dataclass(frozen=True)
class Gptq(_Integers):
    """The matrices are transposed. Codes are packed along the inputs, and zero points along the outputs."""

    zeros_less_one: bool = True  # So it is in every version of the format but gptq_v2.

    library: ClassVar[str] = "GPTQ"
    outputs_first: ClassVar[bool] = True

    def required(self) -> dict[str, str]:
        return {"codes": "{module}.qweight", "scales": "{module}.scales", "zeros": "{module}.qzeros"}

    def optional(self) -> dict[str, str]:
        return {"order": "{module}.g_idx"}

    def unpack(self, tensors: Tensors) -> tuple[Parts, Scheme]:
        words = tensors.matrix("codes", _WORDS, axes=[2])
        outputs = words.shape[1]
        scheme = self.scheme(outputs, len(words) * 32 // self.bits)
        scales = tensors.scales("scales", FLOATS, (scheme.groups, outputs))
        zeros = tensors.get("zeros", _WORDS, (scheme.groups, self._words(outputs)))
        if self.zeros_less_one:
            # Writers subtract from whole words, so a zero point of 0 borrows from its neighbour. This carries back.
            zeros = zeros + (0x11111111 if self.bits == 4 else 0x01010101)
        self._check_order(tensors, scheme)
        kept = self._kept_zeros(tensors, self._split(zeros).T[:outputs])
        return Parts(reinterpret(words.T, torch.uint8), scales.T, kept), scheme


@dataclass(frozen=True)
class Awq(_Integers):
    """The matrices are transposed. Both codes and zero points are packed along the outputs, in a shuffled order."""

    library: ClassVar[str] = "AWQ"
    outputs_first: ClassVar[bool] = True

    def required(self) -> dict[str, str]:
        return {"codes": "{module}.qweight", "scales": "{module}.scales", "zeros": "{module}.qzeros"}

    def unpack(self, tensors: Tensors) -> tuple[Parts, Scheme]:
        words = tensors.matrix("codes", _WORDS, axes=[2])
        inputs, width = words.shape
        scheme = self.scheme(8 * width, inputs)
        scales = tensors.scales("scales", FLOATS, (scheme.groups, 8 * width))
        zeros = tensors.get("zeros", _WORDS, (scheme.groups, width))
        codes = join_nibbles(self._by_output(words))
        return Parts(codes, scales.T, self._kept_zeros(tensors, self._by_output(zeros))), scheme

    def _by_output(self, words: Tensor) -> Tensor:
        return self._split(words).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T
