"""What a checkpoint is for, which decides the transformers class that it is built as."""

from enum import Enum

from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from autodeploy.errors import UnsupportedModelError
from autodeploy.model.files import ModelFiles

_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


class Task(Enum):
    GENERATE = AutoModelForCausalLM
    EMBED = AutoModel
    CLASSIFY = AutoModelForSequenceClassification


def read_task(files: ModelFiles) -> Task:
    config = files.read_json("config.json")
    name = next(iter(config.get("architectures") or ()), "")
    if name.endswith(_OTHER_HEADS) or config.get("is_encoder_decoder"):
        raise UnsupportedModelError(
            f"{files.name} is a {name or 'model with an encoder and a decoder'}. Only causal language models, "
            "embedding models and sequence classifiers can be deployed."
        )
    if name.endswith("ForSequenceClassification"):
        return Task.CLASSIFY
    headless = name.endswith(("Model", "ForMaskedLM", "ForPreTraining")) and not name.endswith("LMHeadModel")
    return Task.EMBED if headless or (files.folder / "modules.json").exists() else Task.GENERATE
