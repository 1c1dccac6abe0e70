import math
import operator
from dataclasses import replace as with_fields
from functools import cache
from typing import NamedTuple

import torch
from torch.fx import Node

from autodeploy.custom_ops.generated.generated import generated
from autodeploy.custom_ops.generated.layout import MOST_PARTIALS, MOST_PIECES, count_pieces, shared_reductions
from autodeploy.custom_ops.launch.library import cuda_paths
from autodeploy.transforms.generate.builder import Builder, NotCoveredError, Value
from autodeploy.transforms.generate.lowering import Lowered, is_view, lower
from autodeploy.transforms.graph import call, constants, is_call, replace, token_axis, value
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

GATHERED = "gathered"  # a key of a kernel's `meta`: the ops that it took the place of

# The limits of one kernel. A chain that would pass one ends, and another begins.
_MOST_STEPS = 200  # the writer follows them by recursion
_MOST_REDUCTIONS = 8  # each has shared memory of its own
_MOST_JOINS = 6  # each may double the code that comes before it


class Needs(NamedTuple):
    """What some ops ask of the kernel that holds them."""

    steps: int = 0
    reductions: int = 0  # that a whole block does together
    joins: int = 0
    wide: bool = False  # a value is too large for one block

    def plus(self, other: "Needs") -> "Needs":
        return Needs(
            self.steps + other.steps,
            self.reductions + other.reductions,
            self.joins + other.joins,
            self.wide or other.wide,
        )

    @property
    def fit(self) -> bool:
        small = self.steps <= _MOST_STEPS and self.reductions <= _MOST_REDUCTIONS and self.joins <= _MOST_JOINS
        return small and not (self.reductions and self.wide)


@transform(after="gather_logits", last=True)
def generate_kernels(program: Program) -> int:
    """On a GPU, each chain of small ops that no other transform took becomes one kernel. Gives their number.

    A chain takes every op that it can, until an op of another kind needs one of its results.
    """
    if not program.gpu or program.gpu.capability < 80:
        return 0
    chains = _Chains(program)
    selections = program.input("logit_rows").users
    for node in list(program.graph.nodes):
        if node._erased:  # a view that a kernel now stores
            continue
        if node in selections:
            chains.end(before=node)  # the ops after it have other rows
        elif needs := chains.needs(node):
            if not is_view(node):
                chains.add(node, needs)
        elif any(map(chains.computes, node.all_input_nodes)):
            chains.end(before=node)
    return chains.count


class _Chains:
    """The chain that is being gathered. Views are no part of it: they are followed wherever they lead."""

    def __init__(self, program: Program) -> None:
        self._dtype = program.dtype
        self._constant = constants(program.graph)
        self._members: list[Node] = []
        self._needs = Needs()
        self.needs = cache(self._try_alone)
        self.count = 0

    def add(self, node: Node, needs: Needs) -> None:
        if not self._needs.plus(needs).fit:
            self.end(before=node)
        self._members.append(node)
        self._needs = self._needs.plus(needs)

    def computes(self, node: Node) -> bool:
        """Whether `node` is a member, or a view of one."""
        return node in self._members or (self._is_followed(node) and self.computes(node.all_input_nodes[0]))

    def end(self, before: Node) -> None:
        """Put the chain's kernel ahead of the node `before`."""
        only_tuned = len(self._members) == 1 and self._members[0].target in cuda_paths
        if self._members and not only_tuned:
            self._generate(before)
        self._members = []
        self._needs = Needs()

    def _try_alone(self, node: Node) -> Needs | None:
        """None if a kernel cannot hold the node."""
        if node.op != "call_function" or node in self._constant:
            return None
        builder = Builder(self._dtype)

        def source(argument: Node) -> Lowered:
            if isinstance(value(argument), list | tuple) and self.needs(argument):
                return lower(builder, argument, source)
            return builder.read(argument)

        try:
            result = lower(builder, node, source)
            ports = [builder.port(each) for each in (node.users if isinstance(result, list) else [node])]
        except NotCoveredError:
            return None
        # A kernel reads whatever has no tokens before it waits for its inputs, which is right only for weights.
        if any(token_axis(each) is None and each not in self._constant for each in builder.sources):
            return None
        reductions = shared_reductions(builder.steps)
        if any(each.rows * each.partials > MOST_PARTIALS for each in reductions):
            return None
        pieces = [*map(count_pieces, ports), *(each.rows * each.pieces for each in reductions)]
        joins = sum(step.op == "cat" for step in builder.steps)
        needs = Needs(len(builder.steps), len(reductions), joins, max(pieces, default=0) > MOST_PIECES)
        return needs if needs.fit else None

    def _is_followed(self, node: Node) -> bool:
        if is_call(node, operator.getitem):
            [parts] = node.all_input_nodes
            if parts not in self._members and not self._is_followed(parts):
                return False  # a result of a kernel of its own
        return is_view(node) and self.needs(node) is not None

    def _is_read_outside(self, node: Node) -> bool:
        return any(
            self._is_read_outside(user) if self._is_followed(user) else user not in self._members for user in node.users
        )

    def _outputs(self, node: Node) -> list[Node]:
        """What to store for the node's other readers: itself, or else its first views that have their tokens first.

        So [1, heads, tokens, head_dim] is stored as the [tokens, heads, head_dim] that attention reads.
        """
        if not self._is_read_outside(node):
            return []
        others = [user for user in node.users if user not in self._members]
        example = value(node)
        tokens_first = isinstance(example, torch.Tensor) and math.prod(example.shape[: token_axis(node)]) == 1
        if tokens_first or not all(map(self._is_followed, others)):
            return [node]
        return [output for view in others for output in self._outputs(view)]

    def _generate(self, before: Node) -> None:
        outputs = [output for member in self._members for output in self._outputs(member)]
        builder = Builder(self._dtype)

        @cache
        def source(node: Node) -> Lowered:
            if node not in self._members and not self._is_followed(node):
                return builder.read(node)
            result = lower(builder, node, source)
            if node in outputs and isinstance(result, Value):
                # Its readers inside the kernel see what those outside will.
                return with_fields(result.cast(value(node).dtype), node=node)
            return result

        for member in self._members:
            source(member)
        chain = builder.chain({output: source(output) for output in outputs})  # type: ignore[misc]
        kernel = call(before, generated, builder.sources, chain.text())
        kernel.meta["source"] = self._members[0].meta.get("source")
        kernel.meta[GATHERED] = [member.target for member in self._members]
        results = [call(before, operator.getitem, kernel, index) for index in range(len(outputs))]
        for output, result in zip(outputs, results, strict=True):
            replace(output, result)
        for output in outputs:
            self._erase(output)
        for result in results:
            self._move_views(result, before)
        self.needs.cache_clear()
        self.count += 1

    def _erase(self, node: Node) -> None:
        """Remove a member or a view that nothing reads any more, and then what only it read."""
        if not node.users and not node._erased and (node in self._members or is_view(node)):
            sources = node.all_input_nodes
            node.graph.erase_node(node)
            for source in sources:
                self._erase(source)

    def _move_views(self, node: Node, before: Node) -> None:
        """Views that were taken before the chain ended must now follow its kernel."""
        for view in [user for user in node.users if user < before and is_view(user)]:
            before.prepend(view)
            self._move_views(view, before)
