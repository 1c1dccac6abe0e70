"""What passes between the engine's process and its client, besides the calls and replies of child.py."""

from dataclasses import dataclass

from autodeploy.configs.schema import Config
from autodeploy.engine.events import Event
from autodeploy.engine.intake import ModelFacts
from autodeploy.model.tokenizer import TokenizerSpec
from autodeploy.scheduling.sequence import Sequence


@dataclass
class Start:
    """The client's first message."""

    model: str
    config: Config


@dataclass
class Stage:
    """A stage of the engine's start has begun."""

    name: str


@dataclass
class Ready:
    """The engine's answer to Start, once it is warmed up."""

    facts: ModelFacts
    tokenizer: TokenizerSpec | None
    stats: dict[str, object]


@dataclass
class Add:
    sequences: list[Sequence]


@dataclass
class Abort:
    sequence_ids: list[int]


@dataclass
class Cancel:
    """Nobody waits for a call any more. If its work has yet to begin, it never does."""

    ticket: int


@dataclass
class Release:
    """The client has no more use for an adapter that it has loaded."""

    digest: str


@dataclass
class Stepped:
    """The events of one step. An empty list is a sign of life."""

    events: list[Event]
