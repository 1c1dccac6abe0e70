"""What a checkpoint is for, which decides the transformers class that it is built as."""

from enum import Enum
from typing import Any

from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
)

from autodeploy.errors import UnsupportedModelError
from autodeploy.model.files import ModelFiles

_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
_WHAT_RUNS = "Only causal language models, embedding models and sequence classifiers can be deployed."


class Task(Enum):
    """Each value lists the auto classes that build such a model, the preferred one first."""

    # An image-text class is built whole, towers included. Given only tokens, it runs only its decoder.
    GENERATE = (AutoModelForCausalLM, AutoModelForImageTextToText)
    CLASSIFY = (AutoModelForSequenceClassification,)
    EMBED = (AutoModel,)

    def auto_class(self, config: PreTrainedConfig) -> Any:
        return next((auto for auto in self.value if built_class(auto, config)), self.value[0])


def read_task(files: ModelFiles, config: PreTrainedConfig) -> Task:
    name = next(iter(config.architectures or ()), "")
    if config.is_encoder_decoder and name != built_class(AutoModelForCausalLM, config):
        raise UnsupportedModelError(
            f"{files.name} has both an encoder and a decoder, and cross-attention between two stacks is not "
            "supported. Run it with transformers."
        )
    if name.endswith(_OTHER_HEADS):
        raise UnsupportedModelError(f"{files.name} is a {name}. {_WHAT_RUNS}")
    task = _declared_task(name, config) or _task_by_name(name)
    # sentence-transformers pools the hidden states of the base model, whichever head the weights were saved with.
    modules = files.read_json("modules.json", list)
    if any("Pooling" in str(module) for module in modules) or (modules and task is Task.GENERATE):
        return Task.EMBED
    return task


def _declared_task(name: str, config: PreTrainedConfig) -> Task | None:
    """The task of the auto class that builds the checkpoint's architecture, or of the only one that builds any."""
    # A checkpoint may offer its one class as AutoModel too, which does not make it an embedding model.
    generator = (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM", "")
    if name and generator.rpartition(".")[2] == name:
        return Task.GENERATE
    built = [(task, built_class(auto, config)) for task in Task for auto in task.value]
    for task, class_name in built:
        if class_name == name:
            return task
    tasks = {task for task, class_name in built if class_name}
    is_own = not type(config).__module__.startswith("transformers.")
    return tasks.pop() if is_own and len(tasks) == 1 else None


def _task_by_name(name: str) -> Task:
    if name.endswith("ForSequenceClassification"):
        return Task.CLASSIFY
    headless = name.endswith(("Model", "ForMaskedLM", "ForPreTraining")) and not name.endswith("LMHeadModel")
    return Task.EMBED if headless else Task.GENERATE


def is_image_text(config: PreTrainedConfig) -> bool:
    return built_class(AutoModelForImageTextToText, config) is not None


def built_class(auto: Any, config: PreTrainedConfig) -> str | None:
    """The class that `auto` builds for the config, by its `auto_map` or by transformers' registry."""
    if reference := (getattr(config, "auto_map", None) or {}).get(auto.__name__):
        is_own = not type(config).__module__.startswith("transformers.")
        # A known type's `auto_map` may name code that is not trusted, so it does not choose between auto classes.
        if is_own or type(config) in auto._model_mapping:
            return reference.rpartition(".")[2]
    if type(config) not in auto._model_mapping:
        return None
    built = auto._model_mapping[type(config)]
    return (built[0] if isinstance(built, tuple | list) else built).__name__
