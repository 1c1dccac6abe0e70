"""What generation and encoding return."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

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


@dataclass
class EncodeOutput:
    """An embedding, class logits or next-token logits; with pooling "none", a row for each token."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    data: "Tensor"  # float32, on the CPU
