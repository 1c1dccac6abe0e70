// Attention for the short spans of a step and the prefixes that they share, divided as the plan says (plan.cuh).
// The grid is (KV heads, workers), whatever the lengths.
//
// A row tile has 16 rows for each warp. Where no more than 16 are left, the warps share out the keys instead.
#define READ_ONCE 1
#include "attention/attention_mma.cuh"
#include "attention/deal.cuh"

constexpr int PREFETCHED_TILES = 3;  // a piece up to this long is fetched whole. More slows a long stream down

DEVICE void attend_to_piece(const Batch& batch, const Work& work, half_t* result, PartialRow* partials) {
  if (GROUP > 16 || WARPS == 1 || work.rows() > 16) {
    attend<WARPS>(batch, work).store(batch, work, result, partials, column_warp() * WARP_DIM);
    return;
  }
  attend_and_merge<1, 16>(batch, work, work.rows(), [&](int row, const Slice& slice) {
    if (work.first_partial == FINAL) slice.store_result(batch, work.head(row), work.in_result(result, row));
    else slice.store_partial(planned_partial(partials, work.first_partial + row, work.kv_head));
  });
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS)
    split_attention(half_t* result, PartialRow* partials, const Plan* plan, const Batch batch) {
  start_next_kernel();
  Share<16 * WARPS> share(plan, SPLIT_LINE, blockIdx.y);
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
