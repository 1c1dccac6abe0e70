"""How many drafts a step gets: the number that has lately given the most tokens a second at this batch size.

Step times are measured under the real traffic. They depend on context lengths and on which experts are chosen, which
no trial at start-up would show.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from autodeploy.core.step import Step, StepResult
from autodeploy.speculation.rounds import RoundSizes

_MEMORY = 0.96  # Each round keeps this much of the acceptance counts before it.
_PRIOR_DRAFTS = 2.0  # A draft position with few counts leans on the one before it, with the weight of this many.
_TIMINGS = 3  # The least of this many timings is taken, since a busy host only ever adds to one.
_TRIAL_STEPS = 3
_TRIAL_SHARE = 0.01  # Trying choices that look worse may cost this share of the time.
_CLOSE = 0.8  # A choice is worth trying again if it gives this share of the best one's speed.
_HEAD_START = 1.02  # Drafting must be this much slower before it stops, since text often becomes predictable again.


@dataclass
class _Batch:
    """What is known of one bucket of batch sizes."""

    seconds: defaultdict[int, deque[float]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=_TIMINGS)))
    savings: float = 0.0  # Steps with the best choice earn this, and trials spend it.
    trial: int = 0
    trial_steps: int = 0


class DraftPolicy:
    def __init__(self, sizes: RoundSizes, adaptive: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        self._sizes = sizes
        self._adaptive = adaptive
        self._clock = clock
        self._batches: defaultdict[int, _Batch] = defaultdict(_Batch)
        # Entry n counts the drafts in position n that were reached, since all before them were accepted.
        self._reached = [0.0] * sizes.most_drafts
        self._accepted = [0.0] * sizes.most_drafts
        self._last_commit: float | None = None  # It is None unless that commit's step held only decoding sequences.

    def drafts(self, sequences: int) -> int:
        """The number for the next step, in which this many sequences decode."""
        choices = self._sizes.draft_counts(sequences)
        if not choices or not self._adaptive:
            return max(choices, default=0)
        batch = self._batches[self._sizes.bucket(sequences)]
        for choice in (*reversed(choices), 0):
            if len(batch.seconds[choice]) < _TIMINGS - 1:
                return choice
        speeds = {choice: self._tokens(choice) / min(batch.seconds[choice]) for choice in choices}
        speeds[0] = 1 / min(batch.seconds[0]) / _HEAD_START
        best = max(speeds, key=speeds.__getitem__)
        return self._now_and_then_another(batch, speeds, best)

    def observe(self, step: Step, result: StepResult) -> None:
        """Take a step's results, just after they have arrived."""
        now = self._clock()
        drafts = max(step.drafts.values(), default=0)
        only_decodes = not step.admitted and len(step.tokens) == len(step.sampled) + sum(step.drafts.values())
        if only_decodes and self._last_commit is not None and self._sizes.draft_counts(len(step.slots)):
            self._batches[self._sizes.bucket(len(step.slots))].seconds[drafts].append(now - self._last_commit)
        self._last_commit = now if only_decodes else None
        if drafts:
            self._count(step, result)

    def _count(self, step: Step, result: StepResult) -> None:
        for position in range(len(self._reached)):
            self._reached[position] *= _MEMORY
            self._accepted[position] *= _MEMORY
        for span, count in step.drafts.items():
            accepted = len(result.tokens[span]) - 1  # Every span of a step with drafts is sampled.
            for position in range(min(accepted + 1, count)):
                self._reached[position] += 1
                self._accepted[position] += position < accepted

    def _tokens(self, drafts: int) -> float:
        """How many tokens a sequence is expected to gain."""
        tokens = 1.0
        survival = 1.0
        rate = 0.5
        for reached, accepted in zip(self._reached[:drafts], self._accepted, strict=False):
            rate = (accepted + _PRIOR_DRAFTS * rate) / (reached + _PRIOR_DRAFTS)
            survival *= rate
            tokens += survival
        return tokens

    def _now_and_then_another(self, batch: _Batch, speeds: dict[int, float], best: int) -> int:
        """Acceptance shows only while drafting, and a timing goes stale, so other choices get a short trial."""
        if batch.trial_steps:
            batch.trial_steps -= 1
            return batch.trial
        fewest = min(choice for choice in speeds if choice)
        rivals = [choice for choice, speed in speeds.items() if choice != best and speed >= _CLOSE * speeds[best]]
        if not best and fewest not in rivals:
            rivals.append(fewest)
        if not rivals:
            return best
        rival = min((choice for choice in rivals if choice > batch.trial), default=min(rivals))  # They take turns.
        # A trial is charged as if it lost a twentieth at least, so that equal choices do not alternate all the time.
        cost = _TRIAL_STEPS * max(speeds[best] / speeds[rival] - 1, 0.05)
        batch.savings += _TRIAL_SHARE
        if batch.savings < cost:
            return best
        batch.savings = 0.0
        batch.trial = rival
        batch.trial_steps = _TRIAL_STEPS - 1
        return rival
