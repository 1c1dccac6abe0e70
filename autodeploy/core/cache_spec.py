"""What a cache holds. The compiler, the scheduler and the runtime share these plain values."""

import math
from dataclasses import dataclass

FULL_ATTENTION = 0  # as a window: every earlier token is visible
NULL_BLOCK = 0  # never handed to a request; padding writes here

_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}


@dataclass(frozen=True)
class CacheSpec:
    """What one layer stores for each token, and how far back it reads."""

    kv_heads: int
    head_dim: int
    dtype: str
    window: int = FULL_ATTENTION
    latent: bool = False  # one vector serves as both key and value
    value_dim: int = 0  # if values differ in size from keys. Each then follows its key
    indexer: bool = False  # it holds the keys by which sparse attention selects, laid out as latents
    compressed: bool = False  # it holds an entry for each group of tokens or, in a window, what that is pooled from

    @property
    def kind(self) -> str:
        if self.indexer:
            return "indexer"
        if self.compressed:
            return "compressed"
        if self.latent:
            return "mla"
        return "sliding" if self.window else "full"

    @property
    def bytes_per_token(self) -> int:
        return math.prod(self.shape(1, 1)) * _DTYPE_BYTES[self.dtype]

    def shape(self, blocks: int, tokens_per_block: int) -> tuple[int, ...]:
        """Of one layer's cache: keys, then values, unless one row holds both."""
        parts = 1 if self.latent or self.value_dim else 2
        return parts, blocks, tokens_per_block, self.kv_heads, self.head_dim + self.value_dim

    def first_needed(self, position: int) -> int:
        """The earliest position that the token at `position` attends to."""
        return max(0, position - self.window + 1) if self.window else 0


@dataclass(frozen=True, kw_only=True)
class StateSpec(CacheSpec):
    """The convolution and recurrent states of a whole model, side by side. They take nothing for each token."""

    size: int  # in values
    layers: int
    kv_heads: int = 0
    head_dim: int = 0
    dtype: str = "float32"

    @property
    def kind(self) -> str:
        return "recurrent"

    @property
    def bytes_per_token(self) -> int:
        return 0

    @property
    def bytes_per_state(self) -> int:
        return self.size * _DTYPE_BYTES[self.dtype]

    def shape(self, blocks: int, tokens_per_block: int) -> tuple[int, ...]:
        return blocks, self.size

    def first_needed(self, position: int) -> int:
        """The state after this position holds all that came before."""
        return max(0, position - 1)


@dataclass(frozen=True)
class Pool:
    """Layers with one spec. They share a block table, so a block spans all of them."""

    spec: CacheSpec
    layers: int

    @property
    def bytes_per_token(self) -> int:
        return self.layers * self.spec.bytes_per_token


@dataclass(frozen=True)
class SizedPool:
    """A pool with its part of the KV memory. A recurrent one comes last, and its blocks are snapshots."""

    pool: Pool
    share: float
    blocks: int  # that requests can hold: ids 1 to `blocks`, after NULL_BLOCK
    tokens_per_block: int
    states: int = 0  # that a recurrent pool reserves after its blocks, one for each running sequence
    host_blocks: int = 0  # that are kept in host memory once they are evicted

    def state_block(self, slot: int) -> int:
        """Where a recurrent pool keeps a slot's state. The states count down from the pool's end."""
        return self.blocks + self.states - slot
