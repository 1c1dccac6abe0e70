import pytest
import torch

from autodeploy.custom_ops.experts.experts import expert_linear
from autodeploy.custom_ops.experts.fused_experts import fused_experts
from autodeploy.custom_ops.experts.packed_experts import packed_expert_linear, packed_experts
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.library import cuda_paths, references
from autodeploy.custom_ops.quantized.scheme import Scheme, dequantize
from autodeploy.custom_ops.quantized.slabs import arrange
from tests.custom_ops.experts.test_experts import NO_EXPERT, either_gpu, layer  # noqa: F401
from tests.custom_ops.experts.test_fused_experts import VARIANTS, variant
from tests.custom_ops.fusion_checks import assert_rounded, compiling, launching
from tests.custom_ops.quantized.matrices import random_packed

FORMATS = {
    "mxfp4": {"code": "e2m1", "group": 32, "scale_dtype": "float8_e8m0fnu"},
    "nvfp4": {"code": "e2m1", "group": 16, "row_scale": True, "scale_dtype": "float8_e4m3fn"},
    "int4": {"code": "int4", "group": 128, "zeros": True, "scale_dtype": "float16"},
    "int8": {"code": "int8", "group": 1 << 20, "scale_dtype": "bfloat16"},
    "fp8": {"code": "e4m3", "group": 128, "scale_dtype": "float32"},
}
SIZES = [  # tokens, choices, experts, hidden, inner
    (1, 4, 6, 2888, 360),
    (3, 11, 17, 72, 1416),
    (10, 3, 3, 272, 136),
    (40, 4, 24, 520, 200),
    (100, 4, 32, 368, 1040),
    (700, 4, 8, 1048, 328),
]


def packed_like(weight, name):
    """A packed matrix of `weight`'s shape, and its scheme."""
    *rows, columns = weight.shape
    fields = FORMATS[name]
    scheme = Scheme(columns=columns, **fields | {"group": min(fields["group"], columns)})
    if weight.is_meta:
        return weight.new_empty((*rows, scheme.row_bytes), dtype=torch.uint8), str(scheme)
    return random_packed(scheme, *rows, device=weight.device), str(scheme)


def layers(name, kind, *sizes, device="cpu", dtype=torch.bfloat16):
    """Arguments of packed_experts, those of fused_experts for the same values in float32, and their keywords."""
    (x, *matrices, choices, weights), keywords = variant(kind, *sizes, device=device, dtype=dtype)
    stored = []
    wide = []
    for matrix, gated in zip(matrices, (keywords.get("gated", True), False), strict=True):
        packed, scheme = packed_like(matrix, name)
        stored += *arrange(packed, scheme, gated), scheme
        wide.append(dequantize(packed, scheme, torch.float32))
    return (x, *stored, choices, weights), (x.float(), *wide, choices, weights), keywords


def exact(args, keywords):
    wide = {key: given.float() if torch.is_tensor(given) else given for key, given in keywords.items()}
    return references[fused_experts](*args, **wide)


def kernels(tokens, top_k, count):
    pairs = tokens * top_k
    if tokens <= 4:
        return ["packed_vector"] * 2
    wgmma = pairs > max(32, 16 * count) and kernel.current_gpu().capability == 90
    return ["packed_tiles_wgmma" if wgmma else "packed_tiles"] * 2 + ["mix_experts"] + ["sort_by_expert"] * (pairs > 32)


@pytest.mark.parametrize(("name", "kind"), list(zip(FORMATS, [*VARIANTS, "no gate"], strict=True)))
def test_the_reference_is_the_layer_on_the_stored_values(name, kind):
    args, wide, keywords = layers(name, kind, 5, 2, 3, 168, 40, dtype=torch.float32)
    torch.testing.assert_close(packed_experts(*args, **keywords), exact(wide, keywords))


def test_powers_of_two_compile_all_that_any_batch_needs():
    def run(tokens):
        args, _, keywords = layers("mxfp4", "no gate", tokens, 6, 64, 96, 96, device="meta")
        with kernel.recording_launches() as names:
            cuda_paths[packed_experts](*args, **keywords)
        return tuple(names)

    with kernel.planning_for(kernel.Gpu(90, 132, 227 * 1024)):
        warm = {run(2**power) for power in range(12)}
        assert {run(tokens) for tokens in (*range(1, 9), *range(9, 2048, 151))} <= warm | {run(5)}


def test_slabs_that_would_be_misread_are_refused():
    args, _, keywords = layers("nvfp4", "no gate", 4, 2, 4, 256, 64, device="meta")
    x, up, up_row_scales, *rest = args
    with compiling(90):
        for wrong in (up[:, 1:], up_row_scales), (up[..., 16:], up_row_scales), (up, up_row_scales[1:]):
            with pytest.raises(ValueError, match="do not fit"):
                cuda_paths[packed_experts](x, *wrong, *rest, **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(("name", "kind"), list(zip(FORMATS, [*VARIANTS, "no gate"], strict=True)))
def test_layers(name, kind, sizes, either_gpu):  # noqa: F811
    dtype = torch.float16 if name == "int4" else torch.bfloat16
    args, wide, keywords = layers(name, kind, *sizes, device="cuda", dtype=dtype)
    with launching(*kernels(*sizes[:3])):
        result = packed_experts(*args, **keywords)
    assert_rounded(result, exact(wide, keywords), 2)


@pytest.mark.parametrize("tokens", [3, 700])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_product_with_padding_rows(device, tokens):
    x, weight, bias, choices = layer(tokens, 4, 8, 72, 200, device=device)
    packed, scheme = packed_like(weight, "mxfp4")
    expected = references[expert_linear](x.float(), dequantize(packed, scheme, torch.float32), bias.float(), choices)
    x[:2] = torch.nan
    choices[0] = torch.tensor([8, *NO_EXPERT])
    result = packed_expert_linear(x, *arrange(packed, scheme, False), scheme, 72, bias, choices)
    assert result[:4].eq(0).all()
    assert_rounded(result[8:], expected[8:])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 6, 300])
def test_a_choice_of_no_expert_adds_nothing(tokens):
    (*args, choices, weights), _, keywords = layers("mxfp4", "biased and clamped", tokens, 4, 8, 64, 64, device="cuda")
    expected = packed_experts(*args, choices, weights * (choices < 4), **keywords)
    assert packed_experts(*args, choices.where(choices < 4, -1), weights, **keywords).equal(expected)
