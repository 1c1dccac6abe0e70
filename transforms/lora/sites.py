"""The places of a graph that take an adapter, as `apply_lora` leaves them for the code that fills them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.fx import Node

from autodeploy.core.providers import Limits
from autodeploy.core.step import Step
from autodeploy.custom_ops.lora.products import lora_expand
from autodeploy.custom_ops.lora.tiles import BASE, TILE, make_tiles
from autodeploy.transforms.graph import constants
from autodeploy.transforms.lora.origins import Origin
from autodeploy.transforms.program import Program
from autodeploy.transforms.quantized import stored_names

Kind = Literal["linear", "embedding", "experts"]

SITE = "lora_site"  # This key of a lora_expand's `meta` has its Site.
TILES_INPUT = "adapter_tiles"
SLOTS_INPUT = "adapter_slots"


@dataclass(frozen=True, eq=False)
class Site:
    """One matmul or lookup, and the constants that hold its adapters. custom_ops/lora/products.py has their shapes."""

    kind: Kind
    layers: list[Origin]  # Their rows are outputs and their columns inputs, even for an embedding.
    a: Node
    b: Node
    affine: Node | None
    usages: Node
    max_rank: int
    experts: int = 1  # An adapter takes this many slots in a row.
    # The ranks of a split embedding add up their results, so only one of them may add the adapter's.
    adds_product: bool = True


def sites_of(program: Program) -> list[Site]:
    return list(dict.fromkeys(node.meta[SITE] for node in program.calls(lora_expand)))


def unadapted_weights(program: Program, adapted: set[Node]) -> set[str]:
    """The weights that are read elsewhere than by the `adapted` calls, where an adapter would not reach them."""
    constant = constants(program.graph)
    others = [node for node in program.graph.nodes if node not in constant and node not in adapted]
    read = {source for node in others for source in node.all_input_nodes if source in constant}
    return set().union(*map(stored_names, read))


class BaseModelOnly:
    """The provider of the two inputs while no row has an adapter."""

    def __init__(self, slots: int, limits: Limits) -> None:
        self._slots = slots
        self._max_rows = limits.max_num_tokens
        self._packed = torch.from_numpy(self._pack(np.empty(0, np.int32))).to(limits.device)

    def _pack(self, row_slots: NDArray[np.int32]) -> NDArray[np.int32]:
        """Both inputs in one array, for one copy."""
        padding = np.full(self._max_rows - len(row_slots), BASE, np.int32)
        return np.concatenate([row_slots, padding, make_tiles(row_slots, self._max_rows, self._slots).ravel()])

    def prepare(self, step: Step) -> None:
        """Nothing changes from step to step."""

    def inputs(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            SLOTS_INPUT: self._packed[: len(batch["tokens"])],
            TILES_INPUT: self._packed[self._max_rows :].view(-1, 1 + TILE),
        }
