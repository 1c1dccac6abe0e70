"""How an indexer cuts a sequence into candidates, and how many of them a token keeps."""

from typing import NamedTuple

from torch import Tensor


class Selection(NamedTuple):
    """See select_keys. A token's list is its best candidates, followed by its tail: all tokens after the last one."""

    budget: int
    group_size: int
    local_groups: int = 0

    @property
    def by_head(self) -> bool:
        return self.local_groups > 0

    @property
    def kept(self) -> int:
        return self.budget // self.group_size - self.local_groups

    @property
    def longest_tail(self) -> int:
        return self.local_groups * self.group_size if self.by_head else self.group_size - 1

    @property
    def width(self) -> int:
        return self.kept * self.group_size + self.longest_tail

    def candidates(self, positions: Tensor) -> Tensor:
        return (positions + self.group_size - self.longest_tail).clamp(min=0) // self.group_size

    def defines(self) -> dict[str, int]:
        """Of selection.cuh."""
        return {"GROUP_SIZE": self.group_size, "KEPT": self.kept, "LONGEST_TAIL": self.longest_tail}
