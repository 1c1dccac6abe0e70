"""What the engine reports of its sequences. It is plain data, and the same within a process and between two."""

from dataclasses import dataclass

from autodeploy.core.scores import ScoreRow
from autodeploy.errors import AutoDeployError


@dataclass(slots=True)
class PromptScored:
    """The log-probabilities of a prompt's next tokens. They leave step by step, since all would be slow to send."""

    sequence_id: int
    rows: list[ScoreRow]


@dataclass(slots=True)
class PromptDone:
    """The facts about a prompt, which come with the first tokens after it."""

    cached_tokens: int
    scheduled_at: float  # This is time.monotonic() at the sequence's first step.


@dataclass(slots=True)
class Progress:
    """A sequence has gained one token or several."""

    sequence_id: int
    tokens: list[int]
    logprobs: list[ScoreRow] | None
    finish_reason: str | None  # It is set if the last of the tokens ends the sequence.
    prompt: PromptDone | None


@dataclass(slots=True)
class Failure:
    """A sequence has ended with an error. The engine goes on."""

    sequence_id: int
    error: AutoDeployError


Event = PromptScored | Progress | Failure
