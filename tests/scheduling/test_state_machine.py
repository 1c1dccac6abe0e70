"""Random traffic on small mixed pools. The fake engine checks every step, read and result."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from autodeploy.core.cache_spec import CacheSpec
from autodeploy.errors import RequestError
from autodeploy.scheduling import host_cache
from autodeploy.scheduling.block_pool import BlockPool
from autodeploy.scheduling.hybrid_cache import HybridCache, SnapshotPoints
from autodeploy.scheduling.kv_cache import Hit, KvCache
from autodeploy.scheduling.memory import blocks_needed
from autodeploy.scheduling.pieces import Piece
from autodeploy.scheduling.scheduler import Scheduler
from autodeploy.scheduling.sequence import NO_SLOT, Sequence
from tests.scheduling.fake_engine import EQUAL, FIRST_COME, FORCE, FakeEngine, recurrent, sized

LONGEST = 32
# Prompts are cut from a few texts that part at different places, so that prefixes are often shared.
TEXTS = [[7] * 20, [7] * 6 + [8] * 14, [7] * 12 + [9] * 8, list(range(20))]


class Traffic(RuleBasedStateMachine):
    engine = None

    @initialize(
        pools=st.lists(st.tuples(st.sampled_from([0, 3, 8, 0, 1, 5]), st.integers(0, 6)), min_size=1, max_size=3),
        hybrid=st.none()
        | st.fixed_dictionaries(
            {
                "other_pools": st.integers(0, 3),
                "snapshots": st.sampled_from([3, 20, 1, 0]),
                "states": st.sampled_from([8, 2, 1]),
                "interval": st.sampled_from([2, 1, 3, 0]),
                "at_branches": st.booleans(),
            }
        ),
        block_size=st.sampled_from([2, 4, 1, 3, LONGEST]),
        max_batch_size=st.sampled_from([4, 8, 2, 1]),
        max_num_tokens=st.sampled_from([8, 13, 3, 40, 1]),
        chunking=st.sampled_from([FIRST_COME, EQUAL, FORCE, None]),
        reuse_blocks=st.sampled_from([True, True, False]),
        overlap=st.booleans(),
        host_blocks=st.sampled_from([0, 100, 6, 1]),
    )
    def start(self, pools, hybrid, block_size, overlap, host_blocks, **options):
        def smallest(window):
            return blocks_needed(CacheSpec(1, 1, "float16", window), block_size, LONGEST, options["max_num_tokens"])

        self.pools = [sized(smallest(window) + spare, window, block_size) for window, spare in pools]
        last = []
        if hybrid:
            del self.pools[hybrid["other_pools"] :]
            last = [recurrent(hybrid["snapshots"], hybrid["states"], block_size)]
            options["snapshots"] = SnapshotPoints(hybrid["interval"] * block_size or None, hybrid["at_branches"])
        self.engine = FakeEngine([replace(pool, host_blocks=host_blocks) for pool in self.pools + last], **options)
        self.overlap, self.reuse_blocks, self.groups = overlap, options["reuse_blocks"], count()

    @rule(
        text=st.sampled_from(TEXTS),
        length=st.integers(1, 20),
        max_tokens=st.integers(1, 12),
        stop_tokens=st.sampled_from([frozenset(), frozenset(), frozenset({0})]),
        prompt_top=st.sampled_from([None, None, 0, 2]),
        n=st.integers(1, 3),
        pictures=st.sampled_from([None, None, {0: b"salt"}, {5: b"cat"}, {5: b"dog"}, {4: b"cat"}]),
        takes_drafts=st.sampled_from([True, True, True, False]),
        pieces=st.sampled_from([[], [], [], [(5, 11, True)], [(0, 3, True), (3, 4, False), (6, 14, True)]]),
    )
    def add(self, text, length, n, pieces, **fields):
        fields["pieces"] = tuple(Piece(*piece) for piece in pieces if piece[1] <= length)
        refused = self.engine.chunking is None and length > self.engine.max_num_tokens
        refused |= any(whole and end - start > self.engine.max_num_tokens for start, end, whole in fields["pieces"])
        group = next(self.groups) if n > 1 else None
        for _ in range(n):
            with pytest.raises(RequestError) if refused else nullcontext():
                self.engine.add(text[:length], group=group, **fields)

    @rule(steps=st.integers(1, 6), catch_up=st.booleans(), drafts=st.sampled_from([0, 3, 1, 0, 7]))
    def step(self, steps, catch_up, drafts):
        """Leaves up to two steps in flight for the other rules to meet."""
        self.engine.drafts = drafts
        for _ in range(steps):
            if len(self.engine.uncommitted) > self.overlap:
                self.engine.commit()
            if not self.engine.launch() and self.engine.uncommitted:
                self.engine.commit()
        while catch_up and self.engine.uncommitted:
            self.engine.commit()

    @precondition(lambda self: self.engine.sequences)
    @rule(age=st.integers(0, 7))
    def abort(self, age):
        self.engine.scheduler.abort(self.engine.sequences[-1 - age % len(self.engine.sequences)])

    @precondition(lambda self: self.engine.sequences)
    @rule(age=st.integers(0, 7))
    def pause_or_resume(self, age):
        sequence = self.engine.sequences[-1 - age % len(self.engine.sequences)]
        sequence.paused = not sequence.paused

    @invariant()
    def blocks_in_use_are_those_of_running_sequences(self):
        running = [sequence for sequence in self.engine.sequences if sequence.slot != NO_SLOT]
        assert not any(sequence.finish_reason for sequence in running)
        assert self.engine.scheduler.running == len(running)
        self.engine.check_for_leaks()
        in_use = self.engine.scheduler.blocks_in_use()
        # A state each, and at most a snapshot for each block that it has not yet offered.
        unpublished = sum(sequence.columns - sequence.published for sequence in running)
        assert all(len(running) <= count <= len(running) + unpublished for count in in_use[len(self.pools) :]), "leak"

    @invariant()
    def only_siblings_share_when_reuse_is_off(self):
        assert self.reuse_blocks or not any(r.cached_tokens for r in self.engine.sequences if r.group is None)

    def teardown(self):
        if self.engine and sys.exception() is None:  # or a second failure would hide the first
            self.engine.finish(self.overlap)


def test_random_traffic(monkeypatch):
    monkeypatch.setattr(host_cache, "STEP_BYTES", 24)  # a few blocks, so that a prefix takes several steps to load
    run_state_machine_as_test(Traffic, settings=settings(max_examples=300, stateful_step_count=30))


def leak_one_block(patch):
    release = BlockPool.release
    patch.setattr(BlockPool, "release", lambda self, blocks: release(self, list(blocks)[1:]))


def release_a_token_early(patch):
    first_column = BlockPool.first_column

    def early(self, position):
        return first_column(self, position + (self.sized.pool.spec.window > 1))

    patch.setattr(BlockPool, "first_column", early)


def share_without_counting(patch):
    share = BlockPool.share
    patch.setattr(BlockPool, "share", lambda self, blocks: share(self, [b for b in blocks if b not in self._holders]))
    release = BlockPool.release
    patch.setattr(BlockPool, "release", lambda self, blocks: release(self, [b for b in blocks if b in self._holders]))


def write_into_the_last_shared_block(patch):
    attach = KvCache.attach

    def rewound(self, sequence, hit, step):
        attach(self, sequence, hit, step)
        if (
            hit.columns
            and not sequence.scored
            and type(self) is KvCache
            and not any(pool.sized.pool.spec.window for pool in self.pools)
        ):
            sequence.computed -= 1

    patch.setattr(KvCache, "attach", rewound)


def take_the_minimum_of_per_pool_hits(patch):
    sound = KvCache.find

    def find(self, sequence, *elsewhere):
        if sequence.pieces:  # The plant would also end a hit inside one, which is another fault.
            return sound(self, sequence, *elsewhere)
        hashes = self.usable_hashes(sequence)
        found = [pool.find(hashes, len(hashes)) for pool in self.reusable_pools]
        columns = min(length for length, _ in found)
        return Hit(columns, [blocks[: max(0, len(blocks) - length + columns)] for length, blocks in found])

    patch.setattr(KvCache, "find", find)


def hash_blocks_without_their_prefix(patch):
    chained = KvCache._hash

    def unchained(self, sequence, columns):
        chained(self, sequence, columns)
        size = self.block_size
        sequence.hashes[:] = [bytes(sequence.tokens[at * size : (at + 1) * size]) for at in range(len(sequence.hashes))]

    patch.setattr(KvCache, "_hash", unchained)


def hit_past_unscored_tokens(patch):
    patch.setattr(Sequence, "skippable", property(lambda self: len(self.tokens) - 1))


def forget_preempted_sequences(patch):
    patch.setattr(Scheduler, "_preempt", lambda self: self._vacate((self._prefilling or self._decoding)[-1]))


def forget_to_restore(patch):
    attach = HybridCache.attach

    def forgetful(self, sequence, hit, step):
        attach(self, sequence, hit, step)
        step.copies.clear()

    patch.setattr(HybridCache, "attach", forgetful)


def ignore_the_hash_keys(patch):
    add = Scheduler.add

    def keyless(self, sequence):
        sequence.hash_keys = ()
        add(self, sequence)

    patch.setattr(Scheduler, "add", keyless)


def release_as_if_every_draft_were_accepted(patch):
    patch.setattr(Sequence, "settled", property(lambda self: self.computed))


def never_rewind(patch):
    commit = Scheduler.commit

    def optimistic(self, step, samples):
        before = {sequence: sequence.computed for sequence in self.spans(step)}
        gains = commit(self, step, samples)
        for sequence, computed in before.items():
            sequence.computed = computed
        return gains

    patch.setattr(Scheduler, "commit", optimistic)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (leak_one_block, "leak|left unfinished"),
        (release_a_token_early, "stale read|write to a shared block"),
        (share_without_counting, "stale read|write to a shared block|leak"),
        (write_into_the_last_shared_block, "write to a shared block"),
        (take_the_minimum_of_per_pool_hits, "stale read|stale state"),
        (hash_blocks_without_their_prefix, "stale read|stale state"),
        (hit_past_unscored_tokens, "wrong row"),
        (forget_preempted_sequences, "left unfinished"),
        (forget_to_restore, "stale state"),
        (ignore_the_hash_keys, "stale read|stale state"),
        (release_as_if_every_draft_were_accepted, "stale read|write to a shared block"),
        (never_rewind, "stale read|left unfinished|wrong output"),
    ],
)
def test_planted_bug_is_caught(plant, symptom, monkeypatch):
    plant(monkeypatch)
    search = settings(max_examples=2000, stateful_step_count=30, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match=symptom):
        run_state_machine_as_test(Traffic, settings=search)
