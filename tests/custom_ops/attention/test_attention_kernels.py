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
from autodeploy.custom_ops.attention.plan_attention import plan_attention
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.library import cuda_paths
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
WIDE = Layer(8, 2, 512)
JOINED = Layer(32, 2, 192, value_dim=128, joined=True, sinks=torch.float32)
CHUNKED = Layer(10, 2, 128, window=192, chunk=192)
FP8_LAYERS = [
    replace(layer, fp8=True)
    for layer in (*COMMON, UNUSUAL, LATENT, *LATENTS[1:3], Layer(16, 2, 256), Layer(71, 1, 48), Layer(40, 2, 192))
] + [replace(WIDE, fp8=True), replace(JOINED, fp8=True)]
LAYERS = [
    *FP8_LAYERS,
    *LATENTS,
    *COMMON,
    UNUSUAL,
    WIDE,
    JOINED,
    Layer(8, 2, 128, two_way=True),
    Layer(8, 2, 64, window=70, two_way=True),
    CHUNKED,
    replace(CHUNKED, window=50, chunk=75),
    Layer(6, 2, 328, window=700),
    Layer(4, 4, 72, value_dim=200, joined=True),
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
MIXED += [(40, 3000), (17, 1100)]
# Two groups, of which one has spans that share more with each other, and loners between them.
SHARING = [(1, 2500), (1, 700), (4, 1300), *[(1 + n % 3, 2450 + 7 * n, 0, 2400) for n in range(40)]]
SHARING += [(1, 900, 2, 800), (8, 1000, 2, 810), (1, 600, 0, 300), (1, 400, 1, 100), (50, 2600, 0, 2400)]


def kernel_names(gpu, layer=COMMON[0]):
    wgmma = gpu.capability == 90 and (layer.joined or not layer.value_dim)
    return "plan_attention", "split_attention", "prefill_attention" + "_wgmma" * wgmma, "merge_attention"


def without_prefills(batch):
    batch.prefills = batch.prefills[:0]
    return batch


def alone(layer, count, length, device="cuda", longest=None, seed=0):
    """A step of one span."""
    room = count, 1, longest or length, (longest or length) + layer.tokens_per_block
    return without_prefills(Batch(layer, [(count, length)], device, room, seed, drafts=count))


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
        (A100, UNUSUAL),
        (H100, replace(WIDE, window=100, chunk=100)),
        (B200, COMMON[1]),
        (A100, LATENTS[2]),
        (H100, FP8_LAYERS[-1]),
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


def test_a_step_of_one_span_compiles_one_kernel(monkeypatch):
    pretend(monkeypatch, H100)
    start, cubins = kernel._start_compiling, {}
    monkeypatch.setattr(kernel, "_start_compiling", lambda k, arch: cubins.setdefault(k.name, start(k, arch)))
    alone(UNUSUAL, 3, 5, "meta").run(path=CUDA_PATH)
    assert list(cubins) == ["decode_attention"]
    assert cubins["decode_attention"].result().startswith(b"\x7fELF")


@pytest.mark.parametrize("gpu", [H100, B200])
def test_no_copy_is_assembled_into_an_illegal_instruction(gpu, launched, monkeypatch):
    """The assembler can give a copy with a cache hint (opcode DAE) uniform registers 0 and 1, which nothing sets."""
    pretend(monkeypatch, gpu)
    Batch(LATENT, [(1, 5)] * 20, "meta").run(path=CUDA_PATH)
    cubin = kernel._start_compiling(launched[1][0], gpu.arch).result()
    instructions = struct.iter_unpack("<2Q", cubin[: len(cubin) // 16 * 16])
    assert (0xDAE, 0) not in {(low & 0xFFF, high & 0x3F) for low, high in instructions}


@pytest.mark.parametrize("gpu", [A100, H100])
@pytest.mark.parametrize("layer", [Layer(4, 1, 64), LATENT], ids=str)
def test_launches_do_not_depend_on_lengths(layer, gpu, launched, monkeypatch):
    pretend(monkeypatch, gpu)
    for sequences in ([(1, 1)], [(1, 4000)], [(64, 64)], [(1, 700)] * 4 + [(9, 300)] * 3):
        Batch(layer, sequences, "meta", (64, 8, 4096, 4096)).run(path=CUDA_PATH)
    assert launched == launched[:4] * 4
    launched.clear()
    for length in (1, 4000):
        alone(layer, 1, length, "cpu", longest=4096).run(path=CUDA_PATH)
    assert launched == launched[:1] * 2


def test_the_pinned_length_bounds_the_grids(launched, monkeypatch):
    """It is the table's capacity, or the window if that is smaller."""
    pretend(monkeypatch, H100)
    for longest, window in [(256, 0), (131072, 256), (8448, 0), (131072, 0)]:
        batch = alone(Layer(32, 8, 128, window), 1, 1, "meta")
        batch.table = batch.table.new_empty(1, longest // 32)
        batch.run(path=CUDA_PATH)
    assert [grid for _, grid, *_ in launched] == [(8, 4), (8, 4), (8, 33), (8, 33)]
    assert len({variant for variant, *_ in launched}) == 1


@pytest.mark.parametrize("gpu", [A100, RTX_4090, H100, B200])
def test_every_geometry_fits_in_shared_memory(gpu, launched, monkeypatch):
    pretend(monkeypatch, gpu)
    layers = [
        Layer(group, 1, head_dim, fp8=fp8)
        for head_dim in (8, 64, 72, 128, 136, 192, 200, 256, 272, 512)
        for group in (1, 17, 200)
        for fp8 in (False, True)
        if not fp8 or (head_dim % 16 == 0 and gpu.capability >= 89)
    ]
    for layer in layers + [layer for layer in LAYERS if not layer.fp8 or gpu.capability >= 89]:
        batch = alone(layer, 1, 1, "meta")
        batch.run(path=CUDA_PATH)
        batch.prefills = batch.decodes
        batch.run(path=CUDA_PATH)
    assert all(min(grid) >= 1 and shared <= gpu.shared_memory for _, grid, _, shared in launched)


def test_unsupported_names_the_cause(monkeypatch):
    def cause(*sizes, **options):
        batch = alone(Layer(*sizes, **options), 1, 1, "meta")
        return unsupported(batch.query, batch.cache, batch.layer.value_dim)

    pretend(monkeypatch, H100)
    assert not any(cause(**vars(layer)) for layer in LAYERS)
    assert "multiples of 16, not 40" in cause(1, 1, 40, fp8=True)
    pretend(monkeypatch, A100)
    assert "1024" in cause(1, 1, 1088, value_dim=1024)
    assert "float32" in cause(1, 1, 64, dtype=torch.float32)
    assert "not 520" in cause(1, 1, 520)
    assert "36" in cause(1, 1, 64, value_dim=36, joined=True)
    assert "8.9" in cause(1, 1, 64, fp8=True)
    pretend(monkeypatch, replace(A100, capability=75))
    assert "8.0" in cause(1, 1, 64)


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
    counters = weakref.ref(attention_kernels.arrivals(cache, 8))
    assert attention_kernels.arrivals(cache[1], 8) is counters()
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
        SHARING[:12],
        [(64, 20000), (8, 5000)],
        [(1, 400)],
    ]
    check_replays(partial(Batch, layer, device="cuda", room=room), traffic, names)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_one_token_alone(layer, names):
    for length in (1, 130, 3000):
        batch = alone(layer, 1, length, longest=3000)
        with launching("decode_attention"):
            batch.check(batch.run())


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [*COMMON, UNUSUAL, FP8_LAYERS[0], WIDE, CHUNKED], ids=str)
@pytest.mark.parametrize("count", [2, 3, 8])
def test_drafts_alone(layer, count):
    for length in (count, 130, 3000):
        batch = alone(layer, count, length, longest=3000)
        batch.check(batch.run())


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [0, 7])
@pytest.mark.parametrize(
    "layer",
    [
        COMMON[0],
        COMMON[2],
        replace(UNUSUAL, window=0),
        Layer(7, 1, 64, tokens_per_block=1),
        Layer(2, 2, 128, tokens_per_block=800),
        LATENT,
        LATENTS[1],
        WIDE,
        JOINED,
        Layer(8, 2, 128, two_way=True),
        FP8_LAYERS[0],
        FP8_LAYERS[4],
    ],
    ids=str,
)
def test_shared_prefixes(layer, drafts, names):
    batch = Batch(layer, SHARING, "cuda", drafts=drafts)
    with launching(*names):
        batch.check(batch.run())


@pytest.mark.gpu
def test_a_shared_prefix_is_read_through_one_row_of_the_table():
    """Once the plan is made, the followers' entries for the prefix may point at the poisoned block."""
    batch = without_prefills(Batch(COMMON[0], [(1, 1100), *[(1, 1050 + n, 0, 1024) for n in range(20)]], "cuda"))
    batch.options["plan"] = plan_attention(*batch.tensors, window=0, chunk=0, key_dim=128, value_dim=0)
    batch.table[batch.decodes[1:21, 0], : 1024 // 32] = 0
    with launching("split_attention", "merge_attention"):
        batch.check(batch.run())


@pytest.mark.gpu
def test_blocks_after_a_difference_are_not_taken_for_a_prefix():
    batch = Batch(COMMON[1], [(1, 1100), (1, 1090, 0, 1024), (1, 40)], "cuda")
    follower, column = batch.decodes[1, 0], 12
    other = batch.table[batch.decodes[2, 0], 0]
    batch.table[follower, column] = other
    batch.sequences[1][1][:, 32 * column : 32 * column + 32] = batch.cache[:, other]
    batch.check(batch.run())


@pytest.mark.gpu
@pytest.mark.parametrize("sequences", [[(1, 5), (1, 70)] * 600, [(8, 40)] * 290], ids=["spans", "tokens"])
def test_more_than_a_plan_holds(sequences, names):
    batch = without_prefills(Batch(Layer(8, 2, 64), sequences, "cuda", drafts=7))
    with launching(*names):
        batch.check(batch.run())


@pytest.mark.gpu
def test_graph_captured_before_any_eager_call():
    alone(COMMON[0], 1, 1).run()  # loads the kernel, with another cache
    batch, graph = alone(COMMON[0], 1, 3000), torch.cuda.CUDAGraph()
    with launching("decode_attention"), torch.cuda.graph(graph):
        torch.ones(4096, device="cuda")  # dirties the memory that the counters get
        result = batch.run()
    for _ in range(2):
        result.zero_()
        graph.replay()
        batch.check(result)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [*COMMON[:2], Layer(16, 2, 256), WIDE, LATENT, *FP8_LAYERS[:3]], ids=str)
def test_many_rounds_of_a_long_prompt(layer, names):
    batch = Batch(layer, [(1500, 1500), (700, 2000)], "cuda")
    with launching(*names):
        batch.check(batch.run())


@pytest.mark.gpu
def test_heads_go_in_sets_on_a_long_context():
    batch = Batch(Layer(20, 20, 256), [(900, 4500), (130, 130)], "cuda")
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
