"""Tiny image-text models with their processors, and transformers' results for prompts with pictures."""

import base64
import contextlib
import importlib.util
import inspect
import json
import re
import string
import sys
from functools import reduce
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
from tests.tiny_vision_types import CASES, SWEPT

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


def tokenizer(more_names=(), more_tokens=(), spellings=None):
    """Letters are tokens, and so are two line breaks, into which a picture's own may merge."""
    texts = {name: f"<{name}>" for name in (*_NAMED.split(), *more_names)} | (spellings or {})
    named = {f"{name}_token": text for name, text in texts.items()}
    pieces = ["<pad>", "<s>", "</s>", "<unk>", *string.printable, "\n\n", *named.values(), *_OTHERS.split()]
    vocabulary = {piece: id for id, piece in enumerate(dict.fromkeys(pieces))}
    backend = Tokenizer(models.BPE(vocabulary, [("\n", "\n")], unk_token="<unk>"))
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


def _processor(config, case, is_swept, folder):
    image_class, class_name = case.get("classes") or _listed_classes(config.model_type)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": image_class}))
    images = image_processing_auto.AutoImageProcessor.from_pretrained(folder, **case.get("images", {}))
    own = processing_auto.processor_class_from_name(class_name)
    names = set()
    spelled = set()
    if is_swept:
        _fit_to_the_tower(images, getattr(config, "vision_config", None), case.get("images", {}))
        # A processor may ask its tokenizer for tokens by names of its own, or spell them itself.
        source = inspect.getsource(own)
        names = set(re.findall(r"tokenizer\.(?!add_)(\w+)_token\b", source)) - {*_NAMED.split(), *_USUAL.split()}
        spelled = set(re.findall(r"""(<[\w|/:-]+>|(?<=")\[[A-Z_]+\](?=")|(?<=")\]<\][^"]+(?="))""", source))
    parts = dict.fromkeys(own.get_attributes())  # Those for video and sound need further libraries.
    if is_swept and "video_processor" in parts:
        parts["video_processor"] = images  # It has the settings that some processors read from that part.
    parts |= {"image_processor": images, "tokenizer": tokenizer(sorted(names), sorted(spelled), case.get("tokens"))}
    with patch.object(own, "check_argument_for_proper_class"):
        processor = own(**parts, **_options(own, config, case, is_swept))
    vars(processor).update(case.get("defaults", {}))
    return processor


def _listed_classes(model_type):
    """A type may have only the processors of a relative, whose name its own begins with."""
    for_images = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    backends = for_images[_nearest(model_type, for_images)]
    whole = processing_auto.PROCESSOR_MAPPING_NAMES
    return backends.get("torchvision") or backends["pil"], whole[_nearest(model_type, whole)]


def _nearest(model_type, known):
    return max((name for name in known if model_type.startswith(name)), key=len, default=model_type)


def _fit_to_the_tower(images, tower, chosen):
    """A processor's default sizes are seldom those of the default tower."""
    for name in {"patch_size", "temporal_patch_size"} - chosen.keys():
        if isinstance(getattr(images, name, None), int) and isinstance(getattr(tower, name, None), int):
            setattr(images, name, getattr(tower, name))
    side = getattr(tower, "image_size", None)
    if not isinstance(side, int):
        return
    for name in {"size", "crop_size"} - chosen.keys():
        keys = [key for key, value in dict(getattr(images, name, None) or {}).items() if value]
        if keys and "longest_edge" not in keys:
            setattr(images, name, type(getattr(images, name))(**dict.fromkeys(keys, side)))


def _options(processor_class, config, case, is_swept):
    """A case's own, and in the sweep what the processor must agree on with the config."""
    if not is_swept:
        return case.get("processor", {})
    tower = getattr(config, "vision_config", config)
    known = {"num_additional_image_tokens": int("clip" in tower.model_type)}
    for name in ("patch_size", "vision_feature_select_strategy", "spatial_merge_size", "image_seq_length"):
        known[name] = getattr(config, name, None) or getattr(tower, name, None)
    accepted = inspect.signature(processor_class.__init__).parameters
    agreed = {name: value for name, value in known.items() if name in accepted and isinstance(value, int | str)}
    return agreed | case.get("processor", {})


def image_text_config(name):
    case = (CASES | SWEPT).get(name, {})
    config = tiny_config(name.split()[0], **case.get("model", {}))
    config.initializer_range = 0.2
    if getattr(config, "vision_config", True) is None:
        config.vision_config = tiny_config(f"{config.model_type}_vision")
    parts = {
        "text_config": {"initializer_range": 0.2, **case.get("text", {})},
        "vision_config": case.get("vision", {}),
        **case.get("parts", {}),
    }
    for path, changes in parts.items():
        if part := reduce(lambda owner, field: getattr(owner, field, None), path.split("."), config):
            part.update(changes)
    tower = getattr(config, "vision_config", None)
    if (getattr(tower, "num_key_value_heads", 0) or 0) > getattr(tower, "num_attention_heads", 99):
        tower.num_key_value_heads = tower.num_attention_heads
    if getattr(tower, "deepstack_visual_indexes", None) and name not in CASES:
        tower.deepstack_visual_indexes = [0, 2]
    return config


def _set_token_ids(config, processor, case):
    words = processor.tokenizer
    for key in config.to_dict():
        token = key.removesuffix("_id").removesuffix("_index")
        if token != key and token.endswith("_token") and (text := getattr(words, token, None)):
            setattr(config, key, words.convert_tokens_to_ids(text))
    if hasattr(config, "image_token_id") and getattr(processor, "image_token_id", None) and not _opens(processor):
        config.image_token_id = processor.image_token_id
    if patch_token := getattr(processor, "img_patch_token", None):
        config.image_token_id = words.convert_tokens_to_ids(patch_token)
    config.update({field: words.convert_tokens_to_ids(tokens) for field, tokens in case.get("ids", {}).items()})


def _opens(processor):
    """Whether the token that opens a picture is the one that stands for it."""
    return type(processor).__name__ == "Gemma3Processor"


def save_image_text(folder, name, dtype=torch.float32):
    """Gives the model, its processor, and the text that stands for a picture."""
    is_swept = name not in CASES
    case = (CASES | SWEPT).get(name, {})
    config = image_text_config(name)
    processor = _processor(config, case, is_swept, folder)
    _set_token_ids(config, processor, case)
    model = save_model(folder, config, dtype, AutoModelForImageTextToText)
    if case.get("keeps_names"):
        model.save_pretrained(folder, save_original_format=False)
    marker = processor.boi_token if _opens(processor) else getattr(processor, "image_token", "<image>")
    marker = case.get("spelled", str(marker))
    processor.tokenizer.chat_template = TEMPLATE.replace("MARKER", marker)
    processor.tokenizer.save_pretrained(folder)
    processor.tokenizer = AutoTokenizer.from_pretrained(folder)  # Some types insist on a class of their own.
    processor.image_processor.save_pretrained(folder)
    options = {"processor_class": type(processor).__name__, **_options(type(processor), config, case, is_swept)}
    (folder / "processor_config.json").write_text(json.dumps(options))
    return model, processor, marker


@torch.no_grad()
def expected_logprobs(model, processor, text, images, generated=(), **options):
    """transformers' ids for the prompt, and its log-probabilities after those and the `generated` ones."""
    if images:
        nested = images if len(images) == 1 else [images]
        inputs = processor(text=[text], images=nested, return_tensors="pt", **options).to(model.dtype)
    else:  # Some processors insist on a picture.
        inputs = processor.tokenizer([text], return_tensors="pt", return_token_type_ids=False, **options)
    inputs = dict(inputs.to(model.device))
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
