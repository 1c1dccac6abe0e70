"""The one way to load a tokenizer, so that every process turns a text into the same ids.

Importing this module loads neither torch nor transformers.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autodeploy.configs.paths import is_template
from autodeploy.configs.schema import Config
from autodeploy.errors import CheckpointError, ConfigError
from autodeploy.model.files import ModelFiles, locate
from autodeploy.model.readout.sentence_settings import sentence_settings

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


def tokenizer_spec(files: ModelFiles, config: Config) -> TokenizerSpec | None:
    """The model's own tokenizer and template, or those that the settings name. None if there is to be none."""
    if config.skip_tokenizer_init:
        if config.tokenizer or config.chat_template:
            raise ConfigError("skip_tokenizer_init leaves no use for `tokenizer` or `chat_template`. Remove one.")
        return None
    options = dict(sentence_settings(files).tokenizer_options)
    if config.tokenizer and config.tokenizer != files.name:
        files = locate(config.tokenizer, None, config.trust_remote_code, needs_config=False)
    if config.chat_template:
        options["chat_template"] = _read_template(config.chat_template, config.origin("chat_template"))
    return TokenizerSpec(files.name, files.folder, config.trust_remote_code, options)


def _read_template(given: str, where: str) -> str:
    """It is compiled here, so that a mistake in it stops the start and not every chat."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        template = given if is_template(given) else Path(given).expanduser().read_text(encoding="utf-8-sig")
        render_jinja_template([], chat_template=template)
    except OSError as error:
        raise ConfigError(f"{where}: chat_template {given} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{where}: chat_template {given} is not UTF-8 text. Save it as UTF-8.") from None
    except TemplateSyntaxError as error:
        raise ConfigError(f"{where}: chat_template is not valid Jinja at its line {error.lineno}: {error}") from None
    if not is_template(template):
        raise ConfigError(f"{where}: chat_template {given} has no Jinja in it, so it would drop every message.")
    return template


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)


def load_tokenizer(spec: TokenizerSpec) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    # Given no files, transformers makes an empty tokenizer rather than fail.
    if not has_vocabulary(spec.folder):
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
