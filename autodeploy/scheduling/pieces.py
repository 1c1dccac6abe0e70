"""Parts of a prompt that cost more than their tokens, or that must be computed in one step. Pictures are such."""

from collections.abc import Iterable
from typing import NamedTuple


class Piece(NamedTuple):
    start: int
    end: int
    whole: bool  # Its tokens see each other, so no step and no prefix hit may end inside it.


class Chunk(NamedTuple):
    """The share of a step that a prompt would get, were it not for its pieces."""

    start: int
    length: int
    pieces: tuple[Piece, ...]


def outside(pieces: Iterable[Piece], position: int) -> int:
    """The last place up to `position` at which a step may end."""
    return next((start for start, end, whole in pieces if whole and start < position < end), position)


def fit(chunks: list[Chunk], budget: int, most_pieces: int) -> list[int]:
    """The chunks' lengths, such that none splits a whole piece and at most `most_pieces` begin in the step."""
    lengths = [outside(pieces, start + length) - start for start, length, pieces in chunks]
    spare = budget - sum(lengths)
    for index, (start, _, pieces) in enumerate(chunks):
        # A piece may be longer than any prompt's share, so it gets what the others have left.
        needed = next((piece.end - start for piece in pieces if piece.whole and piece.start == start), 0)
        if lengths[index] == 0 and needed <= spare:
            lengths[index] = needed
            spare -= needed
        beginning = [piece for piece in pieces if start <= piece.start < start + lengths[index]]
        if len(beginning) > most_pieces:
            lengths[index] = beginning[most_pieces].start - start
        most_pieces = max(most_pieces - len(beginning), 0)
    return lengths
