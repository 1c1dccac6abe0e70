"""Read a drafter's config.json. Each method is published in its authors' format and in that of `speculators`."""

from dataclasses import dataclass, field
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from autodeploy.errors import ConfigError

Json = dict[str, Any]

_HEAD_METHODS = "eagle3", "dflash", "dspark"
_DFLASH2_KEYS = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"


@dataclass(frozen=True)
class HeadConfig:
    """A drafter that reads the target's hidden states."""

    method: str
    layers: PreTrainedConfig  # It describes the drafter's own decoder layers.
    taps: list[int]  # Tap i is the input of the target's layer i, as in transformers' `hidden_states`.
    target_width: int
    draft_vocab_size: int
    options: Json = field(default_factory=dict)  # These are the method's own keys.

    @property
    def predicts_from_anchor(self) -> bool:
        """Whether a block's first row, the latest token, predicts the first draft. If not, a mask does."""
        return bool(self.options.get("sample_from_anchor", self.method == "dspark"))

    @property
    def is_dflash2(self) -> bool:
        return _is_dflash2(self.options)

    @property
    def windows_see_the_block(self) -> bool:
        """Whether the rows of a block see the later ones in sliding layers too."""
        return bool(self.options.get("sliding_window_non_causal", self.is_dflash2))

    @property
    def most_drafts(self) -> int | None:
        """How many drafts a block holds, for a method that has blocks."""
        if self.method == "eagle3":
            return None
        return self.options["block_size"] - (not self.predicts_from_anchor)


def read_method(stored: Json, name: str) -> str:
    """The method that a drafter's config is for. A plain language model is a `draft_model`."""
    own = _own_keys(stored)
    architecture = next(iter(stored.get("architectures") or ()), "").lower()
    if _is_dflash2(own):
        return "dflash"
    if declared := stored.get("speculators_model_type"):
        if declared not in _HEAD_METHODS:
            raise _unsupported(name, declared)
        return declared
    if "markov_rank" in own:
        return "dspark"
    if "mask_token_id" in own and "block_size" in own:
        return "dflash"
    if "draft_vocab_size" in own or "eagle3" in architecture:
        return "eagle3"
    if "eagle" in architecture or "medusa" in architecture:
        raise _unsupported(name, architecture)
    return "draft_model"


def read_head_config(stored: Json, name: str, target_layers: int) -> HeadConfig:
    method = read_method(stored, name)
    own = _own_keys(stored)
    layers = _layer_config(stored.get("transformer_layer_config") or stored, name)
    if method == "eagle3":
        taps = own.get("eagle_aux_hidden_state_layer_ids") or [2, target_layers // 2, target_layers - 3]
    else:
        # The authors number a layer's output, and speculators the next layer's input.
        taps = own.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in own.get("target_layer_ids") or ()]
        keys = "mask_token_id", "block_size", *(_DFLASH2_KEYS if _is_dflash2(own) else ())
        needed = {"target_layer_ids": taps or None} | {key: own.get(key) for key in keys}
        if missing := [key for key, given in needed.items() if given is None]:
            raise ConfigError(f"The config of the drafter {name} lacks {missing[0]}. Download it again.")
    if method == "dspark" and own.get("markov_rank", 0) and own.get("markov_head_type") == "rnn":
        raise _unsupported(name, "DSpark with a recurrent Markov head")
    width = own.get("target_hidden_size") or layers.hidden_size
    return HeadConfig(method, layers, taps, width, own.get("draft_vocab_size") or layers.vocab_size, own)


def _is_dflash2(own: Json) -> bool:
    return any(key in own for key in _DFLASH2_KEYS)


def _own_keys(stored: Json) -> Json:
    return stored | (stored.get("eagle_config") or {}) | (stored.get("dflash_config") or {})


def _layer_config(stored: Json, name: str) -> PreTrainedConfig:
    settings = {key: item for key, item in stored.items() if key not in ("auto_map", "architectures")}
    try:
        return AutoConfig.for_model(**{"model_type": "qwen3", **settings})
    except Exception as error:
        raise ConfigError(f"transformers cannot read the config of the drafter {name}: {error}") from error


def _unsupported(name: str, kind: str) -> ConfigError:
    return ConfigError(
        f"The drafter {name} is of the kind {kind}, which is not supported. "
        "Use an EAGLE-3, DFlash or DSpark drafter, or a small language model."
    )
