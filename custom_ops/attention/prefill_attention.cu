// Attention for long spans, on any GPU from sm_80 on. A fixed grid takes the row tiles in turn.
#include "attention/attention_mma.cuh"
#include "attention/deal.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) prefill_attention(half_t* result, const Batch batch) {
  start_next_kernel();
  wait_for_inputs();
  Work work;
  for (int round = 0; deal_prefill<16 * WARPS>(batch, round, work); round++)
    attend<WARPS>(batch, work).store_result(batch, work, result, column_warp() * WARP_DIM);
}
