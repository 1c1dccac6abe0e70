"""The real scheduler on a fake device, whose every cache entry is the token prefix that produced it."""

import zlib
from collections import defaultdict, deque
from itertools import count

from autodeploy.core.cache_spec import CacheSpec, Pool, SizedPool, StateSpec
from autodeploy.core.step import PENDING
from autodeploy.scheduling.scheduler import Scheduler
from autodeploy.scheduling.sequence import NO_SLOT, Sequence

FIRST_COME, EQUAL, FORCE = "FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS", "FORCE_CHUNK"
VOCAB = 5


def sized(blocks, window=0, block_size=4):
    return SizedPool(Pool(CacheSpec(1, 1, "float16", window), 1), 1.0, blocks, block_size)


def recurrent(snapshots, states=8, block_size=4):
    return SizedPool(Pool(StateSpec(size=1, layers=1), 1), 1.0, snapshots, block_size, states)


def sample(seed, tokens):
    return zlib.crc32(repr((seed, *tokens)).encode()) % VOCAB


def alone(sequence):
    """The tokens that a sequence ends with when nothing else happens."""
    tokens = sequence.tokens[: sequence.prompt_len]
    while True:
        tokens.append(sample(sequence.params, tokens))
        if len(tokens) == sequence.max_len or tokens[-1] in sequence.stop_tokens:
            return tokens


class FakeRunner:
    """Knows only what the steps tell it. A sequence's `params` is its seed."""

    def __init__(self, pools):
        self.pools = [pool for pool in pools if not pool.states]
        self.recurrent = pools[-1] if pools[-1].states else None
        self.states, self.snapshots, self.snapshot_table = {}, {}, {}  # by slot, by block, by slot and column
        self.cache = {}  # by pool, block and offset
        self.admissions, self.tables, self.tokens = {}, {}, {}  # by slot

    def run(self, step):
        for admission in step.admitted:
            self.admissions[admission.slot] = admission
            self.tables[admission.slot] = {}
            self.tokens[admission.slot] = list(admission.tokens)
        assert len({entry[:3] for entry in step.new_blocks}) == len(step.new_blocks), "two entries for one cell"
        for pool, slot, column, block in step.new_blocks:
            if pool == len(self.pools):
                assert 0 <= block <= self.recurrent.blocks
                self.snapshot_table[slot, column] = block  # like the device's, it keeps what earlier sequences left
            else:
                assert 1 <= block <= self.pools[pool].blocks
                self.tables[slot][pool, column] = block

        spans = list(zip(step.slots, step.starts, step.lengths, strict=True))
        rows = [(slot, position) for slot, start, length in spans for position in range(start, start + length)]
        for (slot, position), token in zip(rows, step.tokens, strict=True):
            if token == PENDING:
                assert position == len(self.tokens[slot]) - 1 >= len(self.admissions[slot].tokens), "wrong token"
            else:
                assert token == self.tokens[slot][position], "wrong token"
        for pool in range(len(self.pools)):
            for slot, position in rows:
                self.cache[self.address(pool, slot, position)] = self.tokens[slot][: position + 1]
            for slot, start, length in spans:
                for position in range(self.first_seen(pool, start), start + length):
                    found = self.cache.get(self.address(pool, slot, position))
                    assert found == self.tokens[slot][: position + 1], "stale read"
        if self.recurrent:
            self.advance_states(step.restored, rows)

        samples = []
        for slot, start, length in (spans[span] for span in step.sampled):
            assert start + length == len(self.tokens[slot]), "sampled before the last token"
            samples.append(sample(self.admissions[slot].params, self.tokens[slot]))
            self.tokens[slot].append(samples[-1])
        return samples

    def advance_states(self, restored, rows):
        for slot, block in restored:
            self.states[slot] = self.snapshots.get(block)
        for slot, position in rows:
            assert slot < self.recurrent.states, "no state reserved"
            assert not position or self.states.get(slot) == self.tokens[slot][:position], "stale state"
            self.states[slot] = self.tokens[slot][: position + 1]
            columns, rest = divmod(position + 1, self.recurrent.tokens_per_block)
            if not rest and (block := self.snapshot_table.get((slot, columns - 1))):
                self.snapshots[block] = self.states[slot]

    def first_seen(self, pool, position):
        window = self.pools[pool].pool.spec.window
        return max(0, position + 1 - window) if window else 0

    def address(self, pool, slot, position):
        column, offset = divmod(position, self.pools[pool].tokens_per_block)
        assert (pool, column) in self.tables[slot], "stale read of the block table"
        return pool, self.tables[slot][pool, column], offset

    def blocks(self, slot, start, end, write):
        """The blocks that computing positions `start` to `end` writes, or else reads."""
        return {
            self.address(pool, slot, position)[:2]
            for pool in range(len(self.pools))
            for position in range(start if write else self.first_seen(pool, start), end)
        }


class FakeEngine:
    def __init__(
        self, pools, max_batch_size=8, max_num_tokens=64, chunking=FIRST_COME, reuse_blocks=True, snapshots=None
    ):
        self.scheduler = Scheduler(
            pools,
            max_batch_size=max_batch_size,
            max_num_tokens=max_num_tokens,
            chunking=chunking,
            reuse_blocks=reuse_blocks,
            chunk_unit=pools[0].tokens_per_block if chunking == FORCE else 1,
            snapshots=snapshots,
        )
        self.runner = FakeRunner(pools)
        self.max_batch_size, self.max_num_tokens, self.chunking = max_batch_size, max_num_tokens, chunking
        self.sequences = []
        self.uncommitted = deque()
        self.targets = defaultdict(list)
        self.computed_tokens = 0
        self._ids = count()

    def add(self, prompt, max_tokens=1, **fields):
        number = next(self._ids)
        sequence = Sequence(number, list(prompt), number, len(prompt) + max_tokens, **fields)
        self.scheduler.add(sequence)
        self.sequences.append(sequence)
        return sequence

    def launch(self):
        decoding = [r for r in self.sequences if r.slot != NO_SLOT and r.computed in self._decode_positions(r)]
        step = self.scheduler.schedule()
        if step is None:
            assert self.uncommitted or not self.scheduler.has_work, "left unfinished"
            return None
        sequences = self.scheduler.spans(step)
        assert all(sequence in sequences or sequence.slot == NO_SLOT for sequence in decoding), "starved decode"
        self._check_shape(step, sequences)
        self.uncommitted.append((step, self.runner.run(step)))
        self._check_writes(step)
        for span, targets, top in step.scored:
            sequence = sequences[span]
            assert 0 < len(targets) <= step.lengths[span] and top == sequence.prompt_top
            assert step.starts[span] == len(self.targets[sequence]), "scored from the wrong row"
            self.targets[sequence] += targets
        self.computed_tokens += len(step.tokens)
        return step

    def commit(self):
        step, samples = self.uncommitted.popleft()
        sequences = [self.scheduler.spans(step)[span] for span in step.sampled]
        expected = [None if sequence.finish_reason else sequence for sequence in sequences]
        assert self.scheduler.commit(step, samples) == expected

    def step(self):
        step = self.launch()
        while self.uncommitted:
            self.commit()
        return step

    def finish(self, overlap=False):
        """Run until nothing is left, and check every result."""
        for _ in range(5000):
            if not self.scheduler.has_work:
                break
            launched = len(self.uncommitted) < 2 and self.launch()
            if not (overlap and launched and len(self.uncommitted) == 1):
                self.commit()
        assert all(sequence.finish_reason for sequence in self.sequences), "left unfinished"
        assert not any(self.scheduler.blocks_in_use()), "leak"
        for sequence in self.sequences:
            self._check_result(sequence)

    def _decode_positions(self, sequence):
        """Where a running sequence is once it has sampled since its admission, and while it needs another token."""
        return range(len(self.runner.admissions[sequence.slot].tokens), sequence.max_len - 1)

    def _check_shape(self, step, sequences):
        assert len(step.tokens) <= self.max_num_tokens
        assert len(set(step.slots)) == len(step.slots) == len(sequences)
        assert all(0 <= slot < self.max_batch_size for slot in step.slots)
        assert {admission.slot for admission in step.admitted} <= set(step.slots)
        assert step.lengths == sorted(step.lengths, key=lambda length: length > 1)
        for sequence, start, length in zip(sequences, step.starts, step.lengths, strict=True):
            assert sequence.finish_reason is None and start < start + length < sequence.max_len
            if self.chunking is None and len(sequence.tokens) <= self.max_num_tokens:
                assert start + length >= len(sequence.tokens), "chunked with chunking off"

    def _check_writes(self, step):
        needed = {r.slot: (r.computed, r.computed) for r in self.sequences if r.slot != NO_SLOT}
        for slot, start, length in zip(step.slots, step.starts, step.lengths, strict=True):
            needed[slot] = (start, start + length)
        read = {slot: self.runner.blocks(slot, *span, write=False) for slot, span in needed.items()}
        for slot in step.slots:
            written = self.runner.blocks(slot, *needed[slot], write=True)
            assert all(written.isdisjoint(read[other]) for other in read if other != slot), "write to a shared block"

    def _check_result(self, sequence):
        tokens, targets = alone(sequence), self.targets[sequence]
        wanted = [] if sequence.prompt_top is None else tokens[1 : sequence.prompt_len]
        if sequence.finish_reason == "abort":
            assert sequence.tokens == tokens[: len(sequence.tokens)] and targets == wanted[: len(targets)]
        else:
            assert sequence.tokens == tokens, "wrong output"
            assert targets == wanted, "wrong rows scored"
            assert sequence.finish_reason == ("stop" if tokens[-1] in sequence.stop_tokens else "length")
