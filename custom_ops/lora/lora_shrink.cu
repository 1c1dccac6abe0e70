// x @ A.T for each token's own A, as float32 sums over stretches of the columns, which lora_expand.cu adds up.
//
// The grid is (tiles, stretches, layers). A warp takes STEPS x 32 columns. A lane loads eight neighbouring columns of
// both operands straight into an mma's registers. That is not the order that the mma assumes, but it is the same for
// both, so the sums are right.
#include "lora/tiles.cuh"

constexpr int THREADS = 32 * WARPS;
typedef uint4 Rows[2][STEPS];  // A lane holds parts of the rows lane / 4 and lane / 4 + 8.

// sums: [rows, stretches, layers, max_rank]. a: [slots, layers, max_rank, width]. Each row of x serves `repeats` rows.
extern "C" __global__ void __launch_bounds__(THREADS) lora_shrink(
    float* sums, const half_t* x, const half_t* a, const Usage* usages, const int* tiles, int rows, int width,
    int x_stride, int max_rank, int repeats) {
  __shared__ float2 by_warp[WARPS][TILE][GROUP / 2];
  start_next_kernel();
  const Tile tile(tiles, rows);
  const int own_rows[2] = {tile.row(lane() / 4), tile.row(lane() / 4 + 8)};
  const int summed_row = tile.row(threadIdx.x / 8 % TILE);
  if (tile.slot < 0) {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_inputs();
    return;
  }
  const int warp = threadIdx.x / 32, layer = tile.slot * gridDim.z + blockIdx.z;
  const int first_column = (blockIdx.y * WARPS + warp) * STEPS * 32 + lane() % 4 * 8;
  const int groups = usages[layer].groups;
  if (BY_ROW && groups == 0) return;

  const auto load = [&](uint4 (&to)[STEPS], const half_t* row, bool real) {
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const int column = first_column + 32 * step;
      to[step] = real && column < width ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
    }
  };
  Rows weights, tokens;
  const auto load_weights = [&](int group) {
    UNROLL for (int half = 0; half < 2; ++half)
      load(weights[half], a + (i64(layer) * max_rank + group * GROUP + 8 * half + lane() / 4) * width, true);
  };
  load_weights(0);  // It is read whether it is needed or not, which spares a wait for `groups`.
  wait_for_inputs();
  UNROLL for (int half = 0; half < 2; ++half)
    load(tokens[half], x + i64(BY_ROW ? own_rows[half] / repeats : own_rows[half]) * x_stride, own_rows[half] >= 0);

  for (int group = 0; group < groups; ++group) {
    float products[2][4] = {};
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const uint4 upper = tokens[0][step], lower = tokens[1][step];
      const u32 left[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
      UNROLL for (int half = 0; half < 2; ++half) {
        const uint4 ranks = weights[half][step];
        const u32 right[2][2] = {{ranks.x, ranks.y}, {ranks.z, ranks.w}};
        mma(products[half], left[0], right[0]);
        mma(products[half], left[1], right[1]);
      }
    }
    if (group + 1 < groups) load_weights(group + 1);
    if (group) __syncthreads();  // The last group's sums have been read.
    UNROLL for (int half = 0; half < 2; ++half) {
      by_warp[warp][lane() / 4][4 * half + lane() % 4] = {products[half][0], products[half][1]};
      by_warp[warp][lane() / 4 + 8][4 * half + lane() % 4] = {products[half][2], products[half][3]};
    }
    __syncthreads();
    if (threadIdx.x < TILE * GROUP / 2 && summed_row >= 0) {
      float2 total = {};
      UNROLL for (int other = 0; other < WARPS; ++other) {
        const float2 part = by_warp[other][threadIdx.x / 8][threadIdx.x % 8];
        total.x += part.x;
        total.y += part.y;
      }
      const i64 place = (i64(summed_row) * gridDim.y + blockIdx.y) * gridDim.z + blockIdx.z;
      reinterpret_cast<float2*>(sums + place * max_rank + group * GROUP)[threadIdx.x % 8] = total;
    }
  }
}
