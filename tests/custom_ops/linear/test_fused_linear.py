import pytest
import torch
import torch.nn.functional as F

from autodeploy.custom_ops.launch.kernel import current_gpu
from autodeploy.custom_ops.linear.fused_linear import FEW_ROWS, MAX_NORM_ROWS, MAX_ROWS, fused_linear
from tests.custom_ops.cards import as_on
from tests.custom_ops.fusion_checks import (
    CAPABILITIES,
    HALVES,
    NORM_FORMS,
    assert_overlap_changes_nothing,
    assert_rounded,
    compiling,
    in_float32,
    launching,
    norm_arguments,
    random,
    strided,
)


def arguments(rows, width, outputs, form="none", activation="identity", gated=False, biased=False, **options):
    weight = random((1 + gated) * outputs, width, scale=width**-0.5, **options)
    bias = random(len(weight), **options) if biased else None
    x = strided(rows, width, **options)
    return x, weight, bias, activation, gated, *norm_arguments(form, rows, width, **options)


def test_reference_is_add_norm_linear_and_activation():
    args = arguments(3, 32, 20, "layer", "silu", gated=True, biased=True)
    x, weight, bias, _, _, residual, _, norm_weight, norm_bias, eps, _ = args
    gate, up = F.linear(F.layer_norm(x + residual, [32], norm_weight, norm_bias, eps), weight, bias).chunk(2, -1)
    torch.testing.assert_close(fused_linear(*args), (F.silu(gate) * up, x + residual))


@CAPABILITIES
@pytest.mark.parametrize("width", [1152, 14336])
def test_powers_of_two_compile_all_that_any_row_count_needs(capability, width):
    def variants(counts):
        with compiling(capability) as take:
            options = {"gated": True, "dtype": torch.bfloat16, "device": "meta"}
            return [take(fused_linear, *arguments(n, width, 64, "rms", "silu", **options)) for n in counts][-1]

    assert variants([*range(1, 33), *range(33, 256, 9)]) == variants([2**n for n in range(9)]) != set()


def test_powers_of_two_compile_all_that_a_long_prompt_needs():
    def variants(counts):
        with compiling(90) as take:
            options = {"gated": True, "dtype": torch.bfloat16, "device": "meta"}
            return [take(fused_linear, *arguments(n, 64, 2048, "none", "silu", **options)) for n in counts][-1]

    needed = variants(range(257, 4096, 61))
    assert needed == variants([512, 1024, 2048, 4096])
    assert {variant.name for variant in needed} == {"gated_activation", "tiled_linear"}


def check(args, *kernels):
    with launching(*kernels):
        result, total = fused_linear(*args)
    exact, exact_total = in_float32(fused_linear, *args)
    assert_rounded(result, exact, 3)  # the total, the norm and the result
    assert total.shape == exact_total.shape
    if total.numel():
        assert_rounded(total, exact_total, 2)


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize(
    ("rows", "width", "outputs"),
    [(1, 14336, 4096), (1, 768, 50257), (2, 6912, 1152), (MAX_ROWS, 1152, 1532), (3, 72, 21)],
)
def test_kernel(dtype, rows, width, outputs):
    check(arguments(rows, width, outputs, biased=outputs % 2, dtype=dtype, device="cuda"), "fused_linear")


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["first", *NORM_FORMS])
@pytest.mark.parametrize(
    ("rows", "kernels"),
    [
        (MAX_NORM_ROWS, ["fused_linear"]),
        (MAX_NORM_ROWS + 1, ["add_norm", "fused_linear"]),
        (FEW_ROWS + 1, ["add_norm", "tiled_linear"]),
        (70, ["add_norm", "tiled_linear"]),
        (190, ["add_norm", "tiled_linear"]),
        (257, ["add_norm", "gated_activation"]),
        (600, ["add_norm", "tiled_linear"]),
    ],
)
def test_row_count_chooses_the_kernels(form, rows, kernels):
    if "tiled_linear" in kernels and current_gpu().capability != 90:
        kernels = ["add_norm", "fused_linear" if rows <= MAX_ROWS else "gated_activation"]
    args = arguments(rows, 1152, 6912, form, "gelu_tanh", gated=True, biased=True, dtype=torch.bfloat16, device="cuda")
    check(args, *kernels)


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("gelu", False)])
def test_activations(dtype, activation, gated):
    check(arguments(1, 4096, 3001, "rms", activation, gated, biased=True, dtype=dtype, device="cuda"), "fused_linear")


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width", "form"), [(2, 12288, "sandwich"), (7, 3072, "none"), (16, 1536, "none")])
def test_inputs_that_fill_a_multiprocessor(rows, width, form):
    args = arguments(rows, width, 2501, form, "silu", gated=True, biased=True, dtype=torch.bfloat16, device="cuda")
    check(args, "fused_linear")


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, MAX_ROWS])
def test_padding_rows_change_no_other(rows):
    args = arguments(rows, 1160, 256, "rms", dtype=torch.bfloat16, device="cuda")
    clean, _ = fused_linear(*args)
    args[0][0, 1::2] = torch.nan
    assert torch.equal(fused_linear(*args)[0][0, ::2], clean[0, ::2])


@pytest.mark.gpu
def test_overlapping_launches_in_a_graph_equal_separate_ones():
    x, weight, *rest = arguments(1, 2048, 2048, "rms", dtype=torch.bfloat16, device="cuda")

    def chain(between):
        hidden, residual = x, rest[3]
        for _ in range(20):
            hidden, residual = fused_linear(hidden, weight, *rest[:3], residual, *rest[4:])
            between()
        return hidden

    assert_overlap_changes_nothing(chain)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(1, 4096), (1, 14336), (2, 8192)])
def test_a_few_rows_fit_a_card_with_99_kb_of_shared_memory(rows, width):
    with as_on("L4"):
        check(arguments(rows, width, 1040, "rms", dtype=torch.bfloat16, device="cuda"), "fused_linear")
