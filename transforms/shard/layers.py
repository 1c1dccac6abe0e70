"""Which layers the ranks compute together, and how: by the model's `tp_plan`, or where that is silent, by shapes."""

import math
import re

import torch
from torch.fx import Node

from autodeploy.custom_ops.attention.attention import attention
from autodeploy.custom_ops.collectives import all_gather, all_reduce
from autodeploy.custom_ops.compressed.compressed_attention import compressed_attention
from autodeploy.custom_ops.experts.experts import expert_linear, mix_experts
from autodeploy.custom_ops.recurrent.scan import scan
from autodeploy.custom_ops.take import embedding_part, take
from autodeploy.errors import ConfigError
from autodeploy.transforms.gather_logits import vocabulary_projection
from autodeploy.transforms.graph import argument, call, constants, is_call, value
from autodeploy.transforms.patterns import only_user
from autodeploy.transforms.program import Program, Rank
from autodeploy.transforms.shard.parts import Local, Need, Part, changed
from autodeploy.transforms.shard.rules import LINEARS, local_call
from autodeploy.transforms.shard.splitter import Joined

aten = torch.ops.aten

_GATHERED = "colwise_gather_output"  # what a `tp_plan` says where transformers itself cannot follow a split


class Layers:
    def __init__(self, program: Program, rank: Rank) -> None:
        self._program = program
        self._constant = constants(program.graph)
        self._rank, self._ranks = rank
        self._own_choices: dict[Node, Node] = {}
        self._by_rows: set[Node] = set()
        # These are gathered where no later layer takes just a part of them.
        self._gathered = set(program.calls(attention, compressed_attention, scan))
        head = vocabulary_projection(program)
        width = _inputs(head) if head else math.inf  # of the residual stream
        for node in program.calls(*LINEARS):
            weight = argument(node, LINEARS[node.target].weight)
            if node in self._constant or weight not in self._constant or value(weight).ndim != 2:
                continue
            style = program.tp_plan.get(_module(weight), "")
            outputs = value(node).shape[-1]
            ends_a_block = outputs == width and only_user(_input(node)) and style in ("", _GATHERED)
            if node is not head and ("rowwise" in style or ends_a_block):
                self._by_rows.add(node)
            elif node is head or style == _GATHERED or outputs > width:
                self._gathered.add(node)

    def check_sizes(self) -> None:
        attentions = self._program.calls(attention)
        experts = self._program.calls(expert_linear)
        kv_heads = {value(argument(node, "key")).shape[1] for node in attentions}
        counts = {
            value(node).shape[1]: "attention heads" for node in self._program.calls(attention, compressed_attention)
        }
        counts |= {len(value(argument(node, "weight"))): "experts" for node in experts}
        counts = {_inputs(node): "inputs of a linear layer" for node in self._by_rows} | counts

        def obstacles(size: int) -> list[str]:
            uneven = [f"{count} {what}" for count, what in sorted(counts.items()) if count % size]
            return uneven + [f"{count} KV heads" for count in kv_heads if count % size and size % count]

        if found := obstacles(self._ranks):
            sizes = [str(size) for size in range(1, 1 + math.gcd(*counts)) if not obstacles(size)]
            raise ConfigError(
                f"world_size is {self._ranks}, but this model's {found[0]} cannot be split evenly over that many "
                f"ranks. The sizes that work are: {', '.join(sizes)}."
            )

    def joined(self, node: Node) -> Joined | None:
        if node in self._by_rows:
            return self._rows(node)
        if node in self._gathered:
            axis = value(node).ndim - 1 if node.target in LINEARS else 1
            size = value(node).shape[axis]
            local = local_call(node, Part.even(axis, size, self._ranks))
            return local and Joined(local, all_gather, (axis, size))
        if is_call(node, expert_linear):
            return self._experts(node)
        if is_call(node, aten.embedding.default) and node not in self._constant:
            return None if _origin(argument(node, "indices")).target == "positions" else self._embedding(node)
        return None

    def _rows(self, node: Node) -> Joined:
        names = LINEARS[node.target]
        inputs = Part.even(value(_input(node)).ndim - 1, _inputs(node), self._ranks)
        changes: dict[str, Part | Node] = {names.x: inputs, names.weight: inputs.on(1 - names.outputs)}
        if self._rank and names.bias and (bias := argument(node, names.bias)):
            changes[names.bias] = call(node, aten.zeros_like.default, bias)  # the sum must hold it only once
        return Joined(changed(node, **changes), all_reduce)

    def _experts(self, node: Node) -> Joined:
        """Each rank has some experts whole. A pair that chose another rank's is zeros here, up to the last product."""
        choices = argument(node, "choices")
        own = Part.even(0, len(value(argument(node, "weight"))), self._ranks)
        if choices not in self._own_choices:
            self._own_choices[choices] = call(choices.next, aten.sub.Tensor, choices, self._rank * own.size)
        local = changed(node, weight=own, bias=own, choices=self._own_choices[choices])
        return Joined(local, None if _stays_with_its_expert(node, choices) else all_reduce)

    def _embedding(self, node: Node) -> Joined:
        """Cut like the vocabulary projection, so that tied weights stay one tensor."""
        weight = argument(node, "weight")
        count = len(value(weight))
        share = -(-count // self._ranks)
        first = min(self._rank * share, count - share)  # This is where Part.even starts the rank's stretch.
        rows: Node | Need
        if weight.op == "get_attr" and only_user(weight):
            # A Part has a flag for each row and rank, which for a table of n-grams would take gigabytes.
            rows = call(node, take, weight, 0, [first, first + share])
        else:
            rows = Need(weight, Part.even(0, count, self._ranks))
        overlap = self._rank * share - first
        return Joined(Local(embedding_part, (rows, node.args[1], first, overlap), {}), all_reduce)


def _stays_with_its_expert(node: Node, choices: Node) -> bool:
    """Whether the node's rows only go on to another product of the experts that they came from."""
    later = [user for user in node.users if not (is_call(user, expert_linear) and argument(user, "choices") is choices)]
    return all(not is_call(user, mix_experts) and _stays_with_its_expert(user, choices) for user in later)


def _input(linear: Node) -> Node:
    return argument(linear, LINEARS[linear.target].x)


def _inputs(linear: Node) -> int:
    return value(_input(linear)).shape[-1]


def _origin(node: Node) -> Node:
    """The input or the weight that the node is made from, if that is just one."""
    return _origin(node.all_input_nodes[0]) if len(node.all_input_nodes) == 1 else node


def _module(weight: Node) -> str:
    """The name of the weight's module, as a `tp_plan` spells it."""
    return re.sub(r"\.\d+(?=\.)", ".*", str(_origin(weight).target)).rpartition(".")[0]
