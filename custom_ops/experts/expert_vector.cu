// A layer of experts for a few tokens, as matrix-vector products. It takes two launches:
//   with an ACTIVATION, a warp gives one pair's gated value in one column, and the grid is (columns / WARPS, pairs);
//   without, a warp for each choice multiplies COLUMNS rows, the block mixes them, and the grid is (that, tokens).
// Definitions: WARPS, COLUMNS and those of the headers.
#include "experts/expert_product.cuh"
#include "experts/warp_dots.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    expert_vector(Product product, const i64* choices, const float* weights) {
  constexpr int ROWS = GATED ? 2 : COLUMNS;
  const int warp = threadIdx.x / 32, pair = GATED ? blockIdx.y : blockIdx.y * WARPS + warp;
  const int column = GATED ? blockIdx.x * WARPS + warp : blockIdx.x * COLUMNS;
  // The second launch starts only after the first has waited, so it may read the choices, and its weights, at once.
  if (GATED) wait_for_inputs();
  start_next_kernel();
  const int expert = group_of(__ldcg(choices + pair), product.experts);

  float dots[ROWS] = {};
  if (expert < product.experts) {
    const auto channel = [&](int row) { return product.channel(expert, GATED ? column : column + row, GATED && row); };
    const half_t* rows[ROWS];
    float scales[ROWS];
    UNROLL for (int row = 0; row < ROWS; row++) {
      rows[row] = product.weight + i64(channel(row)) * INPUTS;
      scales[row] = FP8 ? product.weight_scales[channel(row)] : 1.f;
    }
    const float share = GATED ? 1.f : __ldcg(weights + pair);
    warp_dots(dots, rows, product.row(pair));
    UNROLL for (int row = 0; row < ROWS; row++) dots[row] *= scales[row] * product.row_scale(pair) * share;
  }

  half_t* const result = product.result + i64(blockIdx.y) * product.outputs + column;
  if constexpr (GATED) {
    if (!lane() && column < product.outputs) *result = to_half(activated(dots[0], ACTIVATION) * dots[1]);
  } else {
    __shared__ float parts[WARPS][ROWS];
    if (!lane()) UNROLL for (int row = 0; row < ROWS; row++) parts[warp][row] = dots[row];
    wait_for_inputs();  // a warp without an expert has not
    __syncthreads();
    if (threadIdx.x < ROWS) {
      float sum = 0.f;
      UNROLL for (int choice = 0; choice < WARPS; choice++) sum += parts[choice][threadIdx.x];
      result[threadIdx.x] = to_half(sum);
    }
  }
}
