"""What an expert computes between its two products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.linear.activation import ACTIVATIONS


class Shaping(NamedTuple):
    """The constants of a clamped gate. The defaults change nothing.

    The result is min(activation(min(gate, gate_limit)), activated_limit) * (clamp(up, ±up_limit) + up_offset).
    """

    slope: float = 1.0  # A SiLU is x * sigmoid(slope * x).
    gate_limit: float = math.inf
    activated_limit: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0.0


class Inner(NamedTuple):
    """An activation. If it is `gated`, its input is a gate and an up projection side by side."""

    activation: str = "identity"
    gated: bool = False
    shaping: Sequence[float] | None = None  # the fields of a Shaping

    def reference(self, rows: Tensor) -> Tensor:
        function = ACTIVATIONS[self.activation]
        if not self.gated:
            return function(rows)
        gate, up = rows.chunk(2, -1)
        if not self.shaping:
            return function(gate) * up
        shaping = Shaping(*self.shaping)
        gate = gate.clamp(max=shaping.gate_limit)
        activated = function(gate) if shaping.slope == 1 else gate * torch.sigmoid(gate * shaping.slope)
        up = up.clamp(-shaping.up_limit, shaping.up_limit) + shaping.up_offset
        return activated.clamp(max=shaping.activated_limit) * up
