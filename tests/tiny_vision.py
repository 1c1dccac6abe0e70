"""Tiny image-text models with their processors, and transformers' results for prompts with pictures."""

import base64
import contextlib
import importlib.util
import inspect
import json
import re
import string
import sys
from io import BytesIO
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForImageTextToText, AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto import image_processing_auto, processing_auto

from autodeploy.tools.check import reported
from tests.helpers import greedy, save_model
from tests.tiny import tiny_config

_NAMED = "image video audio boi eoi boa eoa vision_start vision_end image_start image_end video_start video_end"
_USUAL = "pad bos eos unk"
_OTHERS = "[IMG_BREAK] [IMG_END] <fake_token_around_image> <global-img> <end_of_utterance> <turn>"

# A tool's content is taken only as a string, as in many real templates.
TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n"
    "{% if message.content is string or message.role == 'tool' %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}(MARKER){% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}\n{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)

_QWEN = {"images": {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32}}}
_QWEN3 = {"patch_size": 4, "num_position_embeddings": 64}
_GEMMA4 = {"images": {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2}}
_GEMMA4_VISION = {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 128, "num_key_value_heads": 4}
# For each case: changes to the configs of the model, of its two halves, of its image processor and of its processor.
CASES = {
    "qwen3_5": {**_QWEN, "vision": _QWEN3},
    "qwen3_vl": {**_QWEN, "vision": {**_QWEN3, "deepstack_visual_indexes": [0, 2]}},
    "qwen2_5_vl": {**_QWEN, "vision": {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}},
    "mistral3": {
        "vision": {"patch_size": 4, "image_size": 32},
        "images": {"patch_size": 4, "size": {"longest_edge": 32}},
        "processor": {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"},
    },
    "gemma3": {
        "model": {"mm_tokens_per_image": 9},
        "text": {"sliding_window": 12},
        "vision": {"patch_size": 4, "image_size": 24},
        "images": {"size": {"height": 24, "width": 24}},
        "processor": {"image_seq_length": 9},
    },
    "gemma4": {**_GEMMA4, "vision": _GEMMA4_VISION},
    "gemma4 with blocks": {
        **_GEMMA4,
        "vision": _GEMMA4_VISION,
        "text": {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
    },
    "idefics3": {
        "vision": {"patch_size": 4, "image_size": 16},
        "images": {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}},
        "processor": {"image_seq_len": 4},
    },
}
# The sweep's types use their default processors, which these sizes must agree with, as they must with each other.
_CONSISTENT = {
    "cohere2_vision": {"model": {"alignment_intermediate_size": 128}, "vision": {"image_size": 512}},
    "gemma4_unified": {"text": {"sliding_window": 300}},  # As in the real model, a picture fits the window.
    "kimi_k25": {"model": {"projection_hidden_size": 64}},
    "llama4": {
        "vision": {"intermediate_size": 256}
        | dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], 64)
    },
    "llava_next": {"vision": {"image_size": 336, "patch_size": 42}},
    "mllama": {"vision": {"intermediate_layers_indices": [0, 1], "vision_output_dim": 192, "patch_size": 112}},
    "muse_glimmer": {"model": {"out_hidden_size": 256}},
}


def tokenizer(more_names=(), more_tokens=()):
    """Letters are tokens, and so are two line breaks, into which a picture's own may merge."""
    named = {f"{name}_token": f"<{name}>" for name in (*_NAMED.split(), *more_names)}
    pieces = ["<pad>", "<s>", "</s>", "<unk>", *string.printable, "\n\n", *named.values(), *_OTHERS.split()]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("\n", "\n")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    made = PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **specials)
    made.add_tokens([*_OTHERS.split(), *more_tokens], special_tokens=True)
    return made


def picture(seed, size=(40, 28)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def saved(image, format="PNG", **options):
    file = BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


@contextlib.contextmanager
def pixtral_without_torchvision():
    """Its processor imports one function from the torchvision backend, which the Pillow backend has too."""
    package = "transformers.models.pixtral"
    backend = {
        f"{package}.image_processing_pixtral": importlib.import_module(f"{package}.image_processing_pil_pixtral")
    }
    with patch.dict(sys.modules, {} if importlib.util.find_spec("torchvision") else backend):
        module = importlib.import_module(f"{package}.processing_pixtral")
    sys.modules[module.__name__] = module  # The patch has taken it out again, and `inspect` looks for it there.
    own = module.PixtralProcessor
    by_name = processing_auto.processor_class_from_name
    with patch.object(
        processing_auto, "processor_class_from_name", lambda name: own if name == own.__name__ else by_name(name)
    ):
        yield


def _processor(config, case, folder):
    # A type may have only the processors of a relative, whose name its own begins with.
    by_type = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    names = by_type[_nearest(config.model_type, by_type)]
    name = names.get("torchvision") or names["pil"]
    (folder / "preprocessor_config.json").write_text(f'{{"image_processor_type": "{name}"}}')
    images = image_processing_auto.AutoImageProcessor.from_pretrained(folder, **case.get("images", {}))
    if not case:
        _fit_to_the_tower(images, getattr(config, "vision_config", None))
    by_type = processing_auto.PROCESSOR_MAPPING_NAMES
    own = processing_auto.processor_class_from_name(by_type[_nearest(config.model_type, by_type)])
    # A processor may ask its tokenizer for tokens by names of its own, or spell them itself.
    source = inspect.getsource(own)
    more_names = sorted(
        set(re.findall(r"tokenizer\.(?!add_)(\w+)_token\b", source)) - {*_NAMED.split(), *_USUAL.split()}
    )
    spelled = [] if case else sorted(set(re.findall(r'"(<[^"\s{}]+>|\[[A-Z_]+\]|\]<\][^"]+)"', source)))
    parts = dict.fromkeys(own.get_attributes())
    parts |= {"image_processor": images, "tokenizer": tokenizer([] if case else more_names, spelled)}
    # The parts for video and sound are left out, since they need torchvision.
    with patch.object(own, "check_argument_for_proper_class"):
        return own(**parts, **_options(own, config, case))


def _nearest(model_type, known):
    return max((name for name in known if model_type.startswith(name)), key=len, default=model_type)


def _fit_to_the_tower(images, tower):
    """A processor's default sizes are seldom those of the default tower."""
    for name in ("patch_size", "temporal_patch_size"):
        if isinstance(getattr(images, name, None), int) and isinstance(getattr(tower, name, None), int):
            setattr(images, name, getattr(tower, name))
    side = getattr(tower, "image_size", None)
    if not isinstance(side, int):
        return
    for name in ("size", "crop_size"):
        keys = [key for key, value in dict(getattr(images, name, None) or {}).items() if value]
        if keys and "longest_edge" not in keys:
            setattr(images, name, type(getattr(images, name))(**dict.fromkeys(keys, side)))


def _options(processor_class, config, case):
    """A case's own, or what the processor must agree on with the config."""
    if case:
        return case.get("processor", {})
    tower = getattr(config, "vision_config", config)
    known = {"num_additional_image_tokens": int("clip" in tower.model_type)}
    for name in ("patch_size", "vision_feature_select_strategy", "spatial_merge_size", "image_seq_length"):
        known[name] = getattr(config, name, None) or getattr(tower, name, None)
    accepted = inspect.signature(processor_class.__init__).parameters
    return {name: value for name, value in known.items() if name in accepted and isinstance(value, int | str)}


def save_image_text(folder, name, dtype=torch.float32):
    """Gives the model, its processor, and the text that stands for a picture."""
    case = CASES.get(name, {})
    sizes = case or _CONSISTENT.get(name, {})
    config = tiny_config(name.split()[0], **sizes.get("model", {}))
    parts = {
        "text_config": {"initializer_range": 0.2, **sizes.get("text", {})},
        "vision_config": sizes.get("vision", {}),
    }
    if getattr(config, "vision_config", True) is None:
        config.vision_config = tiny_config(f"{config.model_type}_vision")
    for part, changes in parts.items():
        for key, value in changes.items() if getattr(config, part, None) else ():
            setattr(getattr(config, part), key, value)
    config.initializer_range = 0.2
    tower = getattr(config, "vision_config", None)
    if getattr(tower, "num_key_value_heads", 0) > getattr(tower, "num_attention_heads", 99):
        tower.num_key_value_heads = tower.num_attention_heads
    if getattr(tower, "deepstack_visual_indexes", None) and not case:
        tower.deepstack_visual_indexes = [0, 2]
    processor = _processor(config, case, folder)
    words = processor.tokenizer
    for key in config.to_dict():
        token = key.removesuffix("_id").removesuffix("_index")
        if token != key and token.endswith("_token") and (text := getattr(words, token, None)):
            setattr(config, key, words.convert_tokens_to_ids(text))
    if hasattr(config, "image_token_id") and getattr(processor, "image_token_id", None) and name != "gemma3":
        config.image_token_id = processor.image_token_id
    if patch_token := getattr(processor, "img_patch_token", None):
        config.image_token_id = words.convert_tokens_to_ids(patch_token)
    model = save_model(folder, config, dtype, AutoModelForImageTextToText)
    marker = str(processor.boi_token if name == "gemma3" else getattr(processor, "image_token", "<image>"))
    words.chat_template = TEMPLATE.replace("MARKER", marker)
    words.save_pretrained(folder)
    processor.tokenizer = AutoTokenizer.from_pretrained(folder)  # Some types insist on a class of their own.
    processor.image_processor.save_pretrained(folder)
    options = {"processor_class": type(processor).__name__, **_options(type(processor), config, case)}
    (folder / "processor_config.json").write_text(json.dumps(options))
    return model, processor, marker


@torch.no_grad()
def expected_logprobs(model, processor, text, images, generated=(), **options):
    """transformers' ids for the prompt, and its log-probabilities after those and the `generated` ones."""
    given = {"images": [images]} if images else {}
    inputs = dict(processor(text=[text], return_tensors="pt", **given, **options).to(model.device, model.dtype))
    prompt = inputs["input_ids"]
    tail = prompt.new_tensor([list(generated)])
    for key, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.shape == prompt.shape and not value.is_floating_point():
            filler = tail if key == "input_ids" else torch.full_like(tail, key == "attention_mask")
            inputs[key] = torch.cat([value, filler], 1)
    with contextlib.suppress(AttributeError):
        model.model.rope_deltas = None  # It is left from the last picture, and would move a text's positions.
    return prompt[0].tolist(), model(**inputs, use_cache=False).logits[0].float().log_softmax(-1).cpu()


def requests(marker):
    """Two pictures, one and none."""
    return [
        (f"Here are two:\n{marker} and {marker}\nWhich is darker?", [picture(1), picture(2, (24, 56))]),
        (f"{marker}What is this?", [picture(3)]),
        ("No picture, only some words.", []),
    ]


def generate(llm, given, score_prompts=True, new_tokens=6):
    prompts = [{"prompt": text, "multi_modal_data": {"image": images}} for text, images in given]
    # transformers would take a generated image token for a part of a picture.
    banned = dict.fromkeys(llm.get_tokenizer().added_tokens_decoder, -100)
    params = greedy(new_tokens, logit_bias=banned, logprobs=5, prompt_logprobs=5 if score_prompts else None)
    return llm.generate(prompts, params, use_tqdm=False)


def errors(results, given, model, processor):
    """Of each log-probability in the results, against the model's."""
    differences = []
    for result, (text, images) in zip(results, given, strict=True):
        ids, expected = expected_logprobs(model, processor, text, images, result.outputs[0].token_ids[:-1])
        assert result.prompt_token_ids == ids
        rows, tokens, values = reported(result)
        differences.append(values - expected[rows, tokens])
    return torch.cat(differences)
