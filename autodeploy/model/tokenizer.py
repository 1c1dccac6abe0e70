"""The one way to load a tokenizer, so that every process turns a text into the same ids.

Importing this module loads neither torch nor transformers.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autodeploy.errors import CheckpointError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.tiktoken")
_REMEDY = "Add its files, or set skip_tokenizer_init and give token ids."


@dataclass(frozen=True)
class TokenizerSpec:
    """All that decides which tokenizer a model gets. It is plain data, so it can be sent to another process."""

    name: str  # As the user gave it: transformers corrects some models' tokenizer class by their hub id.
    folder: Path
    trust_remote_code: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # Keywords for `from_pretrained`.


def load_tokenizer(spec: TokenizerSpec) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    # Given no files, transformers makes an empty tokenizer rather than fail.
    if not any(any(spec.folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
        raise CheckpointError(f"{spec.name} has no tokenizer. {_REMEDY}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            spec.folder,
            config=_model_config(spec),
            trust_remote_code=spec.trust_remote_code,
            # With mistral-common installed, transformers would pick a class that has no chat template.
            mistral_format=False,
            **spec.options,
        )
    except Exception as error:
        if "trust_remote_code" in str(error) and not spec.trust_remote_code:
            raise CheckpointError(
                f"The tokenizer of {spec.name} is defined by code in its checkpoint. "
                "Read that code, then set trust_remote_code."
            ) from error
        raise CheckpointError(f"The tokenizer of {spec.name} cannot be loaded ({error}). {_REMEDY}") from error
    tokenizer.encode("")  # The first call may change its settings, which threads must not race to do.
    return tokenizer


def _model_config(spec: TokenizerSpec) -> "PreTrainedConfig":
    """The config by which AutoTokenizer would choose a class, had it been given the name and not the folder."""
    from transformers import AutoConfig, PreTrainedConfig

    try:
        config = AutoConfig.from_pretrained(spec.folder, trust_remote_code=spec.trust_remote_code)
    except (ValueError, OSError):
        stored, _ = PreTrainedConfig.get_config_dict(spec.folder)
        config = PreTrainedConfig(**{key: stored[key] for key in ("model_type", "tokenizer_class") if key in stored})
    config.name_or_path = spec.name
    return config
