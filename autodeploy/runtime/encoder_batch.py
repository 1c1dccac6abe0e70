"""Buckets for encoder CUDA graphs, and the padding that fills a batch up to one."""

from itertools import chain, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autodeploy.configs.schema import CudaGraphConfig
from autodeploy.core.encoder_input import Tokens
from autodeploy.runtime.buckets import check_sizes, powers_of_two


class Bucket(NamedTuple):
    """In this order, so that the least bucket is the cheapest."""

    num_tokens: int
    batch_size: int
    seq_len: int


DUMMY = Tokens([0])


def buckets(config: CudaGraphConfig, max_batch_size: int, max_num_tokens: int, max_seq_len: int) -> list[Bucket]:
    """Every combination that some batch can fill, the cheapest first."""
    check_sizes("batch_sizes", config.batch_sizes, max_batch_size, "max_batch_size")
    check_sizes("num_tokens", config.num_tokens, max_num_tokens, "max_num_tokens")
    check_sizes("seq_lens", config.seq_lens, max_seq_len, "max_seq_len")
    largest = config.largest_batch(max_batch_size)
    batch_sizes = config.batch_sizes or [*powers_of_two(largest)[::3], largest]
    num_tokens = config.num_tokens or powers_of_two(max_num_tokens)[4:] or [max_num_tokens]
    # A launch does not depend on the longest sequence, so one length is enough.
    combined = map(
        Bucket._make, product(num_tokens, batch_sizes, config.seq_lens or [min(max_seq_len, max_num_tokens)])
    )
    possible = {bucket for bucket in combined if bucket.num_tokens >= bucket.batch_size}
    # Left to choose, skip those that would always be at least half empty.
    return sorted(b for b in possible if config.num_tokens or b.num_tokens < 2 * b.batch_size * b.seq_len)


def exact_bucket(batch: list[Tokens]) -> Bucket:
    lengths = [len(request.ids) for request in batch]
    return Bucket(sum(lengths), len(batch), max(lengths))


def choose_bucket(batch: list[Tokens], captured: list[Bucket], pad: bool) -> Bucket | None:
    """The cheapest bucket with room for the batch and its dummies."""
    tokens, size, longest = exact_bucket(batch)
    for bucket in captured:
        dummies = bucket.batch_size - size
        fits = dummies >= 0 and tokens + dummies <= bucket.num_tokens if pad else bucket[:2] == (tokens, size)
        if fits and longest <= bucket.seq_len:
            return bucket
    return None


def pad_batch(batch: list[Tokens], bucket: Bucket) -> list[Tokens]:
    """Fill the batch with one-token dummies. Without a batch, give the one that warm-up captures.

    That is one request as long as the bucket allows, padded in the same way, so that a graph is captured in the
    regime in which it is replayed.
    """
    batch = batch or [Tokens([0] * min(bucket.seq_len, bucket.num_tokens - (bucket.batch_size - 1)))]
    return batch + [DUMMY] * (bucket.batch_size - len(batch))


def pack(batch: list[Tokens], bucket: Bucket, tokens_per_block: int) -> NDArray[np.int32]:
    """Spans [batch_size, 4], each request's first block, then tokens, token types, positions and slots.

    Rows left over belong to no request: their slot is batch_size, and their keys go to the null block.
    """
    lengths = np.array([len(request.ids) for request in batch])
    starts = lengths.cumsum() - lengths
    blocks = -(-lengths // tokens_per_block)
    slots = np.arange(len(batch))
    count = lengths.sum()
    rows = np.zeros((4, bucket.num_tokens), np.int32)
    rows[0, :count] = list(chain.from_iterable(request.ids for request in batch))
    for request, start in zip(batch, starts.tolist(), strict=True):
        if request.types:
            rows[1, start : start + len(request.types)] = request.types
    rows[2, :count] = np.arange(count) - starts.repeat(lengths)
    rows[3, :count] = slots.repeat(lengths)
    rows[3, count:] = len(batch)
    spans = np.stack([slots, starts, lengths, lengths], axis=1)
    return np.concatenate([spans.ravel(), 1 + blocks.cumsum() - blocks, [0], rows.ravel()], dtype=np.int32)
