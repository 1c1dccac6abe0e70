"""Give a graph that was traced on text the inputs through which it sees pictures."""

import torch
from torch.fx import Node

from autodeploy.core.providers import ProviderFactory
from autodeploy.custom_ops.attention.cached_attention import cached_attention
from autodeploy.errors import UnsupportedModelError
from autodeploy.transforms.graph import TOKENS, argument, call, replace, reshape, value
from autodeploy.transforms.program import Program

aten = torch.ops.aten

IS_IMAGE = "is_image"
ROPE_POSITIONS = "rope_positions"
BLOCKS = "image_blocks"


def rows_input(index: int) -> str:
    """Input 0 has the rows that replace embeddings, and input i those that are added after layer i - 1."""
    return f"image_rows_{index}"


def image_rows(program: Program, embeddings: Node, provider: ProviderFactory) -> None:
    """torch.where(is_image, image_rows, embeddings)"""
    after = embeddings.next
    is_image = program.input(IS_IMAGE, torch.empty(TOKENS, 1, dtype=torch.bool, device="meta"), provider)
    is_image = reshape(after, is_image, (1, TOKENS, 1))
    rows = _rows_like(program, embeddings, after, 0, provider)
    replace(embeddings, call(after, aten.where.self, is_image, rows, embeddings))


def added_rows(program: Program, hidden: Node, index: int, provider: ProviderFactory) -> None:
    """hidden + image_rows, which are zero for text"""
    after = hidden.next
    replace(hidden, call(after, aten.add.Tensor, hidden, _rows_like(program, hidden, after, index, provider)))


def rope_positions(program: Program, positions: Node, provider: ProviderFactory) -> None:
    """In place of `positions`, [axes, 1, tokens]. The graph's own positions stay the places in the cache."""
    example = torch.empty(len(value(positions)), TOKENS, dtype=torch.int32, device="meta")
    replace(positions, reshape(positions, program.input(ROPE_POSITIONS, example, provider), value(positions).shape))


def bidirectional_blocks(program: Program, layers: list[int], most_blocks: int, provider: ProviderFactory) -> None:
    """The graph's attention must be cached, with one call for each layer."""
    nodes = program.calls(cached_attention)
    if len(nodes) <= max(layers) or any(argument(node, "selected") or argument(node, "chunk") for node in nodes):
        raise UnsupportedModelError(
            "This model's pictures see all of themselves, which only plain attention in every layer can give. "
            "Set multimodal_config.max_images to 0."
        )
    blocks = program.input(BLOCKS, torch.empty(most_blocks, 4, dtype=torch.int32, device="meta"), provider)
    for layer in layers:
        nodes[layer].update_kwarg("blocks", blocks)


def _rows_like(program: Program, hidden: Node, before: Node, index: int, provider: ProviderFactory) -> Node:
    example = torch.empty(TOKENS, value(hidden).shape[-1], dtype=program.dtype, device="meta")
    rows = reshape(before, program.input(rows_input(index), example, provider), value(hidden).shape)
    return rows if value(hidden).dtype == program.dtype else call(before, aten.to.dtype, rows, value(hidden).dtype)
