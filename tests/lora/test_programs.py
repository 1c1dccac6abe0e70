"""Adapters below the engine, where split models and rearranged weights are cheap to try."""

import json

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import save_file

from autodeploy import UnsupportedModelError
from autodeploy.compiler.compiler import compile_program
from autodeploy.core.lora_request import ADAPTER
from autodeploy.core.providers import Limits
from autodeploy.core.step import Admission, Step
from autodeploy.lora.reader import AdapterReader
from autodeploy.lora.slots import AdapterInputs, Slots
from autodeploy.model.source import Source
from autodeploy.transforms.lora.sites import sites_of
from autodeploy.transforms.program import Rank
from tests.helpers import compiled, random_tokens, reference_logits, run_program
from tests.model.test_adapters import LINEARS, train
from tests.transforms.shard.test_shard import CASES, CPU, Threads, settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SMALL = {"enable_lora": True, "max_loras": 1, "max_lora_rank": 16}
TOKENS = [*random_tokens(11), 255]


def adapted_logits(source, program, weights):
    def inputs(module):
        constants = {name.removeprefix("w_"): tensor for name, tensor in module.named_buffers()}
        slots = Slots(1, sites_of(program), constants)
        slots.add("digest", weights)
        provider = AdapterInputs(slots, Limits(CPU, 1, len(TOKENS)))
        admission = Admission(0, None, TOKENS, len(TOKENS), {ADAPTER: "digest"})
        provider.prepare(Step(slots=[0], lengths=[len(TOKENS)], admitted=[admission]))
        return provider.inputs({"tokens": TOKENS})

    return run_program(source, program, TOKENS, inputs)


SPLIT = {
    "biases": LoraConfig(**LINEARS, use_dora=True, bias="lora_only"),
    "tied, with an odd vocabulary": LoraConfig(target_modules=["embed_tokens", "lm_head"], use_dora=True),
    "fused projections": LoraConfig(**LINEARS, lora_bias=True),
    "sinks and transposed experts": LoraConfig(target_modules=[], target_parameters=["gate_up_proj", "down_proj"]),
    "the delta rule and a shared expert": LoraConfig(**LINEARS),
}


@pytest.mark.parametrize("case", SPLIT)
def test_every_rank_gives_pefts_logits(tiny, tmp_path, case):
    model_type, overrides, size, _ = CASES[case]
    base = tiny(model_type, **overrides)
    expected = reference_logits(train(base, SPLIT[case], tmp_path), TOKENS)
    config = settings(base[0], world_size=size, **SMALL)
    source = Source(str(base[0]), config, CPU)
    programs = [compile_program(source, config, CPU, 64, Rank(rank, size)) for rank in range(size)]
    weights = AdapterReader(source, sites_of(programs[0])).read(str(tmp_path))
    for logits in Threads(size).run(lambda rank: adapted_logits(source, programs[rank], weights)):
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_experts_that_were_modules_of_their_own(tiny, tmp_path):
    folder, base = tiny("mixtral")
    experts, _, inner = base.model.layers[0].mlp.experts.down_proj.shape
    merged = {name: weight.clone() for name, weight in base.state_dict().items()}
    tensors = {}
    for layer in range(len(base.model.layers)):
        for expert in range(experts):
            up = merged[f"model.layers.{layer}.mlp.experts.gate_up_proj"][expert]
            down = merged[f"model.layers.{layer}.mlp.experts.down_proj"][expert]
            for module, weight in ("w1", up[:inner]), ("w3", up[inner:]), ("w2", down):
                a, b = 0.1 * torch.randn(2, weight.shape[1]), 0.1 * torch.randn(len(weight), 2)
                weight += 3 * b @ a
                prefix = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{module}"
                tensors |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    options = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["w1", "w2", "w3"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(options))
    expected = torch.func.functional_call(base, merged, torch.tensor([TOKENS])).logits[0]

    source, program = compiled(folder, **SMALL)
    weights = AdapterReader(source, sites_of(program)).read(str(tmp_path))
    torch.testing.assert_close(adapted_logits(source, program, weights), expected, atol=1e-3, rtol=0)
    source, program = compiled(folder, max_expert_lora_rank=0, **SMALL)
    assert program.matches["fuse_experts"]
    with pytest.raises(UnsupportedModelError, match="Set max_expert_lora_rank"):
        AdapterReader(source, sites_of(program)).read(str(tmp_path))
