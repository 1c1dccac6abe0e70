// out = activation(norm(x) @ weight.T + bias) for up to 16 rows of x: a job of reading the weights at full speed.
//
// A block keeps all of x in shared memory, and takes every gridDim.x-th tile of 8 weight rows. Its warps share out a
// tile's pieces of 64 columns, and each streams its own through a ring of STAGES pieces. The rings fill before
// wait_for_inputs(), which keeps memory busy while earlier kernels finish. PROLOGUE says whether x passes through
// norm.cuh. A gated weight is the gate's rows, then as many of the up projection; a tile then takes two passes.
//
// With FP8 the weights are codes, and x is one row, which quantize.cuh turns into codes.
// Two codes then count as one column, since they lie in every operand as one half-precision value does.
// With BLOCK_SCALES each piece of a tile has a scale of its own, which goes through the ring with it.
#include "csrc/activation.cuh"
#include "linear/norm.cuh"
#if FP8
#include "linear/quantize.cuh"
#else
#define FP8 0
#endif

constexpr int THREADS = 32 * WARPS, TILE = 8, PIECE = 64, MAX_ROWS = 16;
constexpr int STAGE_BYTES = 2 * TILE * PIECE, RING_BYTES = STAGES * STAGE_BYTES;

struct Shared {
  char rings[WARPS][RING_BYTES];
  float sums[2][WARPS][MAX_ROWS * TILE];  // two, so that a pass needs only one barrier
#if BLOCK_SCALES
  float scales[WARPS][STAGES];
#endif
};

// These move 16 bytes at an address in shared memory. The copy runs in the background.
DEVICE void copy(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void copy_scale(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(u32(__cvta_generic_to_shared(to))), "l"(from)
               : "memory");
}

DEVICE void clear(u32 to) { asm volatile("st.shared.v4.u32 [%0], {0,0,0,0};" ::"r"(to) : "memory"); }

// Four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE uint4 load_matrices(u32 from) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(from) : "memory");
  return m;
}

DEVICE void mma(float4& sums, uint4 a, u32 b0, u32 b1) {
#if FP8
  const u32 b[2] = {b0, b1};
  mma_fp8(&sums.x, &a.x, b);
#else
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF_PTX "." HALF_PTX ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9},"
      "{%0,%1,%2,%3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

// The product of 8 rows of x and a tile. An mma takes 16 rows, so 32 columns of x go in as two halves, one above the
// other, and only the half of each result that met the right columns of the tile counts.
struct Product {
  float4 upper = {}, lower = {};

  DEVICE void add_piece(u32 x, const uint4 (&w)[2]) {
    const uint4 a[2] = {load_matrices(x), load_matrices(x + PIECE)};
    for (int half = 0; half < 2; ++half) {
      mma(upper, a[half], w[half].x, w[half].y);
      mma(lower, a[half], w[half].z, w[half].w);
    }
  }

  DEVICE void add_scaled(const Product& other, float scale) {
    upper.x += other.sums().x * scale;
    upper.y += other.sums().y * scale;
  }

  DEVICE float2 sums() const { return {upper.x + lower.z, upper.y + lower.w}; }
};

// Where a piece keeps 16 bytes of a row. The xor puts the rows of a matrix in different banks.
DEVICE int place(int row, int vector) { return 2 * PIECE * row + 16 * (vector ^ row); }

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS) fused_linear(
    half_t* out, NormArguments args, const half_t* weight, const half_t* bias, int rows, int outputs, int pitch,
    int activation, int gated
#if FP8
    , const float* weight_scales
#endif
) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  half_t* const x = reinterpret_cast<half_t*>(&shared + 1);  // [rows, pitch]
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, width = args.width >> FP8;
  const int first_tile = blockIdx.x * TILE, tile_step = gridDim.x * TILE;

  // The reader walks the same tiles, passes and pieces as the loop below, STAGES pieces ahead of it. A lane copies
  // 16 bytes of two rows. Past the weight's last row it repeats that row.
  const int first_column = warp * PIECE + lane % 8 * 8;
  const u32 ring = __cvta_generic_to_shared(shared.rings[warp]);
  const u32 to[2] = {ring + place(lane / 8, lane % 8), ring + place(lane / 8 + 4, lane % 8)};
  int next_tile = first_tile, next_pass = 0, next_column, end_column;
  const half_t* from[2];
  const auto start_pass = [&] {
    next_column = first_column;
    end_column = next_tile < outputs ? width : 0;
    for (int half = 0; half < 2; ++half)
      from[half] = weight + i64(next_pass * outputs + min(next_tile + lane / 8 + 4 * half, outputs - 1)) * width;
  };
  const auto read_ahead = [&](int stage) {
    if (next_column < end_column) {
      copy(to[0] + stage, from[0] + next_column);
      copy(to[1] + stage, from[1] + next_column);
#if BLOCK_SCALES
      const int place = (next_pass * outputs + next_tile) / TILE * ceil_div(width, PIECE) + next_column / PIECE;
      if (lane == 0) copy_scale(&shared.scales[warp][stage / STAGE_BYTES], weight_scales + place);
#endif
    } else if (end_column) {
      clear(to[0] + stage);
      clear(to[1] + stage);
    }
    commit_copies();
    next_column += WARPS * PIECE;
    if ((next_column & -PIECE) >= width) {
      next_pass ^= gated;
      if (next_pass == 0) next_tile += tile_step;
      start_pass();
    }
  };

  start_next_kernel();
  start_pass();
#pragma unroll 1
  for (int stage = 0; stage < RING_BYTES; stage += STAGE_BYTES) read_ahead(stage);
  if (threadIdx.x < pitch - width)
    for (int row = 0; row < rows; ++row) x[row * pitch + width + threadIdx.x] = 0;

#if FP8
  const Norm norm(args);
  wait_for_inputs();
  const float x_scale = quantize_row(norm, 0, reinterpret_cast<fp8_t*>(x), blockIdx.x == 0 ? args.total : nullptr);
#elif PROLOGUE
  const Norm norm(args);
  wait_for_inputs();
  for (int row = 0; row < rows; ++row) norm.apply(row, x + row * pitch, blockIdx.x == 0 ? args.total : nullptr);
#else
  wait_for_inputs();
  for (int row = 0; row < rows; ++row)
    for (int column = 8 * threadIdx.x; column < width; column += 8 * THREADS)
      copy(__cvta_generic_to_shared(x + row * pitch + column), args.x + row * args.x_stride + column);
  wait_for_all_copies();
#endif
  __syncthreads();

  const auto x_address = [&](int first_row) -> u32 {
    const int row = min(first_row + lane % 8, rows - 1);
    return __cvta_generic_to_shared(x + row * pitch + lane / 8 % 2 * 16 + lane / 16 * 8);
  };
  const u32 x_at[2] = {x_address(0), x_address(8)};
  const u32 w_at[2] = {ring + place(lane % 8, lane / 8), ring + place(lane % 8, lane / 8 + 4)};
  const int out_row = threadIdx.x / TILE;
  int stage = 0, buffer = 0;
  for (int tile = first_tile; tile < outputs; tile += tile_step) {
    const int out_column = tile + threadIdx.x % TILE;
    const bool writes = out_row < rows && out_column < outputs;
    float result;
    for (int pass = 0; pass <= gated; ++pass, buffer ^= 1) {
      const half_t offset = bias && writes ? bias[pass * outputs + out_column] : 0;
#if BLOCK_SCALES
      constexpr float scale = 1.f;
#elif FP8
      const float scale = writes ? weight_scales[pass * outputs + out_column] : 0.f;
#endif
      Product products[2];
#pragma unroll 1
      for (int piece = warp * PIECE; piece < width; piece += WARPS * PIECE) {
        wait_for_copies<STAGES - 1>();
        __syncwarp();
        const uint4 w[2] = {load_matrices(w_at[0] + stage), load_matrices(w_at[1] + stage)};
#if BLOCK_SCALES
        Product unscaled;
        unscaled.add_piece(x_at[0] + 2 * piece, w);
        products[0].add_scaled(unscaled, shared.scales[warp][stage / STAGE_BYTES]);
#else
        products[0].add_piece(x_at[0] + 2 * piece, w);
        if (rows > 8) products[1].add_piece(x_at[1] + 2 * piece, w);
#endif
        __syncwarp();
        read_ahead(stage);
        stage = stage + STAGE_BYTES == RING_BYTES ? 0 : stage + STAGE_BYTES;
      }
      float2* const mine = reinterpret_cast<float2*>(shared.sums[buffer][warp]) + lane;
      mine[0] = products[0].sums();
      mine[32] = products[1].sums();
      __syncthreads();
      if (writes) {
        float sum = FP8 ? 0.f : to_float(offset);
#pragma unroll
        for (int other = 0; other < WARPS; ++other) sum += shared.sums[buffer][other][threadIdx.x];
#if FP8
        sum = sum * x_scale * scale + to_float(offset);
#endif
        result = pass == 0 ? activated(sum, activation) : result * sum;
      }
    }
    if (writes) out[i64(out_row) * outputs + out_column] = to_half(result);
  }
}
