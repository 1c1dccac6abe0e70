import pytest
import torch

from autodeploy.custom_ops.launch.kernel import Kernel, current_gpu
from autodeploy.custom_ops.launch.library import cuda_paths
from autodeploy.custom_ops.linear.activation import activate
from autodeploy.custom_ops.linear.fp8 import PLAIN, Quantizer, product
from autodeploy.custom_ops.linear.fp8_linear import Layer, fp8_linear
from autodeploy.custom_ops.linear.fp8_mlp import fp8_mlp
from autodeploy.custom_ops.linear.fused_linear import NO_NORMS
from autodeploy.custom_ops.linear.norm import Norms
from tests.custom_ops.fusion_checks import HALVES, assert_overlap_changes_nothing, compiling, device_work
from tests.custom_ops.linear import test_fp8_linear as linear

ON_META = {"dtype": torch.bfloat16, "device": "meta"}


def arguments(rows, width, inner, activation="silu", gated=True, biased=False, **options):
    x, *up = linear.arguments(rows, width, (1 + gated) * inner, "rms", biased=biased, **options)
    down = linear.arguments(1, inner, width, biased=biased, **options)[1:4]
    return x, *up[:3], *down, activation, gated, *up[5:]


def test_reference_rounds_the_input_of_each_layer():
    args = arguments(3, 32, 48, biased=True)
    x, up, up_scales, up_bias, down, down_scales, down_bias, _, _, residual, _, norm_weight, _, eps, _ = args
    normed = torch.rms_norm(x + residual, [32], norm_weight, eps)
    gate, value = (linear.rounded(normed) @ up.float().T * up_scales + up_bias).chunk(2, -1)
    expected = linear.rounded(gate * gate.sigmoid() * value) @ down.float().T * down_scales + down_bias
    torch.testing.assert_close(fp8_mlp(*args), (expected, x + residual))


def test_powers_of_two_compile_all_that_any_row_count_needs():
    def variants(counts):
        with compiling(90) as take:
            return [take(fp8_mlp, *arguments(n, 1024, 4608, **ON_META)) for n in counts][-1]

    assert variants([*range(1, 20), *range(20, 512, 23)]) == variants([2**n for n in range(10)]) != set()


@pytest.mark.parametrize(("rows", "kernels"), [(1, linear.FUSED), (100, linear.OWN), (300, linear.TORCH)])
def test_the_activation_never_takes_a_kernel_of_its_own(rows, kernels):
    args = arguments(rows, 1024, 4608, **ON_META)
    with device_work() as work:
        result, total = cuda_paths[fp8_mlp](*args)
    assert work == 2 * kernels
    assert result.shape == total.shape == args[0].shape


@pytest.mark.parametrize(("rows", "expected"), [(100, [False, True]), (300, [False, False])])
def test_only_the_ops_own_temporary_is_discarded(monkeypatch, rows, expected):
    discards = []
    with compiling(90):
        monkeypatch.setattr(Kernel, "launch", lambda self, *_, **__: discards.append(dict(self.defines).get("DISCARD")))
        cuda_paths[fp8_mlp](*arguments(rows, 1024, 4608, **ON_META))
    assert [discard for discard in discards if discard is not None] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [40, 200])
def test_overlapping_launches_in_a_graph_equal_separate_ones(rows):
    """Each layer writes where the last one discarded."""
    x, *rest = arguments(rows, 2048, 6928, dtype=torch.bfloat16, device="cuda")

    def chain(between):
        hidden = x
        for _ in range(10):
            hidden, _ = fp8_mlp(hidden, *rest)
            between()
        return hidden

    assert_overlap_changes_nothing(chain)


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize(
    ("rows", "width", "inner", "activation", "gated"),
    [
        (1, 4096, 14336, "silu", True),
        (1, 1168, 528, "gelu", False),
        (5, 48, 16, "silu", True),
        (40, 1168, 6928, "gelu_tanh", True),
        (100, 1168, 4112, "gelu", False),
        (120, 1168, 14336, "silu", True),
        (200, 4096, 14336, "silu", True),
        (300, 1168, 528, "silu", True),
    ],
)
def test_each_half_is_the_emulation(dtype, rows, width, inner, activation, gated):
    """Each from the same codes, since the least difference could move a value to the next."""
    args = arguments(rows, width, inner, activation, gated, bool(inner % 128), dtype=dtype, device="cuda")
    x, up, down, before = args[0], Layer(*args[1:4]), args[4:7], Quantizer(norms=Norms(*args[9:]))
    first, total, left = up.launch(x, before, Quantizer(activation, gated))
    is_hopper = current_gpu().capability == 90
    # On Hopper, float16 takes our own matmul at any size, and that ends with the activation.
    assert (left == PLAIN) == (rows == 1 or (is_hopper and (rows <= linear.MAX_ROWS or dtype == torch.float16)))
    exact = activate(product(*before.launch(x)[:2], *up), activation, gated)
    linear.assert_emulated(activate(first.float(), left.activation, left.gated), exact)
    second, _ = fp8_linear(first, *down, left.activation, left.gated, *NO_NORMS)
    torch.testing.assert_close(fp8_mlp(*args), (second, total), rtol=0, atol=0)
