"""Log-probabilities as bytes, which cost next to nothing to send between processes and to keep.

As objects they take twenty times the memory, and every garbage collection walks them.
"""

import struct
from typing import NewType

from autodeploy.core.outputs import Logprob, Logprobs

# One position: an entry for the actual token, then for the likeliest ones in order, then for any that were named.
ScoreRow = NewType("ScoreRow", bytes)
ENTRY = struct.Struct("=ifi")  # a token, its log-probability and its rank


def read_row(row: ScoreRow) -> Logprobs:
    """A token that is in the row twice has its first entry."""
    scores: Logprobs = {}
    for token, logprob, rank in ENTRY.iter_unpack(row):
        if token not in scores:
            scores[token] = Logprob(logprob, rank)
    return scores


def first_logprob(row: ScoreRow) -> float:
    """That of the actual token."""
    return ENTRY.unpack_from(row)[1]
