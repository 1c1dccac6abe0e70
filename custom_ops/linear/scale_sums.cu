// Turns cuBLAS's unscaled bfloat16 sums of FP8 products into results, in place. The grid is (rows, runs of columns).
#include "csrc/vector.cuh"

extern "C" __global__ void scale_sums(half_t* out, const float* x_scales, const float* weight_scales,
                                      const half_t* bias, int outputs) {
  const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  start_next_kernel();
  wait_for_inputs();
  if (column >= outputs) return;
  half_t* const place = out + i64(blockIdx.x) * outputs + column;
  const uint4 bits = *reinterpret_cast<const uint4*>(place);
  const u32 pairs[4] = {bits.x, bits.y, bits.z, bits.w};
  const Vector scales = load_vector(weight_scales + column);
  Vector results = bias ? load_vector(bias + column) : Vector{};
  EACH(i) {
    const float sum = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
    results.at[i] += sum * x_scales[blockIdx.x] * scales.at[i];
  }
  store_vector(place, results);
}
