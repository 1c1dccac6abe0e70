"""Decides what each step computes: first a token for every decoding request, then prompts with what is left."""

from collections import OrderedDict, deque
from typing import NamedTuple

from autodeploy.core.cache_spec import SizedPool
from autodeploy.core.step import PENDING, Admission, Scoring, Step
from autodeploy.errors import RequestError
from autodeploy.scheduling.chunking import POLICIES, equal_progress, first_come_first_served, whole_units
from autodeploy.scheduling.hybrid_cache import HybridCache, SnapshotPoints
from autodeploy.scheduling.kv_cache import Hit, KvCache
from autodeploy.scheduling.request import NO_SLOT, Request


class _Need(NamedTuple):
    """What it takes to admit a request."""

    request: Request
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
        # No more requests run than a step has tokens, so each of them can always have one.
        self._free_slots = list(reversed(range(min(max_batch_size, max_num_tokens))))
        self._waiting: OrderedDict[Request, None] = OrderedDict()
        self._prefilling: list[Request] = []
        self._decoding: list[Request] = []
        self._uncommitted: deque[tuple[Step, list[Request]]] = deque()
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

    def check(self, request: Request) -> None:
        """Refuse a request that could never run. This reads only constants, so any thread may call it."""
        prompt = request.prompt_len
        if not prompt:
            raise RequestError("The prompt is empty. Give at least one token.")
        if request.max_len <= prompt:
            raise RequestError(
                f"A prompt of {prompt} tokens leaves no room for output within {request.max_len} tokens. "
                "Shorten the prompt, or raise max_tokens or max_seq_len."
            )
        if not self._chunked and prompt > self._max_num_tokens:
            raise RequestError(
                f"A prompt of {prompt} tokens does not fit in one step of {self._max_num_tokens}. "
                "Set enable_chunked_prefill to true, or raise max_num_tokens."
            )
        for pool in self._cache.pools:
            needed = self._cache.peak(pool, request.max_len - 1)  # the last token is never computed
            if needed > pool.sized.blocks:
                size = self._cache.block_size
                raise RequestError(
                    f"A prompt of {prompt} tokens and up to {request.max_len - prompt} more needs room for "
                    f"{needed * size} tokens in a KV pool of {pool.sized.blocks * size}. Shorten the prompt, lower "
                    "max_tokens, or raise kv_cache_config.max_tokens or kv_cache_config.free_gpu_memory_fraction."
                )

    def add(self, request: Request) -> None:
        self.check(request)
        self._waiting[request] = None

    def abort(self, request: Request) -> None:
        """End a request in any state. Its samples in flight will be discarded."""
        if request.finish_reason is None:
            self._finish(request, "abort")

    def schedule(self) -> Step | None:
        """The next step, or None when nothing can run until a request is added or a step committed."""
        step = Step()
        self._decode(step)
        requests = self._decoding.copy()
        if self._waiting and self._free_slots:
            self._admit(step)
        if self._prefilling:
            requests += self._prefill(step)
        if not requests:
            return None
        self._uncommitted.append((step, requests))
        return step

    def spans(self, step: Step) -> list[Request]:
        """The request of each span of an uncommitted step."""
        return next(requests for scheduled, requests in self._uncommitted if scheduled is step)

    def commit(self, step: Step, tokens: list[int]) -> list[Request | None]:
        """Take a token for each of `step.sampled`. Gives the request that got each, or None if it had ended."""
        oldest, requests = self._uncommitted.popleft()
        assert step is oldest, "steps are committed in the order they were scheduled"
        receivers: list[Request | None] = []
        for span, token in zip(step.sampled, tokens, strict=True):
            request = requests[span]
            if request.finish_reason is not None:
                receivers.append(None)
                continue
            receivers.append(request)
            request.tokens.append(token)
            if token in request.stop_tokens:
                self._finish(request, "stop")
            elif len(request.tokens) == request.max_len:
                self._finish(request, "length")
        return receivers

    def _decode(self, step: Step) -> None:
        """Give each decoding request a span of one token. This is the hot loop."""
        if due := [request for request in self._decoding if request.computed >= request.horizon]:
            self._make_room(due, step)
        for request in self._decoding:
            position = request.computed
            request.computed = position + 1
            step.slots.append(request.slot)
            step.starts.append(position)
            step.tokens.append(request.tokens[position] if position < len(request.tokens) else PENDING)
        step.lengths = [1] * len(step.slots)
        step.sampled = list(range(len(step.slots)))

    def _make_room(self, due: list[Request], step: Step) -> None:
        """Serve the decoding requests that have reached the end of a block, or their own."""
        for request in due:
            if request.computed + 1 == request.max_len:
                self._vacate(request)  # its last sample is in flight, so others need not wait for the commit
            else:
                self._cache.advance(request)
        for request in due:
            while request.slot != NO_SLOT and not self._cache.grow(request, request.computed + 1, step):
                self._preempt()
            request.horizon = min(request.columns * self._cache.block_size, request.max_len - 1)

    def _admit(self, step: Step) -> None:
        """Start waiting requests in order, while there are slots, tokens, and blocks for their whole prompts."""
        cache = self._cache
        tokens = self._max_num_tokens - len(self._decoding)
        blocks = [pool.available for pool in cache.pools]
        underway: set[bytes] = set()  # what each prefilling request offers next

        def set_aside(request: Request, needed: list[int]) -> None:
            nonlocal tokens, blocks
            tokens -= 1 if self._divide is equal_progress else request.longest_span
            blocks = [have - need for have, need in zip(blocks, needed, strict=True)]
            underway.update(cache.offers_next(request))

        for request in self._prefilling:
            set_aside(request, cache.to_continue(request))
        known = len(self._prefilling)
        # A request that is passed over keeps its claim to a slot, which also bounds this scan.
        for request, _ in zip(self._waiting, range(len(self._free_slots)), strict=False):
            if tokens <= 0 or request.sample_in_flight:
                break
            if self._unmet and self._unmet.request is request and not self._unmet.met_by(tokens, blocks):
                break
            hit = cache.find(request)
            if not underway.isdisjoint(cache.would_extend(request, hit)):
                continue  # the hit is about to get longer
            need = self._need(request, hit)
            if not need.met_by(tokens, blocks):
                self._unmet = need
                break
            self._start(request, hit, step)
            set_aside(request, need.blocks)
        for request in self._prefilling[known:]:
            del self._waiting[request]

    def _need(self, request: Request, hit: Hit) -> _Need:
        left = len(request.tokens) - hit.columns * self._cache.block_size
        # Even with chunking off, a recompute that has outgrown a step has to be split.
        whole = not self._chunked and left <= self._max_num_tokens
        least = min(left, self._chunk_unit, self._max_num_tokens - len(self._decoding))
        return _Need(request, left if whole else least, self._cache.to_start(request, hit))

    def _start(self, request: Request, hit: Hit, step: Step) -> None:
        first_time = request.computed == 0
        request.slot = self._free_slots.pop()
        request.horizon = 0
        self._cache.attach(request, hit, step)
        if first_time:
            request.cached_tokens = request.computed
            self.prefix_hit_tokens += request.computed
        self._prefilling.append(request)
        self._unmet = None
        step.admitted.append(Admission(request.slot, request.params, request.tokens.copy(), request.prompt_len))

    def _prefill(self, step: Step) -> list[Request]:
        """Divide the rest of the step among the prompts. Gives the requests of the spans that it adds."""
        while True:
            wanted = [request.longest_span for request in self._prefilling]
            lengths = self._divide(wanted, self._max_num_tokens - len(self._decoding))
            if self._chunk_unit > 1:
                lengths = [
                    length if length == rest else whole_units(request.computed, length, self._chunk_unit)
                    for request, length, rest in zip(self._prefilling, lengths, wanted, strict=True)
                ]
            chunks = [
                (request, length)
                for request, length in zip(self._prefilling, lengths, strict=True)
                if length and self._cache.grow(request, request.computed + length, step)
            ]
            # A prompt that is short of blocks waits for others to finish, unless they are all waiting.
            if chunks or self._decoding:
                break
            self._preempt()
        chunks.sort(key=lambda chunk: chunk[1] > 1)  # one-token spans come first
        for request, length in chunks:
            _add_span(step, request, length)
            self._cache.advance(request)  # only after all growth: this step still reads what it releases
        self._decoding += [request for request in self._prefilling if request.sample_in_flight]
        self._prefilling = [request for request in self._prefilling if not request.sample_in_flight]
        return [request for request, _ in chunks]

    def _preempt(self) -> None:
        """Send the request that came last back to the head of the queue, to be recomputed."""
        request = (self._prefilling or self._decoding)[-1]
        self._vacate(request)
        self._waiting[request] = None
        self._waiting.move_to_end(request, last=False)
        self.preemptions += 1

    def _finish(self, request: Request, reason: str) -> None:
        request.finish_reason = reason
        self._waiting.pop(request, None)
        if request.slot != NO_SLOT:
            self._vacate(request)

    def _vacate(self, request: Request) -> None:
        (self._prefilling if request in self._prefilling else self._decoding).remove(request)
        self._cache.detach(request)
        self._free_slots.append(request.slot)
        request.slot = NO_SLOT


def _add_span(step: Step, request: Request, length: int) -> None:
    span, start = len(step.slots), request.computed
    request.computed = end = start + length
    step.slots.append(request.slot)
    step.starts.append(start)
    step.lengths.append(length)
    step.tokens += request.tokens[start:end]
    if request.prompt_top is not None and request.scoring and start == request.scored:
        request.scored = min(end, request.prompt_len - 1)
        step.scored.append(Scoring(span, request.tokens[start + 1 : request.scored + 1], request.prompt_top))
    if end == len(request.tokens):
        step.sampled.append(span)
