"""A runner whose steps run on the ranks. Like the one on a single device, it waits only for results."""

from typing import Any, NamedTuple

from autodeploy.core.outputs import Logprobs
from autodeploy.core.step import Step
from autodeploy.engine.distributed.ranks import Ranks


class Outcome(NamedTuple):
    tokens: list[int]
    logprobs: list[Logprobs]
    prompt_logprobs: list[tuple[int, list[Logprobs]]]
    compiles: int  # so far, on rank 0


class RemoteResult:
    ticket: int

    def __init__(self, runner: "RemoteRunner") -> None:
        self._runner = runner

    def wait(self) -> list[int]:
        self._outcome = self._runner.outcome(self.ticket)
        return self._outcome.tokens

    def logprobs(self) -> list[Logprobs]:
        return self._outcome.logprobs

    def prompt_logprobs(self) -> list[tuple[int, list[Logprobs]]]:
        return self._outcome.prompt_logprobs


class RemoteRunner:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.compiles = 0

    def forward(self, step: Step) -> RemoteResult:
        self._ranks.call("forward", step)
        return RemoteResult(self)

    def sample(self, step: Step, result: RemoteResult, allowed: dict[int, Any] | None = None) -> None:
        result.ticket = self._ranks.call("sample", allowed)

    def outcome(self, ticket: int) -> Outcome:
        outcome: Outcome = self._ranks.result(ticket)
        self.compiles = outcome.compiles
        return outcome
