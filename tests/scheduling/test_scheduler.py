"""What the scheduler should choose. That every choice is safe is the state machine's request."""

import sys

import pytest

from autodeploy.core.step import PENDING
from autodeploy.errors import RequestError
from tests.scheduling.fake_engine import EQUAL, FIRST_COME, FakeEngine, alone, sized

POLICIES = pytest.mark.parametrize("chunking", [FIRST_COME, EQUAL, None])


def text(length, first=100):
    return list(range(first, first + length))


@pytest.mark.parametrize("chunk", [3, 8, 13])
def test_sliding_pool_holds_a_window_and_a_chunk(chunk):
    # 7 tokens of window before the chunk, at any alignment.
    engine = FakeEngine([sized(15), sized({3: 4, 8: 5, 13: 6}[chunk], window=8)], max_num_tokens=chunk)
    sequence = engine.add(text(40), max_tokens=20)
    while engine.step():
        assert engine.scheduler.blocks_in_use()[1] <= 3
    assert sequence.tokens == alone(sequence) and engine.scheduler.counts.preemptions == 0


def test_prompt_that_can_never_fit_is_refused_and_the_queue_goes_on():
    engine = FakeEngine([sized(16)])
    engine.add(text(10), max_tokens=3)
    with pytest.raises(RequestError, match=r"100 tokens in a KV pool of 64.*kv_cache_config\.max_tokens"):
        engine.add(text(100))
    engine.add(text(60), max_tokens=5)  # fills the pool: the last token is never cached
    with pytest.raises(RequestError, match="lower max_tokens"):
        engine.add(text(60), max_tokens=6)
    engine.finish()


@pytest.mark.parametrize(
    ("length", "max_tokens", "message"),
    [(0, 1, "empty"), (4, 0, "no room for output"), (9, 1, "enable_chunked_prefill.*max_num_tokens")],
)
def test_refusals_name_the_remedy(length, max_tokens, message):
    engine = FakeEngine([sized(16)], max_num_tokens=8, chunking=None)
    with pytest.raises(RequestError, match=message):
        engine.add(text(length), max_tokens)
    assert not engine.scheduler.has_work


@pytest.mark.parametrize(
    ("chunking", "steps"),
    [
        (FIRST_COME, [[12], [8, 2, 2], [12], [6]]),
        (EQUAL, [[5, 2, 5], [6, 6], [6, 6], [3, 3]]),
    ],
)
def test_chunking_policies(chunking, steps):
    engine = FakeEngine([sized(20)], max_num_tokens=12, chunking=chunking)
    for first, length in [(100, 20), (200, 2), (300, 20)]:
        engine.add(text(length, first))
    assert [step.lengths for step in iter(engine.step, None)] == steps


@pytest.mark.parametrize("chunking", [FIRST_COME, EQUAL])
def test_long_prompt_does_not_starve_a_decode(chunking):
    engine = FakeEngine([sized(40)], max_num_tokens=8, chunking=chunking)
    engine.add(text(2), max_tokens=20)
    engine.step()
    engine.add(text(70, 200))
    assert [engine.step().lengths for _ in range(10)] == [[1, 7]] * 10


def test_prompt_waits_for_room_for_all_of_it():
    engine = FakeEngine([sized(10)], max_num_tokens=8)
    engine.add(text(8), max_tokens=8)
    engine.add(text(36, 200))
    engine.finish()
    assert engine.scheduler.counts.preemptions == 0


@pytest.mark.parametrize(("reuse_blocks", "hit"), [(True, 20), (False, 0)])
def test_next_turn_reuses_prompt_and_output(reuse_blocks, hit):
    engine = FakeEngine([sized(20), sized(20, window=6)], reuse_blocks=reuse_blocks)
    first = engine.add(text(10), max_tokens=11)
    engine.finish()
    second = engine.add([*first.tokens, *text(5)])
    engine.finish()
    assert (first.cached_tokens, second.cached_tokens, engine.scheduler.counts.prefix_hit_tokens) == (0, hit, hit)


def test_sliding_hit_implies_none_at_a_shorter_length():
    engine = FakeEngine([sized(40), sized(4, window=5)], max_num_tokens=4)
    hits = []
    for length in [32, 33, 13]:
        hits.append(engine.add(text(length)))
        engine.finish()
    assert [sequence.cached_tokens for sequence in hits] == [0, 32, 0]


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    engine = FakeEngine([sized(7)])

    def hit(first, length=9):
        sequence = engine.add(text(length, first))
        engine.finish()
        return sequence.cached_tokens

    assert [hit(100), hit(200), hit(100)] == [0, 0, 8]
    assert hit(300, length=13) == 0  # three blocks are empty and it needs four
    assert [hit(100), hit(200)] == [8, 4]


@POLICIES
@pytest.mark.parametrize("reuse_blocks", [True, False])
def test_siblings_compute_their_prompt_once(chunking, reuse_blocks):
    engine = FakeEngine([sized(40), sized(40, window=6)], chunking=chunking, reuse_blocks=reuse_blocks)
    groups = [[engine.add(text(18, 100 * group), 2, group=group) for _ in range(4)] for group in (1, 2)]
    assert engine.step().lengths == [18, 18]  # waiting siblings do not hold up the queue
    engine.finish()
    assert [[sequence.cached_tokens for sequence in group] for group in groups] == [[0, 16, 16, 16]] * 2


def test_groups_share_nothing_with_each_other_when_reuse_is_off():
    engine = FakeEngine([sized(40)], reuse_blocks=False)
    for group in (0, 1, None):
        engine.add(text(18), group=group)
        engine.finish()
    assert engine.scheduler.counts.prefix_hit_tokens == 0


@pytest.mark.parametrize("chunking", [FIRST_COME, EQUAL])
def test_prefix_that_arrives_together_is_computed_once(chunking):
    engine = FakeEngine([sized(40)], max_num_tokens=10, chunking=chunking)
    for first in (200, 300, 400):
        engine.add(text(24) + text(3, first))
    engine.finish()
    assert engine.computed_tokens == 24 + 3 * 3


def test_scoring_takes_no_hit_on_a_cached_prompt():
    engine = FakeEngine([sized(20)], max_num_tokens=5)
    for _ in range(2):
        sequence = engine.add(text(13), prompt_top=1)
        engine.finish()
        assert engine.targets[sequence] == text(13)[1:] and sequence.cached_tokens == 0


def test_scoring_resumes_after_preemption():
    engine = FakeEngine([sized(7)], max_num_tokens=3, reuse_blocks=False)
    engine.add(text(2), max_tokens=14)
    sequence = engine.add(text(23, 200), prompt_top=0)
    while not engine.scheduler.counts.preemptions:
        engine.step()
    assert 0 < len(engine.targets[sequence]) < 22
    engine.finish()
    assert engine.targets[sequence] == text(23, 200)[1:]


@POLICIES
@pytest.mark.parametrize("overlap", [False, True])
def test_preemption_changes_no_output(chunking, overlap):
    """The recomputes outgrow a step, so they are split even with chunking off."""
    engine = FakeEngine([sized(8)], max_num_tokens=6, chunking=chunking, reuse_blocks=False)
    sequences = [engine.add(text(3, first), max_tokens=25) for first in (100, 200, 300)]
    engine.finish(overlap)
    assert engine.scheduler.counts.preemptions >= 2
    assert [sequence.tokens for sequence in sequences] == [alone(sequence) for sequence in sequences]


def test_overlap_wastes_one_span_after_a_stop():
    engine = FakeEngine([sized(8)])
    sequence = engine.add(text(3), max_tokens=9, stop_tokens=frozenset({42}))
    first, second = engine.launch(), engine.launch()
    assert second.tokens == [PENDING]
    assert engine.scheduler.commit(first, [[42]]) == [(sequence, [42])]
    assert engine.scheduler.commit(second, [[1]]) == [None]
    assert (list(sequence.tokens), sequence.finish_reason) == ([*text(3), 42], "stop")


def test_slot_is_handed_on_while_the_last_sample_is_in_flight():
    engine = FakeEngine([sized(8)], max_batch_size=1)
    engine.add([1])
    engine.add([2])
    assert [engine.launch().tokens, engine.launch().tokens] == [[1], [2]]
    engine.finish()


def test_abort_frees_everything_in_every_state():
    engine = FakeEngine([sized(20), sized(20, window=6)], max_num_tokens=8)
    sequences = [engine.add(text(3), max_tokens=9), engine.add(text(30, 200)), engine.add(text(3, 300))]
    engine.launch()
    engine.launch()
    assert (engine.scheduler.running, engine.scheduler.waiting) == (2, 1)
    for sequence in sequences * 2:
        engine.scheduler.abort(sequence)
    assert engine.scheduler.blocks_in_use() == [0, 0] and engine.scheduler.schedule() is None
    engine.finish()
    assert [(len(r.tokens), r.finish_reason) for r in sequences] == [(3, "abort"), (30, "abort"), (3, "abort")]


def test_slabs_limit_the_batch_and_are_never_preempted():
    engine = FakeEngine([sized(2, block_size=128), sized(2, window=8, block_size=128)], reuse_blocks=False)
    for _ in range(3):
        engine.add(text(8), max_tokens=120)
    assert engine.step().lengths == [8, 8]
    engine.finish(overlap=True)
    assert engine.scheduler.counts.preemptions == 0


def lines_run_by_decode_steps(queue=3, context=40, cached=20):
    """With a queue whose head has a prefix hit, and a slot, but is short of blocks."""
    blocks = cached + context // 4 + 10
    engine = FakeEngine([sized(blocks)], max_num_tokens=4096)
    engine.add(text(4 * blocks, 5000))
    engine.add(text(context), max_tokens=30)
    for _ in range(queue):
        engine.add(text(context) + text(4 * blocks - context, 9000))
    for _ in range(3):
        engine.step()
    lines = []

    def trace(frame, event, arg):
        if "scheduling" in frame.f_code.co_filename:  # not a finalizer that the garbage collector happens to run
            lines.append(event)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        for _ in range(16):
            engine.scheduler.commit(engine.scheduler.schedule(), [[1]])
    finally:
        sys.settrace(previous)
    assert engine.scheduler.waiting == queue
    return lines.count("line")


@pytest.mark.parametrize("tenfold", [{"queue": 30}, {"context": 400}, {"cached": 200}])
def test_decode_work_does_not_grow(tenfold):
    assert lines_run_by_decode_steps(**tenfold) == lines_run_by_decode_steps() > 0


def test_prompts_may_be_held_to_a_share_for_each_sequence_that_decodes():
    engine = FakeEngine([sized(64)], max_num_tokens=32)
    engine.scheduler._prefill_per_decode = 3
    for start in (0, 100):
        engine.add(text(4, start), max_tokens=3)
    engine.step()
    engine.add(text(60, 200))
    engine.add(text(9, 300))
    assert [engine.step().lengths for _ in range(3)] == [[1, 1, 6], [1, 1, 6], [32]]
    engine.finish()


def test_a_scored_prompt_takes_short_chunks_only_beside_a_decode_and_holds_up_no_prompt():
    engine = FakeEngine([sized(64)], max_num_tokens=32)
    engine.scheduler._scored_chunk = 2
    engine.add(text(4), max_tokens=3)
    engine.step()
    scored = engine.add(text(60, 200), prompt_top=1)
    later = engine.add(text(9, 300))
    engine.step()
    assert (scored.computed, later.finish_reason) == (2, "length")
    engine.step()
    engine.step()
    assert scored.computed == 4 + 32
    engine.finish()
