"""Faults that no structural check sees are caught when the engine starts."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from autodeploy import UnsupportedModelError
from autodeploy.custom_ops.linear import fp8, fp8_linear
from autodeploy.engine import self_test
from autodeploy.model.tracing import export
from autodeploy.runtime.kv_memory import KvMemory
from tests.helpers import deploy


@pytest.mark.parametrize("settings", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "fp8"}], ids=str)
def test_a_reshape_that_shuffles_tokens_is_named(tiny, monkeypatch, tmp_path, settings):
    def forward(self, hidden):
        return hidden.transpose(1, 2).contiguous().view(-1).view(hidden.shape)

    folder, _ = tiny("llama", num_hidden_layers=1)
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path))
    monkeypatch.setattr(export, "check_token_wise", lambda *_: None)  # The gate would refuse it first.
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", forward)
    with pytest.raises(UnsupportedModelError, match=r"aten\.reshape.* mixes one sequence .*\w+\.py:\d+"):
        deploy(folder, **settings)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_fault_in_the_cache_is_caught(tiny, monkeypatch, quantization):
    monkeypatch.setattr(KvMemory, "assign", lambda *_: None)  # every sequence then shares the null block
    with pytest.raises(UnsupportedModelError, match="cached steps do not give"):
        deploy(tiny("llama")[0], quantization=quantization)


def with_noise(monkeypatch, size):
    generator = torch.Generator().manual_seed(0)

    def product(*operands):
        exact = fp8.product(*operands)
        return exact * (1 + size * torch.randn(exact.shape, generator=generator))

    monkeypatch.setattr(fp8_linear, "product", product)


def test_a_correct_fp8_model_starts_however_much_it_amplifies_rounding(tiny, monkeypatch, caplog):
    with_noise(monkeypatch, 0.004)  # As on a GPU, no two passes round alike.
    monkeypatch.setattr(self_test, "_HALF_BOUND", 0)  # Any difference is then past the bound, as a deep model's is.
    with caplog.at_level("DEBUG", "autodeploy"):
        deploy(tiny("llama")[0], quantization="fp8")
    assert "FP8 explains an error" in caplog.text


@pytest.mark.parametrize(("noise", "cause"), [(0.5, "further off than rounding explains"), (torch.nan, "not numbers")])
def test_faulty_fp8_layers_are_refused(tiny, monkeypatch, noise, cause):
    with_noise(monkeypatch, noise)
    with pytest.raises(UnsupportedModelError, match=cause):
        deploy(tiny("llama")[0], quantization="fp8")
