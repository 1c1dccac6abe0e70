"""FP8: e4m3 codes under the weight's own key, and beside them a scale for all of it, each row or each block."""

import math
from dataclasses import dataclass

import torch

from autodeploy.custom_ops.launch.vectors import ceil_div
from autodeploy.custom_ops.quantized.scheme import SHARING_ROWS, Parts, Scheme
from autodeploy.model.formats.weight_format import FLOATS, Tensors, WeightFormat

# Despite its name, the first multiplies the codes as the others do.
SCALE_KEYS = "{weight}_scale_inv|{weight}_scale|{module}.scale|{module}.qscale_weight"


@dataclass(frozen=True)
class Fp8(WeightFormat):
    block: tuple[int, int] | None = None  # So many rows and columns share a scale.

    @property
    def name(self) -> str:
        return f"FP8 in blocks of {self.block[0]} x {self.block[1]}" if self.block else "FP8"

    def required(self) -> dict[str, str]:
        return {"codes": "{weight}", "scales": SCALE_KEYS}

    def optional(self) -> dict[str, str]:
        return {
            "zeros": "{weight}_zero_point",
            "input scale": "{module}.input_scale|{module}.activation_scale|{module}.qscale_act",
            "experts' input scale": "{weight}_activation_scale",
            "input zero": "{module}.input_zero_point",
            "input bound": "{module}.input_scale_ub",
        }

    def scheme(self, outputs: int, inputs: int) -> Scheme:
        height, width = self.block or (1, inputs)
        return Scheme("e4m3", inputs, min(width, inputs), rows=math.gcd(height, outputs, SHARING_ROWS))

    def unpack(self, tensors: Tensors) -> tuple[Parts, Scheme]:
        codes = tensors.matrix("codes", [torch.float8_e4m3fn])
        *experts, outputs, inputs = codes.shape
        scheme = self.scheme(outputs, inputs)
        height = self.block[0] if self.block else 1
        rows = ceil_div(outputs, height)
        shapes = [
            (*experts, rows, scheme.groups),
            (*experts, rows, 1, scheme.groups, 1),  # ModelOpt keeps an axis for each side of a block.
            *([(*experts, rows)] if scheme.groups == 1 else []),
            *((*leading, *ones) for leading in (experts, ()) for ones in ((), (1,), (1, 1))),
        ]
        scales = tensors.scales("scales", [*FLOATS, torch.float8_e8m0fnu, torch.uint8], *shapes)
        if "zeros" in tensors and tensors.load(tensors.keys["zeros"]).float().any():
            raise tensors.fault("zeros", "is not zero, but FP8 is symmetric")

        if scales.numel() == math.prod(shapes[0]):
            scales = scales.reshape(shapes[0]).repeat_interleave(height, -2)[..., :outputs, :]
        else:
            scales = scales.reshape(*(experts if scales.numel() > 1 else ()), 1, 1)
        return Parts(codes.view(torch.uint8), scales.expand(*experts, outputs, scheme.groups)), scheme
