// Attention for spans of several tokens, on any GPU from sm_80 on. A fixed grid takes the row tiles in turn.
#include "attention/attention_mma.cuh"

static_assert(KEY_WARPS == 1, "each warp finishes its own rows");

extern "C" __global__ void __launch_bounds__(THREADS) prefill_attention(half_t* result, const Batch batch) {
  start_next_kernel();
  wait_for_inputs();
  Work work;
  for (int round = 0; deal_prefill<ROWS>(batch, round, work); round++)
    attend(batch, work).store(batch, work, result, column_warp() * WARP_DIM);
}
