"""The scheduler's cost in process CPU time, with no model. From the repository root: python -m benchmarks.scheduler"""

import random
from array import array
from itertools import count
from statistics import median
from time import process_time

from autodeploy.core.cache_spec import CacheSpec, Pool, SizedPool
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.scheduling.scheduler import Scheduler
from autodeploy.scheduling.sequence import Sequence

BLOCK_SIZE = 32
STEPS = 320
REPEATS = 5
PARAMS = SamplingParams()
TEXT = random.Random(0).choices(range(128_000), k=20_000)
IDS = count()


def new_scheduler(windows: list[int], blocks: int, batch: int) -> Scheduler:
    pools = [SizedPool(Pool(CacheSpec(8, 128, "bfloat16", window), 1), 1.0, blocks, BLOCK_SIZE) for window in windows]
    return Scheduler(
        pools, max_batch_size=batch, max_num_tokens=8192, chunking="FIRST_COME_FIRST_SERVED", reuse_blocks=True
    )


def new_sequence(prompt_len: int, max_tokens: int) -> Sequence:
    """Its first token is its own, so it shares no prefix."""
    number = next(IDS)
    return Sequence(number, array("I", [number, *TEXT[: prompt_len - 1]]), PARAMS, prompt_len + max_tokens)


def run_step(scheduler: Scheduler) -> None:
    step = scheduler.schedule()
    assert step
    scheduler.commit(step, [[1]] * len(step.sampled))


def fill_cache(scheduler: Scheduler, blocks: int) -> None:
    """Leave every block cached, as in a long-lived server, so that each allocation evicts."""
    for _ in range(blocks * BLOCK_SIZE // 8192 + 1):
        scheduler.add(new_sequence(8192, 1))
        run_step(scheduler)


def decode(windows: list[int], batch: int = 64, queue: int = 100, context: int = 1000, blocks: int = 30_000) -> float:
    """Microseconds per running sequence for `schedule` and `commit`, one step ahead of the device."""
    scheduler = new_scheduler(windows, blocks, batch)
    fill_cache(scheduler, blocks)
    for index in range(batch):
        scheduler.add(new_sequence(context + index % BLOCK_SIZE, 10 * STEPS))
    for _ in range(queue):
        scheduler.add(new_sequence(context, 1))
    for _ in range(2 * batch + 2):  # past every prefill
        run_step(scheduler)
    samples, times = [[1]] * batch, []
    step = scheduler.schedule()
    for _ in range(REPEATS):
        start = process_time()
        for _ in range(STEPS):
            assert step
            previous, step = step, scheduler.schedule()
            scheduler.commit(previous, samples)
        times.append(process_time() - start)
    assert scheduler.running == batch and scheduler.waiting == queue and not scheduler.counts.preemptions
    return median(times) / STEPS / batch * 1e6


def admit(windows: list[int], *, evict: bool, cached: bool) -> float:
    """Microseconds from `add` to the first step of an 8,192-token prompt."""
    scheduler = new_scheduler(windows, 30_000, 1)
    if evict:
        fill_cache(scheduler, 30_000)
    times = []
    for _ in range(10 * REPEATS):
        sequence = new_sequence(8192, 1)
        if cached:
            scheduler.add(Sequence(next(IDS), sequence.tokens, PARAMS, sequence.max_len))
            run_step(scheduler)
        start = process_time()
        scheduler.add(sequence)
        step = scheduler.schedule()
        times.append(process_time() - start)
        assert step and bool(sequence.cached_tokens) == cached
        scheduler.commit(step, [[1]])
    return median(times) * 1e6


CASES = {
    "Decode, per sequence: batch 64, queue 100, context 1,000, 30,000 blocks": decode,
    "... queue 1,000": lambda windows: decode(windows, queue=1000),
    "... context 10,000": lambda windows: decode(windows, context=10_000),
    "... 300,000 blocks": lambda windows: decode(windows, blocks=300_000),
    "... batch 256": lambda windows: decode(windows, batch=256),
    "... batch 1": lambda windows: decode(windows, batch=1),
    "Admit 8,192 tokens: empty cache": lambda windows: admit(windows, evict=False, cached=False),
    "... full cache, evicting": lambda windows: admit(windows, evict=True, cached=False),
    "... prefix hit": lambda windows: admit(windows, evict=True, cached=True),
}

if __name__ == "__main__":
    print("| Case | One full pool (µs) | Full and sliding pools (µs) |\n|---|--:|--:|")
    for name, case in CASES.items():
        # The fastest of several runs, since a busy neighbour slows even CPU time.
        full, mixed = (min(case(windows) for _ in range(REPEATS)) for windows in ([0], [0, 512]))
        print(f"| {name} | {full:,.2f} | {mixed:,.2f} |", flush=True)
