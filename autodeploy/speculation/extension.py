"""Speculation as the compiler sees it: taps on the target, more programs, more caches and more memory."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from torch.fx import Node

from autodeploy.configs.schema import Config, SpeculativeConfig
from autodeploy.core.cache_spec import StateSpec
from autodeploy.core.providers import Limits
from autodeploy.errors import ConfigError
from autodeploy.model.load import SharedReader, load, resident
from autodeploy.model.source import Source
from autodeploy.model.task import Task
from autodeploy.runtime.batch import Shape
from autodeploy.runtime.kv_memory import KvMemory
from autodeploy.runtime.network import Network
from autodeploy.runtime.precompile import precompile
from autodeploy.runtime.runner import Runner
from autodeploy.speculation.methods import open_method
from autodeploy.speculation.parts import LoadedPart
from autodeploy.speculation.policy import DraftPolicy
from autodeploy.speculation.rewind import StateRewind
from autodeploy.speculation.rounds import MOST_ROWS, RoundSizes
from autodeploy.speculation.verifier import Verifier
from autodeploy.transforms.graph import value
from autodeploy.transforms.program import ExtraMemory, Program
from autodeploy.transforms.tap_hidden_states import tap_hidden_states

log = logging.getLogger("autodeploy")

_PREFIX = "drafter."  # The drafter's caches have it among the target's.
_MOST_RECURRENT_SEQUENCES = 16  # Rewinding moves each state several times, which larger batches do not win back.
_LOGIT_BYTES = 12  # A round's logits are held in half precision twice, and in float32 twice for log-probabilities.


class Speculation:
    def __init__(self, settings: SpeculativeConfig, source: Source, program: Program, config: Config) -> None:
        """`program` is the target's, before any transform."""
        if source.task is not Task.GENERATE:
            raise ConfigError(f"{source.files.name} does not generate text. Remove speculative_config.")
        if config.kv_cache_config.layout != "paged":
            raise ConfigError("Speculation needs a paged cache. Set kv_cache_config.layout to paged.")
        self._settings = settings
        self._config = config
        self._method = open_method(settings, source, program, config)
        self.programs = list(self._method.programs.values())
        self._sizes = self._round_sizes()
        self._tables: dict[str, str] = {}  # It gives the target's name for each of the drafter's block tables.
        if self._method.taps:
            tap_hidden_states(program, _layer_names(source), self._method.taps)

    def attach(self, program: Program) -> None:
        """Put the drafter's caches into the target's pools, so that the scheduler needs to know nothing of them."""
        if _states(program):
            sequences = min(self._sizes.most_sequences, _MOST_RECURRENT_SEQUENCES)
            self._sizes = replace(self._sizes, most_sequences=sequences)
        drafter = self._method.programs.get("step")
        for table, caches in drafter.tables.items() if drafter else ():
            assert drafter
            spec = drafter.caches[caches[0]]
            alike = [name for name, own in program.tables.items() if program.caches[own[0]] == spec]
            if not alike:
                program.tables = {_PREFIX + table: [], **program.tables}  # A recurrent pool must stay last.
            self._tables[table] = alike[0] if alike else _PREFIX + table
            program.tables[self._tables[table]] += [_PREFIX + name for name in caches]
            program.caches |= {_PREFIX + name: drafter.caches[name] for name in caches}

    def memory(self, program: Program) -> ExtraMemory:
        held = {node.target for node in resident(program.graph) if node.op == "get_attr"}
        shared = {name for name, theirs in self._method.borrowed.items() if theirs in held}
        weights: dict[object, int] = {}
        for node in (node for part in self.programs for node in resident(part.graph)):
            if isinstance(value(node), Tensor) and node.target not in shared:
                weights[_identity(node)] = value(node).nbytes
        logits = (self._sizes.most_rows * _LOGIT_BYTES + self._config.max_batch_size * 5) * program.vocab_size
        history = 0 if self.programs else (self._config.max_batch_size + 1) * program.max_seq_len * 4
        saved_states = sum(spec.bytes_per_state for spec in _states(program).values()) * self._sizes.most_sequences
        return ExtraMemory(sum(weights.values()), logits + history + saved_states)

    def policy(self) -> DraftPolicy:
        return DraftPolicy(self._sizes, self._settings.adaptive)

    def runner(self, program: Program, target: Network, kv: KvMemory, shapes: list[Shape]) -> Callable[..., Runner]:
        """Load the drafter. Gives what makes the runner, from a plain runner's arguments."""
        if self._settings.synthetic_acceptance_rates:
            log.warning("synthetic_acceptance_rates is for benchmarks: the output is not the model's.")
        caches = {name: kv.tensors[table] for name, table in self._tables.items()}
        for name in program.caches:
            if name.startswith(_PREFIX):
                # A drafter may read an entry that it skipped, which must then at least be finite.
                caches[name.removeprefix(_PREFIX)] = kv.tensors[name].zero_()
        read = SharedReader(self._method.reader(target.weights)) if self.programs else None
        parts = {}
        for name, part in self._method.programs.items():
            assert read
            if program.device.type == "cuda":
                precompile(part.graph, shapes)
            parts[name] = LoadedPart(Network(load(part.graph, read), program.device), caches)
        limits = Limits(program.device, self._config.max_batch_size, self._config.max_num_tokens)
        drafter = self._method.drafter(parts, read, limits, program)
        rewind = next((StateRewind(target, name, kv.tensors[name]) for name in _states(program)), None)
        return partial(Verifier, drafter=drafter, sizes=self._sizes, rewind=rewind)

    def _round_sizes(self) -> RoundSizes:
        rates = self._settings.synthetic_acceptance_rates
        drafts = self._settings.num_speculative_tokens or len(rates or ()) or self._method.usual_drafts
        if drafts > (self._method.most_drafts or drafts):
            raise ConfigError(
                f"speculative_config.num_speculative_tokens is {drafts}, but the drafter's block holds "
                f"{self._method.most_drafts}. Lower it."
            )
        rows = min(MOST_ROWS, self._config.max_num_tokens)
        if drafts >= rows:
            raise ConfigError(
                f"A step of {rows} tokens has no room for {drafts} drafts. "
                "Lower speculative_config.num_speculative_tokens, or raise max_num_tokens."
            )
        return RoundSizes(drafts, min(self._config.max_batch_size, rows // 2), rows)


def speculation_of(program: Program) -> Speculation | None:
    return next((extension for extension in program.extensions if isinstance(extension, Speculation)), None)


def _layer_names(source: Source) -> list[str]:
    """The decoder's layers are the first list of modules in it that is as long as its config says."""
    decoder = source.skeleton.get_decoder()
    count = source.model_config.get_text_config(decoder=True).num_hidden_layers
    layers = next((each for each in decoder.modules() if isinstance(each, nn.ModuleList) and len(each) == count), ())
    return [name for name, module in source.skeleton.named_modules() if any(module is layer for layer in layers)]


def _states(program: Program) -> dict[str, StateSpec]:
    return {name: spec for name, spec in program.caches.items() if isinstance(spec, StateSpec)}


def _identity(node: Node) -> object:
    """Programs share a weight that is held as it is stored. Each has its own copy of one that was computed."""
    return node.target if node.op == "get_attr" else node
