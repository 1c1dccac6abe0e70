"""The part of a tensor that each rank holds, and the calls that a rank makes on such parts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Node

from autodeploy.transforms.graph import argument, value


@dataclass(frozen=True, eq=False)
class Part:
    """The entries of one axis that each rank holds. Knowing all ranks' lets each come to the same decisions."""

    axis: int
    mask: NDArray[np.bool_]  # [ranks, the size of the axis]; of the token axis, the size for one token

    @classmethod
    def even(cls, axis: int, size: int, ranks: int) -> Self:
        """Equal stretches in rank order. Where `size` does not divide, the last overlaps the one before."""
        width = -(-size // ranks)
        offsets = np.arange(size) - np.minimum(np.arange(ranks) * width, size - width)[:, None]
        return cls(axis, (offsets >= 0) & (offsets < width))

    @property
    def size(self) -> int:
        """How many entries a rank holds, or 0 if that differs between them."""
        counts = self.mask.sum(1)
        return int(counts[0]) if (counts == counts[0]).all() else 0

    def on(self, axis: int) -> Self:
        return replace(self, axis=axis)


@dataclass(frozen=True)
class Need:
    """An argument of which only a part is read. Without a part, only its dtype and device are."""

    source: Node
    part: Part | None


class Local(NamedTuple):
    """The call that a rank makes in a node's place. Nodes among its arguments are read whole."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Rule = Callable[[Node, Part], Local | None]


class Rules(dict[Any, Rule]):
    """For each op, what finds the call that gives a part of its result, if there is one."""

    def of(self, *targets: Any) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(targets, rule))
            return rule

        return register


def changed(node: Node, /, **changes: Any) -> Local:
    """The node's call with other values for these arguments. A Part stands for that part of the present value."""
    args = list(node.args)
    kwargs = dict(node.kwargs)
    names = [declared.name for declared in node.target._schema.arguments]  # type: ignore[union-attr]
    for name, new in changes.items():
        if isinstance(new, Part):
            if (source := argument(node, name)) is None:
                continue
            new = Need(source, new)
        if (index := names.index(name)) < len(args):
            args[index] = new
        else:
            kwargs[name] = new
    return Local(node.target, tuple(args), kwargs)


def on_first_input(node: Node, part: Part, *rest: Any) -> Local:
    """The node's call on a part of its first argument, and on `rest` if that is given."""
    return Local(node.target, (Need(node.all_input_nodes[0], part), *(rest or node.args[1:])), dict(node.kwargs))


def broadcast_need(source: Any, node: Node, part: Part) -> Any:
    """What `part` of the node reads of an input that is broadcast to its shape."""
    if not isinstance(source, Node) or not isinstance(value(source), torch.Tensor):
        return source
    axis = part.axis - value(node).ndim + value(source).ndim
    return Need(source, part.on(axis)) if axis >= 0 and value(source).shape[axis] > 1 else source
