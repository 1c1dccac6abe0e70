// expert_linear.cu's product for packed weights. A block multiplies up to ROWS pairs of one expert, and each of its
// WARPS takes STRIPS strips. A stage is one slab deep. The grid is (strips / (WARPS * STRIPS), tiles).
// Definitions: ROWS, WARPS, STRIPS, STAGES and those of the header.
#include "experts/packed_product.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int ROW_BYTES = 2 * SLAB_COLUMNS;
constexpr int STEP = THREADS / 16;  // rows that the block copies at once
constexpr int SLABS_START = STAGES * ROWS * ROW_BYTES;
constexpr int PAIRS_START = SLABS_START + STAGES * WARPS * STRIPS * SLAB_BYTES;
static_assert(ROWS % STEP == 0);

DEVICE u32 staged_rows(int step) { return shared_base() + step % STAGES * ROWS * ROW_BYTES; }

// Where the warp's own slab of a strip lies in shared memory.
DEVICE int staged_slab(int step, int strip) {
  return SLABS_START + ((step % STAGES * WARPS + threadIdx.x / 32) * STRIPS + strip) * SLAB_BYTES;
}

// Adds one stage's products to `sums`, for the first HEIGHT rows.
template <int HEIGHT>
DEVICE void accumulate(float (&sums)[STRIPS][ROWS / 2], int stage) {
  Slab slabs[STRIPS];
  UNROLL for (int strip = 0; strip < STRIPS; strip++) slabs[strip] = Slab(shared_memory + staged_slab(stage, strip));
  UNROLL for (int step = 0; step < SLAB_STEPS; step += 2) {
    u32 weights[STRIPS][2][4];
    UNROLL for (int i = 0; i < 2 * STRIPS; i++) slabs[i / 2].widen(step + i % 2, weights[i / 2][i % 2]);
    UNROLL for (int first = 0; first < HEIGHT; first += 8) {
      u32 rows[4];
      load_matrices<false>(rows, staged_rows(stage) + swizzled<ROWS>(lane() % 8, 2 * step + lane() / 8) + first * 128);
      UNROLL for (int j = 0; j < 2; j++) {
        UNROLL for (int strip = 0; strip < STRIPS; strip++)
          mma(sums[strip] + first / 2, weights[strip][j], rows + 2 * j);
      }
    }
  }
}

// `order` and `tiles` come from sort_by_expert, or are null for few pairs.
extern "C" __global__ void __launch_bounds__(THREADS)
    packed_tiles(Product product, const i64* choices, const int* order, const Tile* tiles, int pairs) {
  int* const tile_pairs = reinterpret_cast<int*>(shared_memory + PAIRS_START);
  start_next_kernel();
  wait_for_inputs();
  const Tile tile = block_tile<ROWS>(choices, order, tiles, pairs, product.experts, tile_pairs);
  if (!tile.count) return;

  const int steps = tile.expert < product.experts ? slab_count(product) : 0;
  const int first_strip = (blockIdx.x * WARPS + threadIdx.x / 32) * STRIPS;
  const int own_row = threadIdx.x / 16;
  const int own_chunk = threadIdx.x % 16;
  const half_t* rows[ROWS / STEP];
  UNROLL for (int i = 0; i < ROWS / STEP; i++)
    rows[i] = product.row(tile_pairs[min(i * STEP + own_row, tile.count - 1)]);
  const char* strips[STRIPS];
  UNROLL for (int i = 0; i < STRIPS; i++) strips[i] = first_slab(product, tile.expert, first_strip + i);

  const auto start_copy = [&](int step) {
    if (step < steps) {
      UNROLL for (int strip = 0; strip < STRIPS; strip++)
        copy_slab(shared_base() + staged_slab(step, strip), strips[strip] + step * SLAB_BYTES);
      // Rows past the tile's end keep whatever they held. Their results are never stored.
      const int input = step * SLAB_COLUMNS + own_chunk * 8;
      UNROLL for (int i = 0; i < ROWS / STEP; i++) {
        const int row = i * STEP + own_row;
        const u32 target = staged_rows(step) + swizzled<ROWS>(row, own_chunk);
        if (row < tile.count) copy_chunk(target, rows[i] + min(input, product.inputs - 8), input < product.inputs);
      }
    }
    commit_copies();
  };

  float sums[STRIPS][ROWS / 2] = {};
  for (int step = 0; step < STAGES - 1; step++) start_copy(step);
  for (int step = 0; step < steps; step++) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    start_copy(step + STAGES - 1);
    if (tile.count <= ROWS / 2) accumulate<ROWS / 2>(sums, step);
    else accumulate<ROWS>(sums, step);
  }
  UNROLL for (int strip = 0; strip < STRIPS; strip++)
    store_strip(product, sums[strip], tile, tile_pairs, first_strip + strip);
}
