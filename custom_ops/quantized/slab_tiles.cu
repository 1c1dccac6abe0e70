// sums = x @ weight.T for a weight in slabs, on any card from sm_80 on. finish_tiles.cu makes results of the sums.
//
// A block takes TOKENS rows of x, a strip for each warp, and one part of the columns, so that a layer with few strips
// still occupies the GPU. A stage of its ring is a slab for each warp and 128 columns of x.
// The grid is (tiles of tokens, tiles of strips, parts), and `sums` is [parts, rows, strips, 8 pairs].
#include "quantized/slab.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = 32 * WARPS;
constexpr int X_CHUNKS = SLAB_COLUMNS / 8;  // A row of a stage has so many runs of 16 bytes.
constexpr int X_BYTES = TOKENS * X_CHUNKS * 16;
constexpr int STAGE_BYTES = X_BYTES + ceil_div(WARPS * SLAB_BYTES, 128) * 128;

extern "C" __global__ void __launch_bounds__(THREADS, 2) slab_tiles(
    float2* sums, const half_t* x, const char* slabs, int rows, int x_stride, int width, int strips) {
  const int warp = threadIdx.x / 32;
  const int first_token = blockIdx.x * TOKENS;
  const int strip = blockIdx.y * WARPS + warp;
  const int slabs_in_strip = ceil_div(width, SLAB_COLUMNS);
  const int first = slabs_in_strip * blockIdx.z / gridDim.z;
  const int end = slabs_in_strip * (blockIdx.z + 1) / gridDim.z;
  const int own_slab = X_BYTES + warp * SLAB_BYTES;

  const auto stage_offset = [&](int index) { return (index - first) % STAGES * STAGE_BYTES; };
  const auto read_ahead = [&](int index) {
    if (index < end) {
      const u32 stage = shared_base() + stage_offset(index);
      copy_slab(stage + own_slab, slabs + (i64(min(strip, strips - 1)) * slabs_in_strip + index) * SLAB_BYTES);
      UNROLL for (int row = threadIdx.x / X_CHUNKS; row < TOKENS; row += THREADS / X_CHUNKS) {
        const int chunk = threadIdx.x % X_CHUNKS;
        const int column = index * SLAB_COLUMNS + 8 * chunk;
        const bool real = first_token + row < rows && column < width;
        const half_t* const from = real ? x + i64(first_token + row) * x_stride + column : x;
        copy_chunk(stage + swizzled<TOKENS>(row, chunk), from, real);
      }
    }
    commit_copies();
  };

  start_next_kernel();
  wait_for_inputs();
  for (int index = first; index < first + STAGES - 1; ++index) read_ahead(index);
  float own[TOKENS / 16][8] = {};
#pragma unroll 1
  for (int index = first; index < end; ++index) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // This stage has arrived, and no warp still reads the last.
    read_ahead(index + STAGES - 1);
    const u32 stage = shared_base() + stage_offset(index);
    const Slab slab(shared_memory + stage_offset(index) + own_slab);
    UNROLL for (int step = 0; step < SLAB_STEPS; ++step) {
      u32 weights[4];
      slab.widen_reduced(step, weights);
      UNROLL for (int group = 0; group < TOKENS / 16; ++group) {
        const int row = 16 * group + lane() / 16 * 8 + lane() % 8;
        multiply<false>(own[group], weights, stage + swizzled<TOKENS>(row, 2 * step + lane() / 8 % 2));
      }
    }
  }

  // A pair is a token's sums for rows r and r + 8 of the strip.
  UNROLL for (int group = 0; group < TOKENS / 16; ++group)
    UNROLL for (int i = 0; i < 4; ++i) {
      const int token = first_token + 16 * group + i / 2 * 8 + lane() % 4 * 2 + i % 2;
      const float* const pair = own[group] + i / 2 * 4 + i % 2;
      if (token < rows && strip < strips)
        sums[((i64(blockIdx.z) * rows + token) * strips + strip) * 8 + lane() / 4] =
            {pair[0] * Slab::REDUCTION, pair[2] * Slab::REDUCTION};
    }
}
