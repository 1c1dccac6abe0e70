"""Put a request's images into its prompt. This runs where requests are prepared, outside the engine's loop."""

import threading
from collections.abc import Sequence as Several
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from PIL.Image import Image

from autodeploy.configs.schema import MultimodalConfig
from autodeploy.core.abandon import stop_if_abandoned
from autodeploy.core.recent import Recent
from autodeploy.errors import RequestError
from autodeploy.images.reading import Reader, pixels_of
from autodeploy.model.vision.needs import Needs
from autodeploy.model.vision.pictures import Picture, expand, miscounted, place, placed_runs
from autodeploy.model.vision.processor import Processor, ProcessorSpec
from autodeploy.scheduling.pieces import Piece
from autodeploy.scheduling.sequence import HashKey, Sequence

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PICTURES = "pictures"  # A sequence has them under this name in its extras.

_KEPT_BYTES = 512 << 20  # A conversation sends its pictures again in every turn.
_LARGE_PIXELS = 16_000_000  # Larger pictures are processed one at a time, since a pixel takes about 12 bytes meanwhile.


@dataclass(frozen=True)
class ImageFacts:
    """What an intake must know of a model that takes images."""

    needs: Needs
    processor: ProcessorSpec
    settings: MultimodalConfig
    keeps_template: bool  # The user has chosen a chat template, which the processor's does not replace.


class ImagePrompts:
    def __init__(self, facts: ImageFacts, tokenizer: "PreTrainedTokenizerBase", is_own: bool) -> None:
        self.marker = facts.needs.marker
        self._needs = facts.needs
        self._most = facts.settings.max_images
        self._tokenizer = tokenizer
        self._processing_large = threading.Lock()
        self._reader = Reader(facts.settings, is_own)
        processor = Processor(facts.processor, tokenizer)
        self._processor = processor.rounding_early() if facts.needs.rounds_early else processor
        self.recent = Recent[Picture](_KEPT_BYTES)
        self.chat_template = None if facts.keeps_template else self._processor.chat_template

    def read(self, images: Several[object]) -> list[Picture]:
        if len(images) > self._most:
            raise RequestError(
                f"The request has {len(images)} images, and the limit is {self._most}. "
                "Send fewer, or raise multimodal_config.max_images."
            )
        if len(images) > 1 and not self._needs.takes_several:
            raise RequestError(
                f"The request has {len(images)} images. This model is served with one, since its processor writes "
                "each picture by the others in the prompt. Send them in separate requests."
            )
        pictures = []
        for number, given in enumerate(images, 1):
            stop_if_abandoned()
            try:
                pictures.append(self._picture(given))
            except RequestError as error:
                raise RequestError(f"Image {number} cannot be used: {error}.") from error
        return pictures

    def expand(self, text: str, pictures: Several[Picture]) -> str:
        return expand(text, self.marker, [picture.text for picture in pictures])

    def expand_tokens(self, tokens: list[int], pictures: Several[Picture]) -> list[int]:
        """The ids may have a marker for each picture, or be expanded already, as those of an output are."""
        runs = [self._tokenizer.encode(picture.text, add_special_tokens=False, verbose=False) for picture in pictures]
        if self._count(tokens) == sum(self._count(picture.tokens) for picture in pictures):
            return tokens
        marker = self._tokenizer.convert_tokens_to_ids(self.marker)
        if tokens.count(marker) != len(pictures):
            raise miscounted(tokens.count(marker), self.marker, len(pictures))
        remaining = iter(runs)
        return [each for token in tokens for each in (next(remaining) if token == marker else [token])]

    def attach(self, sequence: Sequence, pictures: Several[Picture]) -> Sequence:
        """The sequence with what the cache, the scheduler and the graph's inputs must know of its pictures."""
        image_tokens = self._needs.image_tokens
        placed = place(sequence.tokens.tolist(), pictures, image_tokens)
        if self._needs.bidirectional_layers:
            pieces = [Piece(run.start, run.stop, whole=True) for run in placed_runs(placed, image_tokens)]
        else:
            pieces = [Piece(each.start, each.end, whole=False) for each in placed]
        keys = [HashKey(start, b"image " + picture.digest) for start, picture in placed]
        extras = {**sequence.extras, PICTURES: placed}
        return replace(sequence, hash_keys=(*sequence.hash_keys, *keys), pieces=tuple(pieces), extras=extras)

    def _count(self, tokens: list[int]) -> int:
        return sum(map(tokens.count, self._needs.image_tokens))

    def _picture(self, given: object) -> Picture:
        contents, digest = self._reader.contents(given)
        if known := self.recent.get(digest):
            return known
        with self._processing_large if pixels_of(contents) > _LARGE_PIXELS else nullcontext():
            stop_if_abandoned()
            picture = self._processed(contents, digest)
        self.recent.put(digest, picture, picture.nbytes)
        return picture

    def _processed(self, contents: bytes | Image, digest: bytes) -> Picture:
        image = self._reader.decode(contents) if isinstance(contents, bytes) else contents
        try:
            return self._processor.picture(self._needs.spelling, self._needs.image_tokens, image, digest)
        except Exception as error:  # A processor can raise anything for a shape that it does not take.
            shape = f"{image.width} x {image.height}"
            raise RequestError(f"the model's processor refuses {shape} pixels ({error}). Crop or pad it") from error
