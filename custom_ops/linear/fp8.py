"""Round to FP8 (e4m3), with one float32 scale for each row: a weight's output channel, or a token."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import VECTOR, ceil_div, obstacle
from autodeploy.custom_ops.linear.activation import ACTIVATION_NUMBERS, activate
from autodeploy.custom_ops.linear.fused_linear import NO_NORMS
from autodeploy.custom_ops.linear.norm import NormArguments, Norms

FP8 = torch.float8_e4m3fn
CAPABILITY = 89  # the first with FP8 instructions
MULTIPLE = 16  # of a matrix's sizes, for the tensor cores
MAX_WIDTH = 32768  # a row stays in registers

_LARGEST, _FLOOR = torch.finfo(FP8).max, 1e-20  # as in csrc/fp8.cuh
_PEAKS = 448, 416, 384, 352, 320, 288, 256, 240  # the largest code with each mantissa
_SAMPLED_COLUMNS = 128
_ON_GRID = 2.0**-7  # the relative error that 16 bits explain. Values off the grid are three times as far from it
_CHUNK = 1 << 22  # values of a weight that are in float32 at once
_THREADS = 512  # at most
_NARROW = 4096  # half as many are quicker for a plain row up to this width, and leave room for a matmul beside a norm


def quantize(x: Tensor, peak: Tensor | float = _LARGEST) -> tuple[Tensor, Tensor]:
    """Codes and scales, such that x is about codes * scales[..., None] and a row's largest code is `peak`."""
    x = x.float()
    scales = x.abs().amax(-1).clamp(min=_FLOOR) * (1 / peak)
    return (x * scales.reciprocal()[..., None]).to(FP8), scales


def product(codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on codes, as the tensor cores compute it. The result is float32."""
    result = F.linear(codes.float(), weight.float()) * scales[..., None] * weight_scales
    return result if bias is None else result + bias


@op()
def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [..., outputs, inputs] and scales [..., outputs]. A channel that was FP8 before is not rounded again."""
    codes, scales = _empty_results(weight)
    width = weight.shape[-1]
    tensors = weight.reshape(-1, width), codes.view(-1, width), scales.view(-1)
    for rows, their_codes, their_scales in zip(*(t.split(ceil_div(_CHUNK, width)) for t in tensors), strict=True):
        their_codes[:], their_scales[:] = quantize(rows, _peaks(rows))
    return codes, scales


def _peaks(rows: Tensor) -> Tensor:
    """The code for each row's largest value.

    A row of an FP8 checkpoint arrives as codes times a scale, perhaps merged with others or cut. Up to a power of two,
    which changes no mantissa, that scale is its largest value over one of eight peaks. A sample shows which.
    """
    peaks = torch.tensor(_PEAKS, dtype=torch.float32, device=rows.device)
    largest = rows.abs().amax(-1, keepdim=True).float().clamp(min=_FLOOR)
    tried = rows[:, :: ceil_div(rows.shape[1], _SAMPLED_COLUMNS)] / largest * peaks[:, None, None]
    error, best = ((tried.to(FP8).float() - tried).norm(dim=-1) / tried.norm(dim=-1)).min(0)
    return peaks[best.where(error < _ON_GRID, 0)]


@fake(quantize_weight)
def _empty_results(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=FP8), x.new_empty(x.shape[:-1], dtype=torch.float32)


class Quantizer(NamedTuple):
    """Norms, an activation, then `quantize`. In between, only the total is rounded to the input's dtype."""

    activation: str = "identity"
    gated: bool = False
    norms: Norms = NO_NORMS

    def inputs(self, x: Tensor) -> Tensor:
        """The part of x that has the shape of the codes."""
        return x[..., : x.shape[-1] // 2] if self.gated else x

    def reference(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The codes, the scales and the total, which is empty without a residual."""
        wide = Norms(*(field.float() if isinstance(field, Tensor) else field for field in self.norms))  # type: ignore[arg-type]
        total = wide._replace(weight=None).reference(x.float())[1].to(x.dtype)
        rows, _ = wide._replace(residual=None, inner_weight=None).reference(total.float())
        rows = activate(rows, self.activation, self.gated)
        return *quantize(rows), x.new_empty(0) if wide.residual is None else total

    def obstacle(self, x: Tensor) -> str | None:
        if current_gpu().capability < CAPABILITY:
            return "FP8 needs compute capability 8.9"
        if self.gated and (self.norms.present or x.shape[-1] % 2):
            return "a gated activation needs gate and up of one size, and no norm before it"
        return self.norms.obstacle(x) if self.norms.present else obstacle(x, self.inputs(x).shape[-1], MAX_WIDTH)

    def defines(self, x: Tensor, threads: int) -> dict[str, int]:
        """The settings of quantize.cuh."""
        own = {"NORMS": self.norms.present, "ACTIVATION": ACTIVATION_NUMBERS[self.activation], "GATED": self.gated}
        return self.norms.defines(self.inputs(x), threads) | own

    def arguments(self, x: Tensor) -> tuple[NormArguments, Tensor]:
        """What the kernel takes, and the total that it will write."""
        total = x.new_empty(0 if self.norms.residual is None else x.shape)
        arguments = self.norms.arguments(x, total)
        arguments.width //= 1 + self.gated
        return arguments, total

    def launch(self, x: Tensor, discard: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """`reference` in one kernel. With `discard` it leaves x undefined, which spares writing x to memory."""
        (codes, scales), (arguments, total) = _empty_results(self.inputs(x)), self.arguments(x)
        if x.numel():
            halved = self.norms.present or arguments.width <= _NARROW
            defines = self.defines(x, _THREADS // (1 + halved)) | {"DISCARD": discard}
            threads = 32 * ceil_div(arguments.width, 32 * VECTOR * defines["VECTORS"])
            kernel("quantize_tokens", **defines).launch((scales.numel(),), threads, codes, scales, arguments)
        return codes, scales, total


PLAIN = Quantizer()


@op()
def quantize_tokens(x: Tensor, activation: str, gated: bool) -> tuple[Tensor, Tensor]:
    """Codes [..., width] and scales [...] of an activation of x, which is gated_activation if `gated`."""
    return Quantizer(activation, gated).reference(x)[:2]


@fake(quantize_tokens)
def _(x: Tensor, activation: str, gated: bool) -> tuple[Tensor, Tensor]:
    return _empty_results(Quantizer(activation, gated).inputs(x))


@cuda(quantize_tokens)
def _(x: Tensor, activation: str, gated: bool) -> tuple[Tensor, Tensor]:
    quantizer = Quantizer(activation, gated)
    if reason := quantizer.obstacle(x):
        return torch_path(quantize_tokens, reason)(x, activation, gated)
    return quantizer.launch(x)[:2]
