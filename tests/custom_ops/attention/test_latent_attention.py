import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.attention import latent_kernels
from autodeploy.custom_ops.attention.latent_attention import latent_attention
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.library import cuda_paths
from tests.custom_ops.attention.attention_cases import Batch, Layer, check_replays
from tests.custom_ops.attention.test_attention_kernels import (
    A100,
    H100,
    LATENT,
    LATENTS,
    MIXED,
    RTX_4090,
    SHARING,
    launched,
    pretend,
)
from tests.custom_ops.fusion_checks import launching

__all__ = ["launched"]

CUDA_PATH = cuda_paths[latent_attention]
ABSORBED = [
    "plan_attention",
    "latent_linear",
    "split_attention",
    "prefill_attention",
    "merge_attention",
    "latent_linear",
]
EXPANDED = ["split_prefills", "latent_linear", "prefill_attention_wgmma"]
# The cache, the width of a head's own key, and that of its value.
LITE = LATENT, 128, 128
CASES = [
    LITE,
    (replace(LATENT, fp8=True), 128, 128),
    (LATENTS[2], 64, 64),
    (replace(LATENT, heads=20, tokens_per_block=2176, dtype=torch.float16), 192, 256),
    (LATENTS[3], 8, 40),
    (LATENTS[4], 88, 24),
    (Layer(16, 1, 512, value_dim=512), 256, 256),
]


class LatentBatch(Batch):
    def __init__(self, case, sequences, device="cpu", room=None, seed=0):
        layer, self.own, value_dim = case
        super().__init__(layer, sequences, device, room, seed)
        rank = self.options.pop("value_dim")
        key_dim = self.own + layer.head_dim - rank
        merged = torch.randn(len(self.query), layer.heads + 1, key_dim)
        self.query, self.options["scale"] = merged.to(device, layer.dtype)[:, 1:], key_dim**-0.5
        weight = torch.randn(layer.heads, self.own + value_dim, rank, generator=torch.Generator().manual_seed(0))
        self.weight = (weight * rank**-0.5).to(device, layer.dtype)

    def keys_and_values(self, visible):
        latent, shared = visible[0].tensor_split([self.weight.shape[2]], dim=2)
        own, value = torch.einsum("tr,hor->tho", latent[:, 0], self.weight.double()).tensor_split([self.own], dim=2)
        return torch.cat([own, shared.expand(-1, self.layer.heads, -1)], 2), value

    def run(self, backend="cuda", path=latent_attention):
        return path(*self.tensors, self.sinks, self.weight, **self.options, backend=backend)

    def check(self, result):
        """Either form also rounds the results of two projections."""
        super().check(result, roundings=4)


def names():
    return ABSORBED + EXPANDED * (kernel.current_gpu().capability == 90)


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 20)), min_size=1, max_size=4),
    st.sampled_from([0, 3]),
    st.booleans(),
)
def test_reference_equals_attention_to_expanded_keys_and_values(spans, window, fp8):
    layer = Layer(3, 1, 24, window, tokens_per_block=4, dtype=torch.float32, value_dim=16, fp8=fp8)
    batch = LatentBatch((layer, 6, 10), [(count, count + past) for count, past in spans])
    batch.check(batch.run())


@pytest.mark.parametrize(("gpu", "case"), [(H100, CASES[1]), (A100, CASES[5])], ids=["H100", "A100"])
def test_meta_tensors_compile_the_kernels(gpu, case, monkeypatch):
    pretend(monkeypatch, gpu)
    start, cubins = kernel._start_compiling, {}
    monkeypatch.setattr(kernel, "_start_compiling", lambda k, arch: cubins.setdefault(k, start(k, arch)))
    assert LatentBatch(case, [(1, 5), (3, 3)], "meta").run(path=CUDA_PATH).shape == (4, case[0].heads, case[2])
    assert sorted(each.name for each in cubins) == sorted(names())
    assert all(cubin.result().startswith(b"\x7fELF") for cubin in cubins.values())


@pytest.mark.parametrize("gpu", [A100, RTX_4090, H100])
def test_one_set_of_kernels_serves_every_batch_and_fits_in_shared_memory(gpu, launched, monkeypatch):
    pretend(monkeypatch, gpu)
    for case in (LITE, *CASES[2:]):
        launched.clear()
        for sequences in ([(1, 1), (2, 2)], [(300, 400), (1, 7)]):
            LatentBatch(case, sequences, "meta").run(path=CUDA_PATH)
        assert len({variant for variant, *_ in launched}) == len(names())
        assert all(min(grid) >= 1 and shared <= gpu.shared_memory for _, grid, _, shared in launched)


@pytest.mark.parametrize(
    ("case", "notice"),
    [((LATENTS[3], 8, 44), "not 16 and 44"), ((LATENTS[3], 0, 40), "a part of their own")],
    ids=["odd", "nothing of their own"],
)
def test_other_sizes_take_the_torch_path(case, notice, monkeypatch, caplog):
    pretend(monkeypatch, H100)
    batch = LatentBatch(case, [(1, 5), (3, 3)])
    batch.check(batch.run(path=CUDA_PATH))
    assert notice in caplog.text


@pytest.mark.parametrize("spoil", [torch.Tensor.float, lambda w: w[1:], lambda w: w.mT.contiguous().mT])
def test_a_weight_that_would_be_misread_is_refused(spoil, launched, monkeypatch):
    pretend(monkeypatch, H100)
    batch = LatentBatch(CASES[4], [(1, 5)])
    batch.weight = spoil(batch.weight)
    with pytest.raises(ValueError, match="weight"):
        batch.run(path=CUDA_PATH)


@pytest.mark.gpu
@pytest.mark.parametrize("room", [1, 1100, 65_536], ids=["absorbed", "both", "expanded"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case[0]))
def test_mixed_batch(case, room, monkeypatch):
    monkeypatch.setattr(latent_kernels, "EXPANDED_TOKENS", room)
    batch = LatentBatch(case, MIXED, "cuda")
    with launching(*names()):
        batch.check(batch.run())


@pytest.mark.gpu
def test_the_path_of_other_gpus(monkeypatch):
    batch = LatentBatch(LITE, MIXED, "cuda")
    gpu = replace(kernel.current_gpu(), capability=89, shared_memory=RTX_4090.shared_memory)
    run = latent_kernels.run
    monkeypatch.setattr(latent_kernels, "run", lambda _, *args: run(gpu, *args))
    with launching(*ABSORBED):
        batch.check(batch.run())


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES[:2], ids=lambda case: str(case[0]))
def test_shared_prefixes(case):
    batch = LatentBatch(case, SHARING, "cuda")
    with launching(*names()):
        batch.check(batch.run())


@pytest.mark.gpu
def test_one_token_alone():
    batch = LatentBatch(LITE, [(1, 900)], "cuda", (1, 1, 900, 1000))
    batch.prefills = batch.prefills[:0]
    with launching("latent_linear", "decode_attention", "latent_linear"):
        batch.check(batch.run())


@pytest.mark.gpu
def test_graph_replays_with_other_lengths(monkeypatch):
    monkeypatch.setattr(latent_kernels, "EXPANDED_TOKENS", 4000)
    rng, room = random.Random(0), (2048, 200, 6000, 20000)
    traffic = [
        [(1, 1)],
        [(count, count + rng.choice([0, 100])) for count in rng.choices(range(1, 18), k=150)],
        [(1, 700), (2000, 2100)],
        [(9, 6000), (500, 3900), (2, 2)],
        [(1, rng.randint(1, 100)) for _ in range(200)],
    ]
    check_replays(partial(LatentBatch, LITE, device="cuda", room=room), traffic, names())
