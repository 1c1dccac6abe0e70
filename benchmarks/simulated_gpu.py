"""A plugin that makes each step sleep as long as a GPU might take, to measure the host's side on any machine.

    python benchmarks/server_speed.py MODEL --plugins benchmarks/simulated_gpu.py --load-format dummy

The times are those of a model of 1B parameters at an H100's bandwidth. The tokens are random.
"""

import random
import time
from typing import Any

from autodeploy.core.step import Step, StepResult
from autodeploy.engine import deployment
from autodeploy.engine.engine import Engine
from autodeploy.runtime.runner import Runner

STEP_SECONDS, TOKEN_SECONDS, CACHED_TOKEN_SECONDS = 1.2e-3, 3e-6, 12e-9


class Sleeping:
    busy_until = 0.0

    def __init__(self, step: Step) -> None:
        seconds = STEP_SECONDS + TOKEN_SECONDS * len(step.tokens) + CACHED_TOKEN_SECONDS * sum(step.starts)
        self._ends = Sleeping.busy_until = max(Sleeping.busy_until, time.perf_counter()) + seconds
        self._tokens = random.choices(range(300, 30_000), k=len(step.sampled))

    def wait(self) -> StepResult:
        time.sleep(max(self._ends - time.perf_counter(), 0))
        return StepResult([[token] for token in self._tokens])


def with_overlap(engine: Engine, *arguments: Any, start: Any = Engine.__init__, **keywords: Any) -> None:
    start(engine, *arguments, **keywords)
    engine.overlap = True


Engine.__init__ = with_overlap
deployment.self_test = lambda *_: None  # Random tokens would fail it.
Runner.forward = lambda *_: None
Runner.sample = lambda _, step, masks: Sleeping(step)
