import shutil

import pytest

from autodeploy.compiler.planner import plan
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.custom_ops.linear.fp8_linear import fp8_linear
from autodeploy.custom_ops.linear.fp8_mlp import fp8_mlp
from autodeploy.model.formats.fp8_reference import RoundedProducts
from autodeploy.tools.check import check
from autodeploy.transforms import quantize_fp8
from autodeploy.transforms.graph import argument
from tests.compiler.verify.test_verdict import verdicts
from tests.helpers import compiled, deploy, random_tokens, reference_logits, run_program
from tests.model.formats.writers import set_quantization, write_compressed

FP8 = {"quantization": "fp8"}
SHALLOW = {"num_hidden_layers": 2, "layer_types": 2 * ["full_attention"]}


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "olmo2", "gpt2", "qwen2_moe", "gpt_oss", "llama4_text"])
def test_the_emulation_is_transformers_with_rounded_operands(tiny, caplog, model_type):
    folder, model = tiny(model_type, **SHALLOW)
    (source, program), tokens = compiled(folder, **FP8), random_tokens(12)
    with RoundedProducts(model, source.quantized):
        expected = reference_logits(model, tokens)
    # A value on the edge between two codes may go either way, which moves its token and those after it.
    errors = (run_program(source, program, tokens) - expected).norm(dim=-1)
    assert errors.median() < 0.01 * (reference_logits(model, tokens) - expected).norm(dim=-1).median()
    assert caplog.text.count("FP8 is emulated") == 1


def steps(program):
    return [
        (node.target, bool(argument(node, "norm_weight")), argument(node, "activation"), argument(node, "gated"))
        for node in program.calls(fp8_linear, fp8_mlp)
    ]


@pytest.mark.parametrize(("model_type", "activation", "gated"), [("llama", "silu", True), ("gpt2", "gelu_tanh", False)])
def test_each_layer_takes_in_the_step_before_it(tiny, model_type, activation, gated):
    _, program = compiled(tiny(model_type, **SHALLOW)[0], **FP8)
    attention = [(fp8_linear, True, "identity", False), (fp8_linear, False, "identity", False)]
    assert steps(program) == 2 * [*attention, (fp8_mlp, True, activation, gated)]
    assert [argument(node, "before_attention") for node in program.calls(fp8_linear)] == 2 * [True, False]


@pytest.mark.parametrize(
    ("kept", "last"),
    [("down_proj", (fp8_linear, True, "identity", False)), ("(gate|up)_proj", (fp8_linear, False, "silu", True))],
)
def test_half_of_an_mlp_can_stay_out_of_fp8(tmp_path, kept, last):
    write_compressed(tmp_path, "llama", "FP8_DYNAMIC", ignore=[f"re:.*{kept}"])
    assert steps(compiled(tmp_path, **FP8)[1])[2] == last


def test_routers_gates_and_the_head_stay_as_they_are(tiny):
    folder, model = tiny("qwen2_moe", num_experts=16, **SHALLOW)
    matrices = {name for name, parameter in model.named_parameters() if parameter.ndim > 1}
    kept = {name.split(".")[-2] for name in matrices - compiled(folder, **FP8)[0].fp8_weights}
    assert kept == {"embed_tokens", "gate", "shared_expert_gate", "lm_head"}


def test_the_plan_for_a_gpu_counts_a_byte_for_each_weight(tiny):
    folder, model = tiny("llama", **SHALLOW)
    half, fp8 = (
        plan(str(folder), load_config(str(folder), None, {"dtype": "bfloat16", **settings}), 2**33)
        for settings in ({}, FP8)
    )
    matrices = [parameter for parameter in model.model.layers.parameters() if parameter.ndim > 1]
    assert half.weight_bytes - fp8.weight_bytes == sum(matrix.numel() - 4 * len(matrix) for matrix in matrices)


def test_the_plan_has_room_for_the_inside_of_an_mlp(tiny):
    folder = str(tiny("llama", **SHALLOW)[0])

    def working(inner):
        settings = {"dtype": "bfloat16", "max_num_tokens": 1000, "model_kwargs": {"intermediate_size": inner}, **FP8}
        return plan(folder, load_config(folder, None, settings), 2**36).working_bytes

    inner = 2**17  # The plan counts the op that needs most, which for a narrow MLP would be attention.
    assert working(2 * inner) - working(inner) >= 1000 * inner * (2 * 2 + 1)  # gate and up in 16 bits, and the codes


STORED = {"load_format": "dummy"}


@pytest.mark.parametrize(
    ("settings", "card", "dtype", "notice"),
    [
        (STORED, "L4", "bfloat16", ""),
        (STORED, "A100", "bfloat16", "activations stay in bfloat16, since FP8 needs a GPU"),
        (FP8, "A100", "float16", "stays in float16, since FP8 needs a GPU"),
        (FP8, "H100", "float32", "stays in float32, since the FP8 kernels need"),
        (FP8 | {"transforms": {"quantize_fp8": False}}, "H100", "bfloat16", "quantize_fp8 is off"),
    ],
)
def test_doing_without_fp8_is_never_silent(tiny, tmp_path, caplog, settings, card, dtype, notice):
    folder = str(shutil.copytree(tiny("llama", **SHALLOW)[0], tmp_path, dirs_exist_ok=True))
    if settings is STORED:
        set_quantization(tmp_path, {"quant_method": "fp8"})
    planned = plan(folder, load_config(folder, None, {"dtype": dtype, **settings}), card=CARDS[card])
    assert bool(planned.program.fp8_weights) == (not notice)
    assert notice in caplog.text if notice else "FP8" not in caplog.text


@pytest.fixture
def wrong_activation(monkeypatch):
    def forgetful(x):
        source, _, gated = found(x)
        return source, "identity", gated

    found = quantize_fp8.activation_after
    monkeypatch.setattr(quantize_fp8, "activation_after", forgetful)


@pytest.mark.parametrize("model_type", ["llama", "qwen2_moe"])
def test_verify_allows_for_fp8(tiny, model_type):
    found = verdicts(tiny(model_type, **SHALLOW)[0], kv_cache_config={"dtype": "fp8"}, **FP8)
    assert {name: verdict.fault for name, verdict in found.items() if verdict.fault} == {}
    assert found["quantize_fp8"].compared


def test_verify_still_finds_a_fault(tiny, wrong_activation):
    assert verdicts(tiny("llama", **SHALLOW)[0], "quantize_fp8", **FP8)["quantize_fp8"].fault


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("model_type", "quantization", "cache"),
    [("llama", "fp8", "auto"), ("qwen2_moe", "fp8", "auto"), ("llama", None, "fp8")],
)
def test_check_allows_for_fp8(tiny, device, model_type, quantization, cache):
    settings = {"quantization": quantization, "kv_cache_config": {"dtype": cache, "max_tokens": 1024}}
    dtype = "float32" if device == "cpu" else "bfloat16"
    report = check(deploy(tiny(model_type, **SHALLOW)[0], device=device, dtype=dtype, **settings), 40)
    assert report.allowed / 2 < report.error < report.allowed


def test_check_still_finds_a_fault(tiny, wrong_activation):
    assert not check(deploy(tiny("llama", **SHALLOW)[0], **FP8), 40).passed
