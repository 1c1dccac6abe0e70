import json
import pickle
import shutil
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from autodeploy import AutoDeployError, CheckpointError, ConfigError, UnsupportedModelError
from autodeploy.configs.layers import load_config
from autodeploy.model.files import ModelFiles
from autodeploy.model.ledger import NOT_RUN
from autodeploy.model.skeleton import build_skeleton
from autodeploy.model.task import Task
from autodeploy.model.tokenizer import load_tokenizer, tokenizer_spec
from tests.helpers import assert_matches, deploy, greedy, open_source, random_tokens, save_model
from tests.model.test_files import use_hub  # noqa: F401
from tests.stand_in_hub import stand_in_hub
from tests.tiny import tiny_config

PROMPTS = [random_tokens(9)]


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny("llama")[0], tmp_path / "model")


@pytest.fixture
def shards(tiny, tmp_path):
    tiny("llama")[1].save_pretrained(tmp_path, max_shard_size="200KB")
    return sorted(tmp_path.glob("*.safetensors"))


def edit_weights(folder, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_sharded_weights(tiny, shards):
    assert len(shards) > 2
    assert_matches(deploy(shards[0].parent), tiny("llama")[1], PROMPTS)


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(CheckpointError, match=shards[1].name):
        deploy(shards[0].parent)


def test_a_cut_off_shard_is_named(shards):
    shards[1].write_bytes(shards[1].read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=f"{shards[1].name} is cut off"):
        deploy(shards[0].parent)


def test_an_untied_head_must_be_in_the_file(copy):
    edit_weights(copy, lambda weights: weights.pop("lm_head.weight"))
    with pytest.raises(CheckpointError, match=r"lack lm_head\.weight"):
        deploy(copy)


def test_a_missing_norm_is_not_left_at_its_initial_value(copy):
    edit_weights(copy, lambda weights: weights.pop("model.norm.weight"))
    with pytest.raises(CheckpointError, match=r"lack model\.norm\.weight"):
        deploy(copy)


def test_a_tied_config_with_a_head_of_its_own_keeps_both(tiny, copy, caplog):
    edit_config(copy, tie_word_embeddings=True)
    assert_matches(deploy(copy), tiny("llama")[1], PROMPTS)
    assert "Set tie_word_embeddings to false" in caplog.text


def test_so_it_does_when_the_weights_are_downloaded_after_the_plan(tiny, copy, use_hub):  # noqa: F811
    edit_config(copy, tie_word_embeddings=True)
    with stand_in_hub({file.name: file.read_bytes() for file in copy.iterdir()}) as hub:
        use_hub(hub.url)
        assert_matches(deploy("org/model"), tiny("llama")[1], PROMPTS)


def test_a_config_with_no_dtype_takes_that_of_the_weights(copy):
    edit_config(copy, dtype=None)
    assert open_source(copy).stored_dtype == torch.float32
    edit_weights(copy, lambda weights: weights.update({key: each.bfloat16() for key, each in weights.items()}))
    assert open_source(copy).stored_dtype == torch.bfloat16


@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_one_nan_in_a_weight_stops_the_start(copy, damage):
    edit_weights(copy, lambda weights: weights["model.embed_tokens.weight"][200, 7].fill_(damage))
    with pytest.raises(CheckpointError, match=r"model\.embed_tokens\.weight .* holds a NaN or an infinity"):
        deploy(copy)


def test_tied_weights_are_held_once(tiny):
    tied, untied = (deploy(tiny("llama", tie_word_embeddings=tie)[0])._deployment.plan for tie in (True, False))
    assert untied.weight_bytes - tied.weight_bytes == 256 * 64 * 4


def test_a_wrong_shape_is_named(copy):
    with pytest.raises(CheckpointError, match=r"mlp.*96.*80"):
        deploy(copy, model_kwargs={"intermediate_size": 80})


def test_overwriting_the_file_does_not_change_a_running_model(tiny, copy):
    llm = deploy(copy)
    file = copy / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    assert_matches(llm, tiny("llama")[1], PROMPTS)


def test_dummy_weights_are_seeded_and_need_no_file(copy):
    (copy / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="load_format: dummy"):
        deploy(copy)
    first, second = (deploy(copy, load_format="dummy") for _ in range(2))
    outputs = [llm.generate(PROMPTS, greedy(logprobs=1), use_tqdm=False)[0].outputs for llm in (first, second)]
    assert outputs[0] == outputs[1]
    assert first._deployment.plan.source.weights([])("lm_head.weight").std() == pytest.approx(0.2, rel=0.05)


def test_fewer_layers_by_model_kwargs(tiny):
    llm = deploy(tiny("qwen3")[0], model_kwargs={"num_hidden_layers": 2})
    assert llm.stats()["kv_pools"][0]["layers"] == 2


def test_a_misspelt_model_kwarg_is_refused(copy):
    with pytest.raises(ConfigError, match="Did you mean num_hidden_layers"):
        deploy(copy, model_kwargs={"num_hiden_layers": 2})


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, UnsupportedModelError, "bitsandbytes"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, UnsupportedModelError, "trust_remote_code"),
        ({"model_type": "unheard_of"}, CheckpointError, "unheard_of"),
        ({"hidden_size": "new", "transformers_version": "99.0.0"}, CheckpointError, "transformers 99.0.0.*Upgrade"),
        ({"model_type": "vit"}, UnsupportedModelError, "AutoModelForCausalLM"),
    ],
)
def test_configs_that_cannot_be_served(copy, changes, error, cause):
    edit_config(copy, **changes)
    with pytest.raises(error, match=cause):
        deploy(copy)


def test_a_folder_without_a_tokenizer(copy):
    with pytest.raises(CheckpointError, match="no tokenizer"):
        deploy(copy, skip_tokenizer_init=False)


def test_a_tokenizer_that_transformers_corrects_by_hub_id(copy):
    """These models name LlamaTokenizer, which would replace their pre-tokenizer with its own."""
    stored = Tokenizer(models.BPE({"a": 0, "b": 1, "Ġ": 2}, []))
    stored.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    stored.save(str(copy / "tokenizer.json"))
    (copy / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    spec = tokenizer_spec(ModelFiles("deepseek-ai/deepseek-coder-1b", copy, None), load_config(str(copy)))
    sent_to_the_server = pickle.dumps(spec)
    assert load_tokenizer(pickle.loads(sent_to_the_server)).encode("a b") == [0, 2, 1]


def test_a_skeleton_takes_no_memory_for_a_table_of_terabytes():
    config = tiny_config("llama", vocab_size=2**36, num_hidden_layers=1)
    assert len(build_skeleton(config, Task.GENERATE, torch.float32, False).lm_head.weight) == 2**36


def test_text_from_an_image_text_type_with_no_causal_class(tmp_path):
    config = tiny_config("mistral3")
    config.text_config.num_hidden_layers = 1
    config.text_config.initializer_range = 0.2
    model = save_model(tmp_path, config, auto_class=AutoModelForImageTextToText)
    llm = deploy(tmp_path)
    assert_matches(llm, model, PROMPTS)
    assert any("vision_tower" in key for key in llm._deployment.plan.source.ledger().unused[NOT_RUN])


@pytest.mark.parametrize("model_type", ["deepseek_v3", "nemotron_h"])
def test_buffers_that_transformers_keeps_in_float32_stay_so(tiny, model_type):
    folder, model = tiny(model_type)
    ours = build_skeleton(deepcopy(model.config), Task.GENERATE, torch.bfloat16, False).state_dict()
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).state_dict()
    assert {name: each.dtype for name, each in ours.items()} == {name: each.dtype for name, each in theirs.items()}


def test_float16_overflow_is_an_error_that_names_bfloat16(tmp_path, caplog):
    save_model(tmp_path, tiny_config("gemma3_text"))
    edit_config(tmp_path, dtype="bfloat16")
    edit_weights(tmp_path, lambda weights: weights["model.layers.0.post_feedforward_layernorm.weight"].fill_(60_000))
    llm = deploy(tmp_path, dtype="float16")
    assert "Prefer dtype: bfloat16" in caplog.text
    with pytest.raises(AutoDeployError, match="bfloat16"):
        llm.generate(PROMPTS, greedy(), use_tqdm=False)
    [result] = deploy(tmp_path, dtype="bfloat16").generate(PROMPTS, greedy(logprobs=0), use_tqdm=False)
    assert all(torch.tensor(entry.logprob).isfinite() for top in result.outputs[0].logprobs for entry in top.values())
