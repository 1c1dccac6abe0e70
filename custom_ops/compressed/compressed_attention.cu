// Attention of each token to its window of keys and then to the entries of earlier groups, which lie in another cache.
// The grid and the partial results are those of sparse_attention.cu.
//
// Definitions: WINDOW, and LIST_WIDTH of an indexer's list, which is 0 where a token sees all complete groups.
#include "compressed/group_cache.cuh"

struct WindowAndGroups {
  static constexpr u32 IS_ENTRY = 1u << 31;
  const int *blocks, *group_blocks;  // the sequence's rows of the two tables
  const int* list;                   // the tokens of the selected groups, in order
  int first, in_window;              // the window's first position, and its length
  i64 between_caches;                // in values

  DEVICE u32 row(int key) const {
    if (key < in_window) {
      const u32 position = first + key;
      return blocks[position / TOKENS_PER_BLOCK] * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK;
    }
    const int last = (key - in_window + 1) * GROUP_TOKENS - 1;
    return IS_ENTRY | entry_place(group_blocks, LIST_WIDTH ? list[last] : last);
  }

  DEVICE i64 offset(u32 row) const {
    return row & IS_ENTRY ? between_caches + i64(row & ~IS_ENTRY) * 8 : i64(row) * ENTRY_DIM;
  }
};

#define KEY_SOURCE WindowAndGroups
#include "attention/piece.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    compressed_attention(half_t* result, PartialRow* partials, const half_t* group_cache, const int* group_table,
                         int group_table_stride, const int* selected, const int* slots, const int* positions,
                         const Batch batch) {
  start_next_kernel();
  wait_for_inputs();
  const int token = blockIdx.x;
  const int slot = slots[token];
  const int length = positions[token] + 1;
  const int in_window = min(length, WINDOW);
  const int keys = in_window + (LIST_WIDTH ? min(length, LIST_WIDTH) : length) / GROUP_TOKENS;

  Work work = part_of_token(slot, keys);
  work.source.blocks = batch.table + i64(slot) * batch.table_stride;
  work.source.group_blocks = group_table + i64(slot) * group_table_stride;
  work.source.list = selected + i64(token) * LIST_WIDTH;
  work.source.first = length - in_window;
  work.source.in_window = in_window;
  work.source.between_caches = (i64(group_cache) - i64(batch.keys)) / i64(sizeof(half_t));
  attend_to_piece(batch, work, result, partials);
  wait_for_all_copies();  // an empty part has not waited for its queries
}
