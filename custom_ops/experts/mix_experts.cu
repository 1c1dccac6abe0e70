// Each token's weighted sum of its TOP_K rows. The grid is (tokens, pieces of a row).
// Definitions: BF16, TOP_K and WEIGHT_BYTES, which is 0 for a plain sum.
#include "csrc/vector.cuh"

extern "C" __global__ void mix_experts(half_t* out, const half_t* rows, const void* weights, int stride, int width) {
  const i64 token = blockIdx.x;
  const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  start_next_kernel();
  wait_for_inputs();
  if (column >= width) return;
  Vector sum = {};
#pragma unroll
  for (int k = 0; k < TOP_K; k++) {
    const i64 pair = token * TOP_K + k;
    float weight = 1.f;
    if (WEIGHT_BYTES == 4) weight = static_cast<const float*>(weights)[pair];
    if (WEIGHT_BYTES == 2) weight = to_float(static_cast<const half_t*>(weights)[pair]);
    const Vector row = load_vector(rows + pair * stride + column);
    EACH(i) sum.at[i] += weight * row.at[i];
  }
  store_vector(out + token * width + column, sum);
}
