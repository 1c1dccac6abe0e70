"""Give every linear layer, embedding and layer of experts an adapter for each row of the batch.

The layer itself stays as it is, so later transforms still give it the kernel for its format.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from autodeploy.custom_ops.experts.experts import expert_linear
from autodeploy.custom_ops.experts.route import route
from autodeploy.custom_ops.launch.vectors import VECTOR
from autodeploy.custom_ops.lora.products import GROUP, can_gate, lora_expand, lora_lookup, lora_shrink
from autodeploy.custom_ops.lora.tiles import BASE, TILE
from autodeploy.custom_ops.take import embedding_part
from autodeploy.transforms.fuse_linears import activation_after
from autodeploy.transforms.graph import TOKENS, argument, call, replace, reshape, token_axis, value
from autodeploy.transforms.lora.origins import Origin, origins
from autodeploy.transforms.lora.sites import (
    SITE,
    SLOTS_INPUT,
    TILES_INPUT,
    BaseModelOnly,
    Kind,
    Site,
    unadapted_weights,
)
from autodeploy.transforms.patterns import cast, hoist_constants
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import LoraRoom, Program
from autodeploy.transforms.quantized import stored_names

aten = torch.ops.aten

_EXPERT_BYTES = 2 << 30  # Unless a rank is set for them, the experts' slots take no more memory than this.


# linear(x, weight, bias) becomes lora_expand(linear(x, weight, bias), lora_shrink(x, a), b)
@transform(
    after=("gather_logits", "fuse_routing", "merge_linears", "fuse_activations", "fuse_recurrent"),
    before=("fuse_experts", "pack_cpu_weights", "quantize_fp8", "keep_packed", "fuse_linears"),
)
def apply_lora(program: Program) -> int:
    """It does nothing without `enable_lora`. Gives the number of layers that take adapters."""
    if not program.lora:
        return 0
    constant = hoist_constants(program.graph)

    def layers(*targets: Any) -> list[Node]:
        calls = [node for node in program.calls(*targets) if node not in constant]
        return [node for node in calls if argument(node, "weight") in constant and value(node).dtype == program.dtype]

    linears = [node for node in layers(aten.linear.default) if _has_a_row_for_each_token(node)]
    linears = [node for node in linears if value(argument(node, "weight")).ndim == 2]
    embeddings = [node for node in layers(aten.embedding.default, embedding_part) if _has_a_row_for_each_token(node)]
    experts = layers(expert_linear)
    expert_rank = _expert_rank(program.lora, experts)
    experts = experts if expert_rank else []
    routers = [node for node in program.calls(route) if experts and argument(node, "weight") in constant]

    adapter = _Adapter(program, program.lora, {*linears, *embeddings, *experts, *routers})
    for node in embeddings:
        adapter.add_to_embedding(node)
    for node in experts:
        adapter.add_to_experts(node, expert_rank)
    for node in routers:
        adapter.add_to_router(node)
    for node in linears:
        adapter.add_to_linear(node)
    return len(program.calls(lora_expand))


def _has_a_row_for_each_token(node: Node) -> bool:
    return value(node).numel() == TOKENS * value(node).shape[-1]


def _expert_rank(room: LoraRoom, experts: list[Node]) -> int:
    if room.max_expert_rank is not None:
        return room.max_expert_rank
    weights = [value(argument(node, "weight")) for node in experts]
    bytes_per_rank = room.slots * sum(len(each) * sum(each.shape[1:]) * each.itemsize for each in weights)
    return min(room.max_rank, _EXPERT_BYTES // max(bytes_per_rank, 1) // GROUP * GROUP)


class _Adapter:
    def __init__(self, program: Program, room: LoraRoom, nodes: set[Node]) -> None:
        self._program = program
        self._room = room
        self._sites: dict[tuple[Kind, Node], Site] = {}  # A model that loops over its layers has one for all turns.
        self._pair_slots: dict[Node, Node] = {}
        self._origins = {node: origins(argument(node, "weight")) for node in nodes}
        # An adapter must reach every use of a weight, or none.
        self._unreachable = unadapted_weights(program, nodes)
        for node, runs in self._origins.items():
            if not all(run.name for run in runs):
                self._unreachable |= stored_names(argument(node, "weight")) - {run.name for run in runs}
        provider = partial(BaseModelOnly, room.slots)
        example = partial(torch.empty, dtype=torch.int32, device="meta")
        self._tiles = program.input(TILES_INPUT, example(1, 1 + TILE), provider)
        self._slots = program.input(SLOTS_INPUT, example(TOKENS), provider)

    def add_to_linear(self, linear: Node) -> None:
        if not (site := self._site("linear", linear, self._origins[linear], self._room.max_rank)):
            return
        [selection] = [user for user in self._program.input("logit_rows").users if user.users]
        assignment = self._slots_of_logit_rows(selection) if linear > selection else self._tiles
        sums = call(linear, lora_shrink, linear.args[0], site.a, site.usages, assignment, 1)
        _expand(linear, sums, site, assignment)

    def add_to_embedding(self, node: Node) -> None:
        runs = self._origins[node]
        if len(runs) > 1:
            return
        # Every rank of a split table looks up all ids in the adapter.
        table = runs[0].with_entries(-2, np.arange(runs[0].shape[0])) if node.target is embedding_part else runs[0]
        adds_product = node.target is not embedding_part or argument(node, "first") == 0
        if site := self._site("embedding", node, [table.transposed()], self._room.max_rank, adds_product):
            _expand(node, call(node, lora_lookup, node.args[1], site.a, self._slots), site, self._tiles)

    def add_to_experts(self, node: Node, max_rank: int) -> None:
        if not (site := self._site("experts", node, self._origins[node], max_rank)):
            return
        x = argument(node, "x")
        slots = self._slots_of_pairs(node, argument(node, "choices"), site.experts)
        sums = call(node, lora_shrink, x, site.a, site.usages, slots, len(value(node)) // len(value(x)))
        _expand(node, sums, site, slots)

    def add_to_router(self, node: Node) -> None:
        """route(x, weight) becomes route(linear(x, weight) + change, identity), with the logits in float32."""
        x, weight = argument(node, "x"), argument(node, "weight")
        dtype = self._program.dtype
        if value(x).dtype != dtype or not (
            site := self._site("linear", node, self._origins[node], self._room.max_rank)
        ):
            return
        do = partial(call, node)
        logits = do(aten.linear.default, cast(node, x, torch.float32), cast(node, weight, torch.float32))
        sums = do(lora_shrink, x, site.a, site.usages, self._tiles, 1)
        change = do(aten.zeros_like.default, logits, dtype=dtype)
        node.update_arg(0, do(aten.add.Tensor, logits, change))
        node.update_arg(1, do(aten.eye.default, len(value(weight)), dtype=torch.float32, device=self._program.device))
        _expand(change, sums, site, self._tiles)

    def _site(self, kind: Kind, node: Node, runs: list[Origin], max_rank: int, adds: bool = True) -> Site | None:
        weight = argument(node, "weight")
        layers = [Origin(None, run.shape, run.entries) if run.name in self._unreachable else run for run in runs]
        if not any(layer.name for layer in layers):
            return None
        if (kind, weight) in self._sites:
            return self._sites[kind, weight]

        def zeros(dtype: torch.dtype, *shape: int) -> Node:
            size = [self._room.slots * experts, *shape]
            return call(weight, aten.zeros.default, size, dtype=dtype, device=self._program.device)

        experts = len(value(weight)) if kind == "experts" else 1
        groups = math.ceil(max_rank / GROUP)
        outputs = sum(_widths(layers))
        self._sites[kind, weight] = Site(
            kind,
            layers,
            a=zeros(self._program.dtype, len(layers), groups * GROUP, len(layers[0].columns)),
            b=zeros(self._program.dtype, groups, outputs, GROUP),
            affine=None if node.target in (expert_linear, route) else zeros(torch.float32, 2, outputs),
            usages=zeros(torch.int32, len(layers), 2),
            max_rank=max_rank,
            experts=experts,
            adds_product=adds,
        )
        return self._sites[kind, weight]

    def _slots_of_logit_rows(self, selection: Node) -> Node:
        """The head runs apart from the batch, on any of its rows. So each row carries its slot, in further columns."""
        hidden = selection.all_input_nodes[0]
        axis = token_axis(selection)
        rows = selection.args[2]
        *leading, width = value(hidden).shape
        slots = reshape(selection, call(selection, aten.to.dtype, self._slots, value(hidden).dtype), [*leading, 1])
        joined = call(selection, aten.cat.default, [hidden, *[slots] * VECTOR], -1)
        picked = call(selection, aten.index_select.default, joined, axis, rows)
        own_slots = call(selection, aten.to.dtype, call(selection, aten.select.int, picked, -1, width), torch.int32)
        replace(selection, call(selection, aten.slice.Tensor, picked, -1, 0, width))
        return reshape(selection, own_slots, [TOKENS])

    def _slots_of_pairs(self, before: Node, choices: Node, experts: int) -> Node:
        """slot * experts + choice, or BASE if the token has no adapter or another rank has the expert."""
        if choices not in self._pair_slots:
            do = partial(call, before)
            slots = do(aten.unsqueeze.default, self._slots, 1)
            is_here = do(aten.logical_and.default, do(aten.ge.Scalar, choices, 0), do(aten.lt.Scalar, choices, experts))
            is_adapted = do(aten.logical_and.default, is_here, do(aten.ge.Scalar, slots, 0))
            own = do(aten.add.Tensor, do(aten.mul.Tensor, slots, experts), choices)
            pairs = do(aten.to.dtype, do(aten.where.ScalarOther, is_adapted, own, BASE), torch.int32)
            self._pair_slots[choices] = do(aten.reshape.default, pairs, [-1])
        return self._pair_slots[choices]


def _widths(layers: Sequence[Origin]) -> list[int]:
    """The last is padded for the kernel, as an odd vocabulary needs."""
    *others, last = [len(layer.rows) for layer in layers]
    return [*others, last + -last % VECTOR]


def _expand(layer: Node, sums: Node, site: Site, assignment: Node) -> None:
    """The activation after the layer must wait for the adapter's part, and so moves into lora_expand."""
    widths = _widths(site.layers)
    outputs = value(layer).shape[-1]
    padding = sum(widths) - outputs
    last, activation, gated = activation_after(layer)
    if padding or site.kind == "experts" or (gated and not can_gate(widths)):
        last = layer
        activation = "identity"
        gated = False
    readers = list(last.users)
    do = partial(call, layer.next)
    y = do(aten.constant_pad_nd.default, layer, [0, padding]) if padding else layer
    result = do(lora_expand, y, sums, site.b, site.affine, site.usages, assignment, widths, activation, gated)
    result.meta[SITE] = site
    if padding:
        result = do(aten.contiguous.default, do(aten.slice.Tensor, result, -1, 0, outputs))
    for reader in readers:
        reader.replace_input_with(last, result)
    result.meta["replaces"] = [last.name]  # `replace` would also have rewired the padding.
