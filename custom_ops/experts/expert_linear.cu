// A block multiplies up to ROWS pairs of one expert by COLUMNS rows of its weight. The grid is (column tiles, tiles).
// Rows are gathered as they are copied and scattered as they are stored, so no activation is ever held sorted.
//
// Definitions: ROWS, COLUMNS, DEPTH (inputs in one stage), STAGES, COLUMN_WARPS and those of expert_product.cuh.
#include "experts/expert_product.cuh"
#include "csrc/operands.cuh"

constexpr int ROW_WARPS = ROWS / 16, THREADS = 32 * ROW_WARPS * COLUMN_WARPS, WARP_COLUMNS = COLUMNS / COLUMN_WARPS;
constexpr int RESULTS = COLUMNS >> GATED;   // a gate's and an up projection's rows take turns, eight at a time
constexpr int STAGE_ROWS = ROWS + COLUMNS;  // the pairs' inputs, then the weights
constexpr int STAGE_BYTES = STAGE_ROWS * DEPTH * 2;
constexpr int PANELS = DEPTH / 64;
constexpr int STEP = THREADS / 8;  // rows that the block copies at once

DEVICE int warp_row() { return threadIdx.x / 32 % ROW_WARPS * 16; }
DEVICE int warp_column() { return threadIdx.x / 32 / ROW_WARPS * WARP_COLUMNS; }

// Adds one stage's products to `sums`.
DEVICE void accumulate(float (&sums)[WARP_COLUMNS / 2], u32 stage) {
  const int weight_row = ROWS + warp_column() + lane() / 16 * 8 + lane() % 8;
  UNROLL for (int d = 0; d < DEPTH / 16; d++) {
    u32 rows[4], weights[4];
    load_matrices<false>(rows, stage + swizzled<STAGE_ROWS>(warp_row() + lane() % 16, 2 * d + lane() / 16));
    UNROLL for (int c = 0; c < WARP_COLUMNS; c += 16) {
      load_matrices<false>(weights, stage + swizzled<STAGE_ROWS>(weight_row, 2 * d + lane() / 8 % 2) + c * 128);
      mma_operands(sums + c / 2, rows, weights);
      mma_operands(sums + c / 2 + 4, rows, weights + 2);
    }
  }
}

// The same where each panel of 128 codes has scales of its own. Lane i holds those of the warp's i-th eight rows.
DEVICE void accumulate_blocks(float (&sums)[WARP_COLUMNS / 2], u32 stage, const float (&scales)[PANELS]) {
  const int weight_row = ROWS + warp_column() + lane() / 16 * 8 + lane() % 8;
  UNROLL for (int panel = 0; panel < PANELS; panel++) {
    u32 rows[4][4];
    UNROLL for (int d = 0; d < 4; d++) {
      const int chunk = 8 * panel + 2 * d + lane() / 16;
      load_matrices<false>(rows[d], stage + swizzled<STAGE_ROWS>(warp_row() + lane() % 16, chunk));
    }
    UNROLL for (int c = 0; c < WARP_COLUMNS; c += 16) {
      float part[8] = {};
      UNROLL for (int d = 0; d < 4; d++) {
        u32 weights[4];
        const int chunk = 8 * panel + 2 * d + lane() / 8 % 2;
        load_matrices<false>(weights, stage + swizzled<STAGE_ROWS>(weight_row, chunk) + c * 128);
        mma_operands(part, rows[d], weights);
        mma_operands(part + 4, rows[d], weights + 2);
      }
      UNROLL for (int half = 0; half < 2; half++) {
        const float scale = __shfl_sync(ALL_LANES, scales[panel], c / 8 + half);
        UNROLL for (int i = 4 * half; i < 4 * half + 4; i++) sums[c / 2 + i] += scale * part[i];
      }
    }
  }
}

// `order` and `tiles` come from sort_by_expert, or are null for few pairs.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    expert_linear(Product product, const i64* choices, const int* order, const Tile* tiles, int pairs) {
  int* tile_pairs = reinterpret_cast<int*>(shared_memory + STAGES * STAGE_BYTES);
  start_next_kernel();
  wait_for_inputs();
  const Tile tile = block_tile<ROWS>(choices, order, tiles, pairs, product.experts, tile_pairs);
  if (!tile.count) return;

  const int inputs = product.inputs, steps = tile.expert < product.experts ? ceil_div(inputs, DEPTH) : 0;
  const int first_column = blockIdx.x * RESULTS, own_row = threadIdx.x / 8, own_chunk = threadIdx.x % 8;
  // Rows past the tile's end repeat the last one, and are never stored.
  const auto pair_of = [&](int row) { return tile_pairs[min(row, tile.count - 1)]; };
  const auto channel_of = [&](int row) {
    return product.channel(tile.expert, first_column + (GATED ? row / 16 * 8 + row % 8 : row), GATED && row & 8);
  };
  const half_t* sources[STAGE_ROWS / STEP];
  static_assert(ROWS % STEP == 0 && COLUMNS % STEP == 0 && STEP % 8 == 0);
  UNROLL for (int i = 0; i < STAGE_ROWS / STEP; i++) {
    const int row = i * STEP + own_row;
    if (i < ROWS / STEP) sources[i] = product.row(pair_of(row));
    else sources[i] = product.weight + i64(channel_of(row - ROWS)) * inputs;
  }
  const auto stage_of = [](int step) { return shared_base() + step % STAGES * STAGE_BYTES; };
  const auto start_copy = [&](int step) {
    if (step < steps) {
      UNROLL for (int i = 0; i < STAGE_ROWS / STEP; i++) {
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
          const int input = step * DEPTH + panel * 64 + own_chunk * 8;
          const u32 target = stage_of(step) + swizzled<STAGE_ROWS>(own_row, panel * 8 + own_chunk) + i * STEP * 128;
          copy_chunk(target, sources[i] + min(input, inputs - 8), input < inputs);
        }
      }
    }
    commit_copies();
  };

  float sums[WARP_COLUMNS / 2] = {};
  for (int step = 0; step < STAGES - 1; step++) start_copy(step);
  const int row = warp_row() + lane() / 4;
  const float2 row_scales = {product.row_scale(pair_of(row)), product.row_scale(pair_of(row + 8))};
  const float* const block_scales = product.block_scales(channel_of(warp_column() + 8 * lane() % WARP_COLUMNS));
  for (int step = 0; step < steps; step++) {
    float scales[PANELS];
    UNROLL for (int panel = 0; SCALED_BLOCKS && panel < PANELS; panel++)
      scales[panel] = block_scales[min(step * PANELS + panel, product.blocks_along() - 1)];
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    start_copy(step + STAGES - 1);
    if constexpr (SCALED_BLOCKS) accumulate_blocks(sums, stage_of(step), scales);
    else accumulate(sums, stage_of(step));
  }
  __syncthreads();

  // Through shared memory, so that each row leaves in pieces of 16 bytes.
  const auto staged = [](int row, int column) {
    return shared_memory + swizzled<ROWS>(row, column / 8) + column % 8 * 2;
  };
  UNROLL for (int i = 0; i < WARP_COLUMNS / 2; i += 4 << GATED) {
    const int column = (warp_column() + 2 * i >> GATED) + lane() % 4 * 2;
    const uint2 results = product.finish(sums + i, sums + i + 4, tile.expert, first_column + column, row_scales);
    *reinterpret_cast<u32*>(staged(row, column)) = results.x;
    *reinterpret_cast<u32*>(staged(row + 8, column)) = results.y;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tile.count * (RESULTS / 8); i += THREADS) {
    const int row = i / (RESULTS / 8), column = i % (RESULTS / 8) * 8;
    if (first_column + column < product.outputs)
      *reinterpret_cast<uint4*>(product.result + i64(tile_pairs[row]) * product.outputs + first_column + column) =
          *reinterpret_cast<const uint4*>(staged(row, column));
  }
}
