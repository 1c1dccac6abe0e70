// out = activation(norm(x) @ weight.T + bias) for up to 8 rows of x: a job of reading the slabs at full speed.
//
// A block keeps all of x in shared memory, and takes every gridDim.x-th strip. Its warps share out a strip's slabs,
// and each streams its own through a ring. The rings fill before wait_for_inputs(), which keeps memory busy while
// earlier kernels finish.
//   WARPS, STAGES  the warps of a block, and the slabs in each one's ring
//   BLOCKS         how many must have room on an SM
//   PROLOGUE       whether x passes through norm.cuh
#include "linear/norm.cuh"
#include "quantized/pair_results.cuh"
#include "quantized/slab.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int MAX_ROWS = 8;
constexpr int RING_BYTES = STAGES * SLAB_BYTES;

struct Shared {
  char rings[WARPS][RING_BYTES];
  float2 sums[2][WARPS][MAX_ROWS * 8];  // Two buffers let a strip do with one barrier. A pair is rows r and r + 8.
};

// It walks the same strips and slabs as its warp does, STAGES slabs ahead of it.
struct Reader {
  const char* const slabs;
  const int strips, slabs_in_strip, warp;
  int strip = blockIdx.x;
  int slab = warp;

  DEVICE void read_into(u32 stage) {
    if (strip < strips && slab < slabs_in_strip)
      copy_slab(stage, slabs + (i64(strip) * slabs_in_strip + slab) * SLAB_BYTES);
    commit_copies();
    slab += WARPS;
    if (slab >= slabs_in_strip) {
      slab = warp;
      strip += gridDim.x;
    }
  }
};

DEVICE void load_x(half_t* x, const NormArguments& args, int rows, int pitch) {
  for (int row = 0; row < rows; ++row)
    for (int column = args.width + threadIdx.x; column < pitch; column += THREADS) x[row * pitch + column] = 0;
#if PROLOGUE
  const Norm norm(args);
  wait_for_inputs();
  for (int row = 0; row < rows; ++row) norm.apply(row, x + row * pitch, blockIdx.x == 0 ? args.total : nullptr);
#else
  wait_for_inputs();
  for (int row = 0; row < rows; ++row)
    for (int column = 8 * threadIdx.x; column < args.width; column += 8 * THREADS)
      copy_chunk(__cvta_generic_to_shared(x + row * pitch + column), args.x + row * args.x_stride + column, true);
  wait_for_all_copies();
#endif
  __syncthreads();
}

// `x` is where the lane's row has the slab's first column.
DEVICE void add_slab(float (&sums)[4], const Slab& slab, u32 x) {
  // Runs of columns have sums of their own. Then an mma need not wait for the last, and a group can be scaled.
  constexpr int RUN = Slab::SCALES_SUMS && GROUP < 64 ? GROUP : 64;
  UNROLL for (int first = 0; first < SLAB_COLUMNS; first += RUN) {
    float own[4] = {};
    UNROLL for (int column = first; column < first + RUN; column += 32) {
      u32 tokens[4];
      load_matrices<false>(tokens, x + 2 * column);
      UNROLL for (int half = 0; half < 2; ++half) {
        u32 weights[4];
        slab.widen(column / 16 + half, weights, !Slab::SCALES_SUMS);
        mma(own, weights, tokens + 2 * half);
      }
    }
    UNROLL for (int i = 0; i < 4; ++i) sums[i] += own[i] * (Slab::SCALES_SUMS ? slab.scale(first / GROUP, i / 2) : 1.f);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) slab_linear(
    NormArguments args, const char* slabs, const __grid_constant__ Ending ending, int rows) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  half_t* const x = reinterpret_cast<half_t*>(&shared + 1);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int slabs_in_strip = ceil_div(args.width, SLAB_COLUMNS);
  const int strips = ending.strips();
  const int pitch = slabs_in_strip * SLAB_COLUMNS + 8;  // One vector more puts neighbouring rows in different banks.
  const u32 ring = __cvta_generic_to_shared(shared.rings[warp]);

  start_next_kernel();
  Reader reader = {slabs, strips, slabs_in_strip, warp};
#pragma unroll 1
  for (int stage = 0; stage < RING_BYTES; stage += SLAB_BYTES) reader.read_into(ring + stage);
  load_x(x, args, rows, pitch);

  const u32 x_address = __cvta_generic_to_shared(x + min(lane() % 8, rows - 1) * pitch + lane() / 8 * 8);
  const int token = threadIdx.x / 8;  // A thread finishes one pair of this token's sums.
  int stage = 0;
  int buffer = 0;
  for (int strip = blockIdx.x; strip < strips; strip += gridDim.x, buffer ^= 1) {
    const PairResults results(ending, strip, threadIdx.x % 8, token < rows);
    float sums[4] = {};
#pragma unroll 1
    for (int index = warp; index < slabs_in_strip; index += WARPS) {
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      const Slab slab(shared.rings[warp] + stage);
      add_slab(sums, slab, x_address + 2 * index * SLAB_COLUMNS);
      __syncwarp();
      reader.read_into(ring + stage);
      stage = stage + SLAB_BYTES == RING_BYTES ? 0 : stage + SLAB_BYTES;
    }

    UNROLL for (int i = 0; i < 2; ++i)
      if (const int own = lane() % 4 * 2 + i; own < rows)
        shared.sums[buffer][warp][8 * own + lane() / 4] = {sums[i], sums[i + 2]};
    __syncthreads();
    if (!results.writes) continue;
    float2 total = {};
    UNROLL for (int other = 0; other < WARPS; ++other) {
      const float2 part = shared.sums[buffer][other][threadIdx.x];
      total.x += part.x;
      total.y += part.y;
    }
    results.store(token, total);
  }
}
