"""Count compilations in this process, so that an engine can show that traffic causes none."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_counts: Counter[str] = Counter()


def record(kind: str) -> None:
    _counts[kind] += 1


def total() -> int:
    """NVRTC, Triton and Inductor compilations and CUDA graph captures so far, outside of warm-up."""
    # Inductor keeps its own count, and cannot have compiled anything before it is imported.
    dynamo = sys.modules.get("torch._dynamo.utils")
    return _counts.total() + (dynamo.counters["stats"]["unique_graphs"] if dynamo else 0)


@contextmanager
def warming_up() -> Iterator[None]:
    """Leave an engine's start-up out of the total, so that it does not show in another engine's count."""
    _watch_triton()
    before = total()
    try:
        yield
    finally:
        _counts["warm-up"] -= total() - before


def _watch_triton() -> None:
    """Count Triton's compilations from now on. It re-specialises silently, on an argument's value or alignment."""
    try:
        from triton import knobs
    except ImportError:
        return
    earlier = knobs.runtime.jit_post_compile_hook
    if getattr(earlier, "__module__", None) == __name__:
        return

    def hook(**details: object) -> object:
        record("triton")
        return earlier(**details) if earlier else None

    knobs.runtime.jit_post_compile_hook = hook
