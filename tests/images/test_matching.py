"""Prompts with pictures against transformers, which is given each of them whole."""

import copy
import shutil
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from autodeploy import LLM
from autodeploy.engine.in_process import run_requests
from autodeploy.errors import RequestError
from autodeploy.images.extension import images_of
from autodeploy.model.vision.door import Door
from autodeploy.model.vision.needs import NoImagesError
from autodeploy.model.vision.probe import probe
from autodeploy.model.vision.processor import Processor
from autodeploy.tools.check import check
from tests.helpers import assert_matches, greedy, random_tokens
from tests.tiny_vision import errors, generate, picture, requests
from tests.tiny_vision_types import CASES


def assert_right(tiny, given, model=None, **options):
    results = generate(tiny.llm, given, **options)
    assert errors(results, given, model or tiny.model, tiny.processor).abs().max() < 1e-3
    return results


@pytest.mark.parametrize("case", CASES)
def test_two_pictures_one_and_none_match_in_chunks_and_under_reuse_and_preemption(seeing, case):
    tiny = seeing(case)
    given = requests(tiny.marker)
    assert_right(tiny, given)

    [again] = assert_right(tiny, given[2:0:-1] + given[1:2], score_prompts=False)[2:]
    assert again.num_cached_tokens > 0

    before = tiny.llm.stats()["preemptions"]
    crowd = [(f"{number}{tiny.marker}?", [picture(number)]) for number in range(3)]
    assert_right(tiny, crowd, score_prompts=False, new_tokens=60)
    assert tiny.llm.stats()["preemptions"] > before


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_vl", "gemma3"])
def test_two_pictures_with_the_same_tokens_get_their_own_answers(seeing, case):
    tiny = seeing(case)
    text = f"The same words, then {tiny.marker} and the same words again."
    first, second = (assert_right(tiny, [(text, [picture(seed)])], score_prompts=False)[0] for seed in (7, 8))
    assert first.prompt_token_ids == second.prompt_token_ids
    assert 0 < second.num_cached_tokens <= len("The same words, then \n\n") + 1


def test_a_picture_that_comes_again_costs_neither_the_tower_nor_prefill(seeing):
    tiny = seeing("qwen3_vl")
    tower = images_of(tiny.llm._deployment.plan.program).tower
    text = f"{tiny.marker}A first turn."
    [first] = generate(tiny.llm, [(text, [picture(9)])], score_prompts=False)
    tower._encoded.clear()
    runs = tower.runs
    [second] = assert_right(tiny, [(f"{text} A second.", [picture(9)])], score_prompts=False)
    assert second.num_cached_tokens > len(first.prompt_token_ids) - 4
    assert tower.runs == runs


def test_a_picture_that_the_tower_fails_on_harms_no_other_request(seeing, monkeypatch, caplog):
    tiny = seeing("qwen3_vl")
    good = requests(tiny.marker)[2:]
    bad = {"prompt": f"{tiny.marker} Some blocks follow.", "multi_modal_data": {"image": picture(99)}}
    failing = tiny.llm.prepare(bad, greedy(4))
    neighbour = tiny.llm.prepare(good[0][0], greedy(4, logprobs=5))
    door = tiny.llm._deployment.plan.source.vision.door
    with monkeypatch.context() as patch:
        patch.setattr(door, "arrival", Mock(side_effect=torch.OutOfMemoryError("no room")))
        engine = tiny.llm._deployment.engine
        for _ in run_requests(engine, [neighbour, failing]):
            pass
    assert "for a request with a picture, the log" in str(failing.error)
    assert "no room" in caplog.text
    assert errors([neighbour.output], good, tiny.model, tiny.processor).abs().max() < 1e-3
    assert_right(tiny, [(bad["prompt"], [picture(99)])], score_prompts=False)  # A retry finds no block of NaN.


def test_a_model_that_finds_its_pictures_by_the_templates_tokens_gets_their_positions(seeing):
    tiny = seeing("qwen2_5_omni_thinker")
    assert_right(tiny, requests(tiny.marker))


def test_a_processor_that_writes_several_pictures_differently_is_served_with_one(seeing):
    tiny = seeing("llava_onevision")
    several, one, _ = requests(tiny.marker)
    assert_right(tiny, [one])
    with pytest.raises(RequestError, match="This model is served with one"):
        generate(tiny.llm, [several])


def test_token_ids_may_have_markers_or_be_expanded(seeing):
    tiny = seeing("gemma3")
    bare = tiny.llm.get_tokenizer().encode(f"A{tiny.marker}b")
    [expected] = generate(tiny.llm, [(f"A{tiny.marker}b", [picture(1)])])
    for tokens in (bare, expected.prompt_token_ids):
        prompt = {"prompt_token_ids": tokens, "multi_modal_data": {"image": picture(1)}}
        [result] = tiny.llm.generate(prompt, greedy(6), use_tqdm=False)
        assert result.prompt_token_ids == expected.prompt_token_ids
        assert result.outputs[0].token_ids == expected.outputs[0].token_ids


def test_a_model_with_images_still_encodes_text(seeing):
    tiny = seeing("qwen3_vl")
    tokens = random_tokens(40, vocab_size=100)
    [result] = tiny.llm.encode([tokens], pooling="none", normalize=False)
    with torch.no_grad():
        expected = tiny.model.get_decoder()(torch.tensor([tokens])).last_hidden_state[0]
    torch.testing.assert_close(result.data, expected, atol=1e-3, rtol=0)


def test_new_weights_reach_the_tower(seeing):
    tiny = seeing("idefics3")
    given = requests(tiny.marker)[1:2]
    assert_right(tiny, given)
    trained = copy.deepcopy(tiny.model)
    for parameter in trained.model.vision_model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    tiny.llm.update_weights(trained.named_parameters())
    assert_right(tiny, given, trained)
    tiny.llm.update_weights(tiny.folder)
    assert_right(tiny, given)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_check_compares_a_prompt_with_a_picture(seeing, load_format):
    report = check(LLM(seeing("qwen3_5").folder, device="cpu", max_seq_len=64, load_format=load_format), 9)
    assert report.passed
    assert report.images == "the last prompt has one"


def test_a_checkpoint_without_its_tower_serves_text_and_says_why_it_takes_no_images(seeing, tmp_path, caplog):
    tiny = seeing("idefics3")
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    stored = load_file(tmp_path / "model.safetensors")
    save_file({key: stored[key] for key in stored if "vision_model" not in key}, tmp_path / "model.safetensors")
    llm = LLM(tmp_path, device="cpu", max_seq_len=64)
    assert "serves only text, since its weights lack the vision tower" in caplog.text
    assert_matches(llm, tiny.model, [random_tokens(9, vocab_size=100)])
    with pytest.raises(RequestError, match="takes no images, since its weights lack the vision tower"):
        generate(llm, requests(tiny.marker))


def _new_keyword(keywords):
    keywords["image_scale"] = keywords["inputs_embeds"].nan_to_num().sum()


def _positions_by_the_count(keywords):
    keywords["position_ids"] = keywords["position_ids"] + keywords["visual_pos_masks"].sum()


def _prefix_mask(keywords):
    length = keywords["inputs_embeds"].shape[1]
    keywords["attention_mask"] = torch.ones(1, 1, length, length, dtype=torch.bool)


def _rows_added_to_text(keywords):
    keywords["inputs_embeds"] = keywords["inputs_embeds"] + torch.nan


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_new_keyword, "takes image_scale"),
        (_positions_by_the_count, "depend on more than where it starts"),
        (_prefix_mask, "change the attention mask"),
        (_rows_added_to_text, "do not reach the decoder"),
    ],
)
def test_a_model_that_needs_anything_else_is_refused_images(seeing, change, cause):
    tiny = seeing("qwen3_vl")
    door = Door(copy.deepcopy(tiny.model))

    def with_pictures(module, args, keywords):
        if keywords["visual_pos_masks"] is not None:
            change(keywords)

    door.decoder.register_forward_pre_hook(with_pictures, with_kwargs=True)
    processor = Processor(tiny.llm._deployment.facts.images.processor, tiny.llm.get_tokenizer())
    with pytest.raises(NoImagesError, match=cause):
        probe(door, processor, max_pixels=10_000)
