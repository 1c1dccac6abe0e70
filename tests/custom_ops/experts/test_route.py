import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.experts.route import Rule, route
from autodeploy.custom_ops.launch.library import cuda_paths, references
from tests.custom_ops.fusion_checks import CAPABILITIES, compiling, device_work, launching, random

RULES = {
    "softmax": Rule(64, 6, scale=2.0, shared=2),
    "normalised": Rule(512, 10, normalize=True, shared=1),
    "odd": Rule(61, 4, by_logits=True, normalize=True),
    "all": Rule(8, 8, sigmoid=True),
    "groups": Rule(160, 6, sigmoid=True, groups=8, top_groups=3, normalize=True, eps=0.5, scale=2.5),
    "best of each group": Rule(48, 5, groups=4, group_best=1, top_groups=2, closed=0.0),
}


def router(rule, tokens, hidden=72, device="cpu", dtype=torch.bfloat16):
    """The tensors among route's arguments."""
    torch.manual_seed(0)
    options, gates = {"device": device, "dtype": dtype}, rule.shared == 1
    x, weight = random(tokens, hidden + 8, **options)[:, 8:], random(rule.experts + gates, hidden, **options)
    bias, choice_bias, expert_scales = random(3, rule.experts, device=device, scale=0.2)
    vectors = bias if rule.normalize else None, choice_bias if rule.sigmoid else None
    return x, weight * hidden**-0.5, *vectors, expert_scales if rule.top_k == 4 else None


def assert_like_float32(result, args, rule):
    expected = references[route](*(None if arg is None else arg.float() for arg in args), **rule._asdict())
    torch.testing.assert_close(by_expert(*result, rule), by_expert(*expected, rule))


def by_expert(weights, choices, rule):
    return weights.new_zeros(len(weights), rule.experts + rule.shared).scatter(1, choices, weights)


@given(st.sampled_from(list(RULES.values())), st.integers(1, 5))
def test_choices_differ_and_end_with_the_shared_experts(rule, tokens):
    weights, choices = route(*router(rule, tokens), **rule._asdict())
    assert by_expert(weights, choices, rule).count_nonzero() == tokens * (rule.top_k + rule.shared)
    assert choices[:, rule.top_k :].tolist() == [list(range(rule.experts, rule.experts + rule.shared))] * tokens
    for row in choices[:, : rule.top_k] // (rule.experts // rule.groups):
        assert len(row.unique()) <= rule.top_groups


@CAPABILITIES
@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "router_logits"), (torch.float32, "float32_linear")])
def test_one_token_compiles_all_that_any_batch_needs(capability, dtype, name):
    def variants(tokens):
        x, weight, *rest = router(RULES["groups"], tokens, device="meta")
        return take(route, x, weight.to(dtype), *rest, **RULES["groups"]._asdict())

    with compiling(capability) as take:
        warm = variants(1)
        assert {variant.name for variant in warm} == {"route", name}
        assert [variants(tokens) for tokens in (3, 16, 17)][-1] == warm


def test_no_kernel_overlaps_the_copy_of_a_weight_that_it_reads_early():
    x, weight, *rest = router(RULES["groups"], 1)
    for matrix, copying in (weight, []), (weight.T.contiguous().T, ["aten::_to_copy", "aten::new_zeros"]):
        with device_work() as work:
            cuda_paths[route](x, matrix, *rest, **RULES["groups"]._asdict())
        assert work == [*copying, "router_logits", "route"]


def test_too_many_choices_take_the_torch_path(caplog):
    with compiling(90) as take:
        assert not take(route, *router(Rule(64, 33), 2, device="meta"), **Rule(64, 33)._asdict())
    assert "32 choices" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    ("tokens", "hidden", "dtype"),
    [(1, 2048, torch.bfloat16), (15, 2888, torch.float16), (301, 72, torch.bfloat16), (5, 72, torch.float32)],
)
def test_the_kernel(name, tokens, hidden, dtype):
    rule = RULES[name]
    args = router(rule, tokens, hidden, "cuda", dtype)
    logits_kernels = ["float32_linear"] if dtype == torch.float32 else ["router_logits"] * (tokens <= 16)
    with launching("route", *logits_kernels):
        result = route(*args, **rule._asdict())
    assert_like_float32(result, args, rule)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    ("tokens", "hidden", "dtype"), [(1, 7168, torch.bfloat16), (16, 72, torch.float16), (17, 72, torch.bfloat16)]
)
def test_float32_weights_are_not_rounded(name, tokens, hidden, dtype):
    x, *rest = router(rule := RULES[name], tokens, hidden, "cuda", torch.float32)
    args = x.to(dtype), *rest
    with launching("route", *["float32_linear"] * (tokens <= 16)):
        result = route(*args, **rule._asdict())
    assert_like_float32(result, args, rule)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RULES)
def test_ties_and_nan_choose_different_real_experts(name):
    rule = RULES[name]
    x, weight, *_ = router(rule, 2, device="cuda")
    x[0], x[1] = 0, torch.nan
    _, choices = route(x, weight, None, None, None, **rule._asdict())
    assert choices[:, : rule.top_k].tolist() == [list(range(rule.top_k))] * 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_logits_whose_sigmoids_are_all_one_still_choose_the_largest(device):
    x = torch.ones(1, 8, device=device, dtype=torch.bfloat16)
    weight = torch.tensor([3, 5, 9, 4], device=device, dtype=torch.bfloat16)[:, None].repeat(1, 8)
    weights, choices = route(x, weight, None, None, None, **Rule(4, 1, sigmoid=True, by_logits=True)._asdict())
    assert (weights.item(), choices.item()) == (1, 2)
