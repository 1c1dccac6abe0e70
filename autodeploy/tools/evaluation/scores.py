"""A task's score, and whether chance can explain its distance from a reference."""

import math
from dataclasses import dataclass, replace

from autodeploy.configs.registry import Reference

_STANDARD_ERRORS = 2.33  # This is one-sided: a sound model fails one time in a hundred.
_FEWEST_SAMPLES = 10
_WIDEST_LIMIT = 2  # A limit that lets a score halve, or a perplexity double, tells nothing.

# On the very documents of the reference the sampling error cancels, and only rounding is left to chance.
# It changes the answers that were nearly tied, which are taken to carry this part of an accuracy's variance.
_ROUNDED_VARIANCE = 0.2
_LEAST_VARIANCE = 0.05  # Even a perfect score may lose an answer.
_ROUNDED_RATIO = 0.25  # For other metrics, this is the standard deviation of one document's logarithm.


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    value: float
    stderr: float | None
    samples: int
    higher_is_better: bool
    all_documents: str | None = None  # This is a digest of the prompts. A task that samples has none.
    reference: float | None = None
    source: str | None = None
    limit: float | None = None  # This is the worst value that passes.
    passed: bool | None = None  # It is None if the score could not be judged.
    reason: str | None = "It has no reference."  # It says why the score did not pass.

    @property
    def cannot_be_worse(self) -> bool:
        return self.higher_is_better and self.reference is not None and self.reference <= 0


def judged(score: Score, reference: Reference) -> Score:
    expected = reference.scores.get(score.metric)
    if expected is None or reference.samples is None:
        return score
    score = replace(score, reference=expected, source=reference.source)
    if score.cannot_be_worse:
        return replace(score, reason=f"Its reference is {expected:g}, which any model reaches.")
    samples = min(score.samples, reference.samples)  # The smaller sample sets the error.
    if score.all_documents and score.all_documents == reference.all_documents:
        limit = _limit_on_the_same_documents(score, expected, reference.tolerance)
    elif (sampled_limit := _limit_on_other_documents(score, expected, samples)) is not None:
        limit = sampled_limit
    else:
        return replace(score, reason="It has no standard error, so it can be judged only on the reference's documents.")
    score = replace(score, limit=limit)
    if not (score.value >= limit if score.higher_is_better else score.value <= limit):
        reason = f"It is {score.value:.4f}, past the limit of {limit:.4f}. The reference is {expected:.4f}."
        return replace(score, passed=False, reason=reason)
    if samples < _FEWEST_SAMPLES or not expected / _WIDEST_LIMIT <= limit <= expected * _WIDEST_LIMIT:
        return replace(score, reason=f"{samples} samples are too few to tell a sound model from a broken one.")
    return replace(score, passed=True, reason=None)


def _is_fraction(score: Score, expected: float) -> bool:
    return score.higher_is_better and expected <= 1


def _worse_by(score: Score, expected: float, logarithm: float) -> float:
    return expected * math.exp(-logarithm if score.higher_is_better else logarithm)


def _limit_on_the_same_documents(score: Score, expected: float, tolerance: float) -> float:
    if _is_fraction(score, expected):
        variance = _ROUNDED_VARIANCE * max(expected * (1 - expected), _LEAST_VARIANCE)
        return expected * (1 - tolerance) - _STANDARD_ERRORS * math.sqrt(variance / score.samples)
    return _worse_by(score, expected, tolerance + _STANDARD_ERRORS * _ROUNDED_RATIO / math.sqrt(score.samples))


def _limit_on_other_documents(score: Score, expected: float, samples: int) -> float | None:
    if _is_fraction(score, expected):
        # The variance is the reference's, since a model that gets nothing right has none.
        return expected - _STANDARD_ERRORS * math.sqrt(expected * (1 - expected) / samples)
    if score.stderr is None:
        return None
    # The error is a ratio, or a broken model's huge perplexity would be excused by its huge error.
    error = min(1, score.stderr / score.value * math.sqrt(score.samples / samples)) if score.value else 0
    return _worse_by(score, expected, _STANDARD_ERRORS * error)
