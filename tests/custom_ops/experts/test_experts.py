from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.experts.experts import expert_linear, mix_experts
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.library import cuda_paths
from tests.custom_ops.cards import as_on
from tests.custom_ops.fusion_checks import CAPABILITIES, HALVES, assert_rounded, compiling, launching, random

NO_EXPERT = [-1, 2**40, -(2**63)]


def layer(tokens, top_k, count, outputs, inputs, bias=True, shared_rows=True, device="cpu", dtype=torch.bfloat16):
    """Arguments of expert_linear. The rows are strided, and low experts are chosen far more often than high ones."""
    options = {"device": device, "dtype": dtype}
    x = random(tokens * (1 if shared_rows else top_k), inputs + 16, **options)[:, 8:-8]
    choices = (torch.rand(tokens, count, device=device) * torch.linspace(2, 1, count, device=device)).topk(top_k)[1]
    weight = random(count, outputs, inputs, scale=inputs**-0.5, **options)
    return x, weight, random(count, outputs, **options) if bias else None, choices


def exact(x, weight, bias, choices):
    """Every expert on every row, in float64, and then each pair's own."""
    every = torch.einsum("ri,eoi->reo", x.double(), weight.double()) + (0 if bias is None else bias.double())
    return every[torch.arange(choices.numel(), device=x.device) // (choices.numel() // len(x)), choices.flatten()]


@pytest.fixture(params=["native", "portable"])
def either_gpu(request):
    """This GPU's own kernels, and those that an L4 would choose, built for this one."""
    with as_on("L4") if request.param == "portable" else nullcontext():
        yield


def product_kernel(pairs, count):
    large = pairs > max(32, 8 * count) and kernel.current_gpu().capability == 90
    return "expert_linear_wgmma" if large else "expert_linear"


@given(st.integers(1, 9), st.integers(1, 3), st.integers(3, 6), st.booleans(), st.booleans())
def test_each_pair_goes_through_its_expert(tokens, top_k, count, bias, shared_rows):
    torch.manual_seed(0)
    args = layer(tokens, top_k, count, 5, 7, bias, shared_rows, dtype=torch.float64)
    torch.testing.assert_close(expert_linear(*args), exact(*args))


def test_mixing_is_a_weighted_sum():
    rows, weights = torch.arange(8.0).view(4, 2), torch.tensor([[1.0, 10.0], [0.5, 0.0]])
    assert mix_experts(rows, weights).tolist() == [[20, 31], [2, 2.5]]


@pytest.mark.parametrize("tokens", [4, 300])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_padding_with_nan_and_wild_choices_harms_no_other_row(device, tokens):
    x, weight, bias, choices = layer(tokens, 4, 8, 64, 64, device=device)
    expected = exact(x, weight, bias, choices)
    x[:2], choices[0] = torch.nan, torch.tensor([8, *NO_EXPERT])
    result = expert_linear(x, weight, bias, choices)
    assert result[:4].eq(0).all()
    assert_rounded(result[8:], expected[8:])


@CAPABILITIES
def test_powers_of_two_compile_all_that_any_batch_needs(capability):
    def both(tokens):
        take(expert_linear, *layer(tokens, 6, 64, 96, 64, device="meta"))
        return take(mix_experts, random(6 * tokens, 64, device="meta").bfloat16(), random(tokens, 6, device="meta"))

    with compiling(capability) as take:
        warm = [both(2**power) for power in range(13)][-1]
        assert {variant.name for variant in warm} >= {"expert_linear", "sort_by_expert", "mix_experts"}
        assert [both(tokens) for tokens in range(1, 4096, 53)][-1] == warm


def test_odd_sizes_take_the_torch_path_without_reading_the_choices(caplog):
    with compiling(90) as take:
        assert not take(expert_linear, *layer(3, 2, 4, 44, 64, device="meta"))
    assert "44 is not a multiple of 8" in caplog.text


def test_arguments_that_would_be_misread_are_refused():
    x, weight, bias, choices = layer(4, 2, 4, 64, 64, device="meta")
    with compiling(90):
        for wrong in (x[:3], x[:, :32], x.half()):
            with pytest.raises(ValueError, match="do not fit"):
                cuda_paths[expert_linear](wrong, weight, bias, choices)
        with pytest.raises(ValueError, match="do not fit"):
            cuda_paths[mix_experts](x, choices.float())


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 8, 128, 256, 2048, False, True),
        (5, 6, 64, 2048, 1408, False, False),
        (32, 1, 4, 8, 8, True, True),
        (16, 2, 2, 72, 200, True, False),
        (33, 1, 1, 136, 72, True, True),
        (64, 8, 128, 192, 768, True, False),
        (100, 4, 32, 360, 2880, True, True),
        (2500, 4, 8, 328, 1000, True, False),
        (700, 10, 1100, 16, 64, False, True),
    ],
    ids=str,
)
def test_products(sizes, dtype, either_gpu):
    torch.manual_seed(0)
    args, pairs = layer(*sizes, device="cuda", dtype=dtype), sizes[0] * sizes[1]
    with launching(product_kernel(pairs, sizes[2]), *["sort_by_expert"] * (pairs > 32)):
        assert_rounded(expert_linear(*args), exact(*args))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "inputs"), [(8, 128), (40, 128), (600, 128), (8, 44)])
def test_a_graph_replays_with_other_choices(tokens, inputs):
    x, weight, bias, choices = layer(tokens, 4, 32, 128, inputs, device="cuda")
    expert_linear(x, weight, bias, choices)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = expert_linear(x, weight, bias, choices)
    for others in (torch.randint_like(choices, 32), torch.full_like(choices, 31), torch.randint_like(choices, 3)):
        choices.copy_(others)
        graph.replay()
        assert_rounded(result, exact(x, weight, bias, choices))


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize(("tokens", "top_k", "width", "precise"), [(1, 8, 2048, False), (77, 3, 2888, True)])
def test_mixing(tokens, top_k, width, precise, dtype):
    rows = random(tokens * top_k, width + 8, device="cuda", dtype=dtype)[:, 8:]
    weights = random(tokens, top_k + 1, device="cuda", dtype=torch.float32 if precise else dtype)[:, 1:]
    with launching("mix_experts"):
        result = mix_experts(rows, weights)
    assert_rounded(result, torch.einsum("tkw,tk->tw", rows.double().unflatten(0, weights.shape), weights.double()))
