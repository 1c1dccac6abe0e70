import pytest
import torch

from autodeploy.custom_ops.linear.packed_linear import available, pack_weight, packed_linear
from tests.helpers import assert_matches, deploy, random_tokens, save_model
from tests.tiny import tiny_config

pytestmark = pytest.mark.skipif(not available(), reason="needs FBGEMM, which is for x86")


def test_a_bfloat16_checkpoint_is_packed_and_keeps_float32_results(tmp_path):
    model = save_model(tmp_path, tiny_config("qwen2", initializer_range=0.2), torch.bfloat16)
    packed, plain = (deploy(tmp_path, model_kwargs={"dtype": stored}) for stored in ("bfloat16", "float32"))
    assert [llm.stats()["transforms"]["pack_cpu_weights"] for llm in (packed, plain)] == [4 * 4 + 1, 0]
    assert_matches(packed, model, [random_tokens(1), random_tokens(30)])


@pytest.mark.parametrize(("outlier", "opaque"), [(0.5, True), (2.0**-20, True), (1 / 3, False), (2.0**17, False)])
def test_a_weight_that_float16_would_change_stays_float32(outlier, opaque):
    torch.manual_seed(0)
    weight, x, bias = torch.randn(24, 40).bfloat16().float(), torch.randn(1, 5, 40), torch.randn(24)
    weight[3, 7] = outlier
    packed = pack_weight(weight)
    assert packed.is_floating_point() != opaque
    torch.testing.assert_close(packed_linear(x, packed, bias), x @ weight.T + bias)
