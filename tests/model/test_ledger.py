"""Every tensor in a checkpoint is used, unused for a reason, or refused by name."""

import shutil

import pytest
import torch
from transformers import AutoModel

from autodeploy import CheckpointError
from autodeploy.model import ledger
from tests.helpers import assert_matches, deploy, open_source, random_tokens
from tests.model.test_checkpoint import edit_config, edit_weights

UNUSED = {
    "model.layers.1.self_attn.rotary_emb.inv_freq": ledger.RECOMPUTED,
    "model.layers.1.self_attn.causal_mask": ledger.RECOMPUTED,
    "model.layers.1.self_attn.k_scale": ledger.KV_SCALES,
    "model.layers.4.mlp.up_proj.weight": ledger.DRAFTING,
    "model.vision_tower.layers.0.weight": ledger.NOT_RUN,
    "value_head.weight": ledger.NOT_RUN,
}
REFUSED = {
    "lm_head.bias": "no place",
    "model.norm.bias": "no place",
    "norm.bias": "no place",
    "model.layers.1.self_attn.q_proj.bias": "no place",
    "model.layers.1.self_attn.q_norm.weight": "no place",
    "model.layers.1.mlp.up_proj.act_scale": "no place",
    "model.layers.1.mlp.up_proj.lora_A.weight": "adapter",
    "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight": "adapter",
    "model.layers.5.mlp.up_proj.weight": "only 4 layers",
}


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny("llama")[0], tmp_path / "model")


def add(folder, keys):
    extra = {key: torch.ones(4, 4).tril() if "mask" in key else torch.ones(4) for key in keys}
    edit_weights(folder, lambda weights: weights.update(extra))


def test_each_tensor_has_one_place_in_the_ledger(tiny, copy):
    add(copy, UNUSED | REFUSED)
    edit_config(copy, num_nextn_predict_layers=1)
    found = open_source(copy).ledger()
    assert set(found.used) == tiny("llama")[1].state_dict().keys()
    assert {key: reason for reason, keys in found.unused.items() for key in keys} == UNUSED
    assert found.refused.keys() == REFUSED.keys()
    assert all(cause in found.refused[key] for key, cause in REFUSED.items())


def test_a_stray_bias_stops_the_start(copy):
    add(copy, ["lm_head.bias"])
    with pytest.raises(CheckpointError, match=r"have lm_head\.bias, which would be dropped"):
        deploy(copy)


def test_layers_may_be_cut_by_an_override_but_not_by_the_config(copy):
    edit_config(copy, num_hidden_layers=1)
    assert len(open_source(copy).ledger().refused) == 3 * 9
    found = open_source(copy, model_kwargs={"num_hidden_layers": 1}).ledger()
    assert (len(found.unused[ledger.CUT]), found.refused) == (3 * 9, {})


def test_an_embedding_model_leaves_out_the_head_but_not_a_bias(copy):
    edit_config(copy, architectures=[AutoModel._model_mapping[type(open_source(copy).model_config)].__name__])
    add(copy, ["model.norm.bias"])
    found = open_source(copy).ledger()
    assert (found.unused, list(found.refused)) == ({ledger.NOT_RUN: ["lm_head.weight"]}, ["model.norm.bias"])


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.student."])
def test_a_prefix_on_every_key_is_taken_off(tiny, copy, prefix):
    edit_weights(copy, lambda weights: weights.update({prefix + key: weights.pop(key) for key in list(weights)}))
    llm, model = deploy(copy), tiny("llama")[1]
    assert_matches(llm, model, [random_tokens(9)], new_tokens=1)
    reference = llm._deployment.plan.source.reference(torch.float32)
    torch.testing.assert_close(reference.state_dict(), model.state_dict())
