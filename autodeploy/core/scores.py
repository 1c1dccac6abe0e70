"""Log-probabilities as arrays, which are cheap to send between processes. Making objects of them is the slow part."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from autodeploy.core.outputs import Logprob, Logprobs

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Scores(NamedTuple):
    """Each row holds the actual token, then the likeliest ones in order."""

    tokens: "NDArray[np.int64]"  # [rows, 1 + top]
    logprobs: "NDArray[np.float32]"  # [rows, 1 + top]
    ranks: "NDArray[np.int32]"  # [rows], of the actual token

    def read(self, tops: Iterable[int] | None = None) -> list[Logprobs]:
        """For each row, its actual token and its `tops[row]` likeliest, or all. Tokens that tie share a rank."""
        if tops is None:
            tops = [self.tokens.shape[1] - 1] * len(self.ranks)
        rows = []
        for tokens, logprobs, actual_rank, top in zip(*(part.tolist() for part in self), tops, strict=True):
            row = {tokens[0]: Logprob(logprobs[0], actual_rank)}
            rank = 1
            for place in range(1, min(top + 1, len(tokens))):
                if logprobs[place] < logprobs[rank]:
                    rank = place
                row.setdefault(tokens[place], Logprob(logprobs[place], rank))
            rows.append(row)
        return rows
