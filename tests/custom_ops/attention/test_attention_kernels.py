import gc
import random
import struct
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch

from autodeploy.custom_ops.attention import attention_kernels
from autodeploy.custom_ops.attention.cached_attention import cached_attention, unsupported
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.library import cuda_paths
from autodeploy.custom_ops.linear.fp8 import FP8
from tests.custom_ops.attention.attention_cases import Batch, Layer, check_replays
from tests.custom_ops.fusion_checks import launching

CUDA_PATH = cuda_paths[cached_attention]
A100, RTX_4090 = kernel.Gpu(80, 108, 163 * 1024), kernel.Gpu(89, 128, 99 * 1024)
H100, B200 = kernel.Gpu(90, 132, 227 * 1024), kernel.Gpu(100, 148, 227 * 1024)

COMMON = [Layer(32, 8, 128), Layer(32, 8, 64), Layer(4, 1, 256, window=512)]
UNUSUAL = Layer(6, 2, 80, window=100, softcap=5.0, sinks=torch.float32, tokens_per_block=16, dtype=torch.float16)
LATENT = Layer(16, 1, 576, value_dim=512)
LATENTS = [
    LATENT,
    Layer(128, 1, 576, value_dim=512, tokens_per_block=2176, dtype=torch.float16),
    Layer(40, 1, 288, value_dim=256, window=100, softcap=5.0, sinks=torch.float32, tokens_per_block=16),
    Layer(4, 1, 40, value_dim=32),
    Layer(5, 1, 400, value_dim=328),
]
FP8_LAYERS = [
    replace(layer, fp8=True)
    for layer in (*COMMON, UNUSUAL, LATENT, *LATENTS[1:3], Layer(16, 2, 256), Layer(71, 1, 48), Layer(40, 2, 192))
]
LAYERS = [
    *FP8_LAYERS,
    *LATENTS,
    *COMMON,
    UNUSUAL,
    Layer(12, 12, 64, tokens_per_block=1, dtype=torch.float16),
    Layer(9, 3, 64, tokens_per_block=2176),
    Layer(28, 4, 128, tokens_per_block=128, dtype=torch.float16),
    Layer(16, 2, 64, window=128, sinks=torch.bfloat16),
    Layer(71, 1, 64),
    Layer(40, 1, 128, window=1),
    Layer(8, 8, 96, window=2047, tokens_per_block=8),
    Layer(4, 4, 32, tokens_per_block=24),
    Layer(4, 2, 40),
    Layer(4, 2, 192),
    Layer(8, 4, 256, softcap=50.0, dtype=torch.float16),
    Layer(48, 2, 256),
    Layer(72, 1, 256, sinks=torch.float32),
]
MIXED = [(1, 1), (130, 130), (1, 64), (1, 2100), (2, 2), (1, 65), (3, 1000), (300, 900), (1, 513), (33, 128), (1, 300)]


def kernel_names(gpu, layer=COMMON[0]):
    wgmma = gpu.capability == 90 and not layer.value_dim
    return "decode_attention", "prefill_attention_wgmma" if wgmma else "prefill_attention"


def pretend(monkeypatch, gpu):
    monkeypatch.setattr(kernel, "current_gpu", lambda: gpu)


@pytest.fixture
def launched(monkeypatch):
    """Records launches in place of making them."""
    calls = []
    monkeypatch.setattr(
        kernel.Kernel, "launch", lambda k, grid, threads, *_, shared=0: calls.append((k, grid, threads, shared))
    )
    return calls


@pytest.fixture(params=["native", "portable"])
def names(request, monkeypatch):
    """The kernels that must run: this GPU's own, or those of the smallest GPU that is covered, built for this one."""
    gpu = kernel.current_gpu()
    if request.param == "portable":
        gpu, run = replace(gpu, capability=89, shared_memory=RTX_4090.shared_memory), attention_kernels.run
        monkeypatch.setattr(attention_kernels, "run", lambda _, *args, **options: run(gpu, *args, **options))
    return kernel_names(gpu, request.node.callspec.params.get("layer", COMMON[0]))


@pytest.mark.parametrize(
    ("gpu", "layer"),
    [
        (A100, COMMON[0]),
        (A100, UNUSUAL),
        (H100, COMMON[2]),
        (H100, UNUSUAL),
        (B200, COMMON[1]),
        (H100, LATENT),
        (A100, LATENTS[2]),
        (H100, FP8_LAYERS[0]),
        (RTX_4090, FP8_LAYERS[3]),
    ],
)
def test_meta_tensors_compile_the_kernels(gpu, layer, monkeypatch):
    pretend(monkeypatch, gpu)
    start, cubins = kernel._start_compiling, {}
    monkeypatch.setattr(kernel, "_start_compiling", lambda k, arch: cubins.setdefault(k.name, start(k, arch)))
    with launching():
        result = Batch(layer, [(1, 5), (3, 3)], "meta").run(path=CUDA_PATH)
    assert result.shape == (4, layer.heads, layer.value_dim or layer.head_dim)
    assert tuple(cubins) == kernel_names(gpu, layer)
    assert all(cubin.result().startswith(b"\x7fELF") for cubin in cubins.values())


@pytest.mark.parametrize("gpu", [H100, B200])
def test_no_copy_is_assembled_into_an_illegal_instruction(gpu, launched, monkeypatch):
    """The assembler can give a copy with a cache hint (opcode DAE) uniform registers 0 and 1, which nothing sets."""
    pretend(monkeypatch, gpu)
    Batch(LATENT, [(1, 5)] * 20, "meta").run(path=CUDA_PATH)
    cubin = kernel._start_compiling(launched[0][0], gpu.arch).result()
    instructions = struct.iter_unpack("<2Q", cubin[: len(cubin) // 16 * 16])
    assert (0xDAE, 0) not in {(low & 0xFFF, high & 0x3F) for low, high in instructions}


@pytest.mark.parametrize("gpu", [A100, H100])
@pytest.mark.parametrize("layer", [Layer(4, 1, 64), LATENT], ids=str)
def test_launches_do_not_depend_on_lengths(layer, gpu, launched, monkeypatch):
    pretend(monkeypatch, gpu)
    for sequences in ([(1, 1)], [(1, 4000)], [(64, 64)], [(1, 700)] * 4 + [(9, 300)] * 3):
        longest = max(length for _, length in sequences)
        Batch(layer, sequences, room=(64, 8, 4096, 4096)).run(max_kv_len=longest, path=CUDA_PATH)
    assert launched == launched[:2] * 4


@pytest.mark.parametrize("gpu", [A100, RTX_4090, H100, B200])
def test_every_geometry_fits_in_shared_memory(gpu, launched, monkeypatch):
    pretend(monkeypatch, gpu)
    for head_dim in (8, 64, 72, 128, 136, 192, 200, 256):
        for group in (1, 16, 17, 33, 64, 128, 200):
            for fp8 in (False, True):
                Batch(Layer(group, 1, head_dim, fp8=fp8), [(1, 1)]).run(path=CUDA_PATH)
    for layer in LATENTS + FP8_LAYERS:
        Batch(layer, [(1, 1)]).run(path=CUDA_PATH)
    assert all(min(grid) >= 1 and shared <= gpu.shared_memory for _, grid, _, shared in launched)


def test_unsupported_names_the_cause(monkeypatch):
    pretend(monkeypatch, A100)
    assert not any(unsupported(it.dtype, it.head_dim, it.tokens_per_block, it.value_dim) for it in LAYERS)
    assert "1024" in unsupported(torch.bfloat16, 1088, 32, 1024)
    assert "float32" in unsupported(torch.float32, 64, 32)
    assert "512" in unsupported(torch.bfloat16, 512, 32)
    assert "36" in unsupported(torch.float16, 36, 32)
    assert "8.9" in unsupported(torch.float16, 64, 32, stored=FP8)
    pretend(monkeypatch, H100)
    assert "multiples of 16, not 40" in unsupported(torch.float16, 40, 32, stored=FP8)
    pretend(monkeypatch, replace(A100, capability=75))
    assert "8.0" in unsupported(torch.float16, 64, 32)


def test_torch_path_is_taken_on_request_or_with_a_notice(launched, monkeypatch, caplog):
    pretend(monkeypatch, A100)
    batch = Batch(Layer(2, 1, 64), [(1, 5), (3, 3)])
    batch.check(batch.run("torch", path=CUDA_PATH))
    assert not caplog.text
    batch = Batch(Layer(2, 1, 20), [(1, 5), (3, 3)])
    batch.check(batch.run(path=CUDA_PATH))
    assert "not 20" in caplog.text and not launched


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("table", torch.Tensor.long, "int32"),
        ("decodes", lambda spans: spans.T.contiguous().T, "contiguous"),
        ("cache", lambda cache: cache[:, :, :16], "contiguous"),
        ("cache", torch.Tensor.half, "do not fit"),
        ("cache", lambda cache: cache[:1], "does not fit"),
        ("options", lambda options: options | {"scale": -1.0}, "positive scale"),
    ],
)
def test_arguments_that_would_be_misread_are_refused(name, spoil, message, launched, monkeypatch):
    pretend(monkeypatch, A100)
    batch = Batch(Layer(2, 1, 64), [(1, 50), (3, 3)])
    setattr(batch, name, spoil(getattr(batch, name)))
    with pytest.raises(ValueError, match=message):
        batch.run(path=CUDA_PATH)


def test_counters_are_kept_for_a_cache_and_freed_with_it():
    cache = torch.zeros(2, 4)
    counters = weakref.ref(attention_kernels._arrivals(A100, cache))
    assert attention_kernels._arrivals(A100, cache[1]) is counters()
    del cache
    gc.collect()
    assert counters() is None


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_mixed_batch(layer, names):
    batch = Batch(layer, MIXED, "cuda")
    with launching(*names):
        batch.check(batch.run())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer", [Layer(8, 2, 128), Layer(8, 2, 64, window=200), COMMON[2], LATENT, Layer(8, 2, 128, fp8=True)], ids=str
)
def test_graph_replays_with_other_lengths(layer, names):
    rng, room = random.Random(0), (4096, 290, 20000, 60000)
    traffic = [
        [(1, 1)],
        [(1, 20000), (1, 3)],
        [(1, rng.randint(1, 300)) for _ in range(290)],
        [(count, count + rng.choice([0, 100])) for count in rng.choices(range(1, 28), k=200)],
        [(4000, 4100), (1, 9000)],
        [(1, 400)],
    ]
    check_replays(partial(Batch, layer, device="cuda", room=room), traffic, names, max_kv_len=20000)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [LATENT, *LATENTS[3:], FP8_LAYERS[4]], ids=str)
def test_few_latent_spans(layer, names):
    batch = Batch(layer, [(1, 3000), (1, 1), (1, 64), (1, 130)], "cuda", (4, 4, 3000, 4000))
    with launching(*names):
        batch.check(batch.run())


@pytest.mark.gpu
def test_graph_captured_before_any_eager_call():
    Batch(COMMON[0], [(1, 1)], "cuda").run()  # loads the kernels, with another cache
    batch, graph = Batch(COMMON[0], [(1, 3000)], "cuda"), torch.cuda.CUDAGraph()
    with launching(*kernel_names(kernel.current_gpu())), torch.cuda.graph(graph):
        torch.ones(4096, device="cuda")  # dirties the memory that the counters get
        result = batch.run()
    for _ in range(2):
        result.zero_()
        graph.replay()
        batch.check(result)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [*COMMON[:2], Layer(16, 2, 256), LATENT, *FP8_LAYERS[:3]], ids=str)
def test_many_rounds_of_a_long_prompt(layer, names):
    batch = Batch(layer, [(1500, 1500), (700, 2000)], "cuda")
    with launching(*names):
        batch.check(batch.run())


@pytest.mark.gpu
def test_query_in_a_layout_that_must_be_copied(names):
    batch = Batch(COMMON[1], MIXED, "cuda")
    batch.query = batch.query.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    with launching(*names):
        batch.check(batch.run())


@pytest.mark.gpu
def test_blocks_beyond_four_gibibytes(names):
    batch = Batch(COMMON[0], MIXED, "cuda")
    small, skipped = batch.cache, 2**32 // batch.cache[0, 0].nbytes
    batch.cache = small.new_empty(2, skipped + small.shape[1], *small.shape[2:])
    batch.cache[:, skipped:] = small
    batch.table += skipped
    with launching(*names):
        batch.check(batch.run())
