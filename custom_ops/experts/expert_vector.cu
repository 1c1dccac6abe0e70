// A layer of experts for a few tokens, as matrix-vector products. It takes two launches:
//   in the first, a warp gives COLUMNS activated values of one pair, and the grid is (columns / WARPS, pairs);
//   the second MIXES: a warp for each choice multiplies COLUMNS rows, the block adds them up, and the grid is
//   (columns, tokens).
// Definitions: MIXES, WARPS, COLUMNS and those of the headers.
#include "experts/expert_product.cuh"
#include "experts/warp_dots.cuh"

constexpr int ROWS = COLUMNS << GATED;  // the gate's, and then the up projection's

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    expert_vector(Product product, const i64* choices, const float* mix_weights) {
  const int warp = threadIdx.x / 32;
  const int pair = MIXES ? blockIdx.y * WARPS + warp : blockIdx.y;
  const int column = (MIXES ? blockIdx.x : blockIdx.x * WARPS + warp) * COLUMNS;
  // The second launch starts only after the first has waited, so it may read the choices, and its weights, at once.
  if (!MIXES) wait_for_inputs();
  start_next_kernel();
  const int expert = group_of(__ldcg(choices + pair), product.experts);

  float dots[ROWS] = {};
  if (expert < product.experts) {
    const half_t* rows[ROWS];
    const float* block_scales[ROWS];
    float scales[ROWS], biases[ROWS];
    UNROLL for (int row = 0; row < ROWS; row++) {
      const int channel = product.channel(expert, column + row % COLUMNS, row >= COLUMNS);
      rows[row] = product.weight + i64(channel) * INPUTS;
      block_scales[row] = product.block_scales(channel);
      scales[row] = SCALED_CHANNELS ? product.weight_scales[channel] : 1.f;
      biases[row] = BIAS ? to_float(product.bias[channel]) : 0.f;
    }
    const float share = MIXES && mix_weights ? __ldcg(mix_weights + pair) : 1.f;
    warp_dots<ROWS, SCALED_BLOCKS>(dots, rows, product.row(pair), block_scales);
    const float row_scale = product.row_scale(pair);
    UNROLL for (int row = 0; row < ROWS; row++) dots[row] = (dots[row] * scales[row] * row_scale + biases[row]) * share;
  }

  half_t* const result = product.result + i64(blockIdx.y) * product.outputs + column;
  if constexpr (MIXES) {
    __shared__ float parts[WARPS][ROWS];
    if (!lane()) UNROLL for (int row = 0; row < ROWS; row++) parts[warp][row] = dots[row];
    wait_for_inputs();  // a warp without an expert has not
    __syncthreads();
    if (threadIdx.x < ROWS) {
      float sum = 0.f;
      UNROLL for (int choice = 0; choice < WARPS; choice++) sum += parts[choice][threadIdx.x];
      result[threadIdx.x] = to_half(sum);
    }
  } else if (!lane() && column < product.outputs) {
    UNROLL for (int i = 0; i < COLUMNS; i++) result[i] = to_half(product.activate(dots[i], dots[GATED * COLUMNS + i]));
  }
}
