"""Hold the gate against brute force: in any graph that it passes, changing one token changes only that token's row."""

import random
from collections import Counter

import torch
from torch.fx import Graph, Interpreter

from autodeploy.model.tracing.axes import family
from autodeploy.model.tracing.obstacles import Obstacles
from autodeploy.model.tracing.token_wise import check_token_wise
from autodeploy.transforms.graph import TOKENS, call, token_axis, value

aten = torch.ops.aten
GRAPHS = 400


class Builder:
    """Applies random ops to a tensor of [tokens, 2, 6], with no regard for where its token axis is."""

    def __init__(self, rng):
        self.rng, self.graph = rng, Graph()
        self.end = self.graph.output(None)
        with self.graph.inserting_before(self.end):
            self.first = self.graph.placeholder("x")
            self.positions = self.graph.placeholder("positions")
        self.first.meta["val"] = torch.empty(TOKENS, 2, 6, device="meta")
        self.positions.meta["val"] = torch.empty(TOKENS, dtype=torch.long, device="meta")
        self.made = [self.first]

    def do(self, op, *args):
        return call(self.end, op, *args)

    def weight(self, *shape):
        if max(shape) >= TOKENS // 2:
            raise ValueError("No weight is sized by the tokens.")
        count = torch.Size(shape).numel()
        ramp = call(self.end, aten.arange.default, count, dtype=torch.float32, device=torch.device("cpu"))
        return self.do(aten.reshape.default, self.do(aten.cos.default, ramp), shape)

    def regrouped(self, x):
        sizes = [factor for size in value(x).shape for factor in prime_factors(size)]
        if self.rng.random() < 0.3:
            self.rng.shuffle(sizes)
        shape = [1]
        for size in sizes:
            shape += [shape.pop() * size] if self.rng.random() < 0.4 else [size]
        return self.do(aten.reshape.default, x, [-1 if size % TOKENS == 0 else size for size in shape])

    def step(self):
        rng, do, x = self.rng, self.do, self.made[-1]
        shape, other = value(x).shape, rng.choice(self.made)
        dim, second = rng.randrange(len(shape)), rng.randrange(len(shape))
        pads = [0, 0] * (len(shape) - 1 - dim) + rng.choice([[1, -1], [-1, 1], [1, 0]])
        letters = "abcdefghij"[: len(shape)]
        others = "".join(rng.sample("abcdefghijkl"[: value(other).ndim + 1], value(other).ndim))
        earlier = do(aten.floor_divide.default, self.positions, 2)
        ops = [
            lambda: self.regrouped(x),
            lambda: self.regrouped(x),
            lambda: do(aten.transpose.int, x, dim, second),
            lambda: do(aten.transpose.int, x, dim, second),
            lambda: do(aten.mul.Tensor, x, other),
            lambda: do(aten.add.Tensor, *(do(aten.reshape.default, each, [-1]) for each in (x, other))),
            lambda: do(aten.sub.Tensor, x, do(aten.mean.dim, x, [dim], True)),
            lambda: do(aten.mul.Tensor, x, do(aten.sym_size.int, self.first, 0)),
            lambda: do(rng.choice([aten.softmax.int, aten.cumsum.default]), x, dim),
            lambda: do(aten.flip.default, x, [dim]),
            lambda: do(aten.roll.default, x, [1], rng.choice([[dim], []])),
            lambda: do(aten.pad.default, x, pads),
            lambda: do(aten.slice.Tensor, x, dim, 1),
            lambda: do(aten.cat.default, [x, other], dim),
            lambda: do(aten.stack.default, [x, other], dim),
            lambda: do(aten.repeat.default, x, [1 + (axis == dim) for axis in range(len(shape))]),
            lambda: do(aten.repeat_interleave.self_int, x, 2, rng.choice([dim, None])),
            lambda: do(
                aten.gather.default,
                x,
                dim,
                do(aten.remainder.Scalar, do(aten.argsort.default, x, second), 2 if shape[dim] > 1 else 1),
            ),
            lambda: do(aten.scatter.src, x, dim, do(aten.argsort.default, x, dim), other),
            lambda: do(aten.index.Tensor, x, [None] * dim + [earlier]),
            lambda: do(aten.index_select.default, x, dim, earlier),
            lambda: do(aten.linear.default, x, self.weight(4, shape[-1])),
            lambda: do(aten.matmul.default, x, do(aten.mT.default, other)),
            lambda: do(aten.einsum.default, f"{letters},{others}->{letters}", [x, other]),
            lambda: do(aten.group_norm.default, x, 1),
            lambda: do(aten.tril.default, x),
            lambda: do(
                aten.conv1d.default, x, self.weight(2, shape[-2], rng.choice([1, 3])), None, [1], [rng.randrange(2)]
            ),
            lambda: do(aten.avg_pool1d.default, x, [3], [1], [1]),
            lambda: do(aten.unfold.default, x, dim, 2, 1),
        ]
        try:
            result = rng.choice(ops)()
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return
        if token_axis(result) is not None and 0 < value(result).numel() < 2000 * TOKENS:
            self.made.append(result)

    def finish(self):
        """The result has one row for each token, if the ops have kept them apart."""
        x = self.made[-1]
        axis = token_axis(x)
        repeats = value(x).shape[axis] // TOKENS
        outer = self.rng.choice([1, repeats])
        shape = [*value(x).shape[:axis], outer, -1, repeats // outer, *value(x).shape[axis + 1 :]]
        rows = self.do(aten.transpose.int, self.do(aten.reshape.default, x, shape), 0, axis + 1)
        self.end.args = (self.do(aten.reshape.default, rows, [-1, value(x).numel() // TOKENS]),)
        self.graph.eliminate_dead_code()
        return self.graph


def prime_factors(size):
    for prime in (2, 3, 5, 7):
        if size > prime and size % prime == 0:
            return [prime, *prime_factors(size // prime)]
    return [size]


def passes(graph):
    obstacles = Obstacles()
    check_token_wise(graph, obstacles)
    return not obstacles


def keeps_tokens_apart(graph):
    def run(x):
        return Interpreter(torch.nn.Module(), graph=graph).run(x, torch.arange(len(x)))

    x = torch.randn(5, 2, 6, generator=torch.Generator().manual_seed(0))
    changed = x.index_copy(0, torch.tensor([2]), 3 * x[:1].flip(2))
    try:
        whole, others = run(x), [0, 1, 3, 4]
        is_apart = torch.allclose(run(changed)[others], whole[others], atol=1e-4, rtol=1e-4)
        # Nor may a token's row depend on its place in the batch or on the batch's size.
        return is_apart and torch.allclose(run(x[1:4]), whole[1:4], atol=1e-4, rtol=1e-4)
    except (RuntimeError, IndexError, ValueError):
        return False


def test_every_graph_that_passes_keeps_its_tokens_apart():
    outcomes, passed_ops = Counter(), set()
    for seed in range(GRAPHS):
        builder = Builder(random.Random(seed))
        for _ in range(5):
            builder.step()
        graph = builder.finish()
        outcome = passes(graph), keeps_tokens_apart(graph)
        assert outcome != (True, False), f"seed {seed}:\n{graph}"
        outcomes[outcome] += 1
        passed_ops |= {family(node) for node in graph.nodes if outcome[0]}
    assert min(outcomes[True, True], outcomes[False, False]) > GRAPHS // 8
    assert outcomes[False, True] < GRAPHS // 10
    assert {"softmax", "cat", "gather", "scatter", "pad", "repeat", "matmul", "linear", "roll"} <= passed_ops
