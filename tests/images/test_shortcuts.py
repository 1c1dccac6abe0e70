"""The tower's shortcuts, against the same tower without them."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers.models.qwen3_vl import modeling_qwen3_vl

from autodeploy.custom_ops.vision.packed_attention import packed_attention
from autodeploy.custom_ops.vision.rotate_patches import rotate_patches
from autodeploy.model.vision.door import Door
from autodeploy.model.vision.probe import probe
from autodeploy.model.vision.processor import Processor
from tests.tiny_vision import picture


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


def calls_on_the_way_to_the_right_rows(tiny, door):
    inputs = dict(tiny.processor(text=[tiny.marker], images=[picture(1, (32, 32))], return_tensors="pt"))
    with Calls() as calls:
        rows = door.arrival(inputs)["inputs_embeds"][0]
    [expected] = tiny.model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    torch.testing.assert_close(rows, expected, atol=1e-4, rtol=1e-4)
    return calls.seen


@pytest.mark.parametrize("case", ["qwen3_vl", "qwen2_5_vl"])
def test_a_layer_takes_one_op_for_rope_and_one_for_all_its_windows(seeing, case):
    tiny = seeing(case)
    seen = calls_on_the_way_to_the_right_rows(tiny, Door(copy.deepcopy(tiny.model)))
    layers = tiny.model.config.vision_config.depth
    assert seen.count(rotate_patches) == seen.count(packed_attention) == layers


def test_a_function_that_only_looks_like_rope_is_kept(seeing, monkeypatch):
    own = modeling_qwen3_vl.apply_rotary_pos_emb_vision
    monkeypatch.setattr(modeling_qwen3_vl, own.__name__, lambda query, key, cos, sin: own(query, key, cos, -sin))
    tiny = seeing("qwen3_vl")
    assert rotate_patches not in calls_on_the_way_to_the_right_rows(tiny, Door(copy.deepcopy(tiny.model)))


def test_attention_with_an_option_that_the_op_lacks_stays_with_transformers(seeing):
    tiny = seeing("qwen3_vl")
    door = Door(copy.deepcopy(tiny.model))
    attention = door.model.model.visual.blocks[-1].attn
    bias = {"position_bias": torch.zeros(1, 4, 64, 64)}
    attention.register_forward_pre_hook(lambda _, args, keywords: (args, keywords | bias), with_kwargs=True)
    calls_on_the_way_to_the_right_rows(tiny, door)
    assert packed_attention not in calls_on_the_way_to_the_right_rows(tiny, door)


@pytest.mark.parametrize(("afterwards", "is_exact"), [(torch.clone, True), (lambda pixels: pixels * 0.3, False)])
def test_pixels_are_rounded_early_only_if_that_changes_none(seeing, monkeypatch, afterwards, is_exact):
    tiny = seeing("idefics3")
    spec = replace(tiny.llm._deployment.facts.images.processor, dtype="bfloat16")
    processor = Processor(spec, tiny.llm.get_tokenizer())
    own_class = type(processor._processor.image_processor)
    own_call = own_class.__call__
    is_pillows = not hasattr(own_class, "rescale_and_normalize")  # It is then given torchvision's last step.

    def call(self, *arguments, **options):
        inputs = own_call(self, *arguments, **options)
        pixels = inputs["pixel_values"]
        inputs["pixel_values"] = afterwards(self.rescale_and_normalize(pixels) if is_pillows else pixels)
        return inputs

    monkeypatch.setattr(own_class, "__call__", call)
    if is_pillows:
        monkeypatch.setattr(own_class, "rescale_and_normalize", lambda self, pixels: pixels / 3, raising=False)
    assert probe(Door(copy.deepcopy(tiny.model)), processor, max_pixels=10_000).rounds_early == is_exact
