"""The rules are identities: through any chain of ops, a rank computes exactly its part of the whole result."""

import operator
import random

import pytest
import torch
from torch.fx import Graph, GraphModule

from autodeploy.transforms.graph import TOKENS, call, token_axis, value
from autodeploy.transforms.shard.parts import Part
from autodeploy.transforms.shard.rules import local_call
from autodeploy.transforms.shard.splitter import Joined, Splitter

aten = torch.ops.aten
WIDTH = 24


def other_axes(x):
    return [axis for axis in range(value(x).ndim) if axis != token_axis(x)]


def random_op(output, x, rng):
    def do(target, *args):
        return call(output, target, *args)

    shape, axis = [-1 if size == TOKENS else size for size in value(x).shape], rng.choice(other_axes(x))
    ndim, size, dim = len(shape), shape[axis], rng.choice([axis, axis - len(shape)])
    pieces = rng.choice([count for count in (1, 2, 3, 4) if size % count == 0])
    ops = [
        lambda: do(aten.reshape.default, x, [*shape[:axis], pieces, size // pieces, *shape[axis + 1 :]]),
        lambda: do(aten.transpose.int, x, dim, rng.randrange(-ndim, ndim)),
        lambda: do(aten.permute.default, x, rng.sample(range(ndim), ndim)),
        lambda: do(aten.unsqueeze.default, x, rng.randint(-ndim - 1, ndim)),
        lambda: do(aten.stack.default, [x, do(aten.neg.default, x)], rng.randint(-ndim - 1, ndim)),
        lambda: do(aten.select.int, x, dim, rng.randrange(-size, size)) if ndim > 2 else x,
        lambda: do(aten.cat.default, [do(aten.neg.default, x), x], dim),
        lambda: do(aten.slice.Tensor, x, dim, rng.randrange(-size, size), None, rng.choice([1, 2])),
        lambda: do(operator.getitem, do(aten.chunk.default, x, pieces, dim), rng.randrange(pieces)),
        lambda: do(aten.repeat_interleave.self_int, x, rng.choice([2, 3]), dim),
        lambda: do(aten.mul.Tensor, x, do(aten.mean.dim, x, [dim], True)),
    ]
    return rng.choice(ops)()


def check_a_chain(rng):
    graph = Graph()
    x = graph.placeholder("x")
    x.meta["val"], output = torch.empty(1, TOKENS, WIDTH, device="meta"), graph.output(None)
    for _ in range(rng.randint(1, 6)):
        x = random_op(output, x, rng)
    last = call(output, aten.neg.default, x)
    output.args, axis = (last,), max(other_axes(last), key=value(last).size)
    if value(last).shape[axis] == 1:
        return
    part = Part.even(axis, value(last).shape[axis], rng.randint(2, 4))
    rank, given = rng.randrange(len(part.mask)), torch.arange(3.0 * WIDTH).view(1, 3, WIDTH)
    expected = GraphModule({}, graph)(given).index_select(axis, torch.from_numpy(part.mask[rank].nonzero()[0]))
    Splitter(graph, rank, lambda node: Joined(local_call(node, part), None) if node is last else None).run()
    torch.testing.assert_close(GraphModule({}, graph)(given), expected)


@pytest.mark.parametrize("seed", range(4))
def test_a_rank_computes_its_part_of_the_whole(seed):
    rng = random.Random(seed)
    for _ in range(30):
        check_a_chain(rng)
