import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.indexer import select_keys as module
from autodeploy.custom_ops.indexer.select_keys import cached_select_keys, select_keys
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


def by_weighted_heads(query, key, weights, budget, size):
    """For the last of these tokens."""
    complete = len(key) // size
    scores = [float(weights @ (query @ key[(group + 1) * size - 1]).relu()) for group in range(complete)]
    return [[*sorted(range(complete), key=lambda group: -scores[group])[: budget // size], complete]]


def by_each_head(query, key, budget, size, local_groups):
    lists = []
    for head in query:
        scores = [float((group @ head).max()) for group in key.split(size)]
        scores[-local_groups:] = [torch.inf] * len(scores[-local_groups:])
        lists.append(sorted(range(len(scores)), key=lambda group: -scores[group])[: budget // size])
    return lists


@given(st.lists(st.integers(1, 16), min_size=1, max_size=3), st.integers(6, 9), st.integers(1, 3), st.integers(0, 2))
def test_both_references_select_as_the_textbook_does(lengths, budget, size, local_groups):
    sizes = {"budget": budget, "group_size": size, "local_groups": local_groups}
    args = arguments(3, 8, [(length, length) for length in lengths], tokens_per_block=4, dtype=torch.float32)
    query, weights, cache, table, slots, positions = args
    key = cache[0, table[slots, positions // 4], positions % 4, 0]
    given_weights = None if local_groups else weights
    selected = select_keys(query, key, given_weights, positions, **sizes)
    assert torch.equal(selected, cached_select_keys(query, given_weights, *args[2:], **sizes))
    for token, position in enumerate(positions.tolist()):
        seen = query[token], key[token - position : token + 1]
        if local_groups:
            chosen = by_each_head(*seen, budget, size, local_groups)
        else:
            chosen = by_weighted_heads(*seen, weights[token], budget, size)
        lists = [[each for each in range(position + 1) if each // size in groups] for groups in chosen]
        assert selected[token].tolist() == [each + [-1] * (selected.shape[2] - len(each)) for each in lists]


def test_compiles(monkeypatch):
    start, cubins = kernel._start_compiling, {}
    monkeypatch.setattr(kernel, "_start_compiling", lambda k, arch: cubins.setdefault(k.name, start(k, arch)))
    with kernel.planning_for(CARDS["A100"].gpu):
        query, weights, *rest = arguments(20, 72, [(3, 9)], "meta")
        cuda_paths[cached_select_keys](query, weights, *rest, budget=4, group_size=2)
        cuda_paths[cached_select_keys](query, None, *rest, budget=4, group_size=2, local_groups=1)
    with kernel.planning_for(CARDS["H100"].gpu):
        cuda_paths[cached_select_keys](*arguments(32, 128, [(64, 90)], "meta"), budget=4, group_size=2)
        query, _, *rest = arguments(4, 128, [(128, 128)], "meta")
        cuda_paths[cached_select_keys](query, None, *rest, budget=128, group_size=64, local_groups=1)
    assert list(cubins) == ["score_keys", "top_keys", "score_blocks", "score_keys_wgmma", "score_blocks_wgmma"]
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
        (32, 128, 512, 4, {"dtype": torch.float16}),
        (8, 128, 300, 2, {}),
        (16, 64, 100, 1, {"tokens_per_block": 5}),
        (128, 128, 2048, 1, {}),
        (4, 128, 2048, 4, {"dtype": torch.float16}),
        (70, 16, 6, 1, {"tokens_per_block": 5}),
        (20, 200, 100, 3, {}),
    ],
)
def test_kernels(heads, dim, budget, group_size, layer, monkeypatch):
    monkeypatch.setattr(module, "_MOST_SCORES", 400 * 20000 // group_size)
    sequences = [(1, 20000), (1, 1), (300, 2200), (40, 40), (1, 2049), (37, 9000), (260, 10000)]
    args = arguments(heads, dim, sequences, "cuda", **layer)
    kernel.launches.clear()
    selected = cached_select_keys(*args, budget=budget, group_size=group_size)
    assert kernel.launches["score_keys"] == kernel.launches["top_keys"] == 2
    assert ("score_keys_wgmma" in kernel.launches) == (dim % 64 == 0 and kernel.current_gpu().capability == 90)
    assert torch.equal(selected, references[cached_select_keys](*args, budget=budget, group_size=group_size))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dim", "sizes"), [(4, 128, (2048, 128, 1)), (8, 64, (384, 192, 1)), (11, 40, (100, 20, 2))]
)
def test_kernels_by_blocks(heads, dim, sizes):
    query, _, *rest = arguments(heads, dim, [(1, 20000), (1, 1), (300, 2300), (40, 40), (270, 9000)], "cuda")
    options = dict(zip(("budget", "group_size", "local_groups"), sizes, strict=True))
    has_teams = dim % 64 == 0 and kernel.current_gpu().capability == 90
    with launching("score_blocks", *["score_blocks_wgmma"] * has_teams, "top_keys"):
        selected = cached_select_keys(query, None, *rest, **options)
    assert torch.equal(selected, references[cached_select_keys](query, None, *rest, **options))


@pytest.mark.gpu
@pytest.mark.parametrize(("short_ones", "budget"), [(0, 2048), (20, 2048), (50, 9000)])
def test_blocks_share_the_scores_of_a_few_long_sequences(short_ones, budget):
    sequences = [(2, 40000), (1, 12289), (1, 12288), (1, 17001), *[(1, 5)] * short_ones]
    args = arguments(4, 32, sequences, "cuda")
    selected = cached_select_keys(*args, budget=budget, group_size=1)
    assert torch.equal(selected, references[cached_select_keys](*args, budget=budget, group_size=1))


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
