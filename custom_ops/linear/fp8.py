"""FP8 (e4m3) codes and their float32 scales.

A token has one scale. A weight's are [..., outputs], or with blocks [..., outputs / 8, panels of 128 inputs].
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import Gpu, current_gpu, kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path
from autodeploy.custom_ops.launch.vectors import VECTOR, ceil_div, obstacle
from autodeploy.custom_ops.linear.activation import ACTIVATION_NUMBERS, activate
from autodeploy.custom_ops.linear.fused_linear import NO_NORMS
from autodeploy.custom_ops.linear.norm import NormArguments, Norms
from autodeploy.custom_ops.quantized.scheme import SHARING_ROWS, Parts, Scheme, reinterpret
from autodeploy.errors import CheckpointError

FP8 = torch.float8_e4m3fn
CAPABILITY = 89  # the first with FP8 instructions
MULTIPLE = 16  # of a matrix's sizes, for the tensor cores
MAX_WIDTH = 32768  # a row stays in registers
BLOCK_ROWS = SHARING_ROWS
BLOCK_COLUMNS = 128

_LARGEST = torch.finfo(FP8).max
_FLOOR = 1e-20  # as in csrc/fp8.cuh
_CHUNK = 1 << 22  # values of a weight that are in float32 at once
_THREADS = 512  # at most
_NARROW = 4096  # half as many are quicker for a plain row up to this width, and leave room for a matmul beside a norm


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales, such that x is about codes * scales[..., None]."""
    x = x.float()
    scales = x.abs().amax(-1).clamp(min=_FLOOR) * (1 / _LARGEST)
    return (x * scales.reciprocal()[..., None]).to(FP8), scales


def product(codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on codes, as the tensor cores compute it. The result is float32."""
    if weight_scales.ndim == 1:
        result = F.linear(codes.float(), weight.float()) * scales[..., None] * weight_scales
    else:
        by_value = weight_scales.repeat_interleave(BLOCK_ROWS, 0).repeat_interleave(BLOCK_COLUMNS, 1)
        result = F.linear(codes.float(), weight.float() * by_value[:, : weight.shape[1]]) * scales[..., None]
    return result if bias is None else result + bias


def takes(scheme: Scheme, gpu: Gpu | None) -> bool:
    """Whether the FP8 matmuls can compute on a stored matrix as it is. Without a GPU they are emulated."""
    if scheme.code != "e4m3":
        return False
    whole_blocks = scheme.group % BLOCK_COLUMNS == 0 and scheme.rows == BLOCK_ROWS
    return scheme.groups == 1 or (whole_blocks and (not gpu or gpu.capability == 90))


@op()
def stored_fp8(packed: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    """The codes and scales of a packed matrix that the matmuls take."""
    parsed = Scheme.parse(scheme)
    parts = Parts.of(packed, parsed)
    codes = reinterpret(parts.codes, FP8)
    if parsed.groups == 1:
        return codes, parts.scales[..., 0]
    panels = torch.arange(0, parsed.columns, BLOCK_COLUMNS, device=packed.device) // parsed.group
    by_block = parts.scales.unflatten(-2, (-1, BLOCK_ROWS))
    if not packed.is_meta and (by_block != by_block[..., :1, :]).any():
        raise CheckpointError(
            f"An FP8 matrix of {list(codes.shape)} is joined from pieces that end within a block. "
            "Set transforms.quantize_fp8 to false."
        )
    return codes, by_block[..., 0, panels].contiguous()


@op()
def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [..., outputs, inputs] and scales [..., outputs]."""
    codes, scales = _empty_results(weight)
    width = weight.shape[-1]
    tensors = weight.reshape(-1, width), codes.view(-1, width), scales.view(-1)
    for rows, their_codes, their_scales in zip(*(t.split(ceil_div(_CHUNK, width)) for t in tensors), strict=True):
        their_codes[:], their_scales[:] = quantize(rows)
    return codes, scales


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
        (codes, scales) = _empty_results(self.inputs(x))
        (arguments, total) = self.arguments(x)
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
