// Adds up the parts of slab_tiles.cu's sums and makes results of them. The grid is (pairs / threads, rows).
#include "quantized/pair_results.cuh"

extern "C" __global__ void finish_tiles(const float2* sums, const __grid_constant__ Ending ending, int parts,
                                        int pairs) {
  const int pair = blockIdx.x * blockDim.x + threadIdx.x;
  start_next_kernel();
  const PairResults results(ending, pair / 8, pair % 8, pair < pairs);
  wait_for_inputs();
  if (!results.writes) return;
  float2 total = {};
  for (int part = 0; part < parts; ++part) {
    const float2 sum = sums[(i64(part) * gridDim.y + blockIdx.y) * pairs + pair];
    total.x += sum.x;
    total.y += sum.y;
  }
  results.store(blockIdx.y, total);
}
