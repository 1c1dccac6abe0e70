"""What is sent, and when. A seed fixes all of it, so two servers can be given the same work."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Messages = list[dict[str, Any]]


class Turn(NamedTuple):
    prompt: str | list[int] | None
    max_tokens: int | None  # In a data set, None leaves it to --output-len.
    messages: Messages | None = None  # They take the place of the prompt.


@dataclass(frozen=True)
class Session:
    """One client. After its first turn, a prompt is the one before, its answer, and the turn's own tokens."""

    turns: list[Turn]
    arrival: float | None  # It is in seconds from the start. None is as soon as there is room.


@dataclass(frozen=True)
class Workload:
    sessions: int
    input_lens: range
    output_lens: range
    turns: int = 1
    shared_len: int = 0  # So many tokens stand before every session's first prompt, as a system prompt does.
    rate: float | None = None  # This many sessions arrive in a second, on average.
    dataset: Sequence[Turn] = ()
    seed: int = 0

    @property
    def longest_prompt(self) -> int:
        return self.shared_len + self.turns * self.input_lens[-1] + (self.turns - 1) * self.output_lens[-1]

    def draw(self, token_ids: range) -> list[Session]:
        rng = random.Random(self.seed)
        clock = random.Random(self.seed + 1)  # It has its own, so that the prompts are the same at every rate.
        shared = rng.choices(token_ids, k=self.shared_len)
        sessions = []
        now = 0.0
        for index in range(self.sessions):
            turns = [self._from_dataset(index, rng)] if self.dataset else self._random_turns(shared, token_ids, rng)
            sessions.append(Session(turns, now if self.rate else None))
            if self.rate:
                now += clock.expovariate(self.rate)
        return sessions

    def _from_dataset(self, index: int, rng: random.Random) -> Turn:
        turn = self.dataset[index % len(self.dataset)]
        return turn._replace(max_tokens=turn.max_tokens or rng.choice(self.output_lens))

    def _random_turns(self, shared: list[int], token_ids: range, rng: random.Random) -> list[Turn]:
        turns = []
        for index in range(self.turns):
            own = rng.choices(token_ids, k=rng.choice(self.input_lens))
            turns.append(Turn(own if index else shared + own, rng.choice(self.output_lens)))
        return turns


def following(turn: Turn, earlier: Turn, answer: list[int]) -> Turn:
    """A later turn with its whole prompt."""
    assert isinstance(earlier.prompt, list) and isinstance(turn.prompt, list)
    return turn._replace(prompt=earlier.prompt + answer + turn.prompt)
