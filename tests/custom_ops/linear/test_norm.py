import pytest
import torch
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from autodeploy.custom_ops.linear.norm import add_norm, norm
from tests.custom_ops.fusion_checks import (
    CAPABILITIES,
    HALVES,
    NORM_FORMS,
    assert_rounded,
    compiling,
    in_float32,
    launching,
    norm_arguments,
    random,
    strided,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "as_argument"),
    [(LlamaRMSNorm, lambda w: w), (Gemma2RMSNorm, lambda w: 1 + w.float()), (Olmo2RMSNorm, lambda w: w.float())],
)
def test_reference_equals_transformers(dtype, kind, as_argument):
    torch.manual_seed(0)
    module, (x, residual) = kind(48, 1e-2).to(dtype).requires_grad_(False), random(2, 1, 5, 48, dtype=dtype)
    weight = as_argument(module.weight.normal_())
    exactly = {} if dtype == torch.float32 else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(norm(x, weight, None, 1e-2, False), module(x), **exactly)
    total = residual + module(x)
    sandwich = add_norm(x, residual, weight, weight, None, 1e-2, False)
    torch.testing.assert_close(sandwich, (module(total), total), **exactly)


@CAPABILITIES
@pytest.mark.parametrize("form", ["sandwich", "layer"])
def test_compiles(capability, form):
    options = {"dtype": torch.float16, "device": "meta"}
    with compiling(capability) as take:
        assert len(take(add_norm, strided(3, 4096, **options), *norm_arguments(form, 3, 4096, **options))) == 1


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("form", NORM_FORMS)
@pytest.mark.parametrize(("rows", "width"), [(1, 1152), (300, 5120)])
def test_add_norm_kernel(dtype, form, rows, width):
    options = {"dtype": dtype, "device": "cuda"}
    args = strided(rows + 1, width, **options), *norm_arguments(form, rows + 1, width, **options)
    args[0][0, -1] = torch.nan  # padding
    with launching("add_norm"):
        results = add_norm(*args)
    for result, exact in zip(results, in_float32(add_norm, *args), strict=True):
        assert_rounded(result[:, :-1], exact[:, :-1], 2)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [80, 2048])
def test_norm_kernel_takes_any_view(width):
    options = {"dtype": torch.bfloat16, "device": "cuda"}
    weight = random(width, **options)
    for x in (random(3, 5, width, **options).transpose(0, 1), random(5, width + 1, **options)[:, 1:]):
        with launching("add_norm"):
            result = norm(x, weight, None, 1e-6, False)
        assert_rounded(result, in_float32(norm, x, weight, None, 1e-6, False))
