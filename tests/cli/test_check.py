import json
import shutil
from unittest.mock import Mock

import pytest
import torch

from autodeploy.tools.check import _judge, _Run

PLUGIN = """
import torch
from autodeploy import transform

@transform
def wrong_epsilon(program):
    nodes = [node for node in program.calls(torch.ops.aten.add.Tensor) if node.args[1] == 1e-6]
    for node in nodes:
        node.update_arg(1, 0.02)
    return len(nodes)
"""
OPTIONS = "--skip-tokenizer-init", "--device", "cpu", "--length", 40, "--json"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_deployment_passes(autodeploy, tiny, dtype):
    report = autodeploy("check", tiny("gemma3_text")[0], *OPTIONS, "--dtype", dtype).json()
    assert (report["passed"], report["prompt_lengths"]) == (True, [1, 9, 40])
    assert 0 < report["error"] <= report["allowed"]
    assert (report["used_tensors"], report["unused_tensors"]) == (54, {})


def test_the_ledger_shows_why_tensors_are_unused(autodeploy, tiny):
    result = autodeploy("check", tiny("llama")[0], *OPTIONS[:-1], "--set", "model_kwargs.num_hidden_layers=1")
    assert "27 in layers that model_kwargs cut" in " ".join(result.out.split())


def test_the_registry_run_goes_on_after_a_failure(autodeploy, tiny, tmp_path):
    (tmp_path / "shape").mkdir()
    shutil.copy(tiny("llama")[0] / "config.json", tmp_path / "shape")
    (tmp_path / "own.yaml").write_text("- name: ./gone\n- name: gated/model\n  test: {random_weights: shape}")
    status, out, _ = autodeploy("check", "--registry", "--registry-file", "own.yaml", *OPTIONS)
    results = [(each["model"], each["passed"]) for each in json.loads(out)["models"]]
    assert (status, results) == (1, [("./gone", False), ("gated/model", True)])


def test_dummy_weights_need_only_the_config(autodeploy, tiny, tmp_path):
    shutil.copy(tiny("llama")[0] / "config.json", tmp_path)
    assert autodeploy("check", tmp_path, *OPTIONS, "--load-format", "dummy").json()["passed"]


def test_a_mismatch_exits_1(autodeploy, tiny, tmp_path):
    (tmp_path / "faulty.py").write_text(PLUGIN)
    (tmp_path / "model.yaml").write_text("plugins: [faulty.py]\ntransforms: {wrong_epsilon: {before: gather_logits}}")
    result = autodeploy("check", tiny("llama")[0], *OPTIONS, "--config", "model.yaml")
    assert result.status == 1
    assert '"passed": false' in result.out


@pytest.mark.parametrize(
    ("error", "spread", "passes"),
    [(9e-4, 0, True), (3e-3, 2e-3, True), (3e-3, 1e-3, False), (3e-3, 0.5, False), (0.011, 9e-3, False)],
)
def test_float32_may_differ_only_as_far_as_transformers_does_from_itself(error, spread, passes):
    model = Mock()
    source = Mock(dtype=torch.float32, fp8_weights=False, reference=Mock(return_value=model))

    def compare(model, fp8_cache):
        return torch.tensor([error]), torch.tensor([spread * model.set_attn_implementation.called])

    assert _judge(_Run("values", [1], compare), source, "float32", fp8_cache=False).passed == passes
