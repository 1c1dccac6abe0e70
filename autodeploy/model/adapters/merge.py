"""Apply an adapter with PEFT itself, so that every method that it can merge means what it did in training."""

import dataclasses
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from autodeploy.errors import AutoDeployError, CheckpointError, UnsupportedModelError
from autodeploy.model.adapters.adapter import CONFIG_FILE, Adapter
from autodeploy.model.formats.config import read_quantization
from autodeploy.model.formats.reference import expanded_model

LEFT_OVER_FILE = "left-over.safetensors"

# With these, the adapted model is not its base with other weights.
_UNMERGEABLE_OPTIONS = ("alora_invocation_tokens", "layer_replication", "arrow_config", "num_virtual_tokens")


def check_options(adapter: Adapter) -> None:
    """PEFT would drop an option that it does not know, with a warning."""
    name = adapter.files.name
    method = adapter.settings.get("peft_type")
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(method) if isinstance(method, str) else None
    known = {field.name for field in dataclasses.fields(config_class)} if config_class else set()
    if unknown := [key for key, value in adapter.settings.items() if value and key not in known]:
        what = unknown[0] if config_class else f"peft_type {method}"
        raise UnsupportedModelError(f"The adapter {name} has {what}, which peft {peft.__version__} does not know.")
    if options := [key for key in _UNMERGEABLE_OPTIONS if adapter.settings.get(key)]:
        raise UnsupportedModelError(f"The adapter {name} has {options[0]}, so it cannot be merged. Run it with PEFT.")


def unmerged(adapter: Adapter, dtype: torch.dtype, overrides: dict[str, Any]) -> Any:
    """The transformers model with the adapter's layers in it, as it was trained."""
    with _explained(adapter):
        return _with_adapter(adapter, _base_model(adapter, dtype, overrides)[0]).get_base_model()


def save_merged(adapter: Adapter, dtype: torch.dtype | None, folder: Path) -> None:
    """Without a dtype, that of the base's files is kept."""
    with _explained(adapter), torch.no_grad():
        base, left_over = _base_model(adapter, dtype, {})
        wrapped = _with_adapter(adapter, base)
        _untie_adapted_weights(wrapped)
        model = wrapped.merge_and_unload()
    if adapter.unties:
        for config in model.config, model.config.get_text_config():
            config.tie_word_embeddings = False
    model.save_pretrained(folder, state_dict=_known_weights(adapter, model))
    if left_over:
        save_file(left_over, folder / LEFT_OVER_FILE)  # The ledger judges these, as it would in the base.


def _base_model(
    adapter: Adapter, dtype: torch.dtype | None, overrides: dict[str, Any]
) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """The base, with NaN for what its files lack, and the tensors in them that it has no place for."""
    config = adapter.base_config(overrides)
    if adapter.num_labels:
        config.num_labels = adapter.num_labels
    options: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
    options |= {"trust_remote_code": adapter.trust_remote_code}
    paths = adapter.base.weights()
    left_over: dict[str, Tensor] = {}
    if read_quantization(adapter.base, {}):
        model = expanded_model(adapter.auto_class, config, adapter.base, {**options, "dtype": dtype or torch.bfloat16})
    else:
        with _without_an_adapter(adapter.base.folder) as folder:
            model, report = adapter.auto_class.from_pretrained(
                folder,
                config=config,
                dtype=dtype or "auto",
                ignore_mismatched_sizes=bool(adapter.num_labels),
                output_loading_info=True,
                **options,
            )
        weights = dict(model.named_parameters())
        for name in weights.keys() & {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}:
            weights[name].data.fill_(math.nan)
        for path in paths:
            with safe_open(path, framework="pt") as file:
                left_over |= {key: file.get_tensor(key) for key in set(file.keys()) & set(report["unexpected_keys"])}
    if adapter.vocab_size and adapter.vocab_size != (size := len(model.get_input_embeddings().weight)):
        model.resize_token_embeddings(adapter.vocab_size, mean_resizing=False)
        for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            table.weight.data[size:] = math.nan
    return model, left_over


@contextmanager
def _without_an_adapter(folder: Path) -> Iterator[Path]:
    """transformers would load an adapter that lies beside the weights by itself."""
    with TemporaryDirectory() as view:
        for file in folder.absolute().iterdir():
            if file.name != CONFIG_FILE:
                Path(view, file.name).symlink_to(file)
        yield Path(view)


def _with_adapter(adapter: Adapter, base: PreTrainedModel) -> Any:
    folder = str(adapter.files.folder)
    model = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
    report = model.load_adapter(folder, "default", torch_device="cpu")  # Only this call tells what did not fit.
    # PEFT saves the trained tokens of a tied head too, though it reads those of the embeddings for both.
    copies = [name for name, module in model.named_modules() if getattr(module, "tied_adapter", None)]
    unexpected = [key for key in report.unexpected_keys if key.rpartition(".")[0] not in copies]
    remedy = f"Check that it was trained on {adapter.base.name}, and that its config belongs to it."
    if unexpected:
        raise CheckpointError(f"The adapter {adapter.files.name} has {unexpected[0]}, which has no place. {remedy}")
    if report.missing_keys:
        raise CheckpointError(f"The adapter {adapter.files.name} lacks {report.missing_keys[0]}. {remedy}")
    return model.eval().requires_grad_(False)


def _untie_adapted_weights(model: torch.nn.Module) -> None:
    """Merging into a matrix that the embeddings and the head share would change both."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            layer = module.get_base_layer()
            for name, weight in list(layer.named_parameters(recurse=False)):
                if uses[weight] > 1:
                    setattr(layer, name, torch.nn.Parameter(weight.clone(), requires_grad=False))


def _known_weights(adapter: Adapter, model: PreTrainedModel) -> dict[str, Tensor]:
    """A weight that neither file has is left out, and loading names it if it is needed."""
    weights = {}
    seen = set()
    for name, weight in model.state_dict().items():
        unknown = weight.isnan()
        if not unknown.any():
            # Where the config no longer ties two weights, each must be stored.
            weights[name] = weight.clone() if adapter.unties and weight.data_ptr() in seen else weight
            seen.add(weight.data_ptr())
        elif not unknown.all():
            raise CheckpointError(
                f"With the adapter {adapter.files.name}, {name} has values that are missing or NaN. "
                "If it adds tokens, save it with save_embedding_layers=True."
            )
    return weights


@contextmanager
def _explained(adapter: Adapter) -> Iterator[None]:
    """PEFT warns of what is checked here or mended, and raises whatever each method happens to."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except AutoDeployError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise UnsupportedModelError(
            f"PEFT cannot merge {adapter.files.name} into {adapter.base.name} ({type(error).__name__}: {cause})."
        ) from error
