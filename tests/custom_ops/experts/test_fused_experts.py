import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.experts.fp8_experts import fp8_expert_linear, fp8_experts
from autodeploy.custom_ops.experts.fused_experts import fused_experts
from autodeploy.custom_ops.experts.inner import Shaping
from autodeploy.custom_ops.launch.library import cuda_paths, references
from autodeploy.custom_ops.launch.vectors import ceil_div
from autodeploy.custom_ops.linear.fp8 import quantize_weight
from tests.custom_ops.experts.test_experts import NO_EXPERT, either_gpu, exact, layer, product_kernel  # noqa: F401
from tests.custom_ops.fusion_checks import HALVES, assert_rounded, compiling, launching, random

SIZES = [  # tokens, choices, experts, hidden, inner
    (1, 8, 32, 2048, 768),
    (2, 11, 17, 80, 1424),
    (2, 2, 3, 4112, 48),
    (5, 4, 32, 272, 144),
    (2, 17, 20, 64, 64),
    (64, 8, 128, 192, 208),
    (100, 4, 32, 368, 1040),
    (2500, 4, 8, 1040, 336),
]
VARIANTS = {
    "biased and clamped": {
        "activation": "silu",
        "shaping": Shaping(1.702, 1.0, up_limit=1.5, up_offset=1.0),
        "biases": 1,
    },
    "capped afterwards": {"activation": "gelu_tanh", "shaping": Shaping(activated_limit=0.5, up_limit=0.5)},
    "no gate": {"activation": "relu2", "gated": False},
    "weighed inputs": {"activation": "silu", "weighs_inputs": True},
}


def experts(tokens, top_k, count, hidden, inner, device="cpu", dtype=torch.bfloat16):
    """Arguments of fused_experts."""
    torch.manual_seed(0)
    x, up, _, choices = layer(tokens, top_k, count, 2 * inner, hidden, False, device=device, dtype=dtype)
    down = random(count, hidden, inner, scale=inner**-0.5, device=device, dtype=dtype)
    return x, up, down, choices, torch.rand(tokens, top_k, device=device), "silu"


def in_fp8(x, up, down, *rest, blocks=False):
    """Channels or blocks get very different scales, so that a wrong one shows."""
    matrices = []
    for codes, scales in map(quantize_weight, (up, down)):
        if blocks:
            scales = scales[:, ::8, None].repeat(1, 1, ceil_div(codes.shape[2], 128))
        matrices += codes, scales * (0.2 + torch.rand_like(scales))
    return x, *matrices, *rest


def exact_layer(x, up, down, choices, weights, _):
    gate, rows = exact(x, up, None, choices).chunk(2, -1)
    return (exact(F.silu(gate) * rows, down, None, choices).unflatten(0, choices.shape) * weights[..., None]).sum(1)


def variant(name, *sizes, **options):
    """Arguments of fused_experts for each kind of layer: those before the activation, and its keywords."""
    x, up, down, choices, weights, _ = experts(*sizes, **options)
    keywords = dict(VARIANTS[name])
    if not keywords.get("gated", True):
        up = up[:, : down.shape[2]].contiguous()
    if keywords.pop("biases", False):
        keywords |= {"up_bias": random(*up.shape[:2], **options), "down_bias": random(*down.shape[:2], **options)}
    return (x, up, down, choices, weights), keywords


def kernels(tokens, top_k, count):
    if tokens <= 4 and top_k <= 16:
        return ["expert_vector"] * 2
    return [product_kernel(tokens * top_k, count)] * 2 + ["mix_experts"] + ["sort_by_expert"] * (tokens * top_k > 32)


@given(st.integers(1, 9), st.integers(1, 3), st.integers(3, 6))
def test_the_reference_is_a_gated_mlp_for_each_choice(tokens, top_k, count):
    args = experts(tokens, top_k, count, 6, 5, dtype=torch.float32)
    torch.testing.assert_close(fused_experts(*args), exact_layer(*args).float())


def test_fp8_costs_only_its_rounding():
    x, up, down, *rest = args = experts(9, 2, 4, 64, 32, dtype=torch.float32)
    result, expected = fp8_experts(x, *quantize_weight(up), *quantize_weight(down), *rest), exact_layer(*args)
    assert 0.02 < (result - expected).norm() / expected.norm() < 0.08  # six roundings of 2.7% each


@pytest.mark.parametrize(("target", "capability"), [(fused_experts, 80), (fused_experts, 90), (fp8_experts, 89)])
def test_powers_of_two_compile_all_that_any_batch_needs(target, capability):
    def run(tokens):
        args = experts(tokens, 6, 64, 96, 64, device="meta")
        return take(target, *(in_fp8(*args) if target == fp8_experts else args))

    with compiling(capability) as take:
        warm = [run(2**power) for power in range(12)][-1]
        assert [run(tokens) for tokens in (*range(1, 20), *range(20, 2048, 97))][-1] == warm


def test_arguments_that_would_be_misread_are_refused():
    args = experts(4, 2, 4, 64, 32, device="meta")
    with compiling(90):
        for index in range(5):
            with pytest.raises(ValueError, match="do not fit"):
                cuda_paths[fused_experts](*args[:index], args[index][1:], *args[index + 1 :])
        x, up, up_scales, *rest = in_fp8(*args)
        for wrong in (up, up_scales[1:]), (args[1], up_scales):
            with pytest.raises(ValueError, match="do not fit"):
                cuda_paths[fp8_experts](x, *wrong, *rest)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_layers(sizes, either_gpu):  # noqa: F811
    args = experts(*sizes, device="cuda", dtype=torch.float16 if sizes[1] == 4 else torch.bfloat16)
    with launching(*kernels(*sizes[:3])):
        assert_rounded(fused_experts(*args), exact_layer(*args), 2)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [SIZES[1], SIZES[3], SIZES[6]], ids=str)
@pytest.mark.parametrize("name", VARIANTS)
def test_other_kinds_of_layer(name, sizes, either_gpu):  # noqa: F811
    args, keywords = variant(name, *sizes, device="cuda", dtype=torch.bfloat16)
    with launching(*kernels(*sizes[:3])):
        result = fused_experts(*args, **keywords)
    wide = {key: given.float() if torch.is_tensor(given) else given for key, given in keywords.items()}
    assert_rounded(result, references[fused_experts](*(arg.float() for arg in args[:3]), *args[3:], **wide), 2)


def assert_like_the_emulation(result, expected, bound):
    assert ((result.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).max() < bound


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("blocks", [False, True], ids=["channels", "blocks"])
def test_fp8_layers(sizes, blocks, either_gpu):  # noqa: F811
    args = in_fp8(*experts(*sizes, device="cuda"), blocks=blocks)
    with launching(*kernels(*sizes[:3]), *["quantize_tokens"] * 2):
        result = fp8_experts(*args)
    # A last bit of an inner value now and then moves it to the next code, which is 6% or more away.
    expected = references[fp8_experts](*args)
    assert_like_the_emulation(result, expected, 0.05)
    assert_like_the_emulation(result.flatten(), expected.flatten(), 0.01)


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("tokens", [3, 700])
def test_fp8_products(tokens, dtype, either_gpu):  # noqa: F811
    x, weight, bias, choices = layer(tokens, 4, 8, 272, 1040, device="cuda", dtype=dtype)
    args = x, *quantize_weight(weight), bias, choices
    # Hopper's FP8 wgmma keeps fewer bits of its sums than float32 has.
    assert_like_the_emulation(fp8_expert_linear(*args), references[fp8_expert_linear](*args), 2**-8)


@pytest.mark.parametrize("tokens", [2, 6, 300])
@pytest.mark.parametrize("target", [fused_experts, fp8_experts], ids=["half", "fp8"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_choice_of_no_expert_adds_nothing(device, target, tokens):
    args = experts(tokens, 4, 8, 64, 64, device=device)
    x, *matrices, choices, weights, activation = in_fp8(*args) if target == fp8_experts else args
    expected = target(x, *matrices, choices, weights * (choices < 4), activation)
    x[0], choices[0] = torch.nan, torch.tensor([8, *NO_EXPERT])
    result = target(x, *matrices, choices.where(choices < 4, -1), weights, activation)
    assert result[0].eq(0).all() and result[1:].equal(expected[1:])
