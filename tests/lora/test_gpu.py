import pytest
import torch
from peft import LoraConfig

from autodeploy.custom_ops.launch import kernel
from autodeploy.tools.check import reported
from tests.engine.test_experts import save_for_gpu
from tests.engine.test_gpu import PROMPTS, on_gpu
from tests.helpers import all_logprobs, assert_as_accurate, gpu_references, greedy
from tests.lora.adapters import adapters
from tests.model.formats.test_formats import WRITERS
from tests.model.test_adapters import LINEARS

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::UserWarning")]

SMALL = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 32, "max_num_tokens": 128, "max_batch_size": 4}
TABLES = ["embed_tokens", "lm_head", "k_proj"]
VALUES = {"target_modules": ["v_proj"]}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj", "gate.weight"]}


def generate(llm, pairs, prompts):
    """Gives the results for each pair."""
    requests = [request for _ in prompts for request, _ in pairs]
    repeated = [prompt for prompt in prompts for _ in pairs]
    results = llm.generate(repeated, greedy(12, logprobs=50), False, lora_request=requests)
    assert llm.stats()["compiles_after_warmup"] == 0
    return [results[index :: len(pairs)] for index in range(len(pairs))]


@pytest.mark.parametrize(
    ("model_type", "third", "speculative"),
    [("llama", VALUES, None), ("llama", VALUES, {"method": "suffix", "adaptive": False}), ("mixtral", EXPERTS, None)],
)
def test_a_mixed_batch_is_as_accurate_as_peft_inside_cuda_graphs(tmp_path, model_type, third, speculative):
    # With 2 experts of 8, the tokens whose choice a rounding flips would make up all the error.
    sizes = {"num_experts_per_tok": 8} if model_type == "mixtral" else {}
    base = tmp_path / "base", save_for_gpu(tmp_path / "base", model_type, **sizes)
    linears = LoraConfig(target_modules=r".*_proj", r=20, lora_alpha=2, use_dora=True)
    others = LoraConfig(target_modules=TABLES, lora_alpha=1), LoraConfig(**third, lora_alpha=1)
    pairs = adapters(base, tmp_path, linears, *others)
    with on_gpu(base[0], enable_sleep_mode=True, speculative_config=speculative, **SMALL) as llm:
        assert not llm.stats()["slow_paths"]
        warm_up = kernel.launches.copy()
        generate(llm, pairs, PROMPTS[:1])
        llm.sleep()
        llm.wake_up()
        results = generate(llm, pairs, PROMPTS[1:4])
        assert speculative or kernel.launches == warm_up  # Every step was a replay. Drafts are scored outside.
    for own, (_, model) in zip(results, pairs, strict=True):
        assert_as_accurate(own, *gpu_references(model))


@pytest.mark.parametrize("op", ["quantize_fp8", "keep_packed"])
def test_a_quantised_base_takes_adapters(tmp_path, op):
    """Quantisation has an error of its own, which must be small beside what an adapter changes."""
    folder = tmp_path / "base"
    model = WRITERS["w4a16"](folder, "llama") if op == "keep_packed" else save_for_gpu(folder, "llama")
    model.save_pretrained(tmp_path / "plain")
    pairs = adapters((tmp_path / "plain", model), tmp_path, LoraConfig(**LINEARS), LoraConfig(**LINEARS, use_dora=True))
    quantization = "fp8" if op == "quantize_fp8" else None
    with on_gpu(folder, quantization=quantization, max_seq_len=64, **SMALL) as llm:
        assert llm.stats()["transforms"][op] >= 8
        results = generate(llm, pairs[:2], [[token % 256 for token in PROMPTS[2]]])
    for [result], (_, adapted) in zip(results, pairs, strict=False):
        rows, tokens, values = reported(result)
        error, change = (torch.dist(values, all_logprobs(each, result)[rows, tokens]) for each in (adapted, model))
        assert error < 0.2 * change
