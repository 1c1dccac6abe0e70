"""An adapter's settings. Each is applied, or is known to matter only in training, or refuses the adapter."""

import math
import re
from types import SimpleNamespace
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from autodeploy.errors import CheckpointError, UnsupportedModelError

MERGE_IT = "Give the adapter as the model, which merges it."

_APPLIED = {
    *("peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
    *("bias", "lora_bias", "init_lora_weights", "ensure_weight_tying"),
}
# The saved tensors say all that these would.
_WITHOUT_EFFECT = {
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config"),
}
# Any other way to start an adapter, such as PiSSA's, changes the base model too.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")


class Options:
    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self._name = name
        self._settings = settings
        allowed = {"peft_type": ("LORA",), "task_type": (None, "CAUSAL_LM"), "init_lora_weights": _PLAIN_STARTS}
        refused = [f"{key} {settings.get(key)}" for key, values in allowed.items() if settings.get(key) not in values]
        refused += [key for key, value in settings.items() if value and key not in _APPLIED | _WITHOUT_EFFECT]
        if refused:
            raise UnsupportedModelError(f"The adapter {name} has {refused[0]}, which a request cannot have. {MERGE_IT}")
        self.uses_dora = bool(settings.get("use_dora"))
        self.ties_the_head = bool(settings.get("ensure_weight_tying"))
        self.has_lora_bias = bool(settings.get("lora_bias"))

    def rank(self, module: str) -> int:
        return int(self._number("r", "rank_pattern", module))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        divisor = math.sqrt(rank) if self._settings.get("use_rslora") else rank
        return self._number("lora_alpha", "alpha_pattern", module) / divisor

    def targets_module(self, module: str) -> bool:
        keys = "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"
        config = SimpleNamespace(**{key: self._settings.get(key) for key in keys})
        if config.target_modules == "all-linear":  # PEFT saves the names that this stood for, but a person may not.
            return not module.endswith(("lm_head", "embed_tokens"))
        try:
            return bool(config.target_modules and check_target_module_exists(config, module))
        except (re.error, TypeError) as error:
            raise CheckpointError(f"The adapter {self._name} has faulty target_modules ({error}).") from None

    def targets_parameter(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self._settings.get("target_parameters") or ())

    def _number(self, key: str, patterns_key: str, module: str) -> float:
        patterns = self._settings.get(patterns_key) or {}
        try:
            number = patterns.get(get_pattern_key(patterns, module), self._settings.get(key, 8))  # 8 is PEFT's default
        except (re.error, AttributeError) as error:
            raise CheckpointError(f"The adapter {self._name} has a faulty {patterns_key} ({error}).") from None
        if not isinstance(number, int | float) or not math.isfinite(number) or (key == "r" and number < 1):
            raise CheckpointError(f"The adapter {self._name} has {key} {number!r}. Repair its adapter_config.json.")
        return number
