"""What a model's decoder needs in order to see pictures. It is plain data, which the probe fills in."""

from dataclasses import dataclass

MOST_PIXELS = 80_000_000  # This is the default limit for a picture. Pillow takes larger ones for attacks.


class NoImagesError(Exception):
    """Why a model can only serve text. It reads as a clause after "since"."""


@dataclass(frozen=True)
class Needs:
    marker: str  # It stands for a picture in a prompt, and the processor expands it.
    image_tokens: list[int]  # The tower's rows take the place of these tokens' embeddings.
    width: int  # This is the size of a row.
    rope_axes: int  # A token has this many positions, or 0 if it has only its place in the sequence.
    deepstack: int  # This many of the first layers have further rows added to their results.
    bidirectional_layers: list[int]  # In these, a run of image tokens sees all of itself.
    weights: list[str]  # These are the tower's.
    weight_bytes: int
    working_bytes: int  # The tower takes about this much for the largest picture.
    most_tokens: int  # The largest picture has this many.
