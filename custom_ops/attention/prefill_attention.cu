// Attention for long spans, on any GPU from sm_80 on. A fixed grid takes the row tiles in turn.
#include "attention/deal.cuh"
#include "attention/row_tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) prefill_attention(half_t* result, const Batch batch) {
  start_next_kernel();
  wait_for_inputs();
  Work work;
  for (int round = 0; deal_prefill<TILE_ROWS, true>(batch, round, work); round++)
    attend_to_row_tile(batch, work, result, nullptr);
}
