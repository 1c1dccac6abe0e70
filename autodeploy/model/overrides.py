"""Apply `model_kwargs` to a config, so that each one takes effect or is refused.

A config derives fields from one another as it is built. So the overrides are merged into the contents of config.json,
and the config is built again. The file and the user may each use transformers 4's spelling or transformers 5's.
"""

import copy
import dataclasses
import difflib
from typing import Any

from transformers import PreTrainedConfig

from autodeploy.errors import ConfigError

Fields = dict[str, Any]

# transformers 4 has these at the top of a config, and transformers 5 inside `rope_parameters`.
_ENCODER_KEYS = ("is_matryoshka", "matryoshka_dimensions")  # We read these, and transformers does not.
_ROPE_SCALARS = ("rope_theta", "partial_rotary_factor")
_ROPE_KEYS = ("rope_parameters", "rope_scaling", *_ROPE_SCALARS)
_UNSCALED_ROPE_KEYS = (*_ROPE_SCALARS, "mrope_section", "mrope_interleaved")


def with_overrides(config: PreTrainedConfig, stored: Fields, overrides: Fields, name: str) -> PreTrainedConfig:
    """`config`, which was built from `stored`, built again with `overrides`. `name` is the model's."""

    def build(changes: Fields) -> PreTrainedConfig:
        merged = _merge_section(config, stored, changes, "model_kwargs", name)
        try:
            return type(config).from_dict(copy.deepcopy(merged))
        except Exception as error:
            raise ConfigError(f"transformers rejects these model_kwargs: {error}") from error

    result = build(overrides)
    for key, wanted in overrides.items():
        if stored.get(key) == wanted or _holds(result, key, wanted) or _holds(result.get_text_config(), key, wanted):
            continue
        # A config may keep a key under another name, but then leaving the key out must make a difference.
        others = {other: item for other, item in overrides.items() if other != key}
        if build(others).to_dict() == result.to_dict():
            raise ConfigError(
                f"model_kwargs.{key} has no effect, since {type(config).__name__} ignores it or derives it from "
                "other fields. Set those, or leave it out."
            )
    return result


def sets_the_layer_count(config: PreTrainedConfig, overrides: Fields) -> bool:
    name = config.get_text_config().attribute_map.get("num_hidden_layers")
    given = overrides.keys() | (overrides.get("text_config") or {}).keys()
    return bool(given & {"num_hidden_layers", "n_layer", "n_layers", "num_layers", "layers_block_type", name})


def _holds(section: object, key: str, wanted: object) -> bool:
    """Whether a config, or a mapping inside one, has this value for the key."""
    if isinstance(section, dict):
        if key not in section:
            return False
        found = section[key]
    elif key in _ROPE_SCALARS and isinstance(getattr(section, "rope_parameters", None), dict):
        return _holds(getattr(section, "rope_parameters"), key, wanted)  # noqa: B009
    elif hasattr(section, key):
        found = getattr(section, key)
    else:
        return False
    if isinstance(wanted, dict):
        return all(_holds(found, inner, item) for inner, item in wanted.items())
    return found == wanted or str(found) == f"torch.{wanted}"


def _merge_section(config: PreTrainedConfig, stored: Fields, changes: Fields, path: str, name: str) -> Fields:
    """The fields of one config, or of one of its parts, with the changes in them."""
    aliases = {"torch_dtype": "dtype", **config.attribute_map}
    changes = _send_to_text_config(config, stored, changes)
    known = _known_keys(config) | stored.keys() | _known_keys(config.get_text_config())
    merged = dict(stored)
    rope_changes = _rope_changes(config, changes)
    for key, wanted in changes.items():
        if key not in known and key not in _ENCODER_KEYS:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise ConfigError(f"{path}.{key} is not in the config of {name}. Did you mean {nearest}?")
        if key in rope_changes:
            continue
        field = aliases.get(key, key)
        for spelling in [spelling for spelling, meant in aliases.items() if meant == field]:
            merged.pop(spelling, None)
        part = vars(config).get(field)
        if isinstance(part, PreTrainedConfig) and isinstance(wanted, dict):
            part_stored = stored.get(field) or part.to_dict()
            merged[field] = _merge_section(part, part_stored, wanted, f"{path}.{key}", name)
        else:
            merged[field] = _merge(stored.get(field), wanted)
        if field == aliases.get("num_hidden_layers", "num_hidden_layers") and isinstance(wanted, int):
            merged |= _cut_per_layer_lists(stored, changes, config.num_hidden_layers, wanted)
    if rope_changes:
        merged.pop("rope_scaling", None)  # It would win over `rope_parameters`.
        merged["rope_parameters"] = _merge_rope(config.rope_parameters, rope_changes, path)
        merged |= {key: merged["rope_parameters"].get(key, merged[key]) for key in _ROPE_SCALARS if key in merged}
    return merged


def _known_keys(config: PreTrainedConfig) -> set[str]:
    rope_keys = _ROPE_KEYS if getattr(config, "rope_parameters", None) else ()
    return {*config.to_dict(), *config.attribute_map, *rope_keys, "torch_dtype", "auto_map"}


def _send_to_text_config(config: PreTrainedConfig, stored: Fields, changes: Fields) -> Fields:
    """A multimodal model's config takes its language model's keys too, such as `num_hidden_layers`."""
    text = vars(config).get("text_config")
    if not isinstance(text, PreTrainedConfig):
        return changes
    wrapper_keys = {field.name for field in dataclasses.fields(config)} | {"torch_dtype", "auto_map"}
    for_text = {key: item for key, item in changes.items() if key in _known_keys(text) - wrapper_keys}
    if not for_text or "text_config" not in stored:  # Such a file has those keys at its top.
        return changes
    kept = {key: item for key, item in changes.items() if key not in for_text or key in stored}
    return kept | {"text_config": for_text | changes.get("text_config", {})}


def _cut_per_layer_lists(stored: Fields, changes: Fields, old_count: int, new_count: int) -> Fields:
    return {
        key: entries[:new_count]
        for key, entries in stored.items()
        if "layer" in key and key not in changes and isinstance(entries, list) and len(entries) == old_count
    }


def _merge(base: Any, change: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    return base | {key: _merge(base.get(key), item) for key, item in change.items()}


def _is_per_layer_type(rope: Fields) -> bool:
    return any(isinstance(entry, dict) for entry in rope.values())


def _rope_changes(config: PreTrainedConfig, changes: Fields) -> Fields:
    """The changes that we write into `rope_parameters`, since transformers would let the file's spelling win."""
    rope = vars(config).get("rope_parameters")
    if not rope or not type(config).__module__.startswith("transformers."):
        return {}
    # Only the config's own class knows which type of layer the older keys are for.
    keys = ("rope_parameters",) if _is_per_layer_type(rope) else _ROPE_KEYS
    return {key: changes[key] for key in keys if key in changes}


def _merge_rope(rope: Any, changes: Fields, path: str) -> Fields:
    given = [changes[key] for key in ("rope_parameters", "rope_scaling") if key in changes]
    if len(given) == 2 and given[0] != given[1]:
        raise ConfigError(f"{path}.rope_parameters and {path}.rope_scaling are one setting, and differ. Give one.")
    change = given[0] if given else {}
    if change is not None and not isinstance(change, dict):
        raise ConfigError(f"{path}.rope_parameters must be a mapping, such as {{rope_type: linear, factor: 4}}.")
    if _is_per_layer_type(rope):
        if change is None or not change.keys() <= rope.keys():
            raise ConfigError(f"{path}.rope_parameters must be given by layer type: {', '.join(rope)}.")
        changed = {kind: _merge_rope(rope[kind] or {}, {"rope_parameters": change[kind]}, path) for kind in change}
        return rope | changed
    scalars = {key: changes[key] for key in _ROPE_SCALARS if key in changes}
    if change is None:
        unscaled = {key: rope[key] for key in _UNSCALED_ROPE_KEYS if key in rope}
        return unscaled | {"rope_type": "default"} | scalars
    merged = rope | change | scalars
    if kind := change.get("rope_type") or change.get("type"):
        merged |= {key: kind for key in ("rope_type", "type") if key in merged}
    if "factor" in change and merged.get("rope_type") == "default":
        raise ConfigError(f"{path} gives rope a factor, which its default type ignores. Give a rope_type too.")
    return merged
