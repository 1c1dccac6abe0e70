import json
from pathlib import Path

import pytest

GEMMA = Path(__file__).parents[1] / "models" / "gemma-3-1b"


def test_the_pool_that_limits_concurrency_is_marked(autodeploy):
    flags = ["--memory", "8GiB", "--max-seq-len", 8192, "--set", "model_kwargs.num_hidden_layers=6"]
    plan = autodeploy("plan", GEMMA, *flags, "--json").json()
    limit = plan["pools"][plan["limiting_pool"]]
    assert (plan["device"], plan["memory"]) == ("cuda", 8 << 30)
    assert {(pool["kind"], pool["layers"]) for pool in plan["pools"]} == {("sliding", 5), ("full", 1)}
    assert all(limit["concurrent_requests"] <= pool["concurrent_requests"] for pool in plan["pools"])

    [marked] = [row for row in autodeploy("plan", GEMMA, *flags).out.splitlines() if "(limit)" in row]
    assert marked.startswith(limit["kind"])
    assert f" {limit['concurrent_requests']:,} (limit)" in marked


@pytest.mark.parametrize("size", ["80", "", "lots", "0GiB", "-1GB"])
def test_memory_needs_a_size_with_its_unit(autodeploy, size):
    status, _, err = autodeploy("plan", GEMMA, "--memory", size)
    assert status == 2
    assert "such as 80GiB" in err


def test_gpu_memory_utilization_counts_the_weights(autodeploy):
    flags = ["--memory", "8GiB", "--max-seq-len", 8192, "--set", "model_kwargs.num_hidden_layers=6"]
    plan = autodeploy("plan", GEMMA, *flags, "--gpu-memory-utilization", 0.5, "--json").json()
    used = plan["weight_bytes"] + plan["working_bytes"] + sum(pool["bytes"] for pool in plan["pools"])
    assert 0.99 * (4 << 30) < used <= 4 << 30


def test_a_quantised_checkpoint_says_its_format_and_its_activations(autodeploy, tmp_path):
    config = json.loads((GEMMA / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--memory", "8GiB", "--max-seq-len", 8192, "--set", "model_kwargs.num_hidden_layers=6"]
    line = "42 weights in NVFP4, with activations in bfloat16 where the checkpoint has 4-bit ones"
    assert line in autodeploy("plan", tmp_path, *flags).out
