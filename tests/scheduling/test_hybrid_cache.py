"""Where snapshots are taken and found, and how FORCE_CHUNK cuts prompts."""

import pytest

from autodeploy.scheduling.hybrid_cache import SnapshotPoints
from tests.scheduling.fake_engine import FORCE, FakeEngine, recurrent, sized

TEXT = list(range(100, 200))
ATTENTION = pytest.mark.parametrize("attention", [[sized(200)], []], ids=["hybrid", "recurrent only"])


def hybrid(attention=(), snapshots=50, interval=16, at_branches=False, states=8, **options):
    points = SnapshotPoints(interval, at_branches)
    return FakeEngine([*attention, recurrent(snapshots, states)], chunking=FORCE, snapshots=points, **options)


def hit(engine, prompt, max_tokens=1):
    sequence = engine.add(prompt, max_tokens)
    engine.finish()
    return sequence.cached_tokens


@ATTENTION
def test_one_chunk_leaves_a_snapshot_at_every_interval(attention):
    engine = hybrid(attention)
    engine.add(TEXT[:60])
    assert engine.step().lengths == [60]
    assert [hit(engine, [*TEXT[:common], 7]) for common in (15, 16, 31, 47, 59)] == [0, 16, 16, 32, 48]


def test_output_is_snapshot_too():
    engine = hybrid([sized(200)])
    first = engine.add(TEXT[:5], 30)
    engine.finish(overlap=True)
    assert hit(engine, first.tokens) == 32


@ATTENTION
@pytest.mark.parametrize(("interval", "hits"), [(None, [0, 0, 24]), (16, [0, 16, 24])])
def test_the_prompt_that_finds_a_branch_leaves_a_snapshot_there(attention, interval, hits):
    prompts = [TEXT[:26] + [ending] * 9 for ending in range(3)]
    engine = hybrid(attention, interval=interval, at_branches=True)
    assert [hit(engine, prompt) for prompt in prompts] == hits

    engine = hybrid(attention, interval=interval, at_branches=True)
    together = [engine.add(prompt) for prompt in prompts]
    engine.finish()
    assert [sequence.cached_tokens for sequence in together] == hits


def test_prompts_do_not_wait_for_a_common_prefix_that_has_no_snapshot():
    engine = hybrid([sized(200)])
    for ending in range(3):
        engine.add(TEXT[:12] + [ending] * 8)
    assert engine.step().lengths == [20] * 3


def test_few_snapshots_go_to_the_longest_prefixes_and_a_hit_keeps_one():
    engine = hybrid(snapshots=2)
    assert [hit(engine, TEXT[:length]) for length in (60, 50, 33)] == [0, 48, 32]
    hit(engine, [7] * 17)
    assert hit(engine, TEXT[:60]) == 32


def test_a_slot_does_not_write_to_its_last_owners_snapshots():
    engine = hybrid(interval=None, at_branches=True, states=1)
    assert [hit(engine, prompt) for prompt in (TEXT[:9], TEXT[:9], [7] * 20, TEXT[:9])] == [0, 0, 0, 8]


def test_no_more_sequences_run_than_have_a_state():
    engine = hybrid(states=2)
    for first in range(3):
        engine.add([first], 3)
    assert len(engine.step().slots) == 2
    assert engine.scheduler.blocks_in_use() == [2]
    engine.finish()


@pytest.mark.parametrize(
    ("budget", "steps"), [(14, [[12], [9, 4], [12], [5]]), (3, [[3], [1], [3], [1]])], ids=["blocks", "tiny budget"]
)
def test_chunks_end_on_whole_blocks_in_arrival_order(budget, steps):
    engine = hybrid(max_num_tokens=budget)
    engine.add(TEXT[:21])
    engine.add(TEXT[50:71])
    assert [engine.step().lengths for _ in steps] == steps
    engine.finish()
