"""Prove that only our own ops let one token see another.

Packing and caching are right only for such graphs, and a clean export does not show it. So this follows the token
axis from the graph's inputs to its output, through ops that are known to keep tokens apart. Any other op that touches
the axis is an obstacle.

A reshape can merge the token axis with its neighbours. So each tensor has a run length: along its token axis, entry i
belongs to token (i // run) % tokens. Tensors that meet in one op must agree on it.
"""

import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from autodeploy.model.tracing.axes import family, graph_input, tensors, value_inputs
from autodeploy.model.tracing.obstacles import Obstacle, Obstacles
from autodeploy.transforms.graph import TOKENS, argument, token_axis, value

# Elementwise ops that torch does not tag as such in every overload or version.
_ELEMENTWISE = """
    __and__ __or__ __xor__ __lshift__ __rshift__ absolute celu clip complex conj copy divide elu fill floor_divide gelu
    greater greater_equal hardshrink hardsigmoid hardswish hardtanh imag isclose leaky_relu less less_equal log_sigmoid
    masked_fill mish multiply negative not_equal polar real relu6 rsub selu softplus softshrink special_erf
    special_expit square subtract threshold to true_divide where _conj resolve_conj
"""
# Ops that only add, drop, move or repeat whole axes.
_MOVES = """
    adjoint broadcast_tensors broadcast_to expand expand_as moveaxis movedim mT numpy_T one_hot permute repeat squeeze
    stack swapaxes swapdims t tile transpose transpose_copy unsqueeze view_as_real
"""
# Ops that work along the axes that their `dim` names, and treat all other axes alike.
_ALONG_DIM = """
    _log_softmax _softmax all amax amin aminmax any argmax argmin argsort cat chunk concat concatenate count_nonzero
    cummax cummin cumprod cumsum diff flip gather glu index_add index_copy index_fill index_select kthvalue linalg_norm
    linalg_vector_norm log_softmax logcumsumexp logsumexp max mean median min narrow norm prod repeat_interleave roll
    scatter scatter_add scatter_reduce select select_scatter slice slice_scatter softmax sort split split_with_sizes std
    std_mean sum take_along_dim tensor_split topk unbind unfold var var_mean
"""
# Whichever axis these sum over vanishes from their result, so their shapes are proof enough.
_PRODUCTS = "addmm baddbmm bmm ger matmul mm mv outer"
_FILLED = """
    empty empty_like full full_like new_empty new_full new_ones new_zeros ones ones_like zeros zeros_like
"""
_SIZE_ARGUMENTS = ("size", "repeats", "dims")

_MIXING_REMEDY = (
    "Only causal attention, a shift back by a fixed number of tokens and a causal convolution may read other tokens. "
    "Write it as one of those."
)
_SHIFT_REMEDY = (
    "To read the token k places back, write `F.pad(x, (0, 0, k, -k))`. For a convolution, pad only on the left, by "
    "`(kernel_size - 1) * dilation`. No token may read a later one."
)
_SHIFTS = {"cat", "constant_pad_nd", "conv1d", "gather", "index", "index_select", "narrow", "pad", "roll", "slice"}


def check_token_wise(graph: Graph, obstacles: Obstacles) -> None:
    runs: dict[Node, int] = {}
    lost: set[Node] = set()  # These follow from an obstacle, and have no token axis to take up again.
    for node in graph.nodes:
        if node.op == "placeholder":
            runs[node] = 1
        if node.op != "call_function" or not tensors(node):
            continue
        run = None
        if lost.isdisjoint(node.all_input_nodes) and not node.meta.get("refused"):
            try:
                run = _run_length(node, runs)
                if run is None:
                    continue
            except Obstacle as obstacle:
                obstacles.add(obstacle, node.meta.get("source"))
        if all(_axis(result) is not None for result in tensors(node)):
            runs[node] = run or _length(tensors(node)[0]) // TOKENS
        elif run:
            runs[node] = run  # Some of its results are empty.
        else:
            lost.add(node)
    [result] = graph.output_node().all_input_nodes
    if not obstacles and (value(result).ndim != 2 or len(value(result)) != TOKENS):
        reason = "Its result is not one row for each token"
        obstacles.add(Obstacle(reason, "Return logits of shape [batch, tokens, vocabulary]."), None)


def has_memory(graph: Graph) -> bool:
    """Whether any token sees another. Our ops that do so are the ones that take the positions."""
    return any(_is_ours(node) for node in graph_input(graph, "positions").users)


def is_elementwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags:
        return False
    is_binary_extreme = family(node) in ("max", "min") and len(node.all_input_nodes) == 2
    return torch.Tag.pointwise in tags or family(node) in _ELEMENTWISE.split() or is_binary_extreme


def _is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "autodeploy"


def _axis(example: Tensor) -> int | None:
    """The token axis, if there is just one."""
    axes = [axis for axis, size in enumerate(example.shape) if size and size % TOKENS == 0]
    return axes[0] if len(axes) == 1 and example.shape[axes[0]] % TOKENS**2 else None


def _length(example: Tensor) -> int:
    axis = _axis(example)
    return 0 if axis is None else example.shape[axis]


def _run_length(node: Node, runs: dict[Node, int]) -> int | None:
    """The run length of the node's results, or None if they do not depend on the tokens."""
    name = family(node)
    sources = [source for source in value_inputs(node) if source in runs]
    results = [result for result in tensors(node) if result.numel()]
    sized_by_tokens = _takes_the_length(node)
    if not results:
        return None
    if not sources:
        if not sized_by_tokens and not any(_length(result) or result.numel() % TOKENS == 0 for result in results):
            return None
        if _length(results[0]) and (name in _FILLED.split() or _spreads_a_constant(node)):
            return _length(results[0]) // TOKENS
        raise _counts_tokens(node)
    if node.target is operator.getitem:
        return runs[sources[0]]
    if not all(_length(result) for result in results):
        raise _mixes(node)
    if name == "reshape":
        return _run_after_reshape(node, runs[sources[0]])
    if _is_ours(node):
        return _run_after_our_op(node, sources, runs)
    if len({(runs[source], _length(value(source))) for source in sources}) > 1:
        raise _mixes(node)
    run = runs[sources[0]]
    growth = _length(results[0]) / _length(value(sources[0]))
    if name == "repeat_interleave" and _repeats_each_token(node):
        return run * int(growth)
    if (growth != 1 and name not in ("repeat", "tile")) or not _keeps_tokens_apart(node, sources):
        raise _mixes(node)
    return run


def _takes_the_length(node: Node) -> bool:
    """Whether the number of tokens is an argument. It may only size a result, since a batch has many sequences."""
    lengths = {source for source in node.all_input_nodes if not tensors(source) and source.op == "call_function"}
    if not lengths:
        return False
    schema = getattr(node.target, "_schema", None)
    for declared in schema.arguments if schema else ():
        given = argument(node, declared.name)
        used = lengths.intersection(
            item for item in (given if isinstance(given, list | tuple) else [given]) if isinstance(item, Node)
        )
        if used and (declared.name not in _SIZE_ARGUMENTS or any(value(size) % TOKENS for size in used)):
            raise _counts_tokens(node)
    return True


def _spreads_a_constant(node: Node) -> bool:
    """Whether the op gives every token the same values."""
    if family(node) in ("expand", "expand_as", "broadcast_to", "copy", "fill"):
        return True
    if family(node) not in ("repeat", "tile"):
        return False
    source = value(node.all_input_nodes[0])
    result = value(node)
    from_end = (token_axis(node) or 0) - result.ndim
    return -from_end > source.ndim or source.shape[from_end] == 1


def _run_after_reshape(node: Node, run: int) -> int:
    """A reshape keeps the distance in memory from one token to the next, which must fall within one axis."""
    source = value(node.all_input_nodes[0])
    result = value(node)
    distance = run * math.prod(source.shape[(_axis(source) or 0) + 1 :])
    new_run, left_over = divmod(distance, math.prod(result.shape[(_axis(result) or 0) + 1 :]))
    if left_over or _length(result) // TOKENS % new_run:
        remedy = "Transpose the token axis to where it belongs before the reshape."
        raise Obstacle(f"{node.target} deals one token's values out to others", remedy)
    return new_run


def _run_after_our_op(node: Node, sources: list[Node], runs: dict[Node, int]) -> int:
    """Our ops take and give rows in the order of the tokens."""
    if any(token_axis(source) != 0 or runs[source] * TOKENS != len(value(source)) for source in sources):
        raise _mixes(node)
    return len(tensors(node)[0]) // TOKENS


def _repeats_each_token(node: Node) -> bool:
    if node.target != torch.ops.aten.repeat_interleave.self_int or argument(node, "dim") is None:
        return False
    return bool(argument(node, "dim") % value(node).ndim == token_axis(node))


def _keeps_tokens_apart(node: Node, sources: list[Node]) -> bool:
    name = family(node)
    if is_elementwise(node) or name in _MOVES.split() or name in _PRODUCTS.split():
        return True
    if name in _ALONG_DIM.split():
        return _avoids_the_token_axis(node, sources)
    if name in _RULES:
        return _RULES[name](node, sources)
    remedy = "Write it with common ops. If it is your own elementwise op, give it `torch.Tag.pointwise`."
    raise Obstacle(f"{node.target} is not known to keep tokens apart", remedy)


def _avoids_the_token_axis(node: Node, sources: list[Node]) -> bool:
    if family(node) in ("index_select", "gather", "take_along_dim") and node.args[0] not in sources:
        return True  # Each token looks up its own entries in a table.
    declared = [each.name for each in node.target._schema.arguments]  # type: ignore[union-attr]
    given = next((argument(node, name) for name in ("dim", "dims", "dimension") if name in declared), None)
    dims = given if isinstance(given, list | tuple) else [given]
    if not dims or given is None:
        return False  # That means all axes, or the flattened tensor.
    if family(node) in ("index_add", "index_copy", "index_fill") and argument(node, "index") in sources:
        return False
    axis = token_axis(sources[0])
    if family(node).startswith(("gather", "scatter")):
        # Along its other axes, an index covers only as many entries as it has, from the first.
        is_aligned = all(token_axis(source) == axis for source in sources)
        if not is_aligned or argument(node, "index") not in sources:
            return False
    return all(dim % value(sources[0]).ndim != axis for dim in dims)


def _before_last(count: Callable[[Node], int]) -> Callable[[Node, list[Node]], bool]:
    """The rule for an op that works on the last `count` axes of its first input, and has no tokens in the others."""

    def rule(node: Node, sources: list[Node]) -> bool:
        return sources == [node.args[0]] and (token_axis(sources[0]) or 0) < value(sources[0]).ndim - count(node)

    return rule


def _pads_other_axes(node: Node, sources: list[Node]) -> bool:
    from_end = value(node).ndim - 1 - (token_axis(node) or 0)
    return not any(argument(node, "pad")[2 * from_end : 2 * from_end + 2])


def _indexes_other_axes(node: Node, sources: list[Node]) -> bool:
    """table[ids], or x[..., columns]"""
    if node.args[0] not in sources:
        return True
    indices = argument(node, "indices")
    axis = token_axis(sources[0]) or 0
    return len(sources) == 1 and (axis >= len(indices) or indices[axis] is None)


def _writes_own_entries(node: Node, sources: list[Node]) -> bool:
    """x[mask] = 0, or x[..., columns] = y"""
    indices = argument(node, "indices")
    if node.args[0] not in sources:
        return False
    if len(indices) == 1 and value(indices[0]).dtype == torch.bool:
        return value(argument(node, "values")).numel() == 1
    axis = token_axis(sources[0]) or 0
    return not set(sources) & set(indices) and (axis >= len(indices) or indices[axis] is None)


def _keeps_the_token_label(node: Node, sources: list[Node]) -> bool:
    """In an einsum, the token axes of all operands must have one label."""
    terms = argument(node, "equation").replace(" ", "").partition("->")[0].split(",")
    labels: set[str | int] = set()
    for term, operand in zip(terms, argument(node, "tensors"), strict=True):
        if operand in sources:
            left, dots, right = term.partition("...")
            unnamed = range(len(left) + len(right) - value(operand).ndim, 0) if dots else ()
            labels.add([*left, *unnamed, *right][token_axis(operand) or 0])
    return len(labels) == 1


def _convolves_within_a_token(node: Node, sources: list[Node]) -> bool:
    """The tokens are its batch, or its kernel has one tap."""
    if sources != [node.args[0]]:
        return False
    weight = value(argument(node, "weight"))
    is_batch = token_axis(sources[0]) == 0 and value(sources[0]).ndim == weight.ndim
    return is_batch or (math.prod(weight.shape[2:]) == 1 and token_axis(sources[0]) == value(sources[0]).ndim - 1)


_RULES: dict[str, Callable[[Node, list[Node]], bool]] = {
    "linear": _before_last(lambda _: 1),
    "view": _before_last(lambda _: 1),  # As another dtype. Every other view is a reshape by now.
    "view_as_complex": _before_last(lambda _: 1),
    "tril": _before_last(lambda _: 2),
    "triu": _before_last(lambda _: 2),
    "layer_norm": _before_last(lambda node: len(argument(node, "normalized_shape"))),
    "rms_norm": _before_last(lambda node: len(argument(node, "normalized_shape"))),
    "group_norm": _before_last(lambda node: value(node).ndim - 1),
    "prelu": _before_last(lambda _: 0),
    "batch_norm": lambda node, sources: sources == [node.args[0]] and not argument(node, "training"),
    "embedding": lambda node, sources: sources == [argument(node, "indices")],
    "pad": _pads_other_axes,
    "constant_pad_nd": _pads_other_axes,
    "index": _indexes_other_axes,
    "index_put": _writes_own_entries,
    "einsum": _keeps_the_token_label,
    "conv1d": _convolves_within_a_token,
    "conv2d": _convolves_within_a_token,
}


def _mixes(node: Node) -> Obstacle:
    remedy = _SHIFT_REMEDY if family(node) in _SHIFTS else _MIXING_REMEDY
    return Obstacle(f"{node.target} mixes tokens outside attention", remedy)


def _counts_tokens(node: Node) -> Obstacle:
    return Obstacle(
        f"{node.target} depends on the length of the sequence",
        "A token's result must not change as later ones arrive. Use its position, `torch.arange(T)`, in place of T.",
    )
