"""Rid an exported graph of writes in place and of subgraphs, so that transforms may move and drop nodes freely."""

import operator
import warnings

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import ExportedProgram
from torch.fx import Node

aten = torch.ops.aten

_ARITHMETIC = {aten.add_, aten.sub_, aten.mul_, aten.div_}
_KEEP_THEIR_DTYPE = {aten.scatter_, aten.masked_fill_}


def functional(program: ExportedProgram) -> ExportedProgram:
    """torch's own pass takes twice as long as the export, so `x /= y` and `x[:n].copy_(y)` are rewritten here."""
    for node in program.graph.nodes:
        if node.target == aten.copy_.default and _fills_private_slice(node):
            _scatter(node)
        elif _writes(node) and _is_private_update(node):
            name, _, overload = node.target.__name__.partition(".")
            node.target = getattr(getattr(aten, name.removesuffix("_")), overload)
    if not any(_writes(node) or isinstance(node.target, HigherOrderOperator) for node in program.graph.nodes):
        return program
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about torch's own code
        return program.run_decompositions({})


def _writes(node: Node) -> bool:
    return (
        isinstance(node.target, OpOverload) and node.target._schema.is_mutable and node.target != aten.detach_.default
    )


def _is_private_update(node: Node) -> bool:
    """Whether the op has a twin with the same result, and no later node can see the tensor by another name."""
    target = node.all_input_nodes[0]
    family = node.target.overloadpacket  # type: ignore[union-attr]
    dtypes = {getattr(source.meta["val"], "dtype", None) for source in node.all_input_nodes}
    has_twin = family in _KEEP_THEIR_DTYPE or (family in _ARITHMETIC and len(dtypes) == 1)
    others = target.users.keys() - {node}
    return (
        has_twin and _makes_a_new_tensor(target) and all(user < node and _makes_a_new_tensor(user) for user in others)
    )


def _fills_private_slice(copy: Node) -> bool:
    """Whether later nodes can see the write only through the whole tensor."""
    view = copy.all_input_nodes[0]
    if view.target != aten.slice.Tensor or copy.users or len(view.users) > 1:
        return False
    whole = view.all_input_nodes[0]
    earlier = [user for user in whole.users if user < copy and user is not view]
    return all(map(_makes_a_new_tensor, (whole, *earlier)))


def _scatter(copy: Node) -> None:
    view = copy.all_input_nodes[0]
    whole = view.all_input_nodes[0]
    copy.target = aten.copy.default
    with copy.graph.inserting_after(copy):
        filled = copy.graph.call_function(aten.slice_scatter.default, (whole, copy, *view.args[1:]), view.kwargs)
    filled.meta = copy.meta | {"val": whole.meta["val"]}
    whole.replace_all_uses_with(filled, delete_user_cb=lambda user: user > filled)


def _makes_a_new_tensor(node: Node) -> bool:
    if node.target is operator.getitem:
        return _makes_a_new_tensor(node.all_input_nodes[0])
    if not isinstance(node.target, OpOverload) or node.target.overloadpacket in (aten.dropout, aten.type_as):
        return False  # those two may return their input, although their schemas do not say so
    return not any(result.alias_info for result in node.target._schema.returns)
