"""A processed picture, and how several of them make up a prompt.

Each picture goes through the processor and the tower alone, so that its results can be kept. The probe checks that
putting them together here gives what transformers gives for a whole prompt.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autodeploy.errors import RequestError

# A row for each of a picture's tokens and a last one for all that follow, and a column for each of rope's axes.
Shifts = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Picture:
    digest: bytes
    text: str  # The processor puts this in place of the marker.
    inputs: dict[str, Any]  # These are the model's keywords for a short prompt with this picture alone.
    first: int  # This is the place of its first image token in that prompt.
    tokens: list[int]  # They run from its first image token to its last.

    @property
    def nbytes(self) -> int:
        return sum(getattr(item, "nbytes", 0) for item in self.inputs.values())


class Placed(NamedTuple):
    start: int
    picture: Picture

    @property
    def end(self) -> int:
        return self.start + len(self.picture.tokens)


def expand(text: str, marker: str, expansions: Sequence[str]) -> str:
    first, *others = text.split(marker)
    if len(others) != len(expansions):
        raise miscounted(len(others), marker, len(expansions))
    return first + "".join(expansion + after for expansion, after in zip(expansions, others, strict=True))


def miscounted(markers: int, marker: str, pictures: int) -> RequestError:
    return RequestError(f"The prompt has {markers} of {marker} for {pictures} images. It needs one for each.")


def place(tokens: list[int], pictures: Sequence[Picture], image_tokens: Collection[int]) -> list[Placed]:
    """Find each picture in a prompt that was expanded."""
    places = np.flatnonzero(np.isin(tokens, list(image_tokens)))
    placed = []
    for picture in pictures:
        start = int(places[0]) if len(places) else len(tokens)
        placed.append(Placed(start, picture))
        places = places[places >= placed[-1].end]
    if len(places) or any(tokens[each.start : each.end] != each.picture.tokens for each in placed):
        raise RequestError("The prompt's image tokens are not those of its images. Leave out any that were typed.")
    return placed


def image_runs(tokens: Iterable[int], image_tokens: Collection[int], start: int = 0) -> list[range]:
    """The places of each unbroken run of image tokens, if the first token is at `start`."""
    runs = []
    for is_image, run in groupby(tokens, image_tokens.__contains__):
        end = start + len(list(run))
        if is_image:
            runs.append(range(start, end))
        start = end
    return runs


def placed_runs(pictures: Iterable[Placed], image_tokens: Collection[int]) -> list[range]:
    return [run for start, picture in pictures for run in image_runs(picture.tokens, image_tokens, start)]


def rope_shifts(span: range, pictures: Iterable[tuple[int, Shifts]], axes: int) -> Shifts:
    """How far rope's positions are from the places in `span`, given each picture's start and its own shifts."""
    places = np.arange(span.start, span.stop)
    total = np.zeros((len(span), axes), np.int32)
    for start, shifts in pictures:
        later = places >= start
        total[later] += shifts[np.minimum(places[later] - start, len(shifts) - 1)]
    return total
