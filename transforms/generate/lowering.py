"""Say what each op means in a chain's few steps.

A rule takes the op's own arguments, with a Value for each tensor. The rules in `_SHAPED` take the node first.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from autodeploy.custom_ops.linear.activation import gated_activation
from autodeploy.custom_ops.linear.norm import add_norm, norm
from autodeploy.transforms.generate.builder import Builder, NotCoveredError, Operand, Value, kind_of, token_shape
from autodeploy.transforms.graph import argument, is_call, token_axis, value

aten = torch.ops.aten
Rule = Callable[..., Any]
Lowered = Value | list[Value]

_LONGEST_PRODUCT = 8  # Each value of a matmul's result costs a thread so many loads.


def lower(builder: Builder, node: Node, source: Callable[[Node], Any]) -> Lowered:
    """Add the steps of `node`. `source` gives the values of its arguments."""
    if node.target in _LOOKUPS:
        result = _lookup(builder, node, source)
    elif node.target in _RULES or node.target in _SHAPED or node.target in _VIEWS:
        # These take their sizes from the node, since the arguments may count tokens.
        given = node.args[:1] if node.target in _BY_SHAPE else node.args
        args, kwargs = map_arg((given, {} if node.target in _BY_SHAPE else node.kwargs), source)
        rule = _RULES.get(node.target) or partial((_SHAPED | _VIEWS)[node.target], node)
        result = rule(*args, **kwargs)
    else:
        raise NotCoveredError
    if isinstance(result, list):
        return result
    port = builder.port(node)
    if port.token_axis is None or math.prod(result.shape) != math.prod(port.shape):
        raise NotCoveredError
    return replace(result.convert(kind_of(port.dtype)).reshape(port.shape), node=node)


def is_view(node: Node) -> bool:
    """Whether the node launches no kernel in torch."""
    return node.op == "call_function" and node.target in _VIEWS


def _function(name: str) -> Rule:
    return lambda x, *others: x.apply(name, *others)


def _add(x: Value, other: Operand, alpha: float = 1) -> Value:
    return x + (other if alpha == 1 else other * alpha)


def _sub(x: Value, other: Operand, alpha: float = 1) -> Value:
    return x - (other if alpha == 1 else other * alpha)


def _div(x: Value, other: Operand) -> Value:
    # torch's kernels multiply by the reciprocal of a number too.
    return x * (1 / other) if not isinstance(other, Value) and other else x.apply("div", other)


def _pow(x: Value, exponent: Operand) -> Value:
    if exponent in (1, 2, 3):
        return math.prod([x] * (int(exponent) - 1), start=x)
    if x.kind != "float":
        raise NotCoveredError
    roots: dict[Operand, str] = {0.5: "sqrt", -0.5: "rsqrt"}
    return x.apply(roots[exponent]) if exponent in roots else x.apply("pow", exponent)


def _clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else x.apply("maximum", min)
    return x if max is None else x.apply("minimum", max)


def _compare(function: str, x: Value, other: Operand, swapped: bool = False) -> Value:
    """Rounding decides a comparison of near values, so both are rounded as torch has them."""
    assert x.node
    other_example: Any = value(other.node) if isinstance(other, Value) and other.node else other
    dtype = torch.result_type(value(x.node), other_example)
    operands = [x.cast(dtype), x.builder.scalar(other).cast(dtype)]
    return x.builder.apply(function, *(reversed(operands) if swapped else operands))


def _not(x: Value) -> Value:
    if x.kind != "bool":
        raise NotCoveredError
    return x.apply("xor", True)


def _remainder(x: Value, divisor: Operand) -> Value:
    result = x.apply("remainder", divisor)
    if result.kind != "int":
        raise NotCoveredError
    return result


def _sign(x: Value) -> Value:
    return x.builder.apply("lt", 0, x).convert(x.kind) - x.apply("lt", 0).convert(x.kind)


def _silu(x: Value) -> Value:
    return x * x.apply("sigmoid")


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        return x * ((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi)).apply("sigmoid")
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = x * beta
    return scaled.apply("le", threshold).apply("where", scaled.apply("exp").apply("log1p") * (1 / beta), x)


def _gated_activation(x: Value, activation: str) -> Value:
    activations: dict[str, Rule] = {"silu": _silu, "gelu": _gelu, "gelu_tanh": partial(_gelu, approximate="tanh")}
    if activation not in activations:
        raise NotCoveredError
    gate, up = _split(x, [x.shape[-1] // 2] * 2, -1)
    return activations[activation](gate) * up


def _axes(x: Value, dim: int | Sequence[int] | None) -> list[int]:
    """No axes mean all of them, the tokens' included."""
    if dim is None or dim == []:
        raise NotCoveredError
    return [x.axis(each) for each in ([dim] if isinstance(dim, int) else dim)]


def _sum(x: Value, dim: Sequence[int] | None, keepdim: bool = False, dtype: object = None) -> Value:
    return x.reduce("sum", _axes(x, dim))


def _mean(x: Value, dim: Sequence[int] | None, keepdim: bool = False, dtype: object = None) -> Value:
    return x.mean(_axes(x, dim))


def _amax(x: Value, dim: Sequence[int] | None = None, keepdim: bool = False) -> Value:
    return x.reduce("amax", _axes(x, dim))


def _var(x: Value, dim: Sequence[int] | None = None, correction: float | None = None, keepdim: bool = False) -> Value:
    axes = _axes(x, dim)
    centered = x - x.mean(axes)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return (centered * centered).reduce("sum", axes).apply("div", freedom)


def _vector_norm(x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: object = None) -> Value:
    if ord != 2:
        raise NotCoveredError
    return (x * x).reduce("sum", _axes(x, dim)).apply("sqrt")


def _softmax(x: Value, dim: int, dtype: object = None) -> Value:
    axes = _axes(x, dim)
    exponentials = (x - x.reduce("amax", axes)).apply("exp")
    return exponentials.apply("div", exponentials.reduce("sum", axes))


def _matmul(x: Value, y: Value) -> Value:
    """Only the product of two matrices that belong to each token, over a short axis, as when streams are mixed.

    cuBLAS would take a whole tile for each token. With a weight or a long axis it is the faster one.
    """
    for each in (x, y):
        axis = token_axis(each.node) if each.node else None
        if axis is None or axis >= len(each.shape) - 2:
            raise NotCoveredError
    if x.shape[-1] > _LONGEST_PRODUCT:
        raise NotCoveredError
    products = x.reshape([*x.shape, 1]) * y.reshape([*y.shape[:-2], 1, *y.shape[-2:]])
    return products.reduce("sum", [len(products.shape) - 2])


def _logsumexp(x: Value, dim: Sequence[int], keepdim: bool = False) -> Value:
    axes = _axes(x, dim)
    largest = x.reduce("amax", axes)
    offset = largest.apply("abs").apply("eq", math.inf).apply("where", 0.0, largest)
    return (x - offset).apply("exp").reduce("sum", axes).apply("log") + offset


def _norm(x: Value, weight: Value | None, bias: Value | None, eps: float, center: bool, rank: int = 1) -> Value:
    """Over the last `rank` axes."""
    axes = _axes(x, range(-rank, 0))
    x = x - x.mean(axes) if center else x
    x = x * ((x * x).mean(axes) + eps).apply("rsqrt")
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(x: Value, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Value:
    return _norm(x, weight, bias, eps, center=True, rank=len(shape))


def _rms_norm(x: Value, shape: list[int], weight: Value | None = None, eps: float | None = None) -> Value:
    if eps is None:
        raise NotCoveredError
    return _norm(x, weight, None, eps, center=False, rank=len(shape))


def _add_norm(
    x: Value, residual: Value, inner: Value | None, weight: Value | None, bias: Value | None, eps: float, center: bool
) -> list[Value]:
    assert x.node
    total = residual + (x if inner is None else _norm(x, inner, None, eps, center=False))
    total = total.cast(value(x.node).dtype)
    return [total if weight is None else _norm(total, weight, bias, eps, center), total]


def _cat(parts: list[Value], dim: int = 0) -> Value:
    return parts[0].builder.cat(parts, parts[0].axis(dim))


def _stack(parts: list[Value], dim: int = 0) -> Value:
    axis = dim % (len(parts[0].shape) + 1)
    return parts[0].builder.cat([part.reshape([*part.shape[:axis], 1, *part.shape[axis:]]) for part in parts], axis)


def _pad(x: Value, pad: list[int], value: float = 0) -> Value:
    """A negative amount cuts."""
    axes = [x.axis(-1 - pair) if pad[2 * pair] or pad[2 * pair + 1] else None for pair in range(len(pad) // 2)]
    for axis, before, after in zip(axes, pad[::2], pad[1::2], strict=True):
        if axis is not None:
            kept = x.take(axis, range(max(0, -before), x.shape[axis] - max(0, -after)))
            filler = x.builder.scalar(value).convert(x.kind)
            ends = [filler.expand([*x.shape[:axis], max(0, n), *x.shape[axis + 1 :]]) for n in (before, after)]
            x = x.builder.cat([ends[0], kept, ends[1]], axis)
    return x


def _flip(x: Value, dims: list[int]) -> Value:
    for axis in _axes(x, dims):
        x = x.take(axis, range(x.shape[axis] - 1, -1, -1))
    return x


def _repeat_interleave(x: Value, repeats: int, dim: int | None = None, output_size: object = None) -> Value:
    [axis] = _axes(x, dim)
    before = x.shape[: axis + 1]
    after = x.shape[axis + 1 :]
    return x.reshape([*before, 1, *after]).expand([*before, repeats, *after])


def _repeat(x: Value, repeats: list[int]) -> Value:
    if len(repeats) != len(x.shape):
        raise NotCoveredError
    for axis in [x.axis(dim) for dim, count in enumerate(repeats) if count != 1]:
        before = x.shape[:axis]
        size = x.shape[axis]
        after = x.shape[axis + 1 :]
        copies = x.reshape([*before, 1, size, *after]).expand([*before, repeats[axis], size, *after])
        x = copies.reshape([*before, repeats[axis] * size, *after])
    return x


def _gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if not (x.node and index.node) or token_axis(x.node) != token_axis(index.node):
        raise NotCoveredError
    return x.builder.step("gather", [x, index], index.shape, x.kind, x.axis(dim))


def _slice_scatter(x: Value, new: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    axis = x.axis(dim)
    places = range(x.shape[axis])[start:end:step]
    if step != 1:
        raise NotCoveredError
    around = x.take(axis, range(places.start)), x.take(axis, range(places.stop, x.shape[axis]))
    return x.builder.cat([around[0], new.convert(x.kind), around[1]], axis)


def _reshape(node: Node, x: Value) -> Value:
    """It keeps each token's values together only if as many runs lie ahead of the token axis as before."""
    assert x.node
    runs = [math.prod(value(each).shape[: token_axis(each)]) for each in (node, x.node)]
    if runs[0] != runs[1]:
        raise NotCoveredError
    return x


def _expand(node: Node, x: Value) -> Value:
    if not x.node or token_axis(x.node) is None:
        raise NotCoveredError
    return x.expand(token_shape(node))


def _transpose(node: Node, x: Value, first: int, second: int) -> Value:
    axes = list(range(len(x.shape)))
    axes[first], axes[second] = axes[second], axes[first]
    return x.permute(axes)


def _slice(node: Node, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return x.take(x.axis(dim), range(x.shape[dim])[start:end:step])


def _select(node: Node, x: Value, dim: int, index: int) -> Value:
    return _slice(node, x, dim, index, index + 1 or None)


def _split(x: Value, sizes: list[int], dim: int) -> list[Value]:
    axis = x.axis(dim)
    return [x.take(axis, range(sum(sizes[:part]), sum(sizes[: part + 1]))) for part in range(len(sizes))]


def _split_as_node(node: Node, x: Value) -> list[Value]:
    dim = argument(node, "dim")
    sizes = [1 if is_call(node, aten.unbind.int) else part.shape[dim] for part in value(node)]
    return _split(x, sizes, dim)


def _lookup(builder: Builder, node: Node, source: Callable[[Node], Any]) -> Value:
    """table[index], where the table is a weight."""
    table, *rest = node.all_input_nodes
    axis = argument(node, "dim") if is_call(node, aten.index_select.default) else 0
    plain = len(rest) == 1 and (not is_call(node, aten.index.Tensor) or argument(node, "indices") == rest)
    if not plain or token_axis(table) is not None or math.prod(value(table).shape[:axis]) != 1:
        raise NotCoveredError
    index = source(rest[0])
    rows = value(table).shape[axis]
    if index.kind != "int":
        raise NotCoveredError
    if is_call(node, aten.index.Tensor):
        index = index.apply("lt", 0).apply("where", index + rows, index)
    return builder.lookup(table, rows, index)


def _all_overloads(rules: dict[Any, Rule]) -> dict[Any, Rule]:
    """For ops whose overloads differ only in which operands are numbers."""
    names = "default", "Tensor", "Scalar", "self", "ScalarSelf", "ScalarOther"
    return {getattr(op, name): rule for op, rule in rules.items() for name in names if name in op.overloads()}


_UNARY = "neg abs sqrt rsqrt exp expm1 log log1p sin cos tanh erf sigmoid floor"
_RULES: dict[Any, Rule] = {
    **{getattr(aten, name).default: _function(name) for name in _UNARY.split()},
    **_all_overloads({aten.add: _add, aten.sub: _sub, aten.mul: operator.mul, aten.div: _div}),
    **_all_overloads({aten.subtract: _sub, aten.multiply: operator.mul, aten.divide: _div, aten.true_divide: _div}),
    **_all_overloads({aten.clamp: _clamp, aten.clip: _clamp, aten.clamp_min: _clamp}),
    **_all_overloads({aten.clamp_max: lambda x, bound: _clamp(x, max=bound)}),
    **_all_overloads({aten.rsub: lambda x, other, alpha=1: x * -alpha + other}),
    **_all_overloads({aten.where: _function("where"), aten.masked_fill: lambda x, mask, y: mask.apply("where", y, x)}),
    **_all_overloads({getattr(aten, name): partial(_compare, name) for name in ("eq", "ne", "lt", "le")}),
    **_all_overloads({aten.gt: partial(_compare, "lt", swapped=True), aten.ge: partial(_compare, "le", swapped=True)}),
    **_all_overloads({aten.__and__: _function("and"), aten.bitwise_and: _function("and")}),
    **_all_overloads({aten.__or__: _function("or"), aten.bitwise_or: _function("or")}),
    **_all_overloads({aten.__xor__: _function("xor"), aten.bitwise_xor: _function("xor")}),
    **_all_overloads({aten.remainder: _remainder}),
    aten.bitwise_not.default: _not,
    aten.logical_not.default: _not,
    aten.logical_and.default: lambda x, y: x.convert("bool").apply("and", y.convert("bool")),
    aten.logical_or.default: lambda x, y: x.convert("bool").apply("or", y.convert("bool")),
    aten.maximum.default: _function("maximum"),
    aten.minimum.default: _function("minimum"),
    aten.max.other: _function("maximum"),
    aten.min.other: _function("minimum"),
    aten.pow.Tensor_Scalar: _pow,
    aten.pow.Tensor_Tensor: _pow,
    aten.sign.default: _sign,
    aten.square.default: lambda x: x * x,
    aten.reciprocal.default: lambda x: x.builder.apply("div", 1, x),
    aten.relu.default: lambda x: x.apply("maximum", 0),
    aten.hardtanh.default: lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    aten.leaky_relu.default: lambda x, negative_slope=0.01: x.apply("lt", 0).apply("where", x * negative_slope, x),
    aten.silu.default: _silu,
    aten.gelu.default: _gelu,
    aten.softplus.default: _softplus,
    aten.log_sigmoid.default: lambda x: _softplus(x * -1) * -1,
    aten.mish.default: lambda x: x * _softplus(x).apply("tanh"),
    aten.sum.dim_IntList: _sum,
    aten.mean.dim: _mean,
    aten.amax.default: _amax,
    aten.var.correction: _var,
    aten.var.dim: lambda x, dim, unbiased=True, keepdim=False: _var(x, dim, int(unbiased)),
    aten.std.dim: lambda x, dim, unbiased=True, keepdim=False: _var(x, dim, int(unbiased)).apply("sqrt"),
    aten.linalg_vector_norm.default: _vector_norm,
    aten.logsumexp.default: _logsumexp,
    aten.softmax.int: _softmax,
    aten.matmul.default: _matmul,
    aten.bmm.default: _matmul,
    aten.layer_norm.default: _layer_norm,
    aten.rms_norm.default: _rms_norm,
    aten.cat.default: _cat,
    aten.concat.default: _cat,
    aten.stack.default: _stack,
    aten.constant_pad_nd.default: _pad,
    aten.flip.default: _flip,
    aten.repeat_interleave.self_int: _repeat_interleave,
    aten.repeat.default: _repeat,
    aten.gather.default: _gather,
    aten.slice_scatter.default: _slice_scatter,
    aten.copy.default: lambda x, new, non_blocking=False: new.expand(x.shape),
    aten.contiguous.default: lambda x, memory_format=None: x,
    norm: _norm,
    add_norm: _add_norm,
    gated_activation: _gated_activation,
}
_SHAPED: dict[Any, Rule] = {
    aten.to.dtype: lambda node, x: x.cast(value(node).dtype),
    aten.zeros_like.default: lambda node, x: x.builder.scalar(0).expand(x.shape),
    aten.ones_like.default: lambda node, x: x.builder.scalar(1).expand(x.shape),
    aten.full_like.default: lambda node, x: x.builder.scalar(argument(node, "fill_value")).expand(x.shape),
}
_RESHAPES = aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims
_SPLITS = aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default, aten.unbind.int
_VIEWS: dict[Any, Rule] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(_SPLITS, _split_as_node),
    aten.expand.default: _expand,
    aten.permute.default: lambda node, x, dims: x.permute([dim % len(dims) for dim in dims]),
    aten.transpose.int: _transpose,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    operator.getitem: lambda node, parts, index: parts[index],
}
_BY_SHAPE = {*_SHAPED, *_RESHAPES, *_SPLITS, aten.expand.default}
_LOOKUPS = aten.embedding.default, aten.index_select.default, aten.index.Tensor
