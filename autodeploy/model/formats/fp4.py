"""NVFP4 and MXFP4. Both store two e2m1 codes in a byte, the first in the low bits, and a byte of scale for a group."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from autodeploy.custom_ops.quantized.scheme import Parts, Scheme
from autodeploy.model.formats.fp8 import SCALE_KEYS
from autodeploy.model.formats.weight_format import FLOATS, Tensors, WeightFormat

_NVFP4_GROUP = 16
_MXFP4_GROUP = 32


@dataclass(frozen=True)
class Nvfp4(WeightFormat):
    """As compressed-tensors writes it: the groups' scales are divided by one for the whole matrix."""

    @property
    def name(self) -> str:
        return "NVFP4"

    def required(self) -> dict[str, str]:
        return {"codes": "{weight}_packed", "scales": "{weight}_scale", "global": "{weight}_global_scale"}

    def optional(self) -> dict[str, str]:
        return {"input scale": "{module}.input_global_scale"}

    def scheme(self, outputs: int, inputs: int) -> Scheme:
        return Scheme("e2m1", inputs, min(_NVFP4_GROUP, inputs), row_scale=True, scale_dtype="float8_e4m3fn")

    def unpack(self, tensors: Tensors) -> tuple[Parts, Scheme]:
        codes = tensors.matrix("codes", [torch.uint8], axes=[2])
        outputs = len(codes)
        scheme = self.scheme(outputs, 2 * codes.shape[1])
        scales = tensors.scales("scales", [torch.float8_e4m3fn, *FLOATS], (outputs, scheme.groups))
        factor = self._factor(tensors.scales("global", FLOATS, (1,), ()))
        if not factor.isfinite().all():
            raise tensors.fault("global", "is zero")
        return Parts(codes, scales, row_scales=factor.expand(outputs, 1)), scheme

    def _factor(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.reciprocal()


@dataclass(frozen=True)
class ModelOptNvfp4(Nvfp4):
    """The codes have the weight's own key, and the scale for the whole matrix multiplies."""

    def required(self) -> dict[str, str]:
        return {"codes": "{weight}", "scales": "{weight}_scale", "global": "{weight}_scale_2"}

    def optional(self) -> dict[str, str]:
        return {"input scale": "{module}.input_scale"}

    def _factor(self, stored: torch.Tensor) -> torch.Tensor:
        return stored


@dataclass(frozen=True)
class Mxfp4(WeightFormat):
    """As compressed-tensors writes it. The scales are powers of two."""

    scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = torch.uint8, torch.float8_e8m0fnu

    @property
    def name(self) -> str:
        return "MXFP4"

    def required(self) -> dict[str, str]:
        return {"codes": "{weight}_packed", "scales": "{weight}_scale"}

    def scheme(self, outputs: int, inputs: int) -> Scheme:
        return Scheme("e2m1", inputs, min(_MXFP4_GROUP, inputs), scale_dtype="float8_e8m0fnu")

    def unpack(self, tensors: Tensors) -> tuple[Parts, Scheme]:
        codes = self._codes(tensors)
        scheme = self.scheme(codes.shape[-2], 2 * codes.shape[-1])
        scales = tensors.scales("scales", self.scale_dtypes, (*codes.shape[:-1], scheme.groups))
        return Parts(codes, scales), scheme

    def _codes(self, tensors: Tensors) -> torch.Tensor:
        return tensors.matrix("codes", [torch.uint8, torch.int8]).view(torch.uint8)


@dataclass(frozen=True)
class Mxfp4BesideFp8(Mxfp4):
    """As an FP8 checkpoint with `expert_dtype: fp4` has its experts, under the keys of FP8."""

    scale_dtypes = *Mxfp4.scale_dtypes, torch.float32

    def required(self) -> dict[str, str]:
        return {"codes": "{weight}", "scales": SCALE_KEYS}


@dataclass(frozen=True)
class Mxfp4Blocks(Mxfp4):
    """As gpt-oss has its experts: [experts, outputs, groups, the 16 bytes of a group]."""

    outputs_first: ClassVar[bool] = True

    def required(self) -> dict[str, str]:
        return {"codes": "{weight}_blocks", "scales": "{weight}_scales"}

    def _codes(self, tensors: Tensors) -> torch.Tensor:
        return tensors.matrix("codes", [torch.uint8], axes=[4]).flatten(2)
