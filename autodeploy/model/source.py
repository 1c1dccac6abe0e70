"""A model as the rest of the system sees it: files, a trace, and weights on request."""

import copy
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from transformers import AutoModelForImageTextToText, PreTrainedModel

from autodeploy.configs.schema import Config
from autodeploy.custom_ops.launch.kernel import target_gpu
from autodeploy.custom_ops.take import Take, cut
from autodeploy.errors import ConfigError, UnsupportedModelError
from autodeploy.model import positions
from autodeploy.model.adapters.merged_files import MergedFiles, open_model
from autodeploy.model.checkpoint import Checkpoint, RandomWeights
from autodeploy.model.files import ModelFiles
from autodeploy.model.formats.config import read_quantization
from autodeploy.model.formats.quantized_model import QuantizedModel, quantized_model
from autodeploy.model.ledger import Ledger, account
from autodeploy.model.model_config import read_config
from autodeploy.model.overrides import sets_the_layer_count
from autodeploy.model.readout.classifier import classifier_readout, head_weights
from autodeploy.model.readout.readout import Readout
from autodeploy.model.readout.sentence_pipeline import classifier_pipeline, sentence_readout
from autodeploy.model.reference import Reference
from autodeploy.model.skeleton import build_skeleton
from autodeploy.model.stored_facts import stored_dtype, tied_but_different, untie
from autodeploy.model.task import Task, is_image_text, read_task
from autodeploy.model.tokenizer import TokenizerSpec, load_tokenizer, tokenizer_spec
from autodeploy.model.tracing.trace import Trace, trace
from autodeploy.model.vision.needs import NoImagesError
from autodeploy.model.vision.vision import Vision

log = logging.getLogger("autodeploy")

_UNSTATED_CONTEXT = 8192


class Source:
    """Opening one reads the config and traces the model. No weight is downloaded until `weights` is called."""

    def __init__(
        self, name: str, config: Config, device: torch.device, for_gpu: bool = False, with_images: bool = False
    ) -> None:
        self._config, self.device = config, device
        for_gpu = for_gpu or device.type == "cuda"
        self.files = open_model(name, config, for_gpu)
        self._ledger: Ledger | None = None
        self._has_weights = config.load_format != "dummy"
        self._quantization = read_quantization(self.files, config.model_kwargs)
        self.model_config = read_config(self.files, config.model_kwargs, config.trust_remote_code)
        self.config_as_read = self.model_config.to_dict()  # Building and tracing the model may change the object.
        self.task = read_task(self.files, self.model_config)
        self.stored_dtype = stored_dtype(self.model_config, self.files, self._has_weights)
        self.dtype = _choose_dtype(config.dtype, self.stored_dtype, for_gpu)
        self.skeleton = build_skeleton(self.model_config, self.task, self.dtype, config.trust_remote_code)
        if self._has_weights:
            untie(self.skeleton, tied_but_different(self.skeleton, self.files.local_weights()))
        switch = positions.longrope_switch(self.skeleton)
        long = bool(switch and config.max_seq_len and config.max_seq_len > switch)
        positions.freeze_rope(self.skeleton, long)
        self.vision: Vision | None = None
        self.no_images = "it reads only text"  # Without `vision`, this says why.
        self.is_image_text = self.task is Task.GENERATE and is_image_text(self.model_config)
        self.trace = self._trace(long, with_images and self.is_image_text)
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

    def _trace(self, long_rope: bool, with_images: bool) -> Trace:
        """A model whose images cannot be served still serves text."""
        if with_images and not self._config.multimodal_config.max_images:
            self.no_images = "multimodal_config.max_images is 0"
        elif with_images:
            try:
                vision = Vision(self.files, self.skeleton, lambda: self.tokenizer_spec, self._config)
                traced = trace(self.skeleton, self.task, long_rope, vision.marks)
            except NoImagesError as error:
                self.no_images = str(error)
            except UnsupportedModelError as error:
                log.debug("Tracing with image inputs failed: %s", error)
                self.no_images = "its decoder cannot be traced with inputs for pictures"
            else:
                self.vision = vision
                return traced
        return trace(self.skeleton, self.task, long_rope)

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

    def graph(self, device: torch.device, with_marks: bool = False) -> Graph:
        """The traced graph, in which a quantised weight is the constant dequantize(its packed form)."""
        graph = self.trace.graph(device, with_marks)
        self.quantized.apply_to(graph)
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
        if self._has_weights:
            store = self._open_checkpoint()
            store.require(names)
            self._ledger = self._ledger or self._account(store)
            self._ledger.raise_if_refused(self.files.name)
        else:
            store = RandomWeights(self.skeleton, self.device, self.quantized.packed)
        built = self.built_tensors()

        def read(name: str, part: Take | None = None) -> Tensor:
            stored = store.read(name, part)
            return cut(built[name].detach(), part).to(self.device) if stored is None else stored

        return read

    def built_tensors(self) -> dict[str, Tensor]:
        """What the model makes for itself, which is read where no file has the tensor."""
        return {
            **self.trace.constants,
            **dict(self.skeleton.named_buffers(remove_duplicate=False)),
            **dict(self.skeleton.named_parameters()),
        }

    def with_files(self, files: ModelFiles, device: torch.device, has_weights: bool = False) -> "Source":
        """The same model, with its weights read from other files or onto another device."""
        other = copy.copy(self)
        other.files = files
        other.device = device
        other._has_weights = has_weights or self._has_weights
        other._ledger = None
        return other

    def weights_change_the_graph(self) -> bool:
        """Whether the weights, once downloaded, untie what the config ties. A Source opened then knows that."""
        is_tied = len(list(self.skeleton.parameters())) < len(
            list(self.skeleton.named_parameters(remove_duplicate=False))
        )
        if not is_tied or not self._has_weights or self.files.local_weights():
            return False
        return bool(tied_but_different(self.skeleton, self.files.weights()))

    def ledger(self) -> Ledger | None:
        """What becomes of each tensor in the files. Random weights have none."""
        if self._has_weights and not self._ledger:
            self._ledger = self._account(self._open_checkpoint())
        return self._ledger

    def _open_checkpoint(self) -> Checkpoint:
        return Checkpoint(self.skeleton, self.files.weights(), self.device, self._quantization, self.quantized.packed)

    def _account(self, checkpoint: Checkpoint) -> Ledger:
        read = set(self.trace.weights)
        if self.task is Task.CLASSIFY:
            read |= head_weights(self.skeleton)
        cut = sets_the_layer_count(self.model_config, self._config.model_kwargs)
        return account(self.skeleton, checkpoint, read, self.trace.evaluated, cut)

    @property
    def has_reference_for_images(self) -> bool:
        """Quantised layers and adapters are known by their names in the traced class, which may have no tower."""
        if self.vision is None:
            return False
        is_plain = not (self._quantization or self._config.quantization or isinstance(self.files, MergedFiles))
        return type(self.skeleton) is type(self.vision.door.model) or is_plain

    def reference(self, dtype: torch.dtype, with_tower: bool = False) -> Any:
        """The plain transformers model with eager attention. It loads a checkpoint in its own way."""
        if self._has_weights and isinstance(self.files, MergedFiles):
            return self.files.unmerged(dtype, self._config.model_kwargs).to(self.device)
        config = read_config(self.files, self._config.model_kwargs, self._config.trust_remote_code)
        options = {"dtype": dtype, "trust_remote_code": self._config.trust_remote_code}
        reference = Reference(self.skeleton, self.task.auto_class(config), config, options)
        vision = self.vision if with_tower else None
        if vision:
            reference = Reference(vision.door.model, AutoModelForImageTextToText, config, options)
        model: PreTrainedModel
        if not self._has_weights:
            read = self.weights([])
            model = reference.from_weights(vision.beside_the_tower(read, self.device) if vision else read, self.device)
        elif self._quantization:
            model = reference.from_quantized(self.files)
        else:
            model = reference.from_files(self.files, self._open_checkpoint().key_map.unwrap)
        return model.to(self.device)

    def readout(self) -> Readout:
        """What follows the graph of an embedding model or a classifier."""
        if self.task is Task.CLASSIFY:
            return classifier_pipeline(classifier_readout(self.skeleton, self.weights), self.files)
        return sentence_readout(self.files, self.device)

    @property
    def vocab_size(self) -> int:
        """How many token ids the model can read."""
        try:
            table = self.skeleton.get_input_embeddings()
        except NotImplementedError:  # A user's model need not say which one it is.
            return self.model_config.get_text_config().vocab_size
        return len(table.weight)

    @cached_property
    def tokenizer_spec(self) -> TokenizerSpec | None:
        """What `load_tokenizer` needs, in this process or another. It is None if there is to be no tokenizer."""
        return tokenizer_spec(self.files.with_the_tokenizer(), self._config)

    def tokenizer(self) -> Any:
        spec = self.tokenizer_spec
        return load_tokenizer(spec) if spec else None


def _choose_dtype(setting: str, stored: torch.dtype, for_gpu: bool) -> torch.dtype:
    if setting == "float16" and stored == torch.bfloat16:
        log.warning(
            "This model is made for bfloat16, and its activations may overflow float16. Prefer dtype: bfloat16."
        )
    if setting != "auto":
        return getattr(torch, setting)
    return stored if for_gpu else torch.float32
