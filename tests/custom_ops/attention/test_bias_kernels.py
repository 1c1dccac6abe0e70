from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.launch import kernel
from tests.custom_ops.attention.attention_cases import Batch, Layer
from tests.custom_ops.attention.test_attention_kernels import (
    COMMON,
    CUDA_PATH,
    H100,
    MIXED,
    SHARING,
    alone,
    names,
    pretend,
)
from tests.custom_ops.fusion_checks import launching

__all__ = ["names"]


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 20)), min_size=1, max_size=3),
    st.sampled_from([0, 5]),
    st.integers(1, 12),
)
def test_reference_adds_the_entry_at_each_distance(spans, window, distances):
    layer = Layer(4, 2, 8, window=window, tokens_per_block=4, dtype=torch.float32)
    batch = Batch(layer, [(count, count + past) for count, past in spans]).with_bias(distances)
    batch.check(batch.run())


def test_compiles(monkeypatch):
    pretend(monkeypatch, H100)
    start, cubins = kernel._start_compiling, {}
    monkeypatch.setattr(kernel, "_start_compiling", lambda k, arch: cubins.setdefault(k.name, start(k, arch)))
    alone(Layer(4, 2, 32), 1, 5, "meta").with_bias(9).run(path=CUDA_PATH)
    assert cubins["decode_attention"].result()


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [COMMON[0], Layer(16, 4, 64, window=512), replace(COMMON[0], fp8=True)], ids=str)
def test_kernels(layer, names):
    for sequences, drafts in ((MIXED, 0), (SHARING, 7)):
        batch = Batch(layer, sequences, "cuda", drafts=drafts).with_bias(300)
        with launching(*names):
            batch.check(batch.run())
    batch = alone(layer, 1, 3000).with_bias(300)
    batch.check(batch.run())
