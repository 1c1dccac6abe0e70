"""What generation and encoding return."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model's raw distribution. The likeliest token has rank 1."""

    logprob: float
    rank: int


Logprobs = dict[int, Logprob]  # one position: the actual token first, then the likeliest ones


@dataclass
class CompletionOutput:
    """One continuation of a prompt, from its start to the latest token."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None  # stop, length or abort; None while running
    stop_reason: str | int | None = None  # the stop string or stop token; None for end-of-sequence
    message: dict[str, Any] | None = None  # once a chat has finished: its content, reasoning_content and tool_calls

    @property
    def cumulative_logprob(self) -> float | None:
        """The log-probability of all the tokens together. It is None unless `logprobs` was asked for."""
        if self.logprobs is None:
            return None
        return sum(row[token].logprob for token, row in zip(self.token_ids, self.logprobs, strict=False))


@dataclass
class RequestOutput:
    """A prompt and its `n` continuations."""

    request_id: str
    prompt: str | None  # None when it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool = False
    num_cached_tokens: int = 0  # prompt tokens that block reuse supplied

    @property
    def message(self) -> dict[str, Any] | None:
        """The first continuation's."""
        return self.outputs[0].message


@dataclass
class EncodeOutput:
    """An embedding, class logits or next-token logits; with pooling "none", a row for each token."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    data: "Tensor"  # float32, on the CPU


class Embedding(NamedTuple):
    embedding: list[float]


class Classification(NamedTuple):
    probs: list[float]


Pooled = TypeVar("Pooled", Embedding, Classification)


@dataclass
class PoolingOutput(Generic[Pooled]):
    """What `embed` and `classify` give for a prompt, in vLLM's shape."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: Pooled


class Score(float):
    """A number, which can also be read as vLLM's result is: `.outputs.score`."""

    @property
    def outputs(self) -> "Score":
        return self

    @property
    def score(self) -> float:
        return float(self)
