"""From the settings to the room that a program keeps for adapters."""

from autodeploy.configs.schema import Config
from autodeploy.errors import ConfigError
from autodeploy.model.task import Task
from autodeploy.transforms import pipeline
from autodeploy.transforms.program import LoraRoom


def lora_room(config: Config, task: Task) -> LoraRoom | None:
    if not config.uses_lora:
        return None
    if task is not Task.GENERATE:
        raise ConfigError("Only a model that generates text takes enable_lora. Give the adapter as the model.")
    if all(stage.name != "apply_lora" for stage in pipeline.stages(config)):
        raise ConfigError("enable_lora needs room in the graph. Enable transforms.apply_lora.")
    return LoraRoom(config.max_loras, config.max_lora_rank, config.max_expert_lora_rank)
