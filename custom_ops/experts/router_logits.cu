// A router's linear layer for a few tokens, with float32 results. A warp takes two outputs of one token.
// Definitions: those of warp_dots.cuh.
#include "experts/warp_dots.cuh"

extern "C" __global__ void __launch_bounds__(32)
    router_logits(float* logits, const half_t* x, int x_stride, const half_t* weight, int outputs) {
  const int first = 2 * blockIdx.x, second = min(first + 1, outputs - 1);
  const half_t* const rows[] = {weight + i64(first) * INPUTS, weight + i64(second) * INPUTS};
  start_next_kernel();
  float dots[2];
  warp_dots(dots, rows, x + i64(blockIdx.y) * x_stride);
  if (lane() < 2) logits[blockIdx.y * outputs + (lane() ? second : first)] = lane() ? dots[1] : dots[0];
}
