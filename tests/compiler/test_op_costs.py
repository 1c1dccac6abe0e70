"""What ops say of themselves for a card that is not here."""

import pytest
import torch

from autodeploy import ConfigError
from autodeploy.compiler.planner import plan
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.launch import compiles
from autodeploy.custom_ops.launch.dry_run import describe
from autodeploy.custom_ops.launch.gpus import CARDS, find_card
from autodeploy.custom_ops.launch.kernel import planning_for
from autodeploy.custom_ops.linear.activation import gated_activation
from autodeploy.runtime.waiting import WAITS


def planned(folder, card="H100", **settings):
    config = load_config(str(folder), None, {"dtype": "bfloat16", "max_seq_len": 64, **settings})
    return plan(str(folder), config, card=CARDS[card])


def outside_the_graphs(result):
    return [node.target.__name__.split(".")[0] for node in result.program.graph.nodes if node.meta.get(WAITS)]


def test_an_op_tells_its_kernels_its_scratch_and_its_obstacle():
    rows = torch.empty(10, 64, dtype=torch.bfloat16, device="meta")
    with planning_for(CARDS["H100"].gpu):
        plain, unaligned, odd = (describe(gated_activation, x, "silu") for x in (rows, rows[:, 1:33], rows[:, :6]))
    assert (plain.kernels, plain.scratch_bytes, plain.obstacle) == (["gated_activation"], 0, None)
    assert unaligned.scratch_bytes == 10 * 32 * 2  # an aligned copy
    assert (odd.kernels, odd.obstacle, odd.waits) == ([], "a size of 3 is not a multiple of 8", False)


def test_slow_paths_depend_on_the_card_and_compile_nothing(tiny):
    folder, _ = tiny("llama")
    before = compiles.total()
    assert planned(folder).slow_paths == []
    old = planned(folder, "T4")
    assert compiles.total() == before
    assert old.slow_paths and all("compute capability 8.0" in line for line in old.slow_paths)
    assert outside_the_graphs(old) == ["cached_attention"] * 4


def test_a_size_that_a_kernel_lacks_costs_only_its_own_op(tiny):
    result = planned(tiny("mamba2", state_size=6)[0])
    [line] = result.slow_paths
    assert line.startswith("cached_scan (4 calls) takes the slower torch path, outside the CUDA graphs: a state size")
    assert outside_the_graphs(result) == ["cached_scan"] * 4
    assert result.program.capturable


def test_the_torch_backend_is_a_slow_path(tiny):
    result = planned(tiny("llama")[0], transforms={"insert_cached_attention": {"backend": "torch"}})
    assert [line.rpartition(": ")[2] for line in result.slow_paths] == ["its backend is torch."]


def test_cards_are_found_in_any_spelling():
    assert find_card("rtx 4090") == find_card("RTX-4090") == CARDS["RTX4090"]
    with pytest.raises(ConfigError, match="H100"):
        find_card("H1000")
