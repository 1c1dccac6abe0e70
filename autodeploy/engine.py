"""The loop: schedule a step, run it, commit its tokens."""

from collections import deque
from collections.abc import Callable
from typing import Any

from autodeploy.errors import AutoDeployError
from autodeploy.job import Completion, Job
from autodeploy.runtime.runner import Result, Runner
from autodeploy.scheduling.request import Request
from autodeploy.scheduling.scheduler import Scheduler
from autodeploy.step import Step

_NOT_FINITE = (
    "The model's logits are not finite. In float16 that is an overflow: set dtype to bfloat16. "
    "Otherwise, check the checkpoint's weights."
)


class Engine:
    """Not thread-safe. With `overlap`, a step is launched before the one ahead of it is committed."""

    def __init__(self, new_scheduler: Callable[[], Scheduler], runner: Runner, overlap: bool) -> None:
        self.scheduler, self.overlap = new_scheduler(), overlap
        self._new_scheduler, self._runner = new_scheduler, runner
        self._in_flight: deque[tuple[Step, Result]] = deque()
        self._live: dict[Request, tuple[Job, Completion]] = {}

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add(self, job: Job) -> None:
        for completion in job.completions:
            self.scheduler.add(completion.request)
            self._live[completion.request] = job, completion

    def abort(self, job: Job, error: AutoDeployError | None = None) -> None:
        if job.output.finished:
            return
        for completion in job.completions:
            if self._live.pop(completion.request, None):
                self.scheduler.abort(completion.request)
                completion.finish("abort")
        job.error, job.output.finished = error, True

    def step(self) -> list[Job]:
        """Advance by one step. Gives the jobs whose output changed."""
        try:
            if step := self.scheduler.schedule():
                result = self._runner.forward(step)
                self._runner.sample(step, result)
                self._in_flight.append((step, result))
            if self._in_flight and not (step and self.overlap and len(self._in_flight) == 1):
                return self._commit(*self._in_flight.popleft())
        except BaseException:
            self._reset()
            raise
        return []

    def _commit(self, step: Step, result: Result) -> list[Job]:
        tokens = result.wait()
        for span, scores in result.prompt_logprobs():
            if live := self._live.get(self.scheduler.spans(step)[span]):
                live[0].output.prompt_logprobs += scores  # type: ignore[operator]
        requests = self.scheduler.commit(step, [max(token, 0) for token in tokens] if -1 in tokens else tokens)
        logprobs: list[Any] = result.logprobs() or [None] * len(tokens)
        changed: dict[Job, None] = {}
        for request, token, scores in zip(requests, tokens, logprobs, strict=True):
            if request not in self._live:
                continue
            job, completion = self._live[request]
            changed[job] = None
            if token == -1:
                self.abort(job, AutoDeployError(_NOT_FINITE))
                continue
            completion.append(token, scores)
            job.output.num_cached_tokens = job.completions[0].request.cached_tokens
            if completion.output.finish_reason:
                self.scheduler.abort(request)  # it knows nothing of stop strings
                del self._live[request]
                job.output.finished = all(each.output.finish_reason for each in job.completions)
        return list(changed)

    def _reset(self) -> None:
        """Forget everything. A step that was cut short, by Ctrl-C say, has offered blocks that it never wrote."""
        for job, completion in self._live.values():
            completion.output.finish_reason, job.output.finished = "abort", True
            job.error = AutoDeployError("The engine was interrupted while this request ran. Send it again.")
        self._live.clear()
        self._in_flight.clear()
        old, self.scheduler = self.scheduler, self._new_scheduler()
        self.scheduler.preemptions, self.scheduler.prefix_hit_tokens = old.preemptions, old.prefix_hit_tokens
