"""Show a model two dummy pictures, to learn what its decoder needs for them. Anything that we lack is a refusal."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves

from autodeploy.errors import RequestError
from autodeploy.model.vision.door import DEEPSTACK, DEEPSTACK_MASK, Arrival, Door, shifts_of
from autodeploy.model.vision.dry_run import DryRun
from autodeploy.model.vision.needs import Needs, NoImagesError, Spelling
from autodeploy.model.vision.pictures import Picture, expand, image_runs, place, rope_shifts
from autodeploy.model.vision.processor import Processor

_SIZES = (256, 64), (64, 192)  # Narrow pictures make the fewest tiles.
_LARGEST_SIDE = 4096  # No known processor makes more tokens of a larger picture.
_LIVE_ACTIVATIONS = 6  # This many of the tower's widest results may be alive at once.
_KNOWN = {"inputs_embeds", "position_ids", "attention_mask", DEEPSTACK, DEEPSTACK_MASK}


def dummy_image(size: tuple[int, int] = _SIZES[0]) -> Image.Image:
    return Image.linear_gradient("L").resize(size).convert("RGB")


def probe(door: Door, processor: Processor, max_pixels: int) -> Needs:
    images = [dummy_image(size) for size in _SIZES]
    spelling = _spelling(processor, images[0])
    takes_several = _takes_several(processor, spelling, images)
    images = images if takes_several else images[:1]
    prompt = _prompt(spelling, images)
    text, inputs = processor(prompt, images)
    with DryRun() as run:
        both = door.arrival(inputs)
        as_text = door.arrival({"input_ids": inputs["input_ids"]})
    tokens = inputs["input_ids"][0].tolist()
    image_tokens = _image_tokens(both, tokens)
    _check_keywords(door, both, as_text, inputs)

    pictures = [processor.picture(spelling, image_tokens, image, b"") for image in images]
    if text != expand(prompt, spelling.marker, [picture.text for picture in pictures]):
        raise NoImagesError("its processor changes the rest of a prompt that has a picture")
    side = min(_LARGEST_SIDE, math.isqrt(max_pixels))
    largest = processor.picture(spelling, image_tokens, dummy_image((side, side)), b"")
    weights = _tower_weights(door, run.used)
    return Needs(
        **spelling._asdict(),
        takes_several=takes_several,
        image_tokens=sorted(image_tokens),
        width=both["inputs_embeds"].shape[-1],
        rope_axes=_rope_axes(door, both, as_text, tokens, pictures, image_tokens),
        deepstack=len(both.get(DEEPSTACK) or ()),
        bidirectional_layers=_bidirectional_layers(door, both, as_text, image_runs(tokens, image_tokens)),
        weights=list(weights),
        weight_bytes=sum(tensor.nbytes for tensor in set(weights.values())),
        working_bytes=_LIVE_ACTIVATIONS * run.largest_bytes * _pixels(largest.inputs) // _pixels(inputs),
        most_tokens=len(largest.tokens),
        rounds_early=_rounds_early(processor, prompt, images, inputs),
    )


def _spelling(processor: Processor, image: Image.Image) -> Spelling:
    """A processor refuses a prompt without its marker, or leaves it as it is."""
    candidates = processor.spellings()
    if not candidates:
        raise NoImagesError("its processor has no token that stands for a picture")
    for spelling in candidates[:-1]:
        with suppress(ValueError):
            if processor.alone(spelling, image)[0] != spelling.marker:
                return spelling
    return candidates[-1]


def _prompt(spelling: Spelling, images: list[Image.Image]) -> str:
    return f"One {' and '.join(str(spelling) for _ in images)} more"


def _takes_several(processor: Processor, spelling: Spelling, images: list[Image.Image]) -> bool:
    """A processor may number its pictures, give each fewer tokens when there are several, or refuse them."""
    prompt = _prompt(spelling, images)
    try:
        text, _ = processor(prompt, images)
    except ValueError:
        return False
    return text == expand(prompt, spelling.marker, [processor.alone(spelling, image)[0] for image in images])


def _rounds_early(processor: Processor, prompt: str, images: list[Image.Image], inputs: Mapping[str, Any]) -> bool:
    early = processor.rounding_early()
    try:
        torch.testing.assert_close(_tensors(early(prompt, images)[1]), _tensors(inputs), rtol=0, atol=0)
    except Exception:  # It may go on to compute with the pixels, in ways that half precision does not have.
        return False
    return True


def _image_tokens(arrival: Arrival, tokens: list[int]) -> set[int]:
    rows = arrival.get("inputs_embeds")
    if rows is None or rows.shape[:2] != (1, len(tokens)) or rows.isnan().all():
        raise NoImagesError("its pictures do not reach the decoder as the embeddings of tokens")
    is_text = rows[0].isnan().any(-1).tolist()
    image_tokens = {token for token, text in zip(tokens, is_text, strict=True) if not text}
    if any(text and token in image_tokens for token, text in zip(tokens, is_text, strict=True)) or not image_tokens:
        raise NoImagesError("its pictures' rows are mixed with the embeddings of text")
    return image_tokens


def _check_keywords(door: Door, both: Arrival, as_text: Arrival, inputs: Mapping[str, Any]) -> None:
    """The graph is traced on text, so it has whatever the decoder is given for the same tokens without pictures."""
    for name in sorted(both.keys() - _KNOWN):
        is_only_passed_on = name in inputs and name not in door.keywords
        if not is_only_passed_on and not _same(both[name], as_text.get(name)):
            raise NoImagesError(f"its decoder takes {name} with a picture, which ours does not")


def _same(first: object, second: object) -> bool:
    def same_leaf(one: object, other: object) -> bool:
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            return one.shape == other.shape and torch.allclose(one.double(), other.double(), equal_nan=True)
        return not isinstance(one, Tensor) and not isinstance(other, Tensor) and one == other

    ones = tree_leaves(first)
    others = tree_leaves(second)
    return len(ones) == len(others) and all(map(same_leaf, ones, others))


def _rope_axes(
    door: Door, both: Arrival, as_text: Arrival, tokens: list[int], pictures: list[Picture], image_tokens: set[int]
) -> int:
    positions = both.get("position_ids")
    if positions is None or (positions.ndim == 2 and _same(positions, as_text.get("position_ids"))):
        return 0
    if positions.ndim != 3 or (positions != positions.long()).any():
        raise NoImagesError("its pictures' positions are not whole numbers on several axes")
    try:
        placed = place(tokens, pictures, image_tokens)
    except RequestError:
        raise NoImagesError("a picture's tokens depend on the other pictures") from None
    with DryRun():
        shifts = [(start, shifts_of(door.arrival(picture.inputs), picture)) for start, picture in placed]
    ours = np.arange(len(tokens))[:, None] + rope_shifts(range(len(tokens)), shifts, len(positions))
    if not np.array_equal(ours.T, positions[:, 0].numpy()):
        raise NoImagesError("a picture's positions depend on more than where it starts")
    return len(positions)


def _bidirectional_layers(door: Door, both: Arrival, as_text: Arrival, runs: list[range]) -> list[int]:
    """A model gives its decoder one mask for all layers, or one for each type of layer."""
    length = both["inputs_embeds"].shape[1]
    ahead_in_runs = torch.zeros(length, length, dtype=torch.bool)
    for run in runs:
        ahead_in_runs[run.start : run.stop, run.start : run.stop] = True
    ahead_in_runs.triu_(1)

    def visible(arrival: Arrival, layer_type: str) -> Tensor:
        mask = arrival.get("attention_mask")
        mask = mask.get(layer_type) if isinstance(mask, Mapping) else mask
        if mask is None or mask.ndim == 2:
            return torch.ones(length, length, dtype=torch.bool).tril()
        return mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0

    def is_bidirectional(layer_type: str) -> bool:
        with_pictures = visible(both, layer_type)
        without = visible(as_text, layer_type)
        if torch.equal(with_pictures, without):
            return False
        if not torch.equal(with_pictures, without | ahead_in_runs):
            raise NoImagesError("its pictures change the attention mask by more than seeing all of themselves")
        return True

    config = door.model.config.get_text_config(decoder=True)
    layer_types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    bidirectional = set(filter(is_bidirectional, set(layer_types)))
    return [layer for layer, layer_type in enumerate(layer_types) if layer_type in bidirectional]


def _tower_weights(door: Door, used: set[Tensor]) -> dict[str, Tensor]:
    """All of each part that a picture goes through, which leaves out a tower for sound."""
    model = door.model
    decoders = set(door.decoder.state_dict(keep_vars=True).values())
    others = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if tensor not in decoders}

    def part(name: str) -> str:
        return name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]

    parts = {part(name) for name, tensor in others.items() if tensor in used}
    return {name: tensor for name, tensor in others.items() if part(name) in parts}


def _pixels(inputs: Mapping[str, Any]) -> int:
    return max(tensor.numel() for tensor in _tensors(inputs))


def _tensors(inputs: Mapping[str, Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(dict(inputs)) if isinstance(leaf, Tensor)]
