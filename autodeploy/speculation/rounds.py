"""The sizes that a round can have. Each is one CUDA graph."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

from autodeploy.runtime.buckets import ladder

MOST_ROWS = 512  # Past this a step is limited by arithmetic, so a rejected draft costs as much as a token.


class RoundShape(NamedTuple):
    sequences: int
    drafts: int

    @property
    def rows(self) -> int:
        return self.sequences * (1 + self.drafts)


@dataclass(frozen=True)
class RoundSizes:
    most_drafts: int
    most_sequences: int
    most_rows: int

    def bucket(self, sequences: int) -> int:
        """The batch size that a round of this many sequences is padded to."""
        sizes = ladder(1, self.most_sequences)
        return sizes[bisect_left(sizes, sequences)]

    def draft_counts(self, sequences: int) -> list[int]:
        """The numbers of drafts that a round of this many sequences can have, from the fewest up."""
        if not 0 < sequences <= self.most_sequences:
            return []
        fitting = self.most_rows // self.bucket(sequences) - 1
        counts = {1, (self.most_drafts + 1) // 2, self.most_drafts}
        return sorted({min(count, fitting) for count in counts} - {0, -1})

    def shape(self, sequences: int, drafts: int) -> RoundShape:
        """The smallest shape that holds a step. Some of its sequences may have been given fewer drafts than asked."""
        counts = self.draft_counts(sequences)
        return RoundShape(self.bucket(sequences), counts[bisect_left(counts, drafts)])

    def shapes(self) -> list[RoundShape]:
        sizes = ladder(1, self.most_sequences)
        return [RoundShape(size, drafts) for size in sizes for drafts in self.draft_counts(size)]
