"""The hashes by which full blocks are found again. Each covers its block and everything before it."""

from collections import defaultdict
from functools import lru_cache
from hashlib import sha256

from autodeploy.scheduling.sequence import Sequence

_RUN_TOKENS = 1024
_REMEMBERED_RUNS = 2048  # With blocks of 32 tokens, these hold two million tokens in about 14 MB.


def extend_hashes(sequence: Sequence, columns: int, block_size: int, salt: bytes) -> None:
    """Extend the sequence's chain of hashes to `columns` blocks. The chain starts from `salt`."""
    hashes = sequence.hashes
    keys: defaultdict[int, bytes] = defaultdict(bytes)
    for position, key in sequence.hash_keys:
        # A digest has a fixed length, so two lists of keys can never spell the same bytes.
        keys[position // block_size] += sha256(position.to_bytes(8) + key).digest()

    run_blocks = max(1, _RUN_TOKENS // block_size)
    while (first := len(hashes)) < columns:
        end = min(columns, (first // run_blocks + 1) * run_blocks)
        tokens = sequence.tokens[first * block_size : end * block_size].tobytes()
        own_keys = tuple(keys[column] for column in range(first, end)) if keys else (b"",) * (end - first)
        # An agent sends the same long prompt again and again, so whole runs are remembered.
        hash_blocks = _hash_run if end - first == run_blocks else _hash_blocks
        hashes += hash_blocks(hashes[-1] if hashes else sha256(salt).digest(), tokens, own_keys)


def _hash_blocks(digest: bytes, tokens: bytes, keys: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """The hashes of the blocks that follow the one with `digest`. Each block has its entry in `keys`."""
    stride = len(tokens) // len(keys)
    hashes = []
    for start, key in zip(range(0, len(tokens), stride), keys, strict=True):
        digest = sha256(digest + tokens[start : start + stride] + key).digest()
        hashes.append(digest)
    return tuple(hashes)


_hash_run = lru_cache(_REMEMBERED_RUNS)(_hash_blocks)
