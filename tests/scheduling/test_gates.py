from array import array

from hypothesis import given
from hypothesis import strategies as st

from autodeploy.scheduling import gates
from autodeploy.scheduling.gates import FewValues
from autodeploy.scheduling.scheduler import Scheduler
from autodeploy.scheduling.sequence import Sequence
from tests.scheduling.fake_engine import FIRST_COME, sized


def new_scheduler(blocks):
    limits = {"max_batch_size": 8, "max_num_tokens": 16, "chunking": FIRST_COME, "reuse_blocks": False}
    return Scheduler([sized(blocks)], gates=(FewValues("adapter", 2),), **limits)


def add(scheduler, adapter, new_tokens):
    sequence = Sequence(0, array("I", [1, 2]), None, 2 + new_tokens, extras={"adapter": adapter} if adapter else {})
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    """Gives the adapters of the sequences that have run."""
    scheduled = scheduler.schedule()
    adapters = [sequence.extras.get("adapter") for sequence in scheduler.spans(scheduled)]
    scheduler.commit(scheduled, [[1]] * len(scheduled.sampled))
    return adapters


@given(st.lists(st.tuples(st.sampled_from([None, *"abcd"]), st.integers(1, 12)), max_size=20), st.integers(6, 30))
def test_no_step_has_too_many_adapters_and_all_finish(requests, blocks):
    scheduler = new_scheduler(blocks)
    sequences = [add(scheduler, *request) for request in requests]
    while scheduler.has_work:
        assert len(set(step(scheduler)) - {None}) <= 2
    assert all(sequence.finish_reason == "length" for sequence in sequences)


def test_a_waiting_adapter_is_overtaken_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(gates, "_PATIENCE", 10)
    scheduler = new_scheduler(64)
    for adapter in "abca":
        add(scheduler, adapter, 3)
    assert step(scheduler) == list("aba")
    seen = set()
    for _ in range(12):
        for adapter in "ab":
            add(scheduler, adapter, 3)
        seen.update(step(scheduler))
    assert "c" in seen
