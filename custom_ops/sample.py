"""Choose each row's next token, whatever mix of sampling settings the batch has.

A draw is the kept token with the largest logit / temperature + Gumbel noise, where the noise is a hash of seed,
position and token. So a draw needs no sort and no generator state, and a small change in the logits rarely changes it.
"""

import struct
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from autodeploy.custom_ops.launch.kernel import NOT_NVIDIA, current_gpu, kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, torch_path

Floats = NDArray[np.float32]

FAILED = -1  # in place of a token, for a row with NaN or without a finite maximum

# A token's mark is three flags, plus GENERATED for each time that it was generated.
IN_PROMPT = 1
STOPS = 2
BIASED = 4
GENERATED = 8
MARKS_ALIGNMENT = 8  # the kernel reads this many marks at once


class Settings(NamedTuple):
    """One slot's settings, as sample.cu declares them. All zeros is plain greedy."""

    seed: int
    top_k: int  # 0 is off
    marked: int  # whether the slot's marks count; if not, they may hold anything
    stops_from: int  # the first position whose logits may choose a token marked STOPS
    temperature: float
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float


SETTINGS_LAYOUT = struct.Struct("<Q3i6f4x")


@op(mutates=("marks", "last_tokens"))
def sample(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    settings: Tensor,
    marks: Tensor,
    biases: Tensor,
    last_tokens: Tensor,
) -> Tensor:
    """Return a token or FAILED for each row, store it (0 for FAILED) in `last_tokens`, and count it in `marks`.

    logits: [rows, vocab]
    slots, positions: int32 [rows]. A slot indexes the four tensors that follow.
    settings: each row holds the bytes of one Settings
    marks: int32, and biases: float32, both [slots, vocab rounded up to MARKS_ALIGNMENT]; only BIASED tokens have one
    last_tokens: int32 [slots]
    """
    # Row by row in numpy, whose argmax and partition are several times faster than torch's on a CPU.
    vocab = logits.shape[1]
    all_settings, all_marks, all_biases, last = (state.numpy() for state in (settings, marks, biases, last_tokens))
    tokens = []
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        own = Settings(*SETTINGS_LAYOUT.unpack(all_settings[slot]))
        scores = row.float().numpy(force=True)
        with np.errstate(over="ignore", invalid="ignore"):
            if own.marked:
                scores = _adjust(scores, own, position, all_marks[slot, :vocab], all_biases[slot])
            token = _choose(scores, own, position)
        if own.marked and token != FAILED:
            all_marks[slot, token] += GENERATED
        last[slot] = max(token, 0)
        tokens.append(token)
    return torch.tensor(tokens, dtype=torch.int32)


def _adjust(logits: Floats, own: Settings, position: int, marks: NDArray[np.int32], biases: Floats) -> Floats:
    tokens = np.flatnonzero(marks != 0)
    mark = marks[tokens]
    count = (mark // GENERATED).astype(np.float32)
    scores = logits[tokens] + np.where(mark & BIASED, biases[tokens], 0)
    repeated = np.where(scores < 0, scores * own.repetition_penalty, scores / own.repetition_penalty)
    scores = np.where((mark & IN_PROMPT != 0) | (count > 0), repeated, scores)
    scores -= np.where(count > 0, count * own.frequency_penalty + own.presence_penalty, 0)
    if position < own.stops_from:
        scores[mark & STOPS != 0] -= np.inf  # a subtraction keeps NaN
    adjusted = logits.copy()
    adjusted[tokens] = scores
    return adjusted


def _choose(scores: Floats, own: Settings, position: int) -> int:
    best = int(scores.argmax())  # the first NaN, if there is one
    if not np.isfinite(scores[best]):
        return FAILED
    if own.temperature == 0:
        return best
    tokens = np.arange(len(scores))
    if 0 < own.top_k < len(scores):
        tokens = np.flatnonzero(scores >= np.partition(scores, -own.top_k)[-own.top_k])
    kept = scores[tokens]
    scaled = (kept - scores[best]) / own.temperature
    mass = np.exp(scaled)
    noisy = np.where(mass >= own.min_p, scaled + gumbel_noise(own.seed, position, tokens), -np.inf)
    while True:
        drawn = noisy.argmax()
        above = kept > kept[drawn]
        if own.top_p == 1 or not above.any() or (mass * above).sum() < own.top_p * mass.sum():
            return int(tokens[drawn])
        noisy = np.where(above, noisy, -np.inf)  # outside the nucleus, and so is every token that is no likelier


def gumbel_noise(seed: int, position: int, tokens: NDArray[np.int64]) -> Floats:
    """Standard Gumbel noise for each of `tokens`, from the same hash as the kernel's."""
    key = _mix(_mix(seed) + position)
    bits = tokens.astype(np.uint32) ^ np.uint32(key % 2**32)
    bits *= np.uint32(0x9E3779B1)
    bits = ((bits ^ bits >> 16) + np.uint32(key >> 32)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    uniform = ((bits ^ bits >> 16).astype(np.float32) + 0.5) * np.float32(2**-32 - 2**-56)  # never 0 or 1
    return -np.log(-np.log1p(-uniform))


def _mix(bits: int) -> int:
    """One step of the SplitMix64 generator."""
    bits = (bits + 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


@fake(sample)
def _(logits: Tensor, *_: Tensor) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int32)


def launch_shape() -> tuple[int, int]:
    """Blocks for each row and threads for each block. The batch has no say, so it cannot change a sum's order."""
    return (8, 512) if current_gpu().capability >= 90 else (1, 1024)


@cuda(sample)
def _(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    settings: Tensor,
    marks: Tensor,
    biases: Tensor,
    last_tokens: Tensor,
) -> Tensor:
    if current_gpu().capability == NOT_NVIDIA:
        return _on_the_host(logits, slots, positions, settings, marks, biases, last_tokens)
    rows, vocab = logits.shape
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    tokens = logits.new_empty(rows, dtype=torch.int32)
    blocks, threads = launch_shape()
    dtype = {torch.float16: "FP16", torch.bfloat16: "BF16", torch.float32: "FP32"}[logits.dtype]
    if rows:
        kernel("sample", BLOCKS=blocks, THREADS=threads, **{dtype: 1}).launch(
            (rows * blocks,),
            threads,
            *(tokens, logits, logits.stride(0), vocab, slots.contiguous(), positions.contiguous()),
            *(settings, marks, biases, marks.stride(0), last_tokens),
        )
    return tokens


def _on_the_host(logits: Tensor, slots: Tensor, positions: Tensor, *by_slot: Tensor) -> Tensor:
    """The reference, on copies of what it reads of these slots."""
    used, places = slots.long().unique(return_inverse=True)
    copies = [state[used].cpu() for state in by_slot]
    tokens = torch_path(sample, "the kernel needs an NVIDIA GPU")(logits.cpu(), places.cpu(), positions.cpu(), *copies)
    for state, copy in zip(by_slot, copies, strict=True):
        state[used] = copy.to(state.device)
    return tokens.to(logits.device)
