"""A runner whose steps run on the ranks. Like the one on a single device, it waits only for results."""

from dataclasses import dataclass

from autodeploy.core.step import Step, StepResult
from autodeploy.engine.distributed.ranks import Ranks
from autodeploy.engine.distributed.shard import Outcome, Shard
from autodeploy.runtime.runner import Masks


class RemoteRunner:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.compiles = 0

    def forward(self, step: Step) -> None:
        self._ranks.call(Shard.forward, step)

    def sample(self, step: Step, masks: Masks | None = None) -> "_RemoteStep":
        return _RemoteStep(self, self._ranks.call(Shard.sample, masks))

    def outcome(self, ticket: int) -> StepResult:
        outcome: Outcome = self._ranks.result(ticket)
        self.compiles = outcome.compiles
        return outcome.result


@dataclass
class _RemoteStep:
    runner: RemoteRunner
    ticket: int

    def wait(self) -> StepResult:
        return self.runner.outcome(self.ticket)
