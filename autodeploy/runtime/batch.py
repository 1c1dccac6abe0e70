"""A step's metadata as one array of integers, which reaches the device in one copy."""

from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from autodeploy.core.step import Step

Integers = TypeVar("Integers", NDArray[np.int32], Tensor)


class Shape(NamedTuple):
    """The sizes of a batch's tensors, padding included. A CUDA graph serves one shape."""

    tokens: int
    decodes: int  # spans of one token
    prefills: int  # longer spans
    rows: int  # that are sampled


def decode_shape(batch_size: int) -> Shape:
    return Shape(batch_size, batch_size, 0, batch_size)


def mixed_shape(tokens: int, max_batch_size: int) -> Shape:
    """Room for any step of at most this many tokens."""
    spans = min(tokens, max_batch_size)
    return Shape(tokens, spans, min(tokens // 2, max_batch_size), spans)


class BatchLayout:
    """Where each tensor of a batch lies in the array."""

    def __init__(self, max_batch_size: int) -> None:
        self._max_batch_size = max_batch_size
        self._padding_slot = max_batch_size  # its block table holds only the null block

    def size(self, shape: Shape) -> int:
        return sum(map(_aligned, self._sizes(shape).values()))

    def _sizes(self, shape: Shape) -> dict[str, int]:
        return {
            # First, and always as long, so that one sampling graph serves every shape.
            "sampled_slots": self._max_batch_size,
            "sampled_positions": self._max_batch_size,
            "logit_rows": shape.rows,
            "decodes": 4 * shape.decodes,
            "prefills": 4 * shape.prefills,
            "tokens": shape.tokens,
            "positions": shape.tokens,
            "slots": shape.tokens,
        }

    def views(self, array: Integers, shape: Shape) -> dict[str, Integers]:
        views = {}
        offset = 0
        for name, size in self._sizes(shape).items():
            views[name] = array[offset : offset + size]
            offset += _aligned(size)
        views["decodes"] = views["decodes"].reshape(shape.decodes, 4)
        views["prefills"] = views["prefills"].reshape(shape.prefills, 4)
        return views

    def pack(self, step: Step, shape: Shape) -> NDArray[np.int32]:
        array = np.zeros(self.size(shape), np.int32)
        views = self.views(array, shape)
        slots, starts, lengths = np.array([step.slots, step.starts, step.lengths], np.int32)
        ends = lengths.cumsum()
        spans = np.stack([slots, ends - lengths, lengths, starts + lengths], axis=1)
        decodes = step.lengths.count(1)
        tokens = len(step.tokens)
        sampled = np.array(step.sampled, np.intp)

        views["decodes"][:decodes] = spans[:decodes]
        views["prefills"][: len(spans) - decodes] = spans[decodes:]
        views["tokens"][:tokens] = step.tokens
        views["positions"][:tokens] = np.arange(tokens) + (starts - spans[:, 1]).repeat(lengths)
        views["slots"][:tokens] = slots.repeat(lengths)
        views["slots"][tokens:] = self._padding_slot
        views["logit_rows"][: len(sampled)] = ends[sampled] - 1
        views["sampled_positions"][: len(sampled)] = spans[sampled, 3] - 1
        views["sampled_slots"][: len(sampled)] = slots[sampled]
        views["sampled_slots"][len(sampled) :] = self._padding_slot
        return array


def _aligned(size: int) -> int:
    """Kernels read a span in one 16-byte load."""
    return size + -size % 4
