"""Find a model's files in a folder or on the Hugging Face hub. Weights are fetched last, and only on request."""

import json
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub
from huggingface_hub import model_info, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from autodeploy.errors import CheckpointError

log = logging.getLogger("autodeploy")

_NetworkError: Any = hub.HTTPError  # of whichever HTTP library this version of the hub's client uses
_PATIENCE_SECONDS = 10
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*"]
_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as the user gave it
    folder: Path
    commit: str | None  # None for a local folder

    def read_json(self, name: str, kind: type = dict) -> Any:
        """The file's contents, which are empty if the model has no such file."""
        path = self.folder / name
        try:
            contents = json.loads(path.read_bytes()) if path.exists() else kind()
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path} cannot be read ({error}). Repair it or download it again.") from None
        if not isinstance(contents, kind):
            raise CheckpointError(f"{path} has the wrong structure. Repair it or download it again.")
        return contents

    def weights(self) -> list[Path]:
        if (self.folder / _INDEX).exists() and not (self.folder / _SINGLE_FILE).exists():
            shards = sorted(set(self.read_json(_INDEX).get("weight_map", {}).values()))
            return self.fetch(shards or ["shards"], f"{_INDEX} lists it. Download the model again.")
        return self.fetch(
            [_SINGLE_FILE],
            "Only safetensors are read: convert other formats with transformers' save_pretrained, "
            "or set load_format: dummy for random weights.",
        )

    def fetch(self, names: list[str], remedy: str) -> list[Path]:
        """The files, downloaded if need be. `remedy` is the advice for one that does not exist."""
        if self.commit and not all((self.folder / name).exists() for name in names):
            _download(self.name, self.commit, names)
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise CheckpointError(f"{self.name} has no {missing[0]}. {remedy}")
        return [self.folder / name for name in names]


def locate(model: str, revision: str | None, with_code: bool) -> ModelFiles:
    """Everything but the weights of a local folder or a hub id."""
    path = Path(model).expanduser()
    if path.is_dir():
        if revision:
            raise CheckpointError(f"{model} is a local folder, which has no revision {revision!r}. Unset `revision`.")
        files = ModelFiles(model, path, None)
    elif path.exists() or model.startswith((".", "/", "~")):
        raise CheckpointError(f"{model} is not a folder. Give the folder that holds config.json, or a hub id.")
    else:
        with disable_progress_bars():  # or a bar would flash at every start
            folder = _snapshot(model, revision, _SMALL_FILES + ["*.py"] * with_code)
        files = ModelFiles(model, folder, folder.name)
    if not (files.folder / "config.json").is_file():
        raise CheckpointError(f"{model} has no config.json. Give a model in the transformers format.")
    return files


def _snapshot(model: str, revision: str | None, patterns: list[str]) -> Path:
    """The hub's client waits for ever on a silent network, and gives up at a proxy, so a cached model asks first."""
    try:
        cached = _download(model, revision, patterns, offline=True)
    except CheckpointError:
        return _download(model, revision, patterns)
    try:
        model_info(model, revision=revision, timeout=_PATIENCE_SECONDS)
    except hub.RevisionNotFoundError:
        pass
    except (OSError, _NetworkError) as error:
        if not isinstance(error, hub.OfflineModeIsEnabled):
            log.warning("The hub cannot be asked about %s (%s), so the cached copy is used.", model, _cause(error))
        return cached
    return _download(model, revision, patterns)


def _download(model: str, revision: str | None, patterns: list[str], offline: bool = False) -> Path:
    options = {"allow_patterns": patterns, "ignore_patterns": _OTHER_FORMATS, "local_files_only": offline}
    try:
        return Path(_interruptibly(partial(snapshot_download, model, revision=revision, **options)))
    except (OSError, _NetworkError, hub.HFValidationError) as error:
        raise CheckpointError(_explain(model, revision, error)) from error


def _interruptibly(download: Callable[[], Any]) -> Any:
    """In this thread, Ctrl-C would wait for the files that are under way."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(download).result()
    finally:
        pool.shutdown(wait=False)


def _cause(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0]


def _explain(model: str, revision: str | None, error: Exception) -> str:
    if isinstance(error, hub.GatedRepoError):
        return f"{model} is gated. Accept its terms at https://huggingface.co/{model}, then run `hf auth login`."
    if isinstance(error, hub.RevisionNotFoundError):
        return f"{model} has no revision {revision!r}. Set `revision` to one of its branches, tags or commits."
    if isinstance(error, hub.RepositoryNotFoundError | hub.HFValidationError):
        return (
            f"{model} is neither a folder nor a model on the hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    cause = _cause(error)
    if isinstance(error, hub.LocalEntryNotFoundError | _NetworkError | ConnectionError):
        return (
            f"{model} is not wholly in the local cache, and the hub cannot be reached or refuses it ({cause}). "
            "Check the network, HF_TOKEN and HF_HUB_OFFLINE, or give a local folder."
        )
    return f"{model} cannot be saved to the hub's cache ({cause}). Free some space, or set HF_HOME to another folder."
