"""Adapters by their names, on the caller's side of the engine. It needs no torch."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from reprlib import repr as brief

from autodeploy.configs.schema import Config
from autodeploy.core.lora_request import ADAPTER, LoRARequest
from autodeploy.engine.adapters.text import AdapterText, read_text
from autodeploy.engine.intake import Intake
from autodeploy.engine.request import Request
from autodeploy.errors import RequestError
from autodeploy.scheduling.sequence import HashKey
from autodeploy.text.chat import Chat

_FILES = ("adapter_config.json", "adapter_model.safetensors")


@dataclass(eq=False)
class Adapter:
    """The engine keeps an adapter for as long as this object lives, and each request that uses it holds this."""

    name: str
    location: str
    digest: str
    stamp: tuple[int, ...] | None  # of its files, as they were read
    text: AdapterText

    def apply_to(self, request: Request) -> Request:
        request.held.append(self)
        for completion in request.completions:
            sequence = completion.sequence
            sequence.hash_keys += (HashKey(0, f"adapter {self.digest}".encode()),)
            sequence.extras = {**sequence.extras, ADAPTER: self.digest}
            params = sequence.params
            if self.text.ends and not params.ignore_eos:
                sequence.stop_tokens |= self.text.ends
                if params.min_tokens:  # The sampler bans these until then.
                    sequence.params = params.unchecked(stop_token_ids=(*params.stop_token_ids, *self.text.ends))
        return request


def for_adapter(chat: Chat, adapter: Adapter | None) -> Chat:
    """With the template that the adapter was trained on, unless the caller has chosen one."""
    return replace(chat, template=chat.template or adapter.text.chat_template) if adapter else chat


class Catalog:
    """Any thread may use it. `load` gives a digest. The garbage collector calls `release`, which must not block."""

    def __init__(
        self, config: Config, intake: Intake, load: Callable[[str], str], release: Callable[[str], None]
    ) -> None:
        self._config = config
        self._intake = intake
        self.is_enabled = config.uses_lora
        self._most_recent = max(config.max_cpu_loras, config.max_loras)
        self._load = load
        self._release = release
        self._lock = threading.Lock()
        self._recent: dict[str, Adapter] = {}  # by their locations, and the least recently used first
        self.named: dict[str, Adapter] = {}  # These stay until they are removed.

    def load_modules(self) -> None:
        for name, location in self._config.lora_modules.items():
            self.named[name] = self.read(name, location)

    def read(self, name: str, location: str) -> Adapter:
        if not self.is_enabled:
            raise RequestError("The model has no room for adapters. Start it with enable_lora.", "lora_request")
        stamp = _stamp(location)  # It is taken first, so that a change during the reading shows next time.
        text = read_text(location, self._config, self._intake.tokenizer, self._intake.vocab_size)
        adapter = Adapter(name, location, self._load(location), stamp, text)
        weakref.finalize(adapter, self._release, adapter.digest).atexit = False
        return adapter

    def find_all(self, wanted: Sequence[LoRARequest | None]) -> list[Adapter | None]:
        """An adapter is read at most once, so the requests of one call all get the same version of it."""
        unique = {repr(each): each for each in wanted if each is not None}
        found = {key: self.find(each) for key, each in unique.items()}
        return [None if each is None else found[repr(each)] for each in wanted]

    def find(self, wanted: LoRARequest) -> Adapter:
        if not isinstance(wanted, LoRARequest):
            raise RequestError(f"lora_request must be a LoRARequest, not {brief(wanted)}.", "lora_request")
        if not wanted.lora_path:
            if wanted.lora_name not in self.named:
                known = ", ".join(self.named) or "none"
                message = f"There is no adapter {brief(wanted.lora_name)}. lora_modules has {known}."
                raise RequestError(message, "lora_request")
            return self.named[wanted.lora_name]
        location = os.fspath(wanted.lora_path)
        adapter = self._recent.get(location)
        # A folder that has been deleted since still has its adapter.
        if adapter is None or wanted.load_inplace or _stamp(location) not in (None, adapter.stamp):
            adapter = self.read(wanted.lora_name, location)
        with self._lock:
            self._recent.pop(location, None)
            self._recent[location] = adapter
            if len(self._recent) > self._most_recent:
                del self._recent[next(iter(self._recent))]
        return adapter


def _stamp(location: str) -> tuple[int, ...] | None:
    try:
        facts = [(Path(location).expanduser() / name).stat() for name in _FILES]
    except (OSError, ValueError):
        return None
    return tuple(number for each in facts for number in (each.st_ino, each.st_size, each.st_ctime_ns))
