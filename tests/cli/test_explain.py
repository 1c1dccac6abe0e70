import re
import sys
from pathlib import Path

import pytest

from tests.helpers import deploy
from tests.tiny import tiny_config

ROOT = Path(__file__).parents[2]
FAULTS = ROOT / "tests" / "compiler" / "verify" / "faults.py"


@pytest.fixture
def weightless(tmp_path):
    layers = ["sliding_attention", "full_attention"]
    tiny_config("gemma2", num_hidden_layers=2, layer_types=layers).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_it_reports_the_deployments_transforms_without_weights(autodeploy, weightless):
    facts = autodeploy("explain", weightless, "--device", "cpu", "--max-seq-len", 64, "--json").json()
    rows = facts["transforms"]
    deployed = deploy(weightless, load_format="dummy").stats()["transforms"]
    assert [(row["name"], row["matches"]) for row in rows] == list(deployed.items())
    assert [row["nodes_after"] for row in rows[:-1]] == [row["nodes_before"] for row in rows[1:]]
    assert {(pin["window"], pin["max_kv_len"]) for pin in facts["pinned_lengths"]} == {(6, 6), (0, 64)}
    assert {pool["kind"] for pool in facts["pools"]} == {"sliding", "full"}
    assert "CPU" in facts["graph_buckets"]["off"]


def test_what_is_left_unfused_comes_with_its_line(autodeploy, weightless):
    flags = ["--memory", "8GiB", "--max-batch-size", 4]
    assert "rsqrt" not in autodeploy("explain", weightless, *flags).out
    flags += ["--set", "transforms.fuse_norms=false"]
    facts = autodeploy("explain", weightless, *flags, "--json").json()
    assert sum(kernel["count"] * kernel["ops"].count("rsqrt") for kernel in facts["generated"]) == 9
    assert [entry["op"] for entry in facts["unfused"]] == ["index_select"]
    out = autodeploy("explain", weightless, *flags, "--set", "transforms.generate_kernels=false").out
    assert re.search(r"^rsqrt +9 +modeling_gemma2\.py:\d+", out, re.MULTILINE)
    assert re.search(r"^Batch sizes +1 2 4 *$", out, re.MULTILINE)


def test_verify_marks_the_guilty_transform_alone_and_exits_1(autodeploy, weightless):
    flags = ["--verify", "--load-format", "dummy", "--max-seq-len", 64, "--plugins", FAULTS]
    status, out, err = autodeploy("explain", weightless, *flags, "--set", "transforms.dropped_softcap.after=fuse_norms")
    assert status == 1
    assert [row.split()[0] for row in out.splitlines() if "DIFFERS" in row] == ["dropped_softcap"]
    assert "The transform dropped_softcap changes the model" in err


def test_verify_needs_weights_and_a_page_needs_a_folder(autodeploy, weightless):
    assert autodeploy("explain", weightless, "--verify").status == 2
    status, _, err = autodeploy("explain", weightless, "--html", "nowhere/page.html")
    assert (status, "no folder nowhere" in err) == (2, True)


def test_the_manuals_own_transform_matches_and_verifies(autodeploy, tiny, tmp_path):
    manual = (ROOT / "docs" / "transforms.md").read_text()
    for name, code in re.findall(r"```\w+\n# (\w+\.(?:py|yaml))\n(.*?)```", manual, re.DOTALL):
        (tmp_path / name).write_text(code)
    folder, _ = tiny("gemma2", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    facts = autodeploy("explain", folder, "--config", "softcap.yaml", "--max-seq-len", 64, "--verify", "--json").json()
    [own] = [row for row in facts["transforms"] if row["name"] == "fuse_softcap"]
    assert (own["matches"], own["nodes_before"] - own["nodes_after"], own["verify"]["compared"]) == (1, 2, 1)


def test_only_the_page_needs_graphlay(autodeploy, weightless, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "graphlay", None)
    facts = autodeploy("explain", weightless, "--gpu", "T4", "--dtype", "float16", "--json").json()
    assert any(line.startswith("cached_attention") for line in facts["slow_paths"])
    status, _, err = autodeploy("explain", weightless, "--html", tmp_path / "page.html")
    assert status == 2
    assert "autodeploy-fx[html]" in err
