"""Made-up weights, under which faults show that a model's own would hide.

A transform never sees a weight's values, so a right one is right for any.
"""

import math
import zlib

import torch
from torch import Tensor

from autodeploy.compiler.verify.interpreter import Read
from autodeploy.transforms.graph import value
from autodeploy.transforms.program import Program

LARGE = 8.0  # attention scores of about 64, which a softcap bends
SMALL = 2.0**-10  # activations whose variance is below a norm's epsilon

_PERIOD = 262_139  # a prime: repeating a pool of numbers is much faster than drawing them all


def made_up(programs: list[Program], own: Read, gain: float) -> Read:
    """Matrices that multiply a vector's length by `gain`, and the model's own vectors with noise."""
    examples = {node.target: value(node) for each in programs for node in each.graph.find_nodes(op="get_attr")}
    pool = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)).to(programs[0].device)

    def read(name: str) -> Tensor:
        example = examples[name]
        if not example.is_floating_point() or not example.ndim:
            return own(name)
        deviation = gain / math.sqrt(example.shape[-1]) if example.ndim > 1 else 0.2 * min(gain, 1)
        numbers = pool.roll(zlib.crc32(name.encode()) % _PERIOD) * deviation
        numbers = numbers.bfloat16().half().to(example.dtype)  # exact in every dtype, as a transform may narrow them
        drawn = numbers.repeat(-(-example.numel() // _PERIOD))[: example.numel()].view(example.shape)
        return drawn if example.ndim > 1 else own(name) + drawn

    return read
