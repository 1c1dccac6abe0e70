"""Faults that no structural check sees are caught when the engine starts."""

import pytest
from transformers.models.llama import modeling_llama

from autodeploy import UnsupportedModelError
from autodeploy.runtime.kv_memory import KvMemory
from tests.helpers import deploy


@pytest.mark.parametrize("settings", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "fp8"}], ids=str)
def test_a_reshape_that_shuffles_tokens_is_named(tiny, monkeypatch, tmp_path, settings):
    def forward(self, hidden):
        return hidden.transpose(1, 2).contiguous().view(-1).view(hidden.shape)

    folder, _ = tiny("llama", num_hidden_layers=1)
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path))
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", forward)
    with pytest.raises(UnsupportedModelError, match=r"aten\.reshape.* mixes one sequence .*modeling_llama\.py:\d+"):
        deploy(folder, **settings)


def test_a_fault_in_the_cache_is_caught(tiny, monkeypatch):
    monkeypatch.setattr(KvMemory, "assign", lambda *_: None)  # every sequence then shares the null block
    with pytest.raises(UnsupportedModelError, match="cached steps do not give"):
        deploy(tiny("llama")[0])


def test_with_fp8_a_difference_that_rounding_may_explain_is_a_notice(tiny, monkeypatch, caplog):
    deploy(tiny("llama")[0], quantization="fp8")
    assert "far from one whole pass" not in caplog.text
    monkeypatch.setattr(KvMemory, "assign", lambda *_: None)
    deploy(tiny("llama")[0], quantization="fp8")
    assert "far from one whole pass" in caplog.text
