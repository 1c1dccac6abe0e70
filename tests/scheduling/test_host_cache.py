"""Blocks that go to the host and come back, on the fake device, which checks every read."""

import random
from dataclasses import replace

import pytest

from autodeploy.core.step import NOT_FINITE, host_index
from autodeploy.scheduling import host_cache
from autodeploy.scheduling.hybrid_cache import SnapshotPoints
from tests.scheduling.fake_engine import FORCE, FakeEngine, recurrent, sized

POOLS = {
    "full": [sized(14)],
    "sliding": [sized(14), sized(7, window=6)],
    "hybrid": [sized(14), recurrent(4)],
}


@pytest.fixture(autouse=True)
def two_blocks_a_step(monkeypatch):
    monkeypatch.setattr(host_cache, "STEP_BYTES", 32)


def with_host(kind, host_blocks):
    pools = [replace(pool, host_blocks=host_blocks) for pool in POOLS[kind]]
    return FakeEngine(pools, max_num_tokens=8, chunking=FORCE, snapshots=SnapshotPoints(8))


def text(length, first):
    return list(range(first, first + length))


def evict(engine):
    for first in 1000, 2000:
        engine.add(text(49, first))
        engine.finish()


@pytest.mark.parametrize("kind", POOLS)
def test_an_evicted_prompt_is_not_computed_again(kind):
    engine = with_host(kind, 100)
    engine.add(text(33, 0))
    engine.finish()
    evict(engine)
    before, again = engine.computed_tokens, engine.add(text(33, 0))
    engine.finish(overlap=True)
    assert (again.cached_tokens, engine.scheduler.counts.host_hit_tokens) == (32, 32)
    assert engine.computed_tokens == before + 1


@pytest.mark.parametrize("kind", POOLS)
def test_nothing_is_kept_of_a_sequence_whose_logits_were_not_finite(kind):
    engine = with_host(kind, 100)
    engine.add(text(33, 0))
    engine.finish()
    evict(engine)
    failing = engine.add(text(33, 0))  # Its blocks come back, and are then on both the host and the device.
    while not (step := engine.launch()).sampled:
        engine.commit()
    engine.uncommitted.clear()
    engine.scheduler.commit(step, [[NOT_FINITE]])
    again = engine.add(text(33, 0))
    engine.finish()
    assert failing.cached_tokens == 32
    assert again.cached_tokens == 0


def test_others_decode_while_a_prefix_comes_back():
    engine = with_host("full", 100)
    engine.add(text(33, 0))
    engine.finish()
    evict(engine)
    engine.add([1], max_tokens=12)
    engine.add(text(33, 0))
    steps = [engine.step() for _ in range(5)]
    loads = [sum(host_index(copy.source) is not None for copy in step.background_copies) for step in steps]
    assert loads == [2, 2, 2, 2, 0]
    assert [len(step.slots) for step in steps] == [1, 1, 1, 1, 2]
    assert not any(step.copies for step in steps[1:])  # No step waits for a save, once the reserve is there.
    engine.finish()


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("host_blocks", [3, 12, 100])
def test_returning_conversations_under_preemption_and_aborts(kind, host_blocks):
    rng, engine = random.Random(0), with_host(kind, host_blocks)
    for _ in range(40):
        engine.drafts = rng.choice([0, 2])
        for _ in range(rng.randint(1, 3)):
            sequence = engine.add(text(rng.randint(5, 36), 100 * rng.randrange(5)), max_tokens=rng.randint(1, 20))
        for _ in range(rng.randrange(8)):
            engine.step()
        if rng.random() < 0.3:
            engine.scheduler.abort(sequence)
        if rng.random() < 0.5:
            engine.finish(overlap=True)
            engine.sequences.clear()
    engine.finish()
    assert engine.scheduler.counts.preemptions
    assert engine.scheduler.counts.host_hit_tokens or host_blocks == 3
