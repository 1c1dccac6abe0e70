import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.indexer import select_keys as module
from autodeploy.custom_ops.indexer.select_keys import cached_select_keys, select_keys, selection_width
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.dry_run import describe
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.custom_ops.launch.library import cuda_paths, references
from tests.custom_ops.attention.attention_cases import Batch, Layer
from tests.custom_ops.fusion_checks import launching


def arguments(heads, dim, sequences, device="cpu", room=None, seed=0, **layer):
    """Small integers make every score exact in any order of summation, and make many of them tie."""
    batch = Batch(Layer(heads, 1, dim, value_dim=dim, **layer), sequences, device, room, seed)
    weights = torch.randint(-2, 4, (len(batch.query), heads)).to(device, torch.float32)
    return batch.query.round(), weights, batch.cache.round(), batch.table, *batch.slots_and_positions()


def textbook(query, key, weights, budget, group_size):
    lists = []
    for position, (heads, weight) in enumerate(zip(query, weights, strict=True)):
        complete = (position + 1) // group_size
        scores = [float(weight @ (heads @ key[(group + 1) * group_size - 1]).relu()) for group in range(complete)]
        best = sorted(range(complete), key=lambda group: -scores[group])[: budget // group_size]
        seen = [key for key in range(position + 1) if key // group_size in (*best, complete)]
        lists.append(seen + [-1] * (selection_width(budget, group_size) - len(seen)))
    return lists


@given(st.lists(st.integers(1, 14), min_size=1, max_size=3), st.integers(3, 7), st.integers(1, 3))
def test_both_references_select_as_the_textbook_does(lengths, budget, group_size):
    sizes = {"budget": budget, "group_size": group_size}
    args = arguments(3, 8, [(length, length) for length in lengths], tokens_per_block=4, dtype=torch.float32)
    query, weights, cache, table, slots, positions = args
    key = cache[0, table[slots, positions // 4], positions % 4, 0]
    pieces = zip(query.split(lengths), key.split(lengths), weights.split(lengths), strict=True)
    expected = [row for piece in pieces for row in textbook(*piece, **sizes)]
    assert select_keys(query, key, weights, positions, **sizes).tolist() == expected
    assert cached_select_keys(*args, **sizes).tolist() == expected


def test_compiles(monkeypatch):
    start, cubins = kernel._start_compiling, {}
    monkeypatch.setattr(kernel, "_start_compiling", lambda k, arch: cubins.setdefault(k.name, start(k, arch)))
    with kernel.planning_for(CARDS["A100"].gpu):
        cuda_paths[cached_select_keys](*arguments(20, 72, [(3, 9)], "meta"), budget=4, group_size=2)
    assert list(cubins) == ["score_keys", "top_keys"]
    assert all(cubin.result() for cubin in cubins.values())


def test_scratch_memory_does_not_grow_with_the_square_of_the_context():
    query, weights, cache, table, slots, positions = arguments(4, 32, [(8192, 8192)], "meta")
    long_table = table.new_empty(2, 2**20 // 32)
    with kernel.planning_for(CARDS["H100"].gpu):
        found = describe(
            cached_select_keys, query, weights, cache, long_table, slots, positions, budget=64, group_size=1
        )
    assert found.scratch_bytes <= 260 * 2**20


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dim", "budget", "group_size", "layer"),
    [
        (64, 128, 2048, 1, {}),
        (4, 128, 2048, 4, {"dtype": torch.float16}),
        (70, 16, 6, 1, {"tokens_per_block": 5}),
        (20, 200, 100, 3, {}),
    ],
)
def test_kernels(heads, dim, budget, group_size, layer, monkeypatch):
    monkeypatch.setattr(module, "_MOST_SCORES", 300 * 20000 // group_size)
    sequences = [(1, 20000), (1, 1), (300, 2200), (40, 40), (1, 2049), (7, 9000)]
    args = arguments(heads, dim, sequences, "cuda", **layer)
    with launching(*["score_keys", "top_keys"] * 2):
        selected = cached_select_keys(*args, budget=budget, group_size=group_size)
    assert torch.equal(selected, references[cached_select_keys](*args, budget=budget, group_size=group_size))


@pytest.mark.gpu
def test_graph_replays_with_other_lengths():
    room, sizes = (8, 8, 70000, 80000), {"budget": 512, "group_size": 1}
    static = arguments(32, 64, [], "cuda", room)
    cached_select_keys(*static, **sizes)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        selected = cached_select_keys(*static, **sizes)
    for seed, sequences in enumerate([[(1, 70000), (1, 3)], [(1, 513)] * 8, [(5, 515)]]):
        for target, source in zip(static, arguments(32, 64, sequences, "cuda", room, seed), strict=True):
            target.copy_(source)
        graph.replay()
        assert torch.equal(selected, references[cached_select_keys](*static, **sizes))
