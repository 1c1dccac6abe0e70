// Attention of each token to its own selection of keys, which an indexer has listed. The grid is (tokens, KV heads x
// row tiles, parts). A token's key tiles are cut into those parts, and if there are several, merge_selected follows.
#include "attention/piece.cuh"

// selected: [tokens, lists, width] positions, followed by -1. There is one list, or one for each KV head.
// partials: [tokens, parts, GROUP, KV_HEADS].
extern "C" __global__ void __launch_bounds__(THREADS)
    sparse_attention(half_t* result, PartialRow* partials, const int* selected, int lists, int width,
                     const int* slots, const Batch batch) {
  start_next_kernel();
  const int token = blockIdx.x;
  const int slot = slots[token];
  const int kv_head = blockIdx.y / TOKEN_ROW_TILES;
  const int* list = selected + (i64(token) * lists + kv_head % lists) * width;
  wait_for_inputs();

  int* by_warp = reinterpret_cast<int*>(shared_memory);
  int keys = 0;
  for (int i = threadIdx.x; i < width; i += THREADS) keys += list[i] >= 0;
  by_warp[threadIdx.x / 32] = __reduce_add_sync(ALL_LANES, keys);
  __syncthreads();
  keys = __reduce_add_sync(ALL_LANES, lane() < THREADS / 32 ? by_warp[lane()] : 0);
  __syncthreads();

  Work work = part_of_token(slot, keys);
  work.selected = list;
  attend_to_piece(batch, work, result, partials);
  wait_for_all_copies();  // an empty part has not waited for its queries
}
