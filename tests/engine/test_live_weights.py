import copy
import json
import shutil

import pytest
import torch

from autodeploy import AutoDeployError, CheckpointError, RequestError
from tests.helpers import assert_matches, deploy, greedy, random_tokens

PROMPTS = [random_tokens(40), random_tokens(3, 1)]


def trained(model):
    model = copy.deepcopy(model)
    generator = torch.Generator().manual_seed(5)
    for weight in model.parameters():
        weight += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def scores(llm):
    results = llm.generate(PROMPTS, greedy(logprobs=3), use_tqdm=False)
    return [result.outputs[0].logprobs for result in results]


@pytest.fixture(scope="module")
def deployed(tiny):
    folder, model = tiny("llama", tie_word_embeddings=True)
    return deploy(folder), folder, model


@pytest.fixture
def llm(deployed):
    deployed[0].wake_up()
    deployed[0].update_weights(deployed[1])
    return deployed[0]


def test_tensors_and_a_folder_replace_the_weights_and_the_cached_prefixes(llm, deployed):
    before = scores(llm)
    new = trained(deployed[2])
    llm.update_weights(new.named_parameters())
    assert_matches(llm, new, PROMPTS, score_prompts=False)
    for weight in new.parameters():
        weight.zero_()  # The trainer goes on, and shares nothing with the engine.
    assert_matches(llm, trained(deployed[2]), PROMPTS)
    llm.update_weights(deployed[1])
    assert scores(llm) == before
    assert llm.stats()["compiles_after_warmup"] == 0


def test_fused_experts_follow_and_stored_buffers_stay(tiny, tmp_path):
    model = copy.deepcopy(tiny("glm4_moe")[1])
    for name, buffer in model.named_buffers():
        if name.endswith("bias"):
            buffer.copy_(torch.linspace(-1, 1, len(buffer)))
    model.save_pretrained(tmp_path)
    llm = deploy(tmp_path)
    llm.update_weights(dict(trained(model).named_parameters()))
    assert_matches(llm, trained(model), PROMPTS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, r"lack model\.norm\.weight"),
        ({"model.norm.bias": torch.ones(64)}, r"no weight model\.norm\.bias"),
        ({"model.norm.weight": torch.ones(63)}, r"\[63\]"),
        ({"model.norm.weight": torch.full([64], torch.nan)}, "NaN"),
        ({"lm_head.weight": torch.ones(256, 64)}, "ties"),
        ({"model.norm.weight": [1.0]}, "pairs of a name and a tensor"),
    ],
)
def test_a_bad_update_leaves_the_old_weights(llm, deployed, change, message):
    weights = dict(trained(deployed[2]).named_parameters()) | change
    with pytest.raises(CheckpointError, match=message):
        llm.update_weights((name, weight) for name, weight in weights.items() if weight is not None)
    assert_matches(llm, deployed[2], PROMPTS[1:])


def test_a_folder_of_another_model_is_refused(llm, deployed, tmp_path):
    folder = shutil.copytree(deployed[1], tmp_path / "other")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"rms_norm_eps": 1e-2})
    )
    with pytest.raises(CheckpointError, match="another rms_norm_eps"):
        llm.update_weights(folder)


def test_a_sleeping_model_never_answers_from_empty_memory(llm, deployed):
    before = scores(llm)
    llm.sleep()
    for call in scores, lambda llm: llm.encode([[5]]):
        with pytest.raises(AutoDeployError, match="asleep"):
            call(llm)
    llm.wake_up()
    assert scores(llm) == before

    llm.sleep(level=2)
    with pytest.raises(RequestError, match="wake_up first"):
        llm.update_weights(deployed[1])
    llm.wake_up(tags=["weights"])
    assert llm.is_sleeping()
    llm.wake_up(tags=["kv_cache"])
    with pytest.raises(AutoDeployError, match="Call update_weights"):
        scores(llm)
    llm.update_weights(deployed[2].state_dict())
    assert scores(llm) == before


def test_the_prefix_cache_can_be_emptied(llm):
    def cached():
        return llm.generate(PROMPTS[0], greedy(1), use_tqdm=False)[0].num_cached_tokens

    assert [cached(), cached(), llm.reset_prefix_cache(), cached()] == [0, 32, True, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_on_a_gpu_an_updated_or_woken_engine_equals_a_fresh_one(tiny, tmp_path, quantization):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 128, "num_hidden_layers": 2}
    folder, model = tiny("llama", initializer_range=0.03, **sizes)
    new = trained(model)
    new.save_pretrained(tmp_path)
    settings = {"device": "cuda", "dtype": "bfloat16", "quantization": quantization, "max_batch_size": 4}
    settings |= {"max_num_tokens": 64, "kv_cache_config": {"max_tokens": 4096}}
    with deploy(tmp_path, **settings) as fresh:
        expected = scores(fresh)
        with pytest.raises(RequestError, match="enable_sleep_mode"):
            fresh.sleep()
    with deploy(folder, enable_sleep_mode=True, **settings) as llm:
        before = scores(llm)
        llm.sleep()
        llm.wake_up()
        assert scores(llm) == before != expected
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(new.cuda().named_parameters())
        assert scores(llm) == expected
        assert llm.stats()["compiles_after_warmup"] == 0
