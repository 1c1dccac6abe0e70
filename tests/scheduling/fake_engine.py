"""The real scheduler on a fake device, whose every cache entry is the token prefix that produced it."""

import zlib
from array import array
from collections import defaultdict, deque
from itertools import count

from autodeploy.core.cache_spec import CacheSpec, Pool, SizedPool, StateSpec
from autodeploy.core.step import PENDING
from autodeploy.scheduling.scheduler import Scheduler
from autodeploy.scheduling.sequence import NO_SLOT, HashKey, Sequence

FIRST_COME, EQUAL, FORCE = "FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS", "FORCE_CHUNK"
VOCAB = 5
MOST_PIECES = 2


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
    """Knows only what the steps tell it. A sequence's `params` is its seed.

    Its extra "pictures" maps positions to inputs other than tokens, which shape the cache as tokens do.
    """

    def __init__(self, pools):
        self.pools = [pool for pool in pools if not pool.states]
        self.recurrent = pools[-1] if pools[-1].states else None
        self.states, self.snapshot_table = {}, {}  # by block, by slot and column
        self.cache = {}  # by pool, block and offset
        self.admissions, self.tables, self.tokens = {}, {}, {}  # by slot
        self.spans = []  # of the latest step, with their true starts

    def run(self, step):
        for admission in step.admitted:
            self.admissions[admission.slot] = admission
            self.tables[admission.slot] = {}
            self.tokens[admission.slot] = list(admission.tokens)
        self.assign(step.new_blocks)
        for pool, source, target in step.copies:
            self.write_block(pool, target, self.read_block(pool, source))
        # A background copy may run at any time during the step, so its source must not change and its target is junk.
        sources = [self.read_block(pool, source) for pool, source, _ in step.background_copies]
        for pool, _, target in step.background_copies:
            self.write_block(pool, target, None)

        self.spans, given = [], iter(step.tokens)
        for span, (slot, start, length) in enumerate(zip(step.slots, step.starts, step.lengths, strict=True)):
            tokens = [next(given) for _ in range(length)]
            self.spans.append((slot, self.resolve(slot, start, tokens, step.drafts.get(span, 0)), length))
        for pool in range(len(self.pools)):
            for slot, start, length in self.spans:
                for position in range(start, start + length):
                    self.cache[self.address(pool, slot, position)] = self.prefix(slot, position + 1)
            for slot, start, length in self.spans:
                for position in range(self.first_seen(pool, start), start + length):
                    found = self.cache.get(self.address(pool, slot, position))
                    assert found == self.prefix(slot, position + 1), "stale read"
        if self.recurrent:
            self.advance_states()
        for (pool, source, target), contents in zip(step.background_copies, sources, strict=True):
            assert self.read_block(pool, source) == contents and not self.read_block(pool, target), "racing copy"
            self.write_block(pool, target, contents)
        return [self.verify(*self.spans[span], step.drafts.get(span, 0)) for span in step.sampled]

    def read_block(self, pool, block):
        if pool == len(self.pools):
            assert -self.recurrent.host_blocks <= block
            return self.states.get(block)
        assert -self.pools[pool].host_blocks <= block
        entries = [self.cache.get((pool, block, offset)) for offset in range(self.pools[pool].tokens_per_block)]
        return entries if any(entries) else None

    def write_block(self, pool, block, contents):
        if pool == len(self.pools):
            self.states[block] = contents
            return
        for offset in range(self.pools[pool].tokens_per_block):
            self.cache[pool, block, offset] = contents and contents[offset]

    def assign(self, new_blocks):
        cells = [
            (pool, slot, column, block)
            for pool, slot, first, blocks in new_blocks
            for column, block in enumerate(blocks, first)
        ]
        assert len({cell[:3] for cell in cells}) == len(cells), "two entries for one cell"
        for pool, slot, column, block in cells:
            if pool == len(self.pools):
                assert 0 <= block <= self.recurrent.blocks
                self.snapshot_table[slot, column] = block  # like the device's, it keeps what earlier sequences left
            else:
                assert 1 <= block <= self.pools[pool].blocks
                self.tables[slot][pool, column] = block

    def resolve(self, slot, start, tokens, drafts):
        """Check a span's tokens, add its drafts to the slot's, and give its true start."""
        own, known = self.tokens[slot], len(tokens) - drafts
        if tokens[0] == PENDING:
            assert known == 1 and len(own) > len(self.admissions[slot].tokens), "wrong token"
            assert len(own) - 1 <= start, "the host's bound is too low"
            start = len(own) - 1
        else:
            assert tokens[:known] == own[start : start + known], "wrong token"
        assert tokens[known:] == [PENDING - number for number in range(1, drafts + 1)], "wrong token"
        assert not drafts or start == len(own) - 1, "drafts before the last token"
        for _ in range(drafts):
            is_right = zlib.crc32(repr((slot, *own)).encode()) % 3
            own.append((sample(self.admissions[slot].params, own) + (not is_right)) % VOCAB)
        return start

    def verify(self, slot, start, length, drafts):
        """Sample until a draft differs, and forget the drafts from there on."""
        own = self.tokens[slot]
        assert start + length == len(own), "sampled before the last token"
        first = len(own) - drafts
        for end in range(first, len(own) + 1):
            token = sample(self.admissions[slot].params, own[:end])
            if own[end : end + 1] != [token]:
                break
        own[end:] = [token]
        if self.recurrent and drafts:
            self.states[self.recurrent.state_block(slot)] = self.prefix(slot, end)
        return own[first:]

    def prefix(self, slot, length):
        pictures = self.admissions[slot].extras.get("pictures", {})
        return self.tokens[slot][:length], {at: picture for at, picture in pictures.items() if at < length}

    def advance_states(self):
        for slot, start, length in self.spans:
            assert slot < self.recurrent.states, "no state reserved"
            state = self.recurrent.state_block(slot)
            assert not start or self.states.get(state) == self.prefix(slot, start), "stale state"
            for end in range(start + 1, start + length + 1):
                self.states[state] = self.prefix(slot, end)
                columns, rest = divmod(end, self.recurrent.tokens_per_block)
                if not rest and (block := self.snapshot_table.get((slot, columns - 1))):
                    self.states[block] = self.states[state]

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
            most_pieces=MOST_PIECES,
        )
        self.runner = FakeRunner(pools)
        self.max_batch_size, self.max_num_tokens, self.chunking = max_batch_size, max_num_tokens, chunking
        self.sequences = []
        self.uncommitted = deque()
        self.targets = defaultdict(list)
        self.computed_tokens = 0
        self.drafts = 0  # that the next steps ask for
        self._ids = count()

    def add(self, prompt, max_tokens=1, pictures=None, **fields):
        number = next(self._ids)
        if pictures:
            fields["extras"] = {"pictures": pictures}
            fields["hash_keys"] = tuple(HashKey(at, picture) for at, picture in pictures.items())
        sequence = Sequence(number, array("I", prompt), number, len(prompt) + max_tokens, **fields)
        self.scheduler.add(sequence)
        self.sequences.append(sequence)
        return sequence

    def launch(self):
        decoding = [r for r in self.sequences if r.slot != NO_SLOT and r.computed in self._decode_positions(r)]
        decoding = [r for r in decoding if not r.paused and not r.unverified]  # the others may sit a step out
        self.check_for_leaks()
        step = self.scheduler.schedule(self.drafts)
        if step is None:
            paused = any(r.paused and r.slot != NO_SLOT for r in self.sequences)
            assert self.uncommitted or paused or not self.scheduler.has_work, "left unfinished"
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
        before = [len(sequence.tokens) for sequence in sequences]
        gains = self.scheduler.commit(step, samples)
        assert [gain and gain.sequence for gain in gains] == expected
        for gain, length in zip(gains, before, strict=True):
            assert not gain or gain.tokens == gain.sequence.tokens[length:].tolist()

    def step(self):
        step = self.launch()
        while self.uncommitted:
            self.commit()
        return step

    def finish(self, overlap=False):
        """Run until nothing is left, and check every result."""
        for sequence in self.sequences:
            sequence.paused = False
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

    def check_for_leaks(self):
        running = [sequence for sequence in self.sequences if sequence.slot != NO_SLOT]
        pools = range(len(self.runner.pools))
        held = [len({block for sequence in running for block in sequence.blocks[pool]}) for pool in pools]
        assert self.scheduler.blocks_in_use()[: len(held)] == held, "leak"

    def _decode_positions(self, sequence):
        """Where a running sequence is once it has sampled since its admission, and while it needs another token."""
        return range(len(self.runner.admissions[sequence.slot].tokens), sequence.max_len - 1)

    def _check_shape(self, step, sequences):
        assert len(step.tokens) <= self.max_num_tokens
        assert len(set(step.slots)) == len(step.slots) == len(sequences)
        assert all(0 <= slot < self.max_batch_size for slot in step.slots)
        has_pieces = any(sequence.pieces for sequence in self.sequences)  # They may leave a new prompt no share.
        assert has_pieces or {admission.slot for admission in step.admitted} <= set(step.slots)
        begun = 0
        assert not step.drafts or (not step.admitted and len(step.sampled) == len(step.slots)), "drafts beside a prompt"
        assert step.lengths == sorted(step.lengths, key=lambda length: length > 1)
        for sequence, start, length in zip(sequences, step.starts, step.lengths, strict=True):
            assert sequence.takes_drafts or length == 1 or start + length <= len(sequence.tokens), "unwanted drafts"
            assert sequence.finish_reason is None and start < start + length < sequence.max_len
            for first, end, whole in sequence.pieces:
                begun += start <= first < start + length
                assert not (whole and (first < start < end or first < start + length < end)), "split a whole piece"
            assert begun <= MOST_PIECES
            if self.chunking is None and len(sequence.tokens) <= self.max_num_tokens and not has_pieces:
                assert start + length >= len(sequence.tokens), "chunked with chunking off"

    def _check_writes(self, step):
        needed = {r.slot: (r.settled, r.settled) for r in self.sequences if r.slot != NO_SLOT}
        for slot, start, length in self.runner.spans:
            needed[slot] = (start, start + length)
        read = {slot: self.runner.blocks(slot, *span, write=False) for slot, span in needed.items()}
        for slot in step.slots:
            written = self.runner.blocks(slot, *needed[slot], write=True)
            assert all(written.isdisjoint(read[other]) for other in read if other != slot), "write to a shared block"

    def _check_result(self, sequence):
        tokens, targets = alone(sequence), self.targets[sequence]
        wanted = [] if sequence.prompt_top is None else tokens[1 : sequence.prompt_len].tolist()
        if sequence.finish_reason == "abort":
            assert sequence.tokens == tokens[: len(sequence.tokens)] and targets == wanted[: len(targets)]
        else:
            assert sequence.tokens == tokens, "wrong output"
            assert targets == wanted, "wrong rows scored"
            assert sequence.finish_reason == ("stop" if tokens[-1] in sequence.stop_tokens else "length")
