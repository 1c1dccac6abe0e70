"""Turn pictures into rows for the decoder, and remember the recent ones."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.core.recent import Recent
from autodeploy.model.vision.door import DEEPSTACK, DEEPSTACK_MASK, shifts_of
from autodeploy.model.vision.pictures import Picture, Shifts
from autodeploy.model.vision.vision import Vision

log = logging.getLogger("autodeploy")

KEPT_ROW_BYTES = 256 << 20  # These are on the device.
_KEPT_SHIFT_BYTES = 64 << 20  # These are on the host, and outlast the picture's blocks in the KV cache.


class Encoded(NamedTuple):
    """Each has an entry for each of `Picture.tokens`, some of which may be text."""

    is_image: Tensor
    rows: Tensor  # It is [1 + deepstack, tokens, width].


class Tower:
    def __init__(self, vision: Vision, device: torch.device) -> None:
        self.runs = 0
        self._vision = vision
        self._needs = vision.needs
        self._device = device
        self._image_tokens = torch.tensor(self._needs.image_tokens, device=device)
        self._encoded = Recent[Encoded](KEPT_ROW_BYTES)
        self._shifts = Recent[Shifts](_KEPT_SHIFT_BYTES)

    def load(self, read: Callable[[str], Tensor | None]) -> None:
        self._vision.door.load(set(self._needs.weights), read, self._device)
        self._encoded.clear()

    def encoded(self, picture: Picture) -> Encoded:
        return self._encoded.get(picture.digest) or self._run(picture)[0]

    def shifts(self, picture: Picture) -> Shifts:
        """They are needed even of a picture that a prefix hit has supplied, since they move all that follows it."""
        shifts = self._shifts.get(picture.digest)
        if shifts is None:
            _, shifts = self._run(picture)
        assert shifts is not None
        return shifts

    @torch.inference_mode()
    def _run(self, picture: Picture) -> tuple[Encoded, Shifts | None]:
        self.runs += 1
        try:
            return self._encode(picture)
        except Exception as error:  # It may run out of memory, or reject a shape that its processor let through.
            log.error("The vision tower failed on a picture of %d tokens: %r", len(picture.tokens), error)
            return self._not_numbers(len(picture.tokens))

    def _encode(self, picture: Picture) -> tuple[Encoded, Shifts | None]:
        own = slice(picture.first, picture.first + len(picture.tokens))
        tokens = picture.inputs["input_ids"][0, own].to(self._device)
        arrival = self._vision.door.arrival(picture.inputs)
        embeddings = arrival["inputs_embeds"][0]
        layers = [embeddings]
        for added in arrival.get(DEEPSTACK) or ():
            mask = arrival[DEEPSTACK_MASK][0, :, None]
            layers.append(torch.zeros_like(embeddings).masked_scatter(mask, added.to(embeddings.dtype)))
        # An image token's row counts even if it is NaN, so that an overflow in the tower fails the request.
        is_image = ~embeddings[own, 0].isnan() | (tokens[:, None] == self._image_tokens).any(-1)
        encoded = Encoded(is_image[:, None], torch.stack([layer[own] for layer in layers]))
        self._encoded.put(picture.digest, encoded, encoded.rows.nbytes)
        if not self._needs.rope_axes:
            return encoded, None
        shifts = shifts_of(arrival, picture)
        self._shifts.put(picture.digest, shifts, shifts.nbytes)
        return encoded, shifts

    def _not_numbers(self, tokens: int) -> tuple[Encoded, Shifts]:
        """These fail the picture's own request, while the others in its step go on."""
        needs = self._needs
        nan = torch.full((), torch.nan, device=self._device)
        is_image = torch.ones(tokens, 1, dtype=torch.bool, device=self._device)
        rows = nan.expand(1 + needs.deepstack, tokens, needs.width)
        return Encoded(is_image, rows), np.zeros((1, needs.rope_axes), np.int32)
