"""Store a step's keys and values in a layer's cache."""

from torch import Tensor

from autodeploy.custom_ops.library import fake, op


@op(mutates=("cache",))
def write_kv(key: Tensor, value: Tensor, cache: Tensor, table: Tensor, slots: Tensor, positions: Tensor) -> None:
    """Write token t to `cache` where row `slots[t]` of `table` keeps `positions[t]`.

    key, value: [tokens, kv_heads, head_dim]
    cache: [2, blocks, tokens_per_block, kv_heads, head_dim], keys then values
    table: [slots, columns] of block ids. It, `slots` and `positions` are int32.
    """
    tokens_per_block = cache.shape[2]
    blocks, offsets = table[slots, positions // tokens_per_block], positions % tokens_per_block
    cache[0, blocks, offsets] = key
    cache[1, blocks, offsets] = value


@fake(write_kv)
def _(key: Tensor, value: Tensor, cache: Tensor, table: Tensor, slots: Tensor, positions: Tensor) -> None:
    return None
