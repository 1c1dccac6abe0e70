"""Count compilations in this process, so that an engine can show that traffic causes none."""

import sys
from collections import Counter

_counts: Counter[str] = Counter()


def record(kind: str) -> None:
    _counts[kind] += 1


def total() -> int:
    """NVRTC, Triton and Inductor compilations and CUDA graph captures so far."""
    # Inductor keeps its own count, and cannot have compiled anything before it is imported.
    dynamo = sys.modules.get("torch._dynamo.utils")
    return _counts.total() + (dynamo.counters["stats"]["unique_graphs"] if dynamo else 0)


def watch_triton() -> None:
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
