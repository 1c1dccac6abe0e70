// Where a group's entry lies in its cache. See group_cache.py.
//
// Definitions: GROUP_TOKENS, ENTRY_DIM, TOKENS_PER_BLOCK, and BLOCK_VECTORS, a block's size in 16 bytes.
#pragma once
#include "csrc/common.cuh"

constexpr int ENTRY_VECTORS = ENTRY_DIM / 8;

// In 16 bytes from the cache's start. `blocks` is the sequence's row of the table, and `last` its group's last token.
DEVICE u32 entry_place(const int* blocks, u32 last) {
  return blocks[last / TOKENS_PER_BLOCK] * BLOCK_VECTORS + last % TOKENS_PER_BLOCK / GROUP_TOKENS * ENTRY_VECTORS;
}
