"""Each method's way from the settings to compiled programs, and from those to a Drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from autodeploy.configs.schema import Config, SpeculativeConfig
from autodeploy.core.cache_spec import StateSpec
from autodeploy.core.providers import Limits
from autodeploy.errors import ConfigError
from autodeploy.model.files import ModelFiles, locate
from autodeploy.model.source import Source
from autodeploy.model.task import Task
from autodeploy.speculation.block import BlockDrafter
from autodeploy.speculation.chained import ChainedDrafter
from autodeploy.speculation.dflash import DFlash
from autodeploy.speculation.dflash2 import DFlash2
from autodeploy.speculation.draft_model import ModelDrafter
from autodeploy.speculation.drafter import Drafter
from autodeploy.speculation.eagle3 import Eagle3
from autodeploy.speculation.head_config import HeadConfig, read_head_config, read_method
from autodeploy.speculation.head_weights import HeadWeights
from autodeploy.speculation.heads import Head
from autodeploy.speculation.mtp import Mtp
from autodeploy.speculation.parts import LoadedPart, blank_program, compile_part
from autodeploy.speculation.suffix import SuffixDrafter
from autodeploy.speculation.vocabulary import DraftVocabulary
from autodeploy.transforms.program import Program

Read = Callable[..., Tensor]

_VOCABULARY_PADDING = 1024  # Models with one tokenizer round its size up by less than this.


class Method(ABC):
    usual_drafts = 3
    most_drafts: int | None = None

    def __init__(self) -> None:
        self.taps: list[int] = []
        self.programs: dict[str, Program] = {}  # The one named "step" has every cache that the others use.
        self.borrowed: dict[str, str] = {}  # It gives the target's name for each weight that the drafter shares.

    def reader(self, target_weights: Mapping[str, Tensor]) -> Read:
        """A function that reads the programs' weights. `target_weights` are those that the target holds as stored."""
        raise NotImplementedError

    @abstractmethod
    def drafter(self, parts: dict[str, LoadedPart], read: Read | None, limits: Limits, target: Program) -> Drafter: ...


class _Suffix(Method):
    usual_drafts = 7  # They cost nothing to make, and a copied passage is accepted whole.

    def drafter(self, parts: dict[str, LoadedPart], read: Read | None, limits: Limits, target: Program) -> Drafter:
        return SuffixDrafter(limits, target.max_seq_len)


class _DraftModel(Method):
    usual_drafts = 4

    def __init__(self, name: str, source: Source, target: Program, config: Config) -> None:
        super().__init__()
        own: dict[str, object] = {
            "dtype": str(target.dtype).removeprefix("torch."),
            "max_seq_len": None,
            "model_kwargs": {},
        }
        own |= {"revision": None, "quantization": None, "tokenizer": None, "chat_template": None}
        self._source = Source(name, config.model_copy(update=own), target.device, for_gpu=target.gpu is not None)
        _check_draft_model(self._source, source, target)
        program = blank_program(target, self._source.graph(target.device))
        program.fp8_weights = self._source.fp8_weights
        self.programs["step"] = compile_part(program, config, has_head=True)

    def reader(self, target_weights: Mapping[str, Tensor]) -> Read:
        return self._source.weights(
            [str(node.target) for node in self.programs["step"].graph.find_nodes(op="get_attr")]
        )

    def drafter(self, parts: dict[str, LoadedPart], read: Read | None, limits: Limits, target: Program) -> Drafter:
        return ModelDrafter(parts["step"], target.vocab_size)


class _HeadMethod(Method):
    def __init__(
        self, head: Head, stated: HeadConfig | None, files: ModelFiles, source: Source, target: Program, config: Config
    ) -> None:
        super().__init__()
        self._head = head
        self._stated = stated
        self._weights = HeadWeights(head, files, source, config)
        self.taps = head.taps
        self.borrowed = self._weights.borrowed
        if stated and stated.most_drafts:
            self.usual_drafts = self.most_drafts = stated.most_drafts
        for name, part in head.parts().items():
            graph, constants = head.graph(part, target.device)
            self._weights.add_constants(graph, name, constants)
            self.programs[name] = compile_part(blank_program(target, graph), config, only_writes=part.only_writes)

    def reader(self, target_weights: Mapping[str, Tensor]) -> Read:
        return self._weights.reader(target_weights)

    def drafter(self, parts: dict[str, LoadedPart], read: Read | None, limits: Limits, target: Program) -> Drafter:
        offsets = read("d2t") if read and hasattr(self._head.model, "d2t") else None
        like = torch.empty(0, dtype=target.dtype, device=limits.device)
        vocabulary = DraftVocabulary(offsets, target.vocab_size, limits.max_batch_size, like)
        if self._stated and self._stated.most_drafts:
            return BlockDrafter(parts, vocabulary, self._stated)
        return ChainedDrafter(parts, vocabulary, limits)


def open_method(settings: SpeculativeConfig, source: Source, target: Program, config: Config) -> Method:
    """Trace and compile the drafter. One that does not fit the target is refused before any weight is read."""
    method: Method
    if settings.method == "suffix":
        return _Suffix()
    if settings.method == "mtp":
        mtp = Mtp(source.model_config, source.files.name, target.dtype, config.trust_remote_code)
        method = _HeadMethod(mtp, None, source.files, source, target, config)
    else:
        assert settings.model
        method = _open_checkpoint(settings.model, settings.method, source, target, config)
    if any(isinstance(spec, StateSpec) for spec in method.programs["step"].caches.values()):
        raise ConfigError("The drafter has recurrent layers, which only the target may have. Choose another drafter.")
    return method


def _open_checkpoint(name: str, wanted: str | None, source: Source, target: Program, config: Config) -> Method:
    files = locate(name, None, with_code=False)
    stored = files.read_json("config.json")
    method = read_method(stored, name)
    # A DSpark checkpoint with no Markov head is plain DFlash, and is published under both names.
    if wanted not in (None, method) and {wanted, method} != {"dflash", "dspark"}:
        raise ConfigError(f"speculative_config.method is {wanted}, but {name} is for {method}. Leave the method out.")
    if method == "draft_model":
        return _DraftModel(name, source, target, config)
    text = source.model_config.get_text_config(decoder=True)
    stated = read_head_config(stored, name, text.num_hidden_layers)
    _check_head(stated, name, text.hidden_size, text.num_hidden_layers, target.vocab_size)
    block_head = DFlash2 if stated.is_dflash2 else DFlash
    head = Eagle3(stated, target.dtype) if method == "eagle3" else block_head(stated, target.dtype)
    return _HeadMethod(head, stated, files, source, target, config)


def _check_head(head: HeadConfig, name: str, width: int, layers: int, vocab_size: int) -> None:
    cause = None
    if head.target_width != width:
        cause = f"hidden states of width {head.target_width}, and the model's are {width}"
    elif head.layers.vocab_size != vocab_size:
        cause = f"a vocabulary of {head.layers.vocab_size} tokens, and the model has {vocab_size}"
    elif not all(0 <= tap < layers for tap in head.taps):
        cause = f"the inputs of layers {head.taps}, and the model has layers 0 to {layers - 1}"
    if cause:
        raise ConfigError(f"The drafter {name} was trained on {cause}. Choose one that was trained for this model.")


def _check_draft_model(drafter: Source, source: Source, target: Program) -> None:
    name = drafter.files.name
    if drafter.task is not Task.GENERATE:
        raise ConfigError(f"The drafter {name} does not generate text. Choose a language model.")
    if drafter.context_length < target.max_seq_len:
        raise ConfigError(
            f"The drafter {name} has a context of {drafter.context_length} tokens, and the model {target.max_seq_len}. "
            f"Set max_seq_len to {drafter.context_length} or less."
        )
    ours = source.tokenizer()
    theirs = drafter.tokenizer()
    if ours is not None and theirs is not None:
        # One of a family's models often has a few special tokens more, which only makes those hard to guess.
        known = ours.get_vocab()
        differing = sum(known.get(token) != number for token, number in theirs.get_vocab().items())
        fits = differing * 100 <= len(known)
    else:
        fits = abs(drafter.vocab_size - source.vocab_size) < _VOCABULARY_PADDING
    if not fits:
        raise ConfigError(f"The drafter {name} has another vocabulary than the model. Choose one of the same family.")
