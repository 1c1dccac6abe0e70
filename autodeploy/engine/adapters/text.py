"""How an adapter was trained to chat and to stop, which trainers save beside its weights.

An adapter that teaches a base model to chat has a template and an end of turn that the base lacks. With the base's, it
would get prompts that it has never seen, and run on to the limit.
"""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autodeploy.configs.schema import Config
from autodeploy.core.generation_config import GenerationConfig
from autodeploy.errors import CheckpointError
from autodeploy.model.files import ModelFiles, locate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class AdapterText:
    chat_template: str | None  # It is None where the model's own holds.
    ends: frozenset[int]  # These end a sequence beside the model's own.


def read_text(
    location: str, config: Config, tokenizer: "PreTrainedTokenizerBase | None", vocab_size: int
) -> AdapterText:
    files = locate(location, None, with_code=False, needs_config=False)
    stored_ends = files.read_json("generation_config.json").get("eos_token_id") or []
    ends = GenerationConfig({"eos_token_id": stored_ends}, vocab_size).ends
    if tokenizer is None:
        return AdapterText(None, frozenset(ends))
    settings = files.read_json("tokenizer_config.json")
    template = _template(files) or settings.get("chat_template")
    end = settings.get("eos_token")
    if isinstance(end, dict):  # transformers 4 saved a token's flags with it.
        end = end.get("content")
    if not isinstance(template, str) or config.chat_template:
        template = None
    if isinstance(end, str) and end != tokenizer.eos_token and end in tokenizer.get_added_vocab():
        ends.add(tokenizer.get_added_vocab()[end])
        # A template reads eos_token from its tokenizer, and ours is the base's.
        template = template and f"{{% set eos_token = {json.dumps(end, ensure_ascii=False)} %}}\n{template}"
    return AdapterText(None if template == tokenizer.chat_template else template, frozenset(ends))


def _template(files: ModelFiles) -> str | None:
    path = files.folder / "chat_template.jinja"
    try:
        return path.read_text(encoding="utf-8-sig") if path.exists() else None
    except (OSError, UnicodeDecodeError) as error:
        raise CheckpointError(f"{path} cannot be read ({error}). Save it as UTF-8.") from None
