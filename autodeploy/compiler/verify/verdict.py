"""Whether a transform kept the graph's results."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from autodeploy.compiler.verify.changes import Changes
from autodeploy.compiler.verify.lockstep import Comparison, Lockstep
from autodeploy.compiler.verify.sample import Sample
from autodeploy.compiler.verify.weights import LARGE, SMALL, made_up
from autodeploy.custom_ops.linear.fp8 import FP8
from autodeploy.model.source import Source
from autodeploy.model.task import Task
from autodeploy.transforms.graph import argument, value
from autodeploy.transforms.program import Program

_LENGTH = 70  # of the longest sequence: more than two blocks, and more than a kernel's tile
_WIDEST_WINDOW = 4096  # that the sample is made long enough to outgrow


@dataclass(frozen=True)
class Verdict:
    compared: int  # nodes
    worst: float  # the largest error among those that agree, as a part of its bound
    node: str | None = None  # the first that differs
    fault: str | None = None


@torch.inference_mode()
def verify(before: Program, after: Program, source: Source) -> Verdict:
    old = _windows(before)
    new = _windows(after)
    # In half precision, rounding could hide one token of a wide window.
    for was, (node, now) in zip(old.values(), new.items(), strict=True) if len(old) == len(new) else ():
        if now != was:
            return Verdict(0, 0.0, node.name, f"{_describe(node)} attends to {now} tokens, where it had {was}")

    changes = Changes(before.graph, after.graph)

    def lockstep(length: int) -> Lockstep:
        sample = Sample(after, length, source.vocab_size, source.task is Task.GENERATE)
        return Lockstep(before, after, changes, sample)

    short = lockstep(_LENGTH)
    if not short.rewritten:
        return Verdict(0, 0.0)
    touched = old.values() if len(old) != len(new) else [new[node] for node in short.rewritten & new.keys()]
    widest = max((window for window in touched if window < after.max_seq_len and window <= _WIDEST_WINDOW), default=0)
    own = source.weights(
        [str(node.target) for each in (before, after) for node in each.graph.find_nodes(op="get_attr")]
    )
    trials = {
        "the deployment's weights": (lockstep(widest + _LENGTH) if widest else short, own),
        "large random weights": (short, made_up([before, after], own, LARGE)),
        "small random weights": (short, made_up([before, after], own, SMALL)),
    }
    if _fp8_caches(after) > _fp8_caches(before):
        del trials["small random weights"]  # their keys and values are below the least that such a cache holds
    compared = set[Node]()
    worst = 0.0
    for weights, (trial, read) in trials.items():
        for found in trial.comparisons(read):
            if found.error > found.bound:
                return Verdict(len(compared), worst, found.node.name, _fault(found, weights))
            compared.add(found.node)
            worst = max(worst, found.error / found.bound)
    return Verdict(len(compared), worst)


def _fp8_caches(program: Program) -> int:
    return sum(value(node).dtype == FP8 for node in map(program.input, program.caches))


def _windows(program: Program) -> dict[Node, int]:
    """How many tokens each op that has a window can see."""
    return {
        node: min(argument(node, "window") or program.max_seq_len, program.max_seq_len)
        for node in program.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
        and any(declared.name == "window" and str(declared.type) == "int" for declared in node.target._schema.arguments)
    }


def _describe(node: Node) -> str:
    return f"the node {node.name}" + (f" ({line})" if (line := node.meta.get("source")) else "")


def _fault(found: Comparison, weights: str) -> str:
    if found.crash:
        cause = str(found.crash).strip().partition("\n")[0]
        return f"{_describe(found.node)} cannot run ({type(found.crash).__name__}: {cause})"
    if found.error == torch.inf:
        return f"with {weights}, {_describe(found.node)} has another shape, or is no longer finite"
    return (
        f"with {weights}, {_describe(found.node)} is off by {found.error:.2g}, and rounding explains {found.bound:.2g}"
    )
