"""What an encoder reads. It is apart from the runtime so that a process without torch can make it."""

from typing import NamedTuple


class Tokens(NamedTuple):
    """One sequence: a text, or a pair of them."""

    ids: list[int]
    types: list[int] | None = None
