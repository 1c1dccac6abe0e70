"""The loop: schedule a step, run it, commit its tokens."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from autodeploy.core.outputs import Logprobs
from autodeploy.core.step import Step
from autodeploy.engine.request import Completion, Request
from autodeploy.errors import AutoDeployError
from autodeploy.scheduling.scheduler import Scheduler
from autodeploy.scheduling.sequence import Sequence
from autodeploy.text.grammar import Matcher, masks

_NOT_FINITE = (
    "The model's logits are not finite. In float16 that is an overflow: set dtype to bfloat16. "
    "Otherwise, check the checkpoint's weights."
)


class Result(Protocol):
    def wait(self) -> list[int]: ...
    def logprobs(self) -> list[Logprobs]: ...
    def prompt_logprobs(self) -> list[tuple[int, list[Logprobs]]]: ...


class Runner(Protocol):
    """The one in runtime/, or one that passes each step on to the ranks of a split model."""

    def forward(self, step: Step) -> Result: ...
    def sample(self, step: Step, result: Any, allowed: dict[int, Any] | None) -> None: ...


class Engine:
    """Not thread-safe. With `overlap`, a step is launched before the one ahead of it is committed."""

    def __init__(self, new_scheduler: Callable[[], Scheduler], runner: Runner, overlap: bool) -> None:
        self.scheduler, self.overlap = new_scheduler(), overlap
        self._new_scheduler, self._runner = new_scheduler, runner
        self._in_flight: deque[tuple[Step, Result]] = deque()
        self._live: dict[Sequence, tuple[Request, Completion]] = {}
        self._constrained = False  # whether any live sequence may have a grammar

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add(self, request: Request) -> None:
        self._constrained = bool(request.completions[0].matcher or (self._constrained and self._live))
        for completion in request.completions:
            self.scheduler.add(completion.sequence)
            self._live[completion.sequence] = request, completion

    def abort(self, request: Request, error: AutoDeployError | None = None) -> None:
        if request.output.finished:
            return
        for completion in request.completions:
            if self._live.pop(completion.sequence, None):
                self.scheduler.abort(completion.sequence)
                completion.finish("abort")
        request.error, request.output.finished = error, True

    def step(self) -> list[Request]:
        """Advance by one step. Gives the requests whose output changed."""
        changed: list[Request] = []
        try:
            if step := self.scheduler.schedule():
                result, allowed = self._runner.forward(step), None
                if self._constrained and self._constrained_rows(step):
                    # A mask depends on the token before it, which arrives while this step's forward pass runs.
                    if self._in_flight:
                        changed = self._commit(*self._in_flight.popleft())
                    allowed = self._masks(step, changed)
                self._runner.sample(step, result, allowed)
                self._in_flight.append((step, result))
            if self._in_flight and not (step and self.overlap and len(self._in_flight) == 1):
                changed += self._commit(*self._in_flight.popleft())
        except BaseException:
            self._reset()
            raise
        return changed

    def _constrained_rows(self, step: Step) -> list[tuple[int, Request, Matcher]]:
        sequences = self.scheduler.spans(step)
        rows = ((row, self._live.get(sequences[span])) for row, span in enumerate(step.sampled))
        return [(row, live[0], live[1].matcher) for row, live in rows if live and live[1].matcher]

    def _masks(self, step: Step, changed: list[Request]) -> dict[int, Any]:
        """The tokens that each constrained row allows. A request whose grammar fails joins `changed`."""
        allowed = {}
        if rows := self._constrained_rows(step):
            for (row, request, matcher), mask in zip(rows, masks([matcher for *_, matcher in rows]), strict=True):
                if error := matcher.error:
                    self.abort(request, error)
                    changed += [] if request in changed else [request]
                else:
                    allowed[row] = mask
        return allowed

    def _commit(self, step: Step, result: Result) -> list[Request]:
        tokens = result.wait()
        for span, scores in result.prompt_logprobs():
            if live := self._live.get(self.scheduler.spans(step)[span]):
                live[0].output.prompt_logprobs += scores  # type: ignore[operator]
        sequences = self.scheduler.commit(step, [max(token, 0) for token in tokens] if -1 in tokens else tokens)
        logprobs: list[Any] = result.logprobs() or [None] * len(tokens)
        changed: dict[Request, None] = {}
        for sequence, token, scores in zip(sequences, tokens, logprobs, strict=True):
            if sequence not in self._live:
                continue
            request, completion = self._live[sequence]
            changed[request] = None
            if token == -1:
                self.abort(request, AutoDeployError(_NOT_FINITE))
                continue
            complete = completion.matcher and completion.matcher.advance(token)
            completion.append(token, scores, "stop" if complete else sequence.finish_reason)
            request.output.num_cached_tokens = request.completions[0].sequence.cached_tokens
            if completion.output.finish_reason:
                self.scheduler.abort(sequence)  # it knows nothing of stop strings and grammars
                del self._live[sequence]
                request.output.finished = all(each.output.finish_reason for each in request.completions)
        return list(changed)

    def _reset(self) -> None:
        """Forget everything. A step that was cut short, by Ctrl-C say, has offered blocks that it never wrote."""
        for request, completion in self._live.values():
            completion.output.finish_reason, request.output.finished = "abort", True
            request.error = AutoDeployError("The engine was interrupted while this request ran. Send it again.")
        self._live.clear()
        self._in_flight.clear()
        old, self.scheduler = self.scheduler, self._new_scheduler()
        self.scheduler.preemptions, self.scheduler.prefix_hit_tokens = old.preemptions, old.prefix_hit_tokens
