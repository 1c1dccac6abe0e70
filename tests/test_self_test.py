"""Faults that no structural check sees are caught when the engine starts."""

import pytest
from transformers.models.llama import modeling_llama

from autodeploy import UnsupportedModelError
from autodeploy.runtime.kv_memory import KvMemory
from tests.helpers import deploy


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reshape_that_shuffles_tokens_is_named(tiny, monkeypatch, tmp_path, dtype):
    def forward(self, hidden):
        return hidden.transpose(1, 2).contiguous().view(-1).view(hidden.shape)

    folder, _ = tiny("llama", num_hidden_layers=1)
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path))
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", forward)
    with pytest.raises(UnsupportedModelError, match=r"aten\.reshape.* mixes one sequence .*modeling_llama\.py:\d+"):
        deploy(folder, dtype=dtype)


def test_a_fault_in_the_cache_is_caught(tiny, monkeypatch):
    monkeypatch.setattr(KvMemory, "assign", lambda *_: None)  # every sequence then shares the null block
    with pytest.raises(UnsupportedModelError, match="cached steps do not give"):
        deploy(tiny("llama")[0])
