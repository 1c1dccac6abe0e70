"""A model as the rest of the system sees it: files, a trace, and weights on request."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from autodeploy.configs.schema import Config
from autodeploy.custom_ops.launch.kernel import target_gpu
from autodeploy.custom_ops.take import Take, cut
from autodeploy.errors import ConfigError, UnsupportedModelError
from autodeploy.model import positions
from autodeploy.model.checkpoint import Checkpoint, RandomWeights
from autodeploy.model.files import locate
from autodeploy.model.formats.config import read_quantization
from autodeploy.model.formats.packed_weights import read_packed
from autodeploy.model.formats.quantized_model import QuantizedModel, quantized_model
from autodeploy.model.formats.reference import expanded_model
from autodeploy.model.model_config import read_config
from autodeploy.model.readout.classifier import classifier_readout
from autodeploy.model.readout.readout import Readout
from autodeploy.model.readout.sentence_pipeline import sentence_readout, with_saved_settings
from autodeploy.model.skeleton import build_skeleton
from autodeploy.model.task import Task, read_task
from autodeploy.model.tokenizer import TokenizerSpec, load_tokenizer, tokenizer_spec
from autodeploy.model.tracing.trace import trace

log = logging.getLogger("autodeploy")

_UNSTATED_CONTEXT = 8192


class Source:
    """Opening one reads the config and traces the model. No weight is downloaded until `weights` is called."""

    def __init__(self, name: str, config: Config, device: torch.device, for_gpu: bool = False) -> None:
        self._config, self.device = config, device
        self.files = locate(name, config.revision, with_code=config.trust_remote_code)
        self._noted_unused = False
        if (self.files.folder / "adapter_config.json").exists():
            log.warning("The PEFT adapter in %s is not applied. To use it, merge it into the weights first.", name)
        self._quantization = read_quantization(self.files, config.model_kwargs)
        self.model_config = read_config(self.files, config.model_kwargs, config.trust_remote_code)
        self.task = read_task(self.files, self.model_config)
        self.stored_dtype = _stored_dtype(self.model_config)
        for_gpu = for_gpu or device.type == "cuda"
        self.dtype = _choose_dtype(config.dtype, self.stored_dtype, for_gpu)
        self.skeleton = build_skeleton(self.model_config, self.task, self.dtype, config.trust_remote_code)
        switch = positions.longrope_switch(self.skeleton)
        long = bool(switch and config.max_seq_len and config.max_seq_len > switch)
        positions.freeze_rope(self.skeleton, long)
        self.trace = trace(self.skeleton, self.task, long)
        if not self.trace.has_memory:
            raise UnsupportedModelError(
                f"{name} has neither attention nor a recurrent layer. Run it with transformers."
            )
        self.quantized = self._quantized_model()
        self.fp8_weights = self.quantized.fp8_weights
        self.context_length = self._context_length()
        if switch and long:
            log.warning("max_seq_len is over %d, so longrope's long factors apply to short sequences too.", switch)
        elif switch and not config.max_seq_len and switch < self.context_length:
            log.warning(
                "max_seq_len is %d, where longrope's short factors end. Set it higher for its long ones.", switch
            )
            self.context_length = switch

    def _quantized_model(self) -> QuantizedModel:
        if not self._quantization and not self._config.quantization:
            return QuantizedModel()
        return quantized_model(
            self.skeleton,
            self.trace.graph(self.device),
            generates=self.task is Task.GENERATE,
            files=self.files,
            quantization=self._quantization,
            config=self._config,
            dtype=self.dtype,
            gpu=target_gpu(self.device),
        )

    def graph(self, device: torch.device) -> Graph:
        """The traced graph, in which a quantised weight is the constant dequantize(its packed form)."""
        graph = self.trace.graph(device)
        read_packed(graph, self.quantized.packed)
        return graph

    def _context_length(self) -> int:
        wanted = self._config.max_seq_len
        limits = positions.context_length(self.skeleton), self.trace.limit
        limit = min(filter(None, limits), default=wanted)
        if limit is None:
            limit = _UNSTATED_CONTEXT
            log.warning("max_seq_len is %d, since the model's config gives no context length.", limit)
        why = "the model's context length" if limit == limits[0] else "the most that the model's code and tables allow"
        if wanted and wanted > limit:
            raise ConfigError(f"max_seq_len is {wanted}, but {limit} is {why}. Set it to {limit} or less.")
        return limit

    def weights(self, names: list[str]) -> Callable[..., Tensor]:
        """A function that reads any of the graph's tensors in `names`, or a part of one, onto the device."""
        store: Checkpoint | RandomWeights
        if self._config.load_format == "dummy":
            store = RandomWeights(self.skeleton, self.device, self.quantized.packed)
        else:
            paths = self.files.weights()
            store = Checkpoint(self.skeleton, paths, self.device, self._quantization, self.quantized.packed)
            store.require(names)
            self._note_unused(store)
        built: dict[str, Tensor] = {
            **self.trace.constants,
            **dict(self.skeleton.named_buffers(remove_duplicate=False)),
            **dict(self.skeleton.named_parameters()),
        }

        def read(name: str, part: Take | None = None) -> Tensor:
            stored = store.read(name, part)
            return cut(built[name].detach(), part).to(self.device) if stored is None else stored

        return read

    def _note_unused(self, checkpoint: Checkpoint) -> None:
        if not self._noted_unused and (unused := checkpoint.unused()):
            self._noted_unused = True
            log.warning(
                "The config has no place for %d of the checkpoint's weights, such as %s. They are not used; "
                "if that is not what you meant, check config.json and model_kwargs.",
                *(len(unused), unused[0]),
            )

    def reference(self, dtype: torch.dtype) -> Any:
        """The plain transformers model with eager attention. It loads a checkpoint in its own way.

        A quantised one would need further libraries, so that is expanded first, by code that deployments do not use.
        """
        config = read_config(self.files, self._config.model_kwargs, self._config.trust_remote_code)
        auto_class = self.task.auto_class(config)
        options = {
            "dtype": dtype,
            "attn_implementation": "eager",
            "experts_implementation": "eager",
            "trust_remote_code": self._config.trust_remote_code,
        }
        if self._config.load_format != "dummy" and self._quantization:
            return expanded_model(auto_class, config, self.files, options).to(self.device)
        if self._config.load_format != "dummy":
            return auto_class.from_pretrained(self.files.folder, config=config, **options).to(self.device)
        with self.device:
            model = auto_class.from_config(config, **options).eval().requires_grad_(False)
        read, saved = self.weights([]), model.state_dict()
        for name, tensor in (*model.named_parameters(), *(each for each in model.named_buffers() if each[0] in saved)):
            tensor.copy_(read(name))
        return model

    def readout(self) -> Readout:
        """What follows the graph of an embedding model or a classifier."""
        if self.task is Task.CLASSIFY:
            return with_saved_settings(classifier_readout(self.skeleton, self.weights), self.files)
        return sentence_readout(self.files, self.device)

    @property
    def vocab_size(self) -> int:
        """How many token ids the model can read."""
        return len(self.skeleton.get_input_embeddings().weight)

    @cached_property
    def tokenizer_spec(self) -> TokenizerSpec | None:
        """What `load_tokenizer` needs, in this process or another. It is None if there is to be no tokenizer."""
        return tokenizer_spec(self.files, self._config)

    def tokenizer(self) -> Any:
        spec = self.tokenizer_spec
        return load_tokenizer(spec) if spec else None


def _stored_dtype(model_config: Any) -> torch.dtype:
    unstated = torch.bfloat16 if getattr(model_config, "quantization_config", None) else torch.float32
    return model_config.dtype or model_config.get_text_config().dtype or unstated


def _choose_dtype(setting: str, stored: torch.dtype, for_gpu: bool) -> torch.dtype:
    if setting == "float16" and stored == torch.bfloat16:
        log.warning(
            "This model is made for bfloat16, and its activations may overflow float16. Prefer dtype: bfloat16."
        )
    if setting != "auto":
        return getattr(torch, setting)
    return stored if for_gpu else torch.float32
