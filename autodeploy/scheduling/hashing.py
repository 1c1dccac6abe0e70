"""The hashes by which full blocks are found again. Each covers its block and everything before it."""

from array import array
from collections import defaultdict
from hashlib import sha256

from autodeploy.scheduling.sequence import Sequence


def extend_hashes(sequence: Sequence, columns: int, block_size: int, salt: bytes) -> None:
    """Extend the sequence's chain of hashes to `columns` blocks. The chain starts from `salt`."""
    hashes = sequence.hashes
    first = len(hashes)
    keys: defaultdict[int, bytes] = defaultdict(bytes)
    for position, key in sequence.hash_keys:
        # A digest has a fixed length, so two lists of keys can never spell the same bytes.
        keys[position // block_size] += sha256(position.to_bytes(8) + key).digest()

    tokens = array("I", sequence.tokens[first * block_size : columns * block_size])
    data = tokens.tobytes()
    stride = block_size * tokens.itemsize
    digest = hashes[-1] if hashes else sha256(salt).digest()
    for column, start in enumerate(range(0, len(data), stride), first):
        digest = sha256(digest + data[start : start + stride] + keys.get(column, b"")).digest()
        hashes.append(digest)
