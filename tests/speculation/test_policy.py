"""The number of drafts on a simulated device, whose step takes a known time."""

import random

import pytest

from autodeploy.core.step import PENDING, Step, StepResult
from autodeploy.speculation.policy import DraftPolicy
from autodeploy.speculation.rounds import RoundSizes


def seconds(sequences, drafts):
    """A step reads the weights once, or is limited by arithmetic past 200 rows. Each draft costs a twentieth more."""
    return max(1, sequences * (1 + drafts) / 200) + 0.05 * drafts


class Device:
    def __init__(self):
        self.now, self.rng = 0.0, random.Random(0)
        self.policy = DraftPolicy(RoundSizes(4, 256, 512), adaptive=True, clock=lambda: self.now)

    def rate(self, sequences, acceptance, steps=1500, fixed=None):
        started, gained, spans = self.now, 0, list(range(sequences))
        for _ in range(steps):
            drafts = self.policy.drafts(sequences) if fixed is None else fixed
            step = Step(spans, [9] * sequences, [1 + drafts] * sequences, [PENDING] * sequences * (1 + drafts), spans)
            step.drafts = dict.fromkeys(spans, drafts) if drafts else {}
            accepted = [next((n for n in range(drafts) if self.rng.random() > acceptance), drafts) for _ in spans]
            self.now += seconds(sequences, drafts) * self.rng.choice([1] * 19 + [3])  # The host sometimes stalls.
            self.policy.observe(step, StepResult([[0] * (1 + count) for count in accepted]))
            gained += sequences + sum(accepted)
        return gained / (self.now - started)


@pytest.mark.parametrize(("sequences", "steps"), [(1, 2000), (64, 500), (256, 300)])
@pytest.mark.parametrize("acceptance", [0, 0.4, 0.9])
def test_it_stays_near_the_best_fixed_number(sequences, steps, acceptance):
    choices = [0, *RoundSizes(4, 256, 512).draft_counts(sequences)]
    expected = {count: sum(acceptance**n for n in range(1 + count)) / seconds(sequences, count) for count in choices}
    best = Device().rate(sequences, acceptance, steps, fixed=max(expected, key=expected.get))
    assert Device().rate(sequences, acceptance, steps) >= 0.93 * best


def test_it_drafts_again_when_the_text_becomes_predictable():
    device = Device()
    device.rate(1, 0)
    assert device.rate(1, 0.9, steps=300) > 2


def test_every_step_fits_a_captured_round():
    sizes = RoundSizes(7, 100, 512)
    for sequences in range(1, 101):
        for drafts in range(1, max(sizes.draft_counts(sequences)) + 1):
            shape = sizes.shape(sequences, drafts)
            assert shape in sizes.shapes() and shape.rows <= 512
            assert shape.sequences >= sequences and shape.drafts >= drafts
