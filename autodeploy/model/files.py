"""Find a model's files in a folder or on the Hugging Face hub. Weights are fetched last, and only on request."""

import json
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub import errors as hub
from huggingface_hub.utils import disable_progress_bars

from autodeploy.errors import CheckpointError

log = logging.getLogger("autodeploy")

_NetworkError: Any = hub.HTTPError  # of whichever HTTP library this version of the hub's client uses
_PATIENCE_SECONDS = 10
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "bpe.codes"]
# Those whose absence would change results unnoticed. A copy that transformers cached may lack the others.
_DECISIVE_FILES = [
    *("config.json", "*/config.json", "adapter_config.json", "generation_config.json", "*.jinja"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "modules.json", "sentence_*_config.json"),
    "config_sentence_transformers.json",
]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*"]
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ONLY_SAFETENSORS = (
    "Only safetensors are read: convert other formats with transformers' save_pretrained, "
    "or set load_format: dummy for random weights."
)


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

    def require_config(self) -> None:
        if not (self.folder / "config.json").is_file():
            raise CheckpointError(f"{self.name} has no config.json. Give a model in the transformers format.")

    def with_the_tokenizer(self) -> "ModelFiles":
        """The files that the model's tokenizer is among."""
        return self

    def weights(self) -> list[Path]:
        """The files that transformers would read."""
        name = self.read_json("config.json").get("transformers_weights")
        if name and not str(name).endswith((".safetensors", ".safetensors.index.json")):
            raise CheckpointError(f"The config of {self.name} names {name} as its weights. {_ONLY_SAFETENSORS}")
        if name and name.endswith(".json"):
            return self._fetch_shards(name)
        if not name and (self.folder / _INDEX).exists() and not self._has_single_file():
            return self._fetch_shards(_INDEX)
        return self.fetch([name or _SINGLE_FILE], _ONLY_SAFETENSORS)

    def local_weights(self) -> list[Path]:
        """The same if they are all here already, and otherwise none."""
        try:
            return replace(self, commit=None).weights()
        except CheckpointError:
            return []

    def count_on_the_hub(self) -> dict[str, int]:
        """How many values the weights have of each dtype, if the hub tells without a download."""
        if not self.commit:
            return {}
        try:
            counts = HfApi().get_safetensors_metadata(self.name, revision=self.commit).parameter_count
        except (OSError, _NetworkError, hub.NotASafetensorsRepoError, hub.SafetensorsParsingError):
            return {}
        return {str(dtype): count for dtype, count in counts.items()}

    def _has_single_file(self) -> bool:
        """It wins over shards, which an earlier upload may have left behind."""
        if (self.folder / _SINGLE_FILE).exists():
            return True
        if not self.commit or any(self.folder.glob("*.safetensors")):  # the hub was asked when those were fetched
            return False
        with _explaining(self.name, self.commit):
            return _SINGLE_FILE in HfApi().list_repo_files(self.name, revision=self.commit)

    def _fetch_shards(self, index: str) -> list[Path]:
        shards = self.read_json(index).get("weight_map")
        if not shards or not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise CheckpointError(f"{self.folder / index} lists no shards. Download the model again.")
        return self.fetch(sorted(set(shards.values())), f"{index} lists it. Download the model again.")

    def fetch(self, names: list[str], remedy: str) -> list[Path]:
        """The files, downloaded if need be. `remedy` is the advice for one that does not exist."""
        if self.commit and not all((self.folder / name).exists() for name in names):
            _download(self.name, self.commit, names)
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise CheckpointError(f"{self.name} has no {missing[0]}. {remedy}")
        return [self.folder / name for name in names]


def locate(model: str, revision: str | None, with_code: bool, needs_config: bool = True) -> ModelFiles:
    """Everything but the weights of a local folder or a hub id. One that only lends its tokenizer needs no config."""
    path = Path(model).expanduser()
    if path.is_dir():
        if revision:
            raise CheckpointError(f"{model} is a local folder, which has no revision {revision!r}. Unset `revision`.")
        files = ModelFiles(model, path, None)
    elif path.exists() or model.startswith((".", "/", "~")):
        raise CheckpointError(f"{model} is not a folder. Give the folder that it was saved in, or a hub id.")
    else:
        with disable_progress_bars():  # or a bar would flash at every start
            folder = _snapshot(model, revision, code=["*.py"] * with_code)
        files = ModelFiles(model, folder, folder.name)
    if needs_config:
        files.require_config()
    return files


def _snapshot(model: str, revision: str | None, code: list[str]) -> Path:
    """The hub's client waits for ever on a silent network, and gives up at a proxy, so a cached model asks first."""
    patterns = _SMALL_FILES + code
    try:
        cached = _download(model, revision, _DECISIVE_FILES + code, offline=True)
    except CheckpointError:
        return _download(model, revision, patterns)
    try:
        HfApi().model_info(model, revision=revision, timeout=_PATIENCE_SECONDS)
    except hub.RevisionNotFoundError:
        pass
    except (OSError, _NetworkError) as error:
        if not isinstance(error, hub.OfflineModeIsEnabled):
            log.warning("The hub cannot be asked about %s (%s), so the cached copy is used.", model, _cause(error))
        return cached
    return _download(model, revision, patterns)


def _download(model: str, revision: str | None, patterns: list[str], offline: bool = False) -> Path:
    options = {"allow_patterns": patterns, "ignore_patterns": _OTHER_FORMATS, "local_files_only": offline}
    with _explaining(model, revision):
        return Path(_interruptibly(partial(snapshot_download, model, revision=revision, **options)))


@contextmanager
def _explaining(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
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
