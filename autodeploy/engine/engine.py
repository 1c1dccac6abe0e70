"""The loop: schedule a step, run it, commit its tokens. It takes sequences of ids and gives events."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from autodeploy.core.step import NOT_FINITE, Step, StepResult
from autodeploy.engine.constraints import Constraints, Mask
from autodeploy.engine.events import Event, Failure, Progress, PromptDone, PromptScored
from autodeploy.errors import AutoDeployError
from autodeploy.scheduling.scheduler import Gain, Scheduler
from autodeploy.scheduling.sequence import Sequence
from autodeploy.text.grammar import Matcher

_NOT_FINITE = (
    "The model's logits are not finite. In float16 that is an overflow: set dtype to bfloat16. "
    "Otherwise, check the checkpoint's weights, or for a request with a picture, the log."
)
_INTERRUPTED = "The engine was interrupted while this request ran. Send it again."


class Launched(Protocol):
    """A step that the device may still be running."""

    def wait(self) -> StepResult: ...


class StepRunner(Protocol):
    """The runner in runtime/, or one that passes each step on to the ranks of a split model."""

    def forward(self, step: Step) -> None: ...
    def sample(self, step: Step, masks: dict[int, Mask] | None) -> Launched: ...


class DraftCounter(Protocol):
    """What decides how many drafts a step gets."""

    def drafts(self, sequences: int) -> int: ...
    def observe(self, step: Step, result: StepResult) -> None: ...


class Engine:
    """Not thread-safe. With `overlap`, a step is launched before the one ahead of it is committed."""

    def __init__(
        self,
        new_scheduler: Callable[[], Scheduler],
        runner: StepRunner,
        overlap: bool,
        drafts: DraftCounter | None = None,
    ) -> None:
        self.scheduler = new_scheduler()
        self.overlap = overlap
        self._new_scheduler = new_scheduler
        self._runner = runner
        self._drafts = drafts
        self._constraints = Constraints()
        self._sequences: dict[int, Sequence] = {}  # These have not ended.
        # Until its first token a sequence is here, with the time of its first step once it has had one.
        self._prefills: dict[Sequence, float] = {}
        self._in_flight: deque[tuple[Step, Launched]] = deque()
        self._events: list[Event] = []

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self._events)

    def add(self, sequence: Sequence, matcher: Matcher | None = None) -> None:
        self.scheduler.add(sequence)
        self._sequences[sequence.id] = sequence
        self._prefills[sequence] = 0.0
        if matcher:
            self._constraints.add(sequence, matcher)

    def abort(self, sequence_ids: Iterable[int]) -> None:
        """End sequences without an event. Those that have ended already are passed over."""
        for sequence_id in sequence_ids:
            if sequence := self._sequences.get(sequence_id):
                self._end(sequence)

    def step(self) -> list[Event]:
        """Advance by one step, and give what has happened to the sequences."""
        try:
            step = self._schedule()
            if step:
                self._run(step)
            self._commit(leave=1 if step and self.overlap else 0)
        except BaseException:
            self.reset()
            raise
        events = self._events
        self._events = []
        return events

    def _schedule(self) -> Step | None:
        if self._constraints:
            self._constraints.resume(idle=False)
        step = self.scheduler.schedule(self._drafts.drafts(self.scheduler.decoding) if self._drafts else 0)
        if step is None and self._constraints and not self._in_flight:
            self._constraints.resume(idle=True)
        if step and step.admitted:
            for sequence in self.scheduler.spans(step):
                if self._prefills.get(sequence) == 0:
                    self._prefills[sequence] = time.monotonic()
        return step

    def _run(self, step: Step) -> None:
        self._runner.forward(step)
        masks = self._masks(step) if self._constraints else None
        self._in_flight.append((step, self._runner.sample(step, masks)))

    def _commit(self, leave: int) -> None:
        """Commit the steps in flight, but for the last `leave` of them."""
        while len(self._in_flight) > leave:
            step, launched = self._in_flight.popleft()
            result = launched.wait()
            if self._drafts:
                self._drafts.observe(step, result)
            for span, rows in result.prompt_scores:
                sequence = self.scheduler.spans(step)[span]
                if sequence in self._prefills:
                    self._events.append(PromptScored(sequence.id, rows))
            for row, gain in enumerate(self.scheduler.commit(step, result.tokens)):
                if gain:
                    self._report(gain, result, row)

    def _masks(self, step: Step) -> dict[int, Mask]:
        """The mask of each sampled span that has a grammar."""
        spans = self.scheduler.spans(step)
        sampling = [spans[span] for span in step.sampled]
        if not any(sequence in self._constraints for sequence in sampling):
            return {}
        self._commit(leave=0)  # A mask depends on the token before it, which arrives during this step's forward pass.
        rows = {sequence: row for row, sequence in enumerate(sampling) if sequence in self._constraints}
        masks = {}
        for sequence, mask in self._constraints.masks(list(rows)).items():
            if error := self._constraints.error(sequence):
                self._fail(sequence, error)
            else:
                masks[rows[sequence]] = mask
        return masks

    def _report(self, gain: Gain, result: StepResult, row: int) -> None:
        sequence, tokens = gain
        if tokens[-1] == NOT_FINITE:
            self._fail(sequence, AutoDeployError(_NOT_FINITE))
            return
        complete = self._constraints.advance(sequence, tokens[-1])
        event = Progress(sequence.id, tokens, None, "stop" if complete else sequence.finish_reason, None)
        if result.logprobs and sequence.params.logprobs is not None:
            event.logprobs = result.logprobs[row][: len(tokens)]
        if sequence in self._prefills:
            event.prompt = PromptDone(sequence.cached_tokens, self._prefills.pop(sequence))
        self._events.append(event)
        if event.finish_reason:
            self._end(sequence)

    def _fail(self, sequence: Sequence, error: AutoDeployError) -> None:
        self._events.append(Failure(sequence.id, error))
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        self.scheduler.abort(sequence)
        self._constraints.remove(sequence)
        self._prefills.pop(sequence, None)
        del self._sequences[sequence.id]

    def reset(self) -> None:
        """Forget everything. A step that was cut short, by Ctrl-C say, has offered blocks that it never wrote."""
        self._events += [Failure(sequence_id, AutoDeployError(_INTERRUPTED)) for sequence_id in self._sequences]
        self._sequences.clear()
        self._prefills.clear()
        self._in_flight.clear()
        self._constraints = Constraints()
        counts = self.scheduler.counts
        self.scheduler = self._new_scheduler()
        self.scheduler.counts = counts
