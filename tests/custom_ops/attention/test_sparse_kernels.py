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
    FP8_LAYERS,
    H100,
    LATENT,
    LATENTS,
    UNUSUAL,
    names,
    pretend,
)
from tests.custom_ops.attention.test_latent_attention import LITE, LatentBatch
from tests.custom_ops.fusion_checks import launching

__all__ = ["names"]

FEW = [(1, 3000), (1, 1)]
MANY = [*FEW, (300, 700), (2, 65)]


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 20)), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([1, 2]),
)
def test_reference_sees_only_the_selection(spans, sinks, lists):
    layer = Layer(4, 2, 8, sinks=torch.float32 if sinks else None, tokens_per_block=4, dtype=torch.float32)
    batch = Batch(layer, [(count, count + past) for count, past in spans]).select(5, lists)
    batch.check(batch.run())


def test_compiles(monkeypatch):
    pretend(monkeypatch, H100)
    start, cubins = kernel._start_compiling, {}
    monkeypatch.setattr(kernel, "_start_compiling", lambda k, arch: cubins.setdefault(k.name, start(k, arch)))
    Batch(Layer(32, 1, 40, value_dim=32), [(1, 5)], "meta").select(200).run(path=CUDA_PATH)
    assert list(cubins) == ["sparse_attention", "merge_selected"]
    assert all(cubin.result() for cubin in cubins.values())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer", [COMMON[0], replace(UNUSUAL, window=0), Layer(48, 2, 256), LATENT, LATENTS[1], FP8_LAYERS[4]], ids=str
)
def test_kernels(layer, names):
    few = Batch(layer, FEW, "cuda").select(515, layer.kv_heads)
    with launching("sparse_attention", "merge_selected"):
        few.check(few.run())
    many = Batch(layer, MANY, "cuda").select(200)
    with launching("sparse_attention"):
        many.check(many.run())


@pytest.mark.gpu
def test_latent_attention_is_always_absorbed():
    batch = LatentBatch(LITE, MANY, "cuda").select(200)
    with launching("latent_linear", "sparse_attention", "latent_linear"):
        batch.check(batch.run())
