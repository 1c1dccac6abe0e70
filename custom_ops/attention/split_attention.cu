// Attention for the short spans of a step and the prefixes that they share, divided as the plan says (plan.cuh).
// The grid is (KV heads, workers), whatever the lengths.
#define READ_ONCE 1
#include "attention/deal.cuh"
#include "attention/piece.cuh"

constexpr int PREFETCHED_TILES = 3;  // a piece up to this long is fetched whole. More slows a long stream down

extern "C" __global__ void __launch_bounds__(THREADS)
    split_attention(half_t* result, PartialRow* partials, const Plan* plan, const Batch batch) {
  start_next_kernel();
  Share<TILE_ROWS> share(plan, SPLIT_LINE, blockIdx.y);
  Work work;
  work.kv_head = blockIdx.x;
  for (bool first = true; share.next<true>(plan, work); first = false) {
    if (first) {
      prefetch(batch, work, work.tiles() <= PREFETCHED_TILES ? work.tiles() : 1);
      wait_for_inputs();
    }
    attend_to_piece(batch, work, result, partials);
  }
  // One waiting worker keeps the kernels in order. The other idle ones make room for the next kernel at once.
  if (blockIdx.y == 0) wait_for_inputs();
}
