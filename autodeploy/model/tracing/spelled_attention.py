"""Turn attention, however a model spells it, into our `attention` op.

There are three spellings: a call through transformers' AttentionInterface, a call of `scaled_dot_product_attention`,
and a softmax between two products. In each, the mask and the scale are found by evaluating them (see masks.py).
"""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import Argument

from autodeploy.custom_ops.attention.attention import attention
from autodeploy.model.tracing.axes import (
    ancestors,
    descendants,
    family,
    graph_input,
    is_square,
    permutation,
    permute,
)
from autodeploy.model.tracing.compression import appended_entries, attend_to_entries
from autodeploy.model.tracing.distance_bias import bias_by_distance, other_bias
from autodeploy.model.tracing.evaluate import Evaluator, Index, NotComputableError
from autodeploy.model.tracing.hooks import masked_attention
from autodeploy.model.tracing.masks import Reach, Scores, Scoring, read_scoring
from autodeploy.model.tracing.obstacles import Obstacle, Obstacles
from autodeploy.model.tracing.products import Label, Operand, as_heads, matrices, read_product
from autodeploy.model.tracing.token_wise import is_elementwise
from autodeploy.transforms.graph import TOKENS, argument, call, constants, is_call, reshape, value

aten = torch.ops.aten

_USUAL_FORM = (
    "Write it as `softmax(q @ k.transpose(-2, -1) * scale + mask, dim=-1) @ v`, or call "
    "`F.scaled_dot_product_attention(q, k, v, is_causal=True)`."
)


def recognize_attention(
    graph: Graph, buffers: Mapping[str, Tensor], limit: int | None, generates: bool, obstacles: Obstacles
) -> None:
    """`limit` is the longest sequence that the graph holds for."""
    for node in [node for node in graph.nodes if is_square(node)]:
        if family(node) == "baddbmm":
            _split_baddbmm(node)
        elif family(node) == "index_put":
            _write_by_where(node)
    finder = _Finder(graph, buffers, limit, generates, obstacles)
    for node in list(graph.nodes):
        try:
            if is_call(node, masked_attention):
                finder.from_interface(node)
            elif family(node) == "scaled_dot_product_attention":
                finder.from_fused_call(node)
            elif is_square(node) and (softmax := _read_softmax(node)):
                finder.from_softmax(node, *softmax)
        except (Obstacle, RuntimeError, IndexError) as error:  # torch raises those for shapes that are not heads.
            obstacles.add(error if isinstance(error, Obstacle) else _unrecognized(), node.meta.get("source"))
            _cut_out(node)


@dataclass
class _Chain:
    """The ops from the product of queries and keys to the softmax."""

    product: Node
    axes: tuple[int, int]  # Those of the queries and the keys, counted from the end.
    skipped: dict[Node, Node] = field(default_factory=dict)  # These change nothing, or are applied elsewhere.
    learned_scales: list[Node] = field(default_factory=list)


class _Finder:
    def __init__(
        self, graph: Graph, buffers: Mapping[str, Tensor], limit: int | None, generates: bool, obstacles: Obstacles
    ) -> None:
        self._buffers = buffers
        self._limit = limit
        self._generates = generates
        self._obstacles = obstacles
        self._positions = graph_input(graph, "positions")
        self._graph = graph
        self._masks: dict[tuple[Node | None, bool], Reach] = {}

    def from_interface(self, node: Node) -> None:
        *inputs, mask, causal, scale, softcap, selected, bias = node.args
        if appended := appended_entries(*(argument(node, name) for name in ("key", "value", "mask"))):
            reach = self._reach(node, appended.key_mask, bool(causal))
            _replace(node, attend_to_entries(node, appended, reach, self._buffers, self._limit))
            return
        if any(len(value(heads)) != TOKENS for heads in inputs[:3]):  # type: ignore[arg-type]
            raise _other_keys()
        reach = self._reach(node, mask, bool(causal))  # type: ignore[arg-type]
        if bias and (softcap or selected):
            raise other_bias()
        by_distance = bias_by_distance(node, bias, self._buffers, self._limit) if isinstance(bias, Node) else None
        node.target = attention
        node.args = tuple(inputs)
        node.kwargs = _options(Scoring(reach, scale, softcap))  # type: ignore[arg-type]
        if selected:
            node.update_kwarg("selected", selected)
        if by_distance:
            node.update_kwarg("bias", by_distance)

    def from_fused_call(self, node: Node) -> None:
        """F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)"""
        if argument(node, "dropout_p"):
            remedy = "Pass `dropout_p=self.dropout if self.training else 0.0`."
            raise Obstacle("Its attention drops scores at random even in eval mode", remedy)
        query, key, values = (matrices(argument(node, name), "t", "d") for name in ("query", "key", "value"))
        batch = _batch(matrices(node, "t", "d"), "t", "d")
        # With enable_gqa, keys have fewer heads than queries without broadcasting.
        key_batch = batch | {-1: key.size(-1)} if argument(node, "enable_gqa") else batch
        heads = _heads(node, (query, batch, "t"), (key, key_batch, "t"), (values, key_batch, "t"))
        scale = argument(node, "scale")
        if isinstance(scale, Node):
            raise Obstacle("The scale of its attention depends on the length", "Scale the queries by their positions.")
        reach = self._reach(node, argument(node, "attn_mask"), argument(node, "is_causal"))
        scale = query.size("d") ** -0.5 if scale is None else scale
        result = self._attend(node, heads, Scoring(reach, float(scale), 0.0))
        _replace(node, reshape(node, result, value(node).shape))

    def from_softmax(self, softmax: Node, scores: Node, key_axis: int) -> None:
        """softmax(query @ key.mT * scale + mask, key_axis) @ value"""
        shape = value(softmax).shape
        square = [axis - len(shape) for axis, size in enumerate(shape) if size == TOKENS]
        key_axis = key_axis % len(shape) - len(shape)
        if key_axis not in square:
            raise _wrong_axis()
        [query_axis] = set(square) - {key_axis}
        mixing, weights, values, result_labels = _find_mixing(softmax, (query_axis, key_axis))
        chain = self._find_chain(scores, (query_axis, key_axis))

        product = read_product(chain.product)
        assert product
        row, column = (product.labels[axis] for axis in chain.axes)
        query, key = product[:2] if row in product.left.labels else (product.right, product.left)
        batch = _batch(Operand(chain.product, product.labels), row, column)
        value_row, value_column = (weights.labels[axis] for axis in chain.axes)
        value_batch = _batch(weights, value_row, value_column)
        if math.prod(batch.values()) != math.prod(value_batch.values()):
            raise _unrecognized()
        heads = _heads(mixing, (query, batch, row), (key, batch, column), (values, value_batch, value_column))
        for scaling in chain.learned_scales:
            heads[0] = _scale_queries(mixing, heads[0], scaling, chain.skipped[scaling])

        scoring = self._read(self._chain_scores(scores, chain), softmax)
        result = self._attend(mixing, heads, scoring)
        features = [label for label in result_labels if label not in value_batch and label != value_row]
        labels = [*value_batch, value_row, *features]
        if len(features) != 1 or set(labels) != set(result_labels):
            raise _unrecognized()
        result = reshape(mixing, result, (*value_batch.values(), TOKENS, value(result).shape[-1]))
        _replace(mixing, permute(mixing, result, [labels.index(label) for label in result_labels]))

    def _find_chain(self, scores: Node, axes: tuple[int, int]) -> _Chain:
        from_tokens = descendants(graph_input(self._graph, "tokens"))
        path: list[tuple[Node, Node]] = []
        node = scores
        while not read_product(node):
            sources = [source for source in node.all_input_nodes if source in from_tokens]
            if _subtracts_the_largest(node, axes[1]):
                sources = sources[:1]
            elif len(sources) > 1:
                raise _depends_on("the tokens")
            elif not (is_elementwise(node) or _regroups_heads(node, axes)):
                raise _unrecognized()
            if not sources or not is_square(sources[0]):
                raise _unrecognized()
            path.append((node, sources[0]))
            node = sources[0]
        chain = _Chain(node, axes)
        is_linear = True  # Whether the scores have only been multiplied so far.
        for node, source in reversed(path):
            if family(node) == "to" and value(node).is_floating_point():
                chain.skipped[node] = source
            elif _subtracts_the_largest(node, axes[1]):
                if any(family(later) == "tanh" and later > node for later, _ in path):
                    raise _unrecognized()
                chain.skipped[node] = source
                is_linear = False
            elif is_linear and self._is_learned_scale(node, source, axes):
                chain.skipped[node] = source
                chain.learned_scales.append(node)
            elif family(node) not in ("mul", "div"):
                is_linear = False
        return chain

    def _is_learned_scale(self, node: Node, scores: Node, axes: tuple[int, int]) -> bool:
        """scores * self.temperature, with one factor for all heads or one for each"""
        if not is_call(node, aten.mul.Tensor, aten.div.Tensor) or len(node.all_input_nodes) != 2:
            return False
        [factor] = set(node.all_input_nodes) - {scores}
        if (family(node) == "div" and node.args[0] is factor) or sorted(axes) != [-2, -1]:
            return False
        learned = any(each.op == "get_attr" and each.target not in self._buffers for each in ancestors(factor))
        return learned and factor in constants(self._graph) and value(node).shape == value(scores).shape

    def _chain_scores(self, scores: Node, chain: _Chain) -> Scores:
        def evaluate(length: int, trials: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
            evaluator = Evaluator(self._buffers, length)
            evaluator.given[chain.product] = trials
            evaluator.skipped = chain.skipped
            return evaluator.at(scores, _index(scores, chain.axes, queries, keys))

        return evaluate

    def _reach(self, node: Node, mask: Node | None, causal: bool) -> Reach:
        def evaluate(length: int, trials: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
            scores = torch.where(keys <= queries, trials, -math.inf) if causal else trials
            if mask is None:
                return scores
            entries = Evaluator(self._buffers, length).at(mask, _index(mask, (-2, -1), queries, keys))
            return torch.where(entries, scores, -math.inf) if entries.dtype == torch.bool else scores + entries

        if (mask, causal) not in self._masks:
            self._masks[mask, causal] = self._read(evaluate, node).reach
        return self._masks[mask, causal]

    def _read(self, scores: Scores, node: Node) -> Scoring:
        """After an obstacle this gives plain attention, so that the rest of the graph can still be checked."""
        try:
            return read_scoring(scores, self._limit, must_be_causal=self._generates)
        except NotComputableError as error:
            self._obstacles.add(_depends_on(str(error)), node.meta.get("source"))
        except Obstacle as obstacle:
            self._obstacles.add(obstacle, node.meta.get("source"))
        return Scoring(Reach(), 1.0, 0.0)

    def _attend(self, before: Node, heads: list[Node], scoring: Scoring) -> Node:
        """Attention from and to [1, heads, tokens, head_dim]. It is spelt as the hook's is, for the fusions."""
        dtype = value(heads[-1]).dtype  # Some models cast only the queries and keys up.
        heads = [each if value(each).dtype == dtype else call(before, aten.to.dtype, each, dtype) for each in heads]
        packed = [call(before, aten.transpose.int, call(before, aten.select.int, each, 0, 0), 0, 1) for each in heads]
        result = call(before, attention, *packed, self._positions, None, **_options(scoring))
        return call(before, aten.transpose.int, call(before, aten.unsqueeze.default, result, 0), 1, 2)


def _options(scoring: Scoring) -> dict[str, Argument]:
    reach = scoring.reach
    options: dict[str, Argument] = {"scale": scoring.scale, "window": reach.window, "softcap": scoring.softcap}
    if not reach.causal:
        options["causal"] = False
    if reach.chunked:
        options["chunk"] = reach.window  # The window stays, so that the cache can release what lies behind it.
    return options


def _batch(operand: Operand, *others: Label) -> dict[Label, int]:
    return {label: operand.size(label) for label in operand.labels if label not in others}


def _heads(
    before: Node, query: tuple[Operand, dict[Label, int], Label], *shared: tuple[Operand, dict[Label, int], Label]
) -> list[Node]:
    """Queries, keys and values as heads. Keys and values must have equally many."""
    for share in (True, False):
        found = [as_heads(before, *query, shared=False), *(as_heads(before, *each, shared=share) for each in shared)]
        heads = [each for each in found if each is not None]
        if len(heads) < 3:
            break
        query_shape, key_shape, value_shape = (value(each).shape for each in heads)
        if key_shape[1] == value_shape[1] and query_shape[-1] == key_shape[-1]:
            return heads
    raise _other_keys()


def _other_keys() -> Obstacle:
    return Obstacle(
        "Its attention does not have one query, one key and one value for each token",
        "Attend over the sequence's own tokens only, with no extra keys and no blocks.",
    )


def _index(node: Node, axes: tuple[int, int], queries: Tensor, keys: Tensor) -> Index:
    """These pairs in every head: [heads, pairs] once broadcast."""
    shape = [1, 1, *value(node).shape]
    for axis in axes:
        shape[axis] = 1
    index = [entry[:, None] for entry in torch.unravel_index(torch.arange(math.prod(shape)), shape)]
    index[axes[0]] = queries
    index[axes[1]] = keys
    return index


def _read_softmax(node: Node) -> tuple[Node, int] | None:
    """The input and the axis of a softmax, which may be spelt `e / e.sum(dim, keepdim=True)` with `e = x.exp()`."""
    if family(node) in ("softmax", "_softmax"):
        return node.all_input_nodes[0], argument(node, "dim")
    if not is_call(node, aten.div.Tensor) or len(node.all_input_nodes) != 2:
        return None
    powers, total = node.all_input_nodes
    if family(powers) != "exp" or not is_call(total, aten.sum.dim_IntList) or total.args[0] is not powers:
        return None
    dims = list(argument(total, "dim") or [])
    return (powers.all_input_nodes[0], dims[0]) if len(dims) == 1 and argument(total, "keepdim") else None


def _subtracts_the_largest(node: Node, key_axis: int) -> bool:
    """scores - scores.amax(key_axis, keepdim=True), which a softmax ignores"""
    if not is_call(node, aten.sub.Tensor) or len(node.all_input_nodes) != 2:
        return False
    scores, largest = node.all_input_nodes
    if is_call(largest, operator.getitem) and largest.args[1] == 0:
        largest = largest.all_input_nodes[0]
    if not is_call(largest, aten.amax.default, aten.max.dim) or largest.args[0] is not scores:
        return False
    row_shape = list(value(scores).shape)
    row_shape[key_axis] = 1
    return list(value(node.all_input_nodes[1]).shape) == row_shape


def _regroups_heads(node: Node, axes: tuple[int, int]) -> bool:
    if family(node) not in ("reshape", "unsqueeze", "squeeze") or sorted(axes) != [-2, -1]:
        return False
    return all(value(each).shape[-2:] == (TOKENS, TOKENS) for each in (node, node.all_input_nodes[0]))


def _find_mixing(softmax: Node, axes: tuple[int, int]) -> tuple[Node, Operand, Operand, list[Label]]:
    """The product that takes the softmax's weights, with those weights, the values and the result's labels."""
    weights = softmax
    while True:
        users = [user for user in weights.users if user.users]
        if len(users) != 1:
            raise _unrecognized()
        [user] = users
        if product := read_product(user):
            break
        # A token always sees itself, so no weight is NaN.
        is_idle = family(user) in ("to", "nan_to_num") and value(user).is_floating_point()
        if not is_idle and not _regroups_heads(user, axes):
            raise Obstacle(f"{user.target} changes its attention's weights after the softmax", _USUAL_FORM)
        weights = user
    own, values = product[:2] if product.left.node is weights else (product.right, product.left)
    if own.labels[axes[1]] in product.labels or own.labels[axes[0]] not in product.labels:
        raise _wrong_axis()
    return user, own, values, product.labels


def _scale_queries(before: Node, queries: Node, scaling: Node, scores: Node) -> Node:
    [factor] = set(scaling.all_input_nodes) - {scores}
    by_head = call(before, aten.expand.default, factor, [*value(scores).shape[:-2], 1, 1])
    by_head = reshape(before, by_head, (1, value(queries).shape[1], 1, 1))
    assert callable(scaling.target)
    return call(before, scaling.target, queries, by_head)


def _split_baddbmm(node: Node) -> None:
    """beta * bias + alpha * (left @ right)"""
    bias, left, right = node.args[:3]
    result = call(node, aten.mul.Tensor, call(node, aten.bmm.default, left, right), argument(node, "alpha"))
    if beta := argument(node, "beta"):
        result = call(node, aten.add.Tensor, result, call(node, aten.mul.Tensor, bias, beta))
    _replace(node, result)


def _write_by_where(node: Node) -> None:
    """scores[:, :, hidden] = -inf"""
    scores, indices, written = (argument(node, name) for name in ("self", "indices", "values"))
    mask = indices[-1]
    covers_the_last_axes = len(indices) - 1 + value(mask).ndim == value(node).ndim and not any(indices[:-1])
    is_plain = value(mask).dtype == torch.bool and value(written).ndim == 0 and not argument(node, "accumulate")
    if covers_the_last_axes and is_plain:
        _replace(node, call(node, aten.where.self, mask, written, scores))


def _replace(old: Node, new: Node) -> None:
    """Models transpose the heads back at once, so those two transpositions cancel."""
    if value(new).dtype != value(old).dtype:
        new = call(old, aten.to.dtype, new, value(old).dtype)
    for user in list(old.users):
        if permutation(user) and permutation(user) == permutation(new) and is_call(new, aten.transpose.int):
            user.replace_all_uses_with(new.all_input_nodes[0])
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _cut_out(node: Node) -> None:
    """Mark a refused attention, so that the gate does not report each of its ops again."""
    waiting = [node]
    while waiting:
        current = waiting.pop()
        current.meta["refused"] = True
        related = [*current.all_input_nodes, *current.users]
        waiting += [each for each in related if is_square(each) and "refused" not in each.meta]


def _unrecognized() -> Obstacle:
    return Obstacle("Its softmax over pairs of tokens is not plain attention", _USUAL_FORM)


def _wrong_axis() -> Obstacle:
    return Obstacle("Its attention's softmax is not over the keys", "Take the softmax over the axis that `@ v` sums.")


def _depends_on(what: str) -> Obstacle:
    return Obstacle(
        f"Its attention has a mask or a bias that depends on {what}",
        "A mask may depend only on positions and buffers, and our attention has no bias. Sequences are never padded, "
        "so a padding mask can be left out.",
    )
