"""A task's score, and whether sampling error can explain its distance from a reference."""

import math
from dataclasses import dataclass, replace

from autodeploy.configs.registry import Reference

_STANDARD_ERRORS = 2.33  # one-sided: a sound model fails one time in a hundred


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    value: float
    stderr: float | None
    samples: int
    higher_is_better: bool
    reference: float | None = None
    source: str | None = None
    limit: float | None = None  # the worst value that passes
    passed: bool | None = None


def judged(score: Score, reference: Reference) -> Score:
    if (expected := reference.scores.get(score.metric)) is None:
        return score
    score = replace(score, reference=expected, source=reference.source)
    samples = min(score.samples, reference.samples or 0)  # the smaller sample sets the error
    if score.higher_is_better and expected <= 1:
        # The reference's own variance: a model that gets nothing right has none.
        limit = expected - _STANDARD_ERRORS * math.sqrt(expected * (1 - expected) / samples)
    elif score.stderr is not None:
        # As a ratio, or a broken model's huge perplexity would be excused by its huge error.
        error = min(1, score.stderr / score.value * math.sqrt(score.samples / samples)) if score.value else 0
        limit = expected * math.exp(_STANDARD_ERRORS * (-error if score.higher_is_better else error))
    else:
        return score
    return replace(score, limit=limit, passed=score.value >= limit if score.higher_is_better else score.value <= limit)
