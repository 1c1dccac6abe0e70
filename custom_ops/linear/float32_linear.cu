// A linear layer with float32 weights, for a few tokens. A block takes one output of one token.
// Definitions: INPUTS (a row's length), THREADS, and WIDE if the rows are float32 too.
#include "csrc/vector.cuh"
#include "csrc/widths.cuh"

constexpr int VECTORS = ceil_div(INPUTS, 8 * THREADS);

extern "C" __global__ void __launch_bounds__(THREADS)
    float32_linear(float* result, const wide_or_half_t* x, int x_stride, const float* weight, int outputs) {
  const auto column = [](int v) { return 8 * (v * THREADS + int(threadIdx.x)); };
  start_next_kernel();
  Vector weights[VECTORS] = {};
  UNROLL for (int v = 0; v < VECTORS; ++v)
    if (column(v) < INPUTS) weights[v] = load_vector(weight + i64(blockIdx.x) * INPUTS + column(v));
  wait_for_inputs();
  float sum = 0.f;
  UNROLL for (int v = 0; v < VECTORS; ++v) {
    const Vector row = column(v) < INPUTS ? load_vector(x + i64(blockIdx.y) * x_stride + column(v)) : Vector{};
    EACH(i) sum += row.at[i] * weights[v].at[i];
  }
  sum = block_reduce<warp_sum>(sum);
  if (threadIdx.x == 0) result[blockIdx.y * outputs + blockIdx.x] = sum;
}
