import operator
from collections.abc import Iterable
from functools import cache

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from autodeploy.transforms.graph import TOKENS, call, constants, is_call, replace, token_axis, value
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten
VIEWS = aten.unsqueeze.default, aten.reshape.default, aten.transpose.int, aten.select.int, aten.slice.Tensor
OTHERS = aten.to.dtype, aten.cat.default, aten.stack.default, aten.matmul.default, aten.repeat_interleave.self_int
COMPLEX = aten.ones_like.default, aten.polar.default, aten.view_as_real.default
# M-RoPE takes three positions for a token, which for text are equal, and puts its angles together from all three.
SPLITS = aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default, operator.getitem
SECTIONS = *SPLITS, aten.expand.default, aten.copy.default, aten.slice_scatter.default, aten.select_scatter.default
MAX_TABLE_BYTES = 128 * 2**20  # beyond this, the memory is worth more than the few launches
MAX_TOTAL_BYTES = 4 * MAX_TABLE_BYTES  # In some models each layer has angles of its own.


@transform
def tabulate_positions(program: Program) -> int:
    """What depends only on a token's position, such as rope's cos and sin, is computed at load time and looked up."""
    positions = program.input("positions")
    constant = constants(program.graph)
    derived = {positions: None}  # a set in graph order
    for node in program.graph.nodes:
        varying = [source for source in node.all_input_nodes if source not in constant]
        if varying and all(source in derived for source in varying) and _is_per_token(node):
            derived[node] = None
    results = dict.fromkeys(_viewed(node) for node in derived if any(user not in derived for user in node.users))
    worthwhile = _worth_a_table(results, program)

    @cache
    def tabulated(node: Node) -> Node:
        """`node` for every position there is."""
        if node is positions:
            first = next(user for user in derived if user is not positions)
            return call(first, aten.arange.default, program.max_seq_len, dtype=value(node).dtype, device=program.device)
        if node not in derived:
            return node
        args, kwargs = map_arg((node.args, node.kwargs), tabulated)
        return call(node, node.target, *args, **kwargs)  # type: ignore[arg-type]

    tables = {node: tabulated(node) for node in worthwhile}
    for node, table in tables.items():
        table = call(node, aten.contiguous.default, table)
        replace(node, call(node, aten.index_select.default, table, token_axis(node), positions))
    return len(tables)


def _is_per_token(node: Node) -> bool:
    """Tracing has shown that only attention mixes tokens. An embedding is left out, since it is a table already."""
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    if not is_call(node, *VIEWS, *OTHERS, *COMPLEX, *SECTIONS) and not pointwise:
        return False
    example = value(node)[0] if isinstance(value(node), list | tuple) else value(node)
    return isinstance(example, torch.Tensor) and [size for size in example.shape if size >= TOKENS] == [TOKENS]


def _viewed(node: Node) -> Node:
    """Layers take their own views of one result, which must not become a table each."""
    if not is_call(node, *VIEWS, *SPLITS, aten.expand.default):
        return node
    return _viewed(node.all_input_nodes[0])


def _worth_a_table(results: Iterable[Node], program: Program) -> list[Node]:
    """The earliest ones go first, since those are the ones that all layers share."""
    chosen = []
    room = MAX_TOTAL_BYTES
    for node in results:
        size = value(node).nbytes // TOKENS * program.max_seq_len
        if value(node).is_floating_point() and size <= min(MAX_TABLE_BYTES, room):
            chosen.append(node)
            room -= size
    return chosen
