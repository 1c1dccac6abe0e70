"""Decides what each step computes: first a token for every decoding sequence, then prompts with what is left."""

from collections import OrderedDict, deque
from typing import NamedTuple

from autodeploy.core.cache_spec import SizedPool
from autodeploy.core.step import PENDING, Admission, Scoring, Step
from autodeploy.errors import RequestError
from autodeploy.scheduling.chunking import POLICIES, equal_progress, first_come_first_served, whole_units
from autodeploy.scheduling.hybrid_cache import HybridCache, SnapshotPoints
from autodeploy.scheduling.kv_cache import Hit, KvCache
from autodeploy.scheduling.sequence import NO_SLOT, Sequence


class _Need(NamedTuple):
    """What it takes to admit a sequence."""

    sequence: Sequence
    tokens: int  # of this step's budget
    blocks: list[int]  # of each pool

    def met_by(self, tokens: int, blocks: list[int]) -> bool:
        return self.tokens <= tokens and all(need <= have for need, have in zip(self.blocks, blocks, strict=True))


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
    ) -> None:
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self._max_num_tokens = max_num_tokens
        self._chunked = chunking is not None
        self._divide = POLICIES[chunking] if chunking else first_come_first_served
        self._chunk_unit = chunk_unit
        if states := pools[-1].states:
            self._cache: KvCache = HybridCache(pools, max_num_tokens, reuse_blocks, snapshots or SnapshotPoints())
            max_batch_size = min(max_batch_size, states)
        else:
            self._cache = KvCache(pools, max_num_tokens, reuse_blocks)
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
    def has_work(self) -> bool:
        """Whether anything is left to schedule or to commit."""
        return bool(self._decoding or self._prefilling or self._waiting or self._uncommitted)

    def blocks_in_use(self) -> list[int]:
        return self._cache.in_use()

    def check(self, sequence: Sequence) -> None:
        """Refuse a sequence that could never run. This reads only constants, so any thread may call it."""
        prompt = sequence.prompt_len
        if not prompt:
            raise RequestError("The prompt is empty. Give at least one token.")
        if sequence.max_len <= prompt:
            raise RequestError(
                f"A prompt of {prompt} tokens leaves no room for output within {sequence.max_len} tokens. "
                "Shorten the prompt, or raise max_tokens or max_seq_len."
            )
        if not self._chunked and prompt > self._max_num_tokens:
            raise RequestError(
                f"A prompt of {prompt} tokens does not fit in one step of {self._max_num_tokens}. "
                "Set enable_chunked_prefill to true, or raise max_num_tokens."
            )
        for pool in self._cache.pools:
            needed = self._cache.peak(pool, sequence.max_len - 1)  # the last token is never computed
            if needed > pool.sized.blocks:
                size = self._cache.block_size
                raise RequestError(
                    f"A prompt of {prompt} tokens and up to {sequence.max_len - prompt} more needs room for "
                    f"{needed * size} tokens in a KV pool of {pool.sized.blocks * size}. Shorten the prompt, lower "
                    "max_tokens, or raise kv_cache_config.max_tokens or kv_cache_config.free_gpu_memory_fraction."
                )

    def add(self, sequence: Sequence) -> None:
        self.check(sequence)
        self._waiting[sequence] = None

    def abort(self, sequence: Sequence) -> None:
        """End a sequence in any state. Its samples in flight will be discarded."""
        if sequence.finish_reason is None:
            self._finish(sequence, "abort")

    def schedule(self) -> Step | None:
        """The next step, or None when nothing can run until a sequence is added or a step committed."""
        step = Step()
        self._decode(step)
        sequences = self._decoding.copy()
        if self._waiting and self._free_slots:
            self._admit(step)
        if self._prefilling:
            sequences += self._prefill(step)
        if not sequences:
            return None
        self._uncommitted.append((step, sequences))
        return step

    def spans(self, step: Step) -> list[Sequence]:
        """The sequence of each span of an uncommitted step."""
        return next(sequences for scheduled, sequences in self._uncommitted if scheduled is step)

    def commit(self, step: Step, tokens: list[int]) -> list[Sequence | None]:
        """Take a token for each of `step.sampled`. Gives the sequence that got each, or None if it had ended."""
        oldest, sequences = self._uncommitted.popleft()
        assert step is oldest, "steps are committed in the order they were scheduled"
        receivers: list[Sequence | None] = []
        for span, token in zip(step.sampled, tokens, strict=True):
            sequence = sequences[span]
            if sequence.finish_reason is not None:
                receivers.append(None)
                continue
            receivers.append(sequence)
            sequence.tokens.append(token)
            if token in sequence.stop_tokens:
                self._finish(sequence, "stop")
            elif len(sequence.tokens) == sequence.max_len:
                self._finish(sequence, "length")
        return receivers

    def _decode(self, step: Step) -> None:
        """Give each decoding sequence a span of one token. This is the hot loop."""
        if due := [sequence for sequence in self._decoding if sequence.computed >= sequence.horizon]:
            self._make_room(due, step)
        for sequence in self._decoding:
            position = sequence.computed
            sequence.computed = position + 1
            step.slots.append(sequence.slot)
            step.starts.append(position)
            step.tokens.append(sequence.tokens[position] if position < len(sequence.tokens) else PENDING)
        step.lengths = [1] * len(step.slots)
        step.sampled = list(range(len(step.slots)))

    def _make_room(self, due: list[Sequence], step: Step) -> None:
        """Serve the decoding sequences that have reached the end of a block, or their own."""
        for sequence in due:
            if sequence.computed + 1 == sequence.max_len:
                self._vacate(sequence)  # its last sample is in flight, so others need not wait for the commit
            else:
                self._cache.advance(sequence)
        for sequence in due:
            while sequence.slot != NO_SLOT and not self._cache.grow(sequence, sequence.computed + 1, step):
                self._preempt()
            sequence.horizon = min(sequence.columns * self._cache.block_size, sequence.max_len - 1)

    def _admit(self, step: Step) -> None:
        """Start waiting sequences in order, while there are slots, tokens, and blocks for their whole prompts."""
        cache = self._cache
        tokens = self._max_num_tokens - len(self._decoding)
        blocks = [pool.available for pool in cache.pools]
        underway: set[bytes] = set()  # what each prefilling sequence offers next

        def set_aside(sequence: Sequence, needed: list[int]) -> None:
            nonlocal tokens, blocks
            tokens -= 1 if self._divide is equal_progress else sequence.longest_span
            blocks = [have - need for have, need in zip(blocks, needed, strict=True)]
            underway.update(cache.offers_next(sequence))

        for sequence in self._prefilling:
            set_aside(sequence, cache.to_continue(sequence))
        known = len(self._prefilling)
        # A sequence that is passed over keeps its claim to a slot, which also bounds this scan.
        for sequence, _ in zip(self._waiting, range(len(self._free_slots)), strict=False):
            if tokens <= 0 or sequence.sample_in_flight:
                break
            if self._unmet and self._unmet.sequence is sequence and not self._unmet.met_by(tokens, blocks):
                break
            hit = cache.find(sequence)
            if not underway.isdisjoint(cache.would_extend(sequence, hit)):
                continue  # the hit is about to get longer
            need = self._need(sequence, hit)
            if not need.met_by(tokens, blocks):
                self._unmet = need
                break
            self._start(sequence, hit, step)
            set_aside(sequence, need.blocks)
        for sequence in self._prefilling[known:]:
            del self._waiting[sequence]

    def _need(self, sequence: Sequence, hit: Hit) -> _Need:
        left = len(sequence.tokens) - hit.columns * self._cache.block_size
        # Even with chunking off, a recompute that has outgrown a step has to be split.
        whole = not self._chunked and left <= self._max_num_tokens
        least = min(left, self._chunk_unit, self._max_num_tokens - len(self._decoding))
        return _Need(sequence, left if whole else least, self._cache.to_start(sequence, hit))

    def _start(self, sequence: Sequence, hit: Hit, step: Step) -> None:
        first_time = sequence.computed == 0
        sequence.slot = self._free_slots.pop()
        sequence.horizon = 0
        self._cache.attach(sequence, hit, step)
        if first_time:
            sequence.cached_tokens = sequence.computed
            self.prefix_hit_tokens += sequence.computed
        self._prefilling.append(sequence)
        self._unmet = None
        step.admitted.append(Admission(sequence.slot, sequence.params, sequence.tokens.copy(), sequence.prompt_len))

    def _prefill(self, step: Step) -> list[Sequence]:
        """Divide the rest of the step among the prompts. Gives the sequences of the spans that it adds."""
        while True:
            wanted = [sequence.longest_span for sequence in self._prefilling]
            lengths = self._divide(wanted, self._max_num_tokens - len(self._decoding))
            if self._chunk_unit > 1:
                lengths = [
                    length if length == rest else whole_units(sequence.computed, length, self._chunk_unit)
                    for sequence, length, rest in zip(self._prefilling, lengths, wanted, strict=True)
                ]
            chunks = [
                (sequence, length)
                for sequence, length in zip(self._prefilling, lengths, strict=True)
                if length and self._cache.grow(sequence, sequence.computed + length, step)
            ]
            # A prompt that is short of blocks waits for others to finish, unless they are all waiting.
            if chunks or self._decoding:
                break
            self._preempt()
        chunks.sort(key=lambda chunk: chunk[1] > 1)  # one-token spans come first
        for sequence, length in chunks:
            _add_span(step, sequence, length)
            self._cache.advance(sequence)  # only after all growth: this step still reads what it releases
        self._decoding += [sequence for sequence in self._prefilling if sequence.sample_in_flight]
        self._prefilling = [sequence for sequence in self._prefilling if not sequence.sample_in_flight]
        return [sequence for sequence, _ in chunks]

    def _preempt(self) -> None:
        """Send the sequence that came last back to the head of the queue, to be recomputed."""
        sequence = (self._prefilling or self._decoding)[-1]
        self._vacate(sequence)
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _finish(self, sequence: Sequence, reason: str) -> None:
        sequence.finish_reason = reason
        self._waiting.pop(sequence, None)
        if sequence.slot != NO_SLOT:
            self._vacate(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        (self._prefilling if sequence in self._prefilling else self._decoding).remove(sequence)
        self._cache.detach(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = NO_SLOT


def _add_span(step: Step, sequence: Sequence, length: int) -> None:
    span, start = len(step.slots), sequence.computed
    sequence.computed = end = start + length
    step.slots.append(sequence.slot)
    step.starts.append(start)
    step.lengths.append(length)
    step.tokens += sequence.tokens[start:end]
    if sequence.prompt_top is not None and sequence.scoring and start == sequence.scored:
        sequence.scored = min(end, sequence.prompt_len - 1)
        step.scored.append(Scoring(span, sequence.tokens[start + 1 : sequence.scored + 1], sequence.prompt_top))
    if end == len(sequence.tokens):
        step.sampled.append(span)
