"""Work out for which lengths of a sequence an exported graph holds."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import sympy  # type: ignore[import-untyped]
import torch
from torch.export import ExportedProgram
from torch.utils._sympy.functions import Min

from autodeploy.model.tracing.obstacles import Obstacle, Obstacles
from autodeploy.transforms.graph import TOKENS

EXAMPLE_TOKENS = 13  # An example of 1 would fix the length. The graph still runs on 1.
SHORT_EXAMPLE_TOKENS = 5
_TRIED = (*range(2, 34), *(2**power + step for power in range(6, 20) for step in (-1, 0, 1)), 100, 1000, 10_000)


class Branch(NamedTuple):
    """A test of the length in the model's own code. The graph holds only where `condition` does."""

    condition: sympy.Basic
    source: str | None


@contextmanager
def recording_branches(obstacles: Obstacles) -> Iterator[list[Branch]]:
    """torch has guards of its own, such as that a slice is longer than 1. Those do not change what a graph means."""
    branches: list[Branch] = []
    decide = torch.SymBool.__bool__
    fix = torch.SymInt.__int__

    def note(condition: sympy.Basic) -> None:
        caller = sys._getframe(2)
        if caller.f_code.co_name == "__bool__" and caller.f_back:  # `if length % 2:` comes by way of SymInt.
            caller = caller.f_back
        if condition.free_symbols and caller.f_globals.get("__name__", "").partition(".")[0] != "torch":
            branches.append(Branch(condition, obstacles.current_source()))

    def record_test(test: torch.SymBool) -> bool:
        condition = test.node.expr
        taken = decide(test)
        note(condition if taken else sympy.Not(condition))
        return taken

    def record_int(size: torch.SymInt) -> int:
        expression = size.node.expr
        number = fix(size)
        note(sympy.Eq(expression, number))
        return number

    with (
        patch.object(torch.SymBool, "__bool__", record_test),
        patch.multiple(torch.SymInt, __int__=record_int, __index__=record_int),
    ):
        yield branches


def longest_length(program: ExportedProgram) -> int | None:
    """The length at which an assertion or a slice of a table ends the graph, if any does."""
    uppers = [allowed.upper for length, allowed in program.range_constraints.items() if length.is_Symbol]
    limits = [int(upper) for upper in uppers if upper < 2**31]
    for node in program.graph.nodes:
        for size in getattr(node.meta.get("val"), "shape", ()):
            if isinstance(size, torch.SymInt):
                limits += _caps(size.node.expr).values()
    return min(limits, default=None)


def failing(branches: list[Branch], length: int) -> Branch | None:
    """The first test that would go the other way for this length."""
    return next((branch for branch in branches if not _substitute(branch.condition, length)), None)


def shortest_length(branches: list[Branch], example: int) -> int:
    """Down to where the example's path is taken."""
    if example > EXAMPLE_TOKENS:
        return example  # Such an example is chosen just past the end of another path.
    return next((length + 1 for length in range(example - 1, 1, -1) if failing(branches, length)), 2)


def check_branches(branches: list[Branch], example: int, longest: int | None, obstacles: Obstacles) -> bool:
    """Add an obstacle for each test that goes both ways from `example` to `longest`. Returns whether there is one."""
    tried = [length for length in (example + 1, *_TRIED) if example < length <= (longest or length)]
    found = False
    for branch in dict.fromkeys(branches):
        if failed := next((length for length in tried if failing([branch], length)), None):
            obstacles.add(branch_obstacle(example, failed), branch.source)
            found = True
    return found


def branch_obstacle(one: int, other: int) -> Obstacle:
    return Obstacle(
        f"It takes another path for {one} tokens than for {other}",
        "Compute the same thing for all lengths, with no loop over the tokens. An upper limit is fine.",
    )


def concrete(example: Any) -> Any:
    """A traced value as it is for TOKENS tokens, on the meta device."""
    if isinstance(example, torch.Tensor):
        return torch.empty(concrete(example.shape), dtype=example.dtype, device="meta")
    if isinstance(example, list | tuple):
        return [concrete(item) for item in example]
    return int(_substitute(example.node.expr, TOKENS)) if isinstance(example, torch.SymInt) else example


def is_even(example: Any) -> bool:
    """Whether each size is a polynomial in the length, so that its value for TOKENS tokens tells what it is."""
    if isinstance(example, torch.Tensor):
        return is_even(example.shape)
    if isinstance(example, list | tuple):
        return all(map(is_even, example))
    return not isinstance(example, torch.SymInt) or _is_even(example.node.expr)


@cache
def _is_even(size: sympy.Expr) -> bool:
    if size.is_polynomial():
        return True
    multiple = round(_substitute(size, TOKENS) / TOKENS)
    return len({_substitute(size, length) - multiple * length for length in (*range(12, 20), 64, TOKENS)}) == 1


@cache
def _caps(size: sympy.Expr) -> dict[sympy.Expr, int]:
    """Each `min(length, n)` in a size, with its n. Within the context, that is the length."""
    found = [term for term in size.atoms(Min, sympy.Min) if len(term.args) == 2 and term.args[0].is_Integer]
    return {term: int(term.args[0]) for term in found if term.args[1].is_Symbol and term.args[0] > SHORT_EXAMPLE_TOKENS}


@cache
def _substitute(expression: sympy.Basic, length: int) -> Any:
    uncapped = expression.xreplace({term: term.args[1] for term in _caps(expression)})
    return uncapped.xreplace(dict.fromkeys(uncapped.free_symbols, sympy.Integer(length)))
