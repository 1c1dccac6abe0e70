// The largest TOP_K of each row's WIDTH values, and their places. A warp takes a row.
// Definitions: WARPS, WIDTH, TOP_K, and WIDE if the values are float32.
#include "csrc/widths.cuh"
#include "experts/ranking.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    top_k(wide_or_half_t* values, i64* places, const wide_or_half_t* x, int rows) {
  const i64 row = blockIdx.x * WARPS + threadIdx.x / 32;
  start_next_kernel();
  wait_for_inputs();
  if (row >= rows) return;
  const wide_or_half_t* const own = x + row * WIDTH;
  u32 keys[ceil_div(WIDTH, 32)];
  UNROLL for (int i = 0, place = lane(); i < ceil_div(WIDTH, 32); i++, place += 32)
    keys[i] = place < WIDTH ? ordered(to_float(own[place])) : 0;
  const int choice = take_largest<TOP_K>(keys, 0);
  if (lane() < TOP_K) {
    values[row * TOP_K + lane()] = own[choice];
    places[row * TOP_K + lane()] = choice;
  }
}
