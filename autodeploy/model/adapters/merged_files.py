"""The merged model, as a folder in our cache. Its config is there at once, and its weights when they are first read."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from autodeploy.configs.schema import Config
from autodeploy.core import disk_cache
from autodeploy.core.disk_cache import locked
from autodeploy.errors import CheckpointError, ConfigError
from autodeploy.model.adapters.adapter import CONFIG_FILE, Adapter, find_base
from autodeploy.model.files import ModelFiles, locate
from autodeploy.model.task import Task, built_class
from autodeploy.model.tokenizer import has_vocabulary

log = logging.getLogger("autodeploy")

# Each merged model is as large as its base. So many are kept, and any that was used in the last minutes.
_KEPT = 2
_KEPT_SECONDS = 600
_PIPELINE_FILES = ("modules.json", "*sentence_*.json", "[0-9]_*")  # These are sentence-transformers'.


@dataclass(frozen=True)
class MergedFiles(ModelFiles):
    adapter: Adapter
    dtype: torch.dtype | None  # None is the base's own.

    @property
    def _merged(self) -> Path:
        return self.folder / "weights"

    def local_weights(self) -> list[Path]:
        return sorted(self._merged.glob("*.safetensors"))

    def count_on_the_hub(self) -> dict[str, int]:
        return self.adapter.base.count_on_the_hub()

    def weights(self) -> list[Path]:
        with _writing(self.folder), locked(self.folder):  # The ranks of one model all ask.
            if not self._merged.exists():
                self._merge()
            os.utime(self._merged)
        return self.local_weights()

    def fetch(self, names: list[str], remedy: str) -> list[Path]:
        """Beside the weights, only a sentence-transformers module has files to fetch."""
        return _with_the_pipeline(self.adapter).fetch(names, remedy)

    def with_the_tokenizer(self) -> ModelFiles:
        own = self.adapter.files
        if has_vocabulary(own.folder):
            return own
        if (own.folder / "chat_template.jinja").exists() and own is not self.adapter.base:
            raise CheckpointError(
                f"{self.name} has a chat template but no tokenizer. Save its tokenizer there, "
                "or move the file away and set chat_template to it."
            )
        return self.adapter.base

    def unmerged(self, dtype: torch.dtype, overrides: dict[str, Any]) -> Any:
        """The reference for `check`, which so shares no fault of the merge."""
        from autodeploy.model.adapters import merge

        return merge.unmerged(self.adapter, dtype, overrides)

    def _merge(self) -> None:
        from autodeploy.model.adapters import merge

        log.info("Merging %s into %s. The result is kept in %s.", self.name, self.adapter.base.name, self._merged)
        _forget_old(self.folder.parent)
        draft = self.folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            merge.save_merged(self.adapter, self.dtype, draft)
            draft.rename(self._merged)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def open_model(name: str, config: Config, for_gpu: bool) -> ModelFiles:
    """The files of a whole model, or of an adapter merged into its base."""
    files = locate(name, config.revision, config.trust_remote_code, needs_config=False)
    if not (files.folder / CONFIG_FILE).exists():
        if config.base_model:
            raise ConfigError(f"base_model is for a PEFT adapter, and {name} has no {CONFIG_FILE}. Remove it.")
        files.require_config()
        return files
    from autodeploy.model.adapters import merge  # Importing peft takes a second.

    adapter = Adapter(files, find_base(files, config), config.trust_remote_code)
    merge.check_options(adapter)
    dtype = None if for_gpu else torch.float32
    if config.dtype != "auto":
        dtype = getattr(torch, config.dtype)
    facts = [_identity(files), _identity(adapter.base), str(dtype), version("peft"), version("transformers")]
    facts += [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    folder = disk_cache.folder() / "merged" / hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
    with _writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The adapter may be private.
        with locked(folder):
            if not (folder / "config.json").exists():
                _lay_out(adapter, folder)
    return MergedFiles(name, folder, None, adapter, dtype)


def _identity(files: ModelFiles) -> Any:
    """It changes whenever the files do, as when a trainer saves to the same folder again."""
    if files.commit:
        return str(files.folder)
    folder = files.folder.resolve()
    statuses = {file.name: file.stat() for file in sorted(folder.iterdir()) if file.is_file()}
    return [str(folder), {name: (each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in statuses.items()}]


def _lay_out(adapter: Adapter, folder: Path) -> None:
    """Links to the small files, the adapter's in place of the base's, and last the config."""
    linked = [file for files in (adapter.base, adapter.files) for file in files.folder.glob("generation_config.json")]
    linked += adapter.base.folder.glob("*.py")
    pipeline = _with_the_pipeline(adapter)
    if adapter.task is not Task.CLASSIFY or pipeline is adapter.files:
        linked += [file for pattern in _PIPELINE_FILES for file in pipeline.folder.glob(pattern)]
    for file in linked:
        (folder / file.name).unlink(missing_ok=True)
        (folder / file.name).symlink_to(file.absolute())
    draft = folder / "config.draft"
    draft.write_text(json.dumps(_merged_config(adapter), indent=2))
    draft.rename(folder / "config.json")


def _with_the_pipeline(adapter: Adapter) -> ModelFiles:
    return adapter.files if (adapter.files.folder / "modules.json").exists() else adapter.base


def _merged_config(adapter: Adapter) -> dict[str, Any]:
    config = adapter.base.read_json("config.json")
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for part in config, text:
        # Rounding to a few bits again would lose much of what the adapter changes.
        if part.pop("quantization_config", None):
            log.warning("%s is quantised, and is expanded so that its adapter can be merged.", adapter.base.name)
        if adapter.unties:
            part["tie_word_embeddings"] = False
    config.pop("transformers_weights", None)
    config["architectures"] = [built_class(adapter.auto_class, adapter.base_config())]
    if adapter.vocab_size:
        text["vocab_size"] = adapter.vocab_size
    if adapter.num_labels and adapter.num_labels != adapter.base_config().num_labels:
        config["id2label"] = {label: f"LABEL_{label}" for label in range(adapter.num_labels)}
        config.pop("label2id", None)
        config.pop("num_labels", None)
    return config


def _forget_old(cache: Path) -> None:
    """Only their weights go. A running engine has no more need of those, but may still read the other files."""
    with suppress(FileNotFoundError):  # Another process is doing the same.
        by_age = sorted(cache.glob("*/weights"), key=lambda weights: -weights.stat().st_mtime)
        for weights in by_age[_KEPT - 1 :]:
            if time.time() - weights.stat().st_mtime > _KEPT_SECONDS:
                with locked(weights.parent):
                    # It is renamed first, so that it is never seen with only some of its files.
                    shutil.rmtree(weights.parent / "draft", ignore_errors=True)
                    shutil.rmtree(weights.rename(weights.parent / "draft"))


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"The merged model cannot be written to {folder} ({error}). Free some space, or set AUTODEPLOY_CACHE."
        ) from error
