"""Decides what each step computes: first a token for every decoding sequence, then prompts with what is left."""

from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import NamedTuple

from autodeploy.core.cache_spec import SizedPool
from autodeploy.core.step import NOT_FINITE, PENDING, Admission, Scoring, Step
from autodeploy.scheduling.capacity import Capacity
from autodeploy.scheduling.chunking import POLICIES, equal_progress, first_come_first_served, whole_units
from autodeploy.scheduling.gates import Gate, Verdict
from autodeploy.scheduling.host_cache import HostCache
from autodeploy.scheduling.hybrid_cache import HybridCache, SnapshotPoints
from autodeploy.scheduling.kv_cache import Hit, KvCache
from autodeploy.scheduling.pieces import Chunk, fit
from autodeploy.scheduling.sequence import NO_SLOT, Sequence


class _Need(NamedTuple):
    """What it takes to admit a sequence."""

    sequence: Sequence
    tokens: int  # of this step's budget
    blocks: list[int]  # of each pool

    def met_by(self, tokens: int, blocks: list[int]) -> bool:
        return self.tokens <= tokens and all(need <= have for need, have in zip(self.blocks, blocks, strict=True))


class _Span(NamedTuple):
    """A sequence's share of a step."""

    sequence: Sequence
    length: int
    drafts: int = 0  # This many of its last tokens are drafts.


class Gain(NamedTuple):
    """The tokens that a commit has added to a sequence."""

    sequence: Sequence
    tokens: list[int]


@dataclass(slots=True)
class Counts:
    """Totals since the start, under their names in `stats()`."""

    steps: int = 0
    preemptions: int = 0
    prefix_hit_tokens: int = 0
    host_hit_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """Every step from `schedule` must be run, and committed, in order. The next may be scheduled before that."""

    def __init__(
        self,
        pools: list[SizedPool],
        *,
        max_batch_size: int,
        max_num_tokens: int,
        chunking: str | None,
        reuse_blocks: bool,
        chunk_unit: int = 1,
        snapshots: SnapshotPoints | None = None,
        scored_chunk: int | None = None,
        prefill_per_decode: int | None = None,
        gates: tuple[Gate, ...] = (),
        most_pieces: int = 1,
    ) -> None:
        self.counts = Counts()
        self._max_num_tokens = max_num_tokens
        self._divide = POLICIES[chunking] if chunking else first_come_first_served
        self._chunk_unit = chunk_unit
        self._gates = gates
        self._most_pieces = most_pieces
        self._scored_chunk = max(scored_chunk, chunk_unit) if scored_chunk and chunking else None
        self._prefill_per_decode = max(prefill_per_decode, chunk_unit) if prefill_per_decode and chunking else None
        if states := pools[-1].states:
            self._cache: KvCache = HybridCache(pools, max_num_tokens, reuse_blocks, snapshots or SnapshotPoints())
            max_batch_size = min(max_batch_size, states)
        else:
            self._cache = KvCache(pools, max_num_tokens, reuse_blocks)
        has_host_blocks = reuse_blocks and any(sized.host_blocks for sized in pools)
        self._host = HostCache(self._cache, max_num_tokens) if has_host_blocks else None
        token_pools = tuple(pool.sized for pool in self._cache.pools)
        self.capacity = Capacity(token_pools, max_num_tokens, chunked=chunking is not None)
        # No more sequences run than a step has tokens, so each of them can always have one.
        self._free_slots = list(reversed(range(min(max_batch_size, max_num_tokens))))
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._prefilling: list[Sequence] = []
        self._decoding: list[Sequence] = []
        self._uncommitted: deque[tuple[Step, list[Sequence]]] = deque()
        self._unmet: _Need | None = None  # spares the head of a blocked queue a prefix search in every step

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._prefilling) + len(self._decoding)

    @property
    def decoding(self) -> int:
        return len(self._decoding)

    @property
    def has_work(self) -> bool:
        """Whether anything is left to schedule or to commit."""
        return bool(self._decoding or self._prefilling or self._waiting or self._uncommitted)

    def blocks_in_use(self) -> list[int]:
        return self._cache.in_use()

    def add(self, sequence: Sequence) -> None:
        self.capacity.check(sequence)
        self._waiting[sequence] = None

    def abort(self, sequence: Sequence) -> None:
        """End a sequence in any state. Its samples in flight will be discarded."""
        if sequence.finish_reason is None:
            self._finish(sequence, "abort")

    def schedule(self, drafts: int = 0) -> Step | None:
        """The next step, or None when nothing can run until a sequence is added or resumed, or a step committed.

        In a step without prompts, each decoding sequence gets up to `drafts` drafts, as far as its blocks allow.
        """
        step = Step()
        if drafts and self._decoding:
            drafts = min(drafts, self._max_num_tokens // len(self._decoding) - 1)
        ready = [sequence for sequence in self._decoding if not sequence.paused]
        if due := [sequence for sequence in ready if sequence.computed + drafts >= sequence.horizon]:
            self._make_room(due, drafts, step)
        if self._waiting and self._free_slots:
            self._admit(step)
        chunks = self._prefill(step) if self._prefilling else []
        sequences, drafting = self._decode(ready, 0 if chunks or step.admitted else drafts, step)
        for span in sorted(chunks or drafting, key=lambda span: span.length > 1):
            _add_span(step, span)
            sequences.append(span.sequence)
        if self._host:
            self._host.finish(step)
        if chunks:
            self._end_prefills(chunks)
        if not (sequences or step.admitted or step.background_copies):
            return None
        self.counts.steps += 1
        self._uncommitted.append((step, sequences))
        return step

    def spans(self, step: Step) -> list[Sequence]:
        """The sequence of each span of an uncommitted step."""
        return next(sequences for scheduled, sequences in self._uncommitted if scheduled is step)

    def commit(self, step: Step, samples: list[list[int]]) -> list[Gain | None]:
        """Take the tokens of each of `step.sampled`, and rewind past the drafts that were rejected.

        Gives what each sequence gained, which stops at its last token, or None if it had already ended.
        """
        oldest, sequences = self._uncommitted.popleft()
        assert step is oldest, "steps are committed in the order they were scheduled"
        gains: list[Gain | None] = []
        for span, tokens in zip(step.sampled, samples, strict=True):
            sequence = sequences[span]
            if sequence.finish_reason is not None:
                gains.append(None)
                continue
            if drafts := step.drafts.get(span):
                accepted = len(tokens) - 1
                sequence.unverified -= drafts
                sequence.computed -= drafts - accepted
                self.counts.drafted_tokens += drafts
                self.counts.accepted_tokens += accepted
            gains.append(Gain(sequence, self._extend(sequence, tokens)))
        return gains

    def _extend(self, sequence: Sequence, tokens: list[int]) -> list[int]:
        """Append tokens until one ends the sequence. Gives those that were appended."""
        for count, token in enumerate(tokens, 1):
            if token == NOT_FINITE:
                self._fail(sequence)
                return tokens[:count]
            sequence.tokens.append(token)
            if token in sequence.stop_tokens:
                self._finish(sequence, "stop")
                return tokens[:count]
        if len(sequence.tokens) == sequence.max_len:  # No span is long enough to go past it.
            self._finish(sequence, "length")
        return tokens

    def _decode(self, ready: list[Sequence], drafts: int, step: Step) -> tuple[list[Sequence], list[_Span]]:
        """Add a span of one token for each decoding sequence without drafts. This is the hot loop.

        Gives those sequences, and the spans with drafts, which must follow all spans of one token.
        """
        plain: list[Sequence] = []
        drafting: list[_Span] = []
        for sequence in ready:
            position = sequence.computed
            room = sequence.horizon - position
            if room <= 0 or sequence.slot == NO_SLOT:
                continue  # It waits for a commit, or has just been preempted.
            if drafts and room > 1 and sequence.takes_drafts:
                own = min(drafts, room - 1)
                drafting.append(_Span(sequence, 1 + own, own))
                continue
            plain.append(sequence)
            sequence.computed = position + 1
            step.slots.append(sequence.slot)
            step.starts.append(position)
            step.tokens.append(sequence.tokens[position] if position < len(sequence.tokens) else PENDING)
        step.lengths = [1] * len(plain)
        step.sampled = list(range(len(plain)))
        return plain, drafting

    def _make_room(self, due: list[Sequence], drafts: int, step: Step) -> None:
        """Serve the decoding sequences that are reaching the end of a block, or their own.

        One whose length is still in doubt preempts nobody. If it has no room, it waits for the commit.
        """
        for sequence in due:
            if sequence.computed + 1 == sequence.max_len and not sequence.unverified:
                self._vacate(sequence)  # Its last sample is in flight, so others need not wait for the commit.
            else:
                self._cache.advance(sequence)
        for sequence in due:
            while sequence.slot != NO_SLOT and not self._grow(sequence, 1, step) and not sequence.unverified:
                self._preempt()
        for sequence in due:
            if drafts and sequence.takes_drafts and sequence.slot != NO_SLOT:
                self._grow(sequence, 1 + drafts, step)  # Drafts only take blocks that are free.
            sequence.horizon = min(sequence.columns * self._cache.block_size, sequence.max_len - 1)

    def _grow(self, sequence: Sequence, tokens: int, step: Step) -> bool:
        return self._cache.grow(sequence, min(sequence.computed + tokens, sequence.max_len - 1), step)

    def _admit(self, step: Step) -> None:
        """Start waiting sequences in order, while there are slots, tokens, and blocks for their whole prompts."""
        cache = self._cache
        budget = self._prefill_budget()
        tokens = budget
        blocks = [pool.available for pool in cache.pools]
        underway: set[bytes] = set()  # what each prefilling sequence offers next

        def set_aside(sequence: Sequence, needed: list[int]) -> None:
            nonlocal tokens, blocks
            tokens -= 1 if self._divide is equal_progress else self._wanted(sequence)
            blocks = [have - need for have, need in zip(blocks, needed, strict=True)]
            underway.update(cache.offers_next(sequence))

        for sequence in self._prefilling:
            set_aside(sequence, cache.to_continue(sequence))
        for gate in self._gates:
            gate.open(self._prefilling + self._decoding)
        known = len(self._prefilling)
        # A sequence that is passed over keeps its claim to a slot, which also bounds this scan.
        for sequence, _ in zip(self._waiting, range(len(self._free_slots)), strict=False):
            if tokens <= 0 or sequence.sample_in_flight:
                break
            verdicts = [gate.judge(sequence) for gate in self._gates]
            if Verdict.STOP in verdicts:
                break
            if Verdict.SKIP in verdicts:
                continue
            if self._unmet and self._unmet.sequence is sequence and not self._unmet.met_by(tokens, blocks):
                break
            hit = cache.find(sequence)
            if not underway.isdisjoint(cache.would_extend(sequence, hit)):
                continue  # the hit is about to get longer
            longer = self._host.longer_hit(sequence, hit) if self._host else None
            need = self._need(sequence, longer or hit, budget)
            if not need.met_by(tokens, blocks):
                self._unmet = need
                break
            if self._host and longer:
                self._host.load(sequence, hit, longer, step)
                break  # It starts once all of that has come back.
            self._start(sequence, hit, step)
            set_aside(sequence, need.blocks)
        for sequence in self._prefilling[known:]:
            del self._waiting[sequence]

    def _need(self, sequence: Sequence, hit: Hit, budget: int) -> _Need:
        left = len(sequence.tokens) - hit.columns * self._cache.block_size
        # Even with chunking off, a recompute that has outgrown a step has to be split.
        whole = not self.capacity.chunked and left <= self._max_num_tokens
        least = min(left, self._chunk_unit, budget)
        return _Need(sequence, left if whole else least, self._cache.to_start(sequence, hit))

    def _start(self, sequence: Sequence, hit: Hit, step: Step) -> None:
        first_time = sequence.computed == 0
        sequence.slot = self._free_slots.pop()
        sequence.horizon = 0
        self._cache.attach(sequence, hit, step)
        if first_time:
            sequence.tokens = sequence.tokens[:]  # It is about to grow, and siblings were made from one array.
            sequence.cached_tokens = sequence.computed
            self.counts.prefix_hit_tokens += sequence.computed
        if self._host:
            self.counts.host_hit_tokens += self._host.supplied(sequence, hit)
        for gate in self._gates:
            gate.started(sequence)
        self._prefilling.append(sequence)
        self._unmet = None
        tokens = sequence.tokens[:]
        step.admitted.append(Admission(sequence.slot, sequence.params, tokens, sequence.prompt_len, sequence.extras))

    def _prefill(self, step: Step) -> list[_Span]:
        """Divide the rest of the step among the prompts."""
        while True:
            wanted = [sequence.longest_span for sequence in self._prefilling]
            lengths = self._divide(list(map(self._wanted, self._prefilling)), self._prefill_budget())
            if self._chunk_unit > 1:
                lengths = [
                    length if length == rest else whole_units(sequence.computed, length, self._chunk_unit)
                    for sequence, length, rest in zip(self._prefilling, lengths, wanted, strict=True)
                ]
            if any(sequence.pieces for sequence in self._prefilling):
                pairs = zip(self._prefilling, lengths, strict=True)
                shares = [Chunk(sequence.computed, length, sequence.pieces) for sequence, length in pairs]
                lengths = fit(shares, self._max_num_tokens - len(self._decoding), self._most_pieces)
            chunks = [
                _Span(sequence, length)
                for sequence, length in zip(self._prefilling, lengths, strict=True)
                if length and self._cache.grow(sequence, sequence.computed + length, step)
            ]
            # A prompt that is short of blocks waits for others to finish, unless they are all waiting.
            if chunks or self._decoding:
                return chunks
            self._preempt()

    def _prefill_budget(self) -> int:
        """The tokens of a step that prompts may take. Only a piece that must stay whole goes past it."""
        decoding = len(self._decoding)
        spare = self._max_num_tokens - decoding
        return min(spare, decoding * self._prefill_per_decode) if self._prefill_per_decode and decoding else spare

    def _wanted(self, sequence: Sequence) -> int:
        """A prompt's token that is scored costs as much as a decode, so a long chunk would stall those that decode."""
        if self._scored_chunk and self._decoding and sequence.prompt_top is not None:
            return min(sequence.longest_span, self._scored_chunk)
        return sequence.longest_span

    def _end_prefills(self, chunks: list[_Span]) -> None:
        """Move on the prompts of a step that is complete. Until then it could still take the blocks that they free."""
        for chunk in chunks:
            self._cache.advance(chunk.sequence)
        self._decoding += [sequence for sequence in self._prefilling if sequence.sample_in_flight]
        self._prefilling = [sequence for sequence in self._prefilling if not sequence.sample_in_flight]

    def _preempt(self) -> None:
        """Send the sequence that came last back to the head of the queue, to be recomputed."""
        sequence = (self._prefilling or self._decoding)[-1]
        self._vacate(sequence)
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)
        self.counts.preemptions += 1

    def _finish(self, sequence: Sequence, reason: str) -> None:
        sequence.finish_reason = reason
        self._waiting.pop(sequence, None)
        if sequence.slot != NO_SLOT:
            self._vacate(sequence)

    def _fail(self, sequence: Sequence) -> None:
        """A retry must not find its blocks, whose NaN may have a passing cause, such as a tower with no memory."""
        self._finish(sequence, "abort")
        self._cache.withdraw(sequence)
        if self._host:
            self._host.withdraw(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        (self._prefilling if sequence in self._prefilling else self._decoding).remove(sequence)
        self._cache.detach(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = NO_SLOT


def _add_span(step: Step, span: _Span) -> None:
    sequence, length, drafts = span
    index = len(step.slots)
    start = sequence.computed
    end = start + length
    sequence.computed = end
    step.slots.append(sequence.slot)
    step.starts.append(start)
    step.lengths.append(length)
    if drafts:
        step.tokens.append(sequence.tokens[start] if start < len(sequence.tokens) else PENDING)
        step.tokens += range(PENDING - 1, PENDING - 1 - drafts, -1)
        step.drafts[index] = drafts
        sequence.unverified += drafts
    else:
        step.tokens += sequence.tokens[start:end]
    if sequence.prompt_top is not None and sequence.scoring and start == sequence.scored:
        sequence.scored = min(end, sequence.prompt_len - 1)
        targets = sequence.tokens[start + 1 : sequence.scored + 1].tolist()
        step.scored.append(Scoring(index, targets, sequence.prompt_top))
    if end >= len(sequence.tokens):
        step.sampled.append(index)
