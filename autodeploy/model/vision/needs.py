"""What a model's decoder needs in order to see pictures. It is plain data, which the probe fills in."""

from dataclasses import dataclass
from typing import NamedTuple

MOST_PIXELS = 80_000_000  # This is the default limit for a picture. Pillow takes larger ones for attacks.


class NoImagesError(Exception):
    """Why a model can only serve text. It reads as a clause after "since"."""


class Spelling(NamedTuple):
    """How the chat template writes a picture. Some models find their pictures by the tokens on either side."""

    opening: str
    marker: str
    closing: str

    def __str__(self) -> str:
        return "".join(self)


@dataclass(frozen=True)
class Needs:
    marker: str  # It stands for a picture in a prompt, and the processor expands it.
    opening: str  # The chat template puts this token before the marker, if any, and the next one after it.
    closing: str
    takes_several: bool  # Otherwise its processor writes a picture differently when a prompt has others.
    image_tokens: list[int]  # The tower's rows take the place of these tokens' embeddings.
    width: int  # This is the size of a row.
    rope_axes: int  # A token has this many positions, or 0 if it has only its place in the sequence.
    deepstack: int  # This many of the first layers have further rows added to their results.
    bidirectional_layers: list[int]  # In these, a run of image tokens sees all of itself.
    weights: list[str]  # These are the tower's.
    weight_bytes: int
    working_bytes: int  # The tower takes about this much for the largest picture.
    most_tokens: int  # The largest picture has this many.
    rounds_early: bool  # `Processor.rounding_early` gives the same pixels.

    @property
    def spelling(self) -> Spelling:
        return Spelling(self.opening, self.marker, self.closing)
