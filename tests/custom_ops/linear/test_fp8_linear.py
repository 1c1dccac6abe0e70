import pytest
import torch
import torch.nn.functional as F

from autodeploy.custom_ops.launch.dry_run import describe
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.custom_ops.launch.kernel import current_gpu, planning_for
from autodeploy.custom_ops.launch.library import references
from autodeploy.custom_ops.linear.fp8 import quantize_weight
from autodeploy.custom_ops.linear.fp8_linear import fp8_linear
from tests.custom_ops.cards import as_on
from tests.custom_ops.fusion_checks import (
    HALVES,
    NORM_FORMS,
    assert_overlap_changes_nothing,
    assert_rounded,
    compiling,
    launching,
    norm_arguments,
    random,
    strided,
)

MAX_ROWS = 256
ON_GPU = {"dtype": torch.bfloat16, "device": "cuda"}
FUSED, OWN, TORCH = ["fused_linear"], ["quantize_tokens", "tiled_linear"], ["quantize_tokens"]
UNSCALED = ["quantize_tokens", "scale_sums"]


def arguments(rows, width, outputs, form="none", activation="identity", gated=False, biased=False, **options):
    """Channels and tokens differ in size, so that a scale in the wrong place shows."""
    torch.manual_seed(0)
    weight = random(outputs, width, scale=width**-0.5, **options) * random(outputs, 1, **options)
    bias = random(outputs, **options) if biased else None
    x = strided(rows, (1 + gated) * width, **options).mul_(random(rows, 1, **options).abs() + 0.5)
    return x, *quantize_weight(weight), bias, activation, gated, *norm_arguments(form, rows, width, **options)


def rounded(x):
    scales = x.abs().amax(-1, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def test_reference_rounds_the_norm_of_the_total():
    args = arguments(3, 32, 16, "layer", biased=True)
    x, codes, scales, bias, _, _, residual, _, norm_weight, norm_bias, eps, _ = args
    normed = F.layer_norm(x + residual, [32], norm_weight, norm_bias, eps)
    expected = F.linear(rounded(normed), codes.float() * scales[:, None], bias)
    torch.testing.assert_close(fp8_linear(*args), (expected, x + residual))


def test_reference_rounds_the_gated_activation():
    x, codes, scales, *_ = args = arguments(3, 32, 16, activation="silu", gated=True)
    gate, up = x.chunk(2, -1)
    expected = F.linear(rounded(F.silu(gate) * up), codes.float() * scales[:, None])
    torch.testing.assert_close(fp8_linear(*args)[0], expected)


@pytest.mark.parametrize("capability", [89, 90])
def test_powers_of_two_compile_all_that_any_row_count_needs(capability):
    def variants(counts):
        with compiling(capability) as take:
            options = {"dtype": torch.bfloat16, "device": "meta"}
            return [take(fp8_linear, *arguments(n, 4096, 4096, "rms", **options)) for n in counts][-1]

    assert variants([*range(1, 20), *range(20, 512, 11)]) == variants([2**n for n in range(10)]) != set()


@pytest.mark.parametrize(
    ("card", "rows", "width", "dtype", "kernels"),
    [
        *((card, 1, width, torch.bfloat16, FUSED) for card in ("L4", "RTX5090") for width in (4096, 14336, 16384)),
        ("L4", 8, 4096, torch.bfloat16, UNSCALED),
        ("B200", 8, 4096, torch.float16, UNSCALED),
        ("B200", 8, 4096, torch.bfloat16, TORCH),
        ("H100", 1000, 4096, torch.float16, OWN),
    ],
)
def test_one_row_fits_every_card_and_torch_scales_rows_only_where_it_is_right(card, rows, width, dtype, kernels):
    with planning_for(CARDS[card].gpu):
        assert describe(fp8_linear, *arguments(rows, width, 4096, dtype=dtype, device="meta")).kernels == kernels


def assert_emulated(result, exact):
    # Storing the result costs up to 0.4%, and Hopper's FP8 sums keep 14 bits. One rounding to FP8 would cost 2.6%.
    error = (result.float() - exact.float()).norm(dim=-1) / exact.float().norm(dim=-1)
    assert error.max() < 0.008


def check(args, kernels):
    capability = current_gpu().capability
    if kernels != FUSED and args[0].dtype == torch.float16:
        kernels = OWN if capability == 90 else UNSCALED
    elif kernels != FUSED and capability != 90:
        kernels = UNSCALED if capability == 89 else TORCH
    with launching(*kernels):
        result, total = fp8_linear(*args)
    exact, exact_total = references[fp8_linear](*args)
    assert_emulated(result, exact)
    assert total.shape == exact_total.shape
    if total.numel():
        assert_rounded(total, exact_total.float())


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize(
    ("rows", "width", "outputs", "kernels"),
    [
        (1, 14336, 4096, FUSED),
        (1, 1168, 6928, FUSED),
        (1, 48, 16, FUSED),
        (1, 28672, 528, OWN),
        (3, 48, 16, OWN),
        (17, 1168, 6928, OWN),
        (64, 14336, 4096, OWN),
        (70, 8208, 1040, OWN),
        (100, 4096, 6144, OWN),
        (150, 1168, 28672, OWN),
        (190, 4096, 6144, OWN),
        (MAX_ROWS - 1, 2064, 28672, OWN),
        (MAX_ROWS, 4096, 1040, OWN),
        (MAX_ROWS + 1, 1168, 6928, TORCH),
    ],
)
def test_sizes(dtype, rows, width, outputs, kernels):
    check(arguments(rows, width, outputs, biased=bool(outputs % 128), dtype=dtype, device="cuda"), kernels)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "kernels"), [(1, FUSED), (2, OWN)])
@pytest.mark.parametrize(
    "before",
    [*([form] for form in ("first", *NORM_FORMS)), ["none", "silu", True], ["none", "gelu_tanh", False]],
    ids=str,
)
def test_what_comes_before(rows, kernels, before):
    check(arguments(rows, 4112, 1152, *before, **ON_GPU), kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 40, MAX_ROWS + 2])
def test_padding_rows_change_no_other(rows):
    args = arguments(rows, 1168, 256, "rms", **ON_GPU)
    clean, _ = fp8_linear(*args)
    args[0][0, 1::2] = torch.nan
    assert torch.equal(fp8_linear(*args)[0][0, ::2], clean[0, ::2])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 8, 100, MAX_ROWS + 2])
def test_overlapping_launches_in_a_graph_equal_separate_ones(rows):
    x, *rest = arguments(rows, 2048, 2048, "rms", **ON_GPU)

    def chain(between):
        hidden, residual = x, rest[5]
        for _ in range(20):
            hidden, residual = fp8_linear(hidden, *rest[:5], residual, *rest[6:])
            between()
        return hidden

    assert_overlap_changes_nothing(chain)


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("card", ["L4", "RTX5090"])
@pytest.mark.parametrize(("rows", "biased", "kernels"), [(1, False, FUSED), (20, False, TORCH), (20, True, TORCH)])
def test_other_cards(card, dtype, rows, biased, kernels):
    with as_on(card):
        check(arguments(rows, 4096, 1040, biased=biased, dtype=dtype, device="cuda"), kernels)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "kernels"), [(1, FUSED), (20, OWN), (64, OWN), (200, OWN), (700, OWN)])
@pytest.mark.parametrize(("width", "outputs"), [(1104, 20016), (8208, 272), (48, 16)])
def test_blocks(rows, width, outputs, kernels):
    """Scales span many powers of two, and some are zero."""
    x, codes, _, *rest = arguments(rows, width, outputs, biased=True, **ON_GPU)
    scales = torch.randn(outputs // 8, -(-width // 128), device="cuda").mul(3).exp2()
    scales[:, :-1][torch.rand_like(scales[:, :-1]) < 0.3] = 0
    scales *= 1e-3 / scales.norm(dim=1, keepdim=True)
    check((x, codes, scales, *rest), kernels)
