// A product with one matrix for each head, as latent attention needs before and after it.
//
// Definitions: a block of WARPS warps keeps COLUMNS outputs' weights of one head in shared memory, and reads them while
// earlier kernels still run. A warp takes WARP_ROWS rows at a time, straight from global memory.
// The grid is (tiles of COLUMNS, heads, groups that share out the rows).
//
// A lane reads and writes eight neighbouring values where mma would give it scattered pairs. Both operands use the
// same order, so the product is the same.
#pragma once
#include "csrc/mma.cuh"

constexpr int THREADS = 32 * WARPS, LANE_ROWS = WARP_ROWS / 8;

DEVICE uint4 chunk_at(const half_t* address) { return *reinterpret_cast<const uint4*>(address); }

// Two left operands of mma. A zero that the assembler cannot see stops it from gathering them anew for each use.
DEVICE void interleave(u32 (&a)[8], uint4 upper, uint4 lower) {
  const u32 words[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
  UNROLL for (int i = 0; i < 8; i++) a[i] = words[i] | (blockDim.z - 1);
}

template <int INPUTS, int OUTPUTS>
struct HeadLinear {
  static constexpr int STEPS = ceil_div(INPUTS, 32);
  static constexpr int PITCH = 32 * (STEPS | 1);  // puts neighbouring outputs in different banks

  DEVICE static half_t* held() { return reinterpret_cast<half_t*>(shared_memory); }

  // `weight` is [OUTPUTS, INPUTS].
  DEVICE static void hold(const half_t* weight) {
    for (int i = threadIdx.x; i < COLUMNS * STEPS * 4; i += THREADS) {
      const int column = i / (STEPS * 4), input = i % (STEPS * 4) * 8, output = blockIdx.x * COLUMNS + column;
      const bool real = output < OUTPUTS && input < INPUTS;
      copy_chunk(shared_base() + 2 * (column * PITCH + input), weight + (real ? output * INPUTS + input : 0), real);
    }
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  // `weight` is [INPUTS, OUTPUTS].
  DEVICE static void hold_transposed(const half_t* weight) {
    constexpr int CHUNKS = COLUMNS * STEPS * 4, ROUNDS = ceil_div(CHUNKS, THREADS);
    uint4 chunks[ROUNDS] = {};
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      const int i = round * THREADS + threadIdx.x;
      const int input = i % (STEPS * 32), output = blockIdx.x * COLUMNS + i / (STEPS * 32) * 8;
      if (output < OUTPUTS && input < INPUTS) chunks[round] = chunk_at(weight + input * OUTPUTS + output);
    }
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      const int i = round * THREADS + threadIdx.x;
      const u32 pairs[4] = {chunks[round].x, chunks[round].y, chunks[round].z, chunks[round].w};
      half_t* to = held() + i / (STEPS * 32) * 8 * PITCH + i % (STEPS * 32);
      UNROLL for (int j = 0; j < 8; j++)
        if (i < CHUNKS) to[j * PITCH] = half_t(pairs[j / 2] >> j % 2 * 16);
    }
    __syncthreads();
  }

  // `row_at(row)` gives a row, whose `load(input)` and `store(output, chunk)` move eight values. The TAIL values that
  // follow a row's inputs go to its `store_tail` as they are.
  template <int TAIL, class RowAt>
  DEVICE static void apply(int rows, RowAt row_at) {
    const int own = lane() % 4 * 8, group = lane() / 4;
    const half_t* weights = held() + (group / 2 * 8 + group % 2) * PITCH + own;
    const int first_tile = threadIdx.x / 32 * gridDim.z + blockIdx.z;
    for (int first = first_tile * WARP_ROWS; first < rows; first += WARPS * gridDim.z * WARP_ROWS) {
      decltype(row_at(0)) row[LANE_ROWS];
      UNROLL for (int r = 0; r < LANE_ROWS; r++) row[r] = row_at(min(first + 8 * r + group, rows - 1));
      constexpr int AHEAD = WARP_ROWS > 16 ? 3 : STEPS;  // as many steps' inputs as the registers have room for
      uint4 x[STEPS][LANE_ROWS] = {};
      const auto fetch = [&](int step) {
        if (step < INPUTS / 32 || (step < STEPS && 32 * step + own < INPUTS))
          UNROLL for (int r = 0; r < LANE_ROWS; r++) x[step][r] = row[r].load(32 * step + own);
      };
      UNROLL for (int step = 0; step < AHEAD; step++) fetch(step);
      for (int tail = 32 * blockIdx.x + own; tail < TAIL; tail += 32 * gridDim.x) {  // the column tiles share it out
        uint4 chunks[LANE_ROWS];
        UNROLL for (int r = 0; r < LANE_ROWS; r++) chunks[r] = row[r].load(INPUTS + tail);
        UNROLL for (int r = 0; r < LANE_ROWS; r++) row[r].store_tail(tail, chunks[r]);
      }
      __syncwarp();  // keeps the assembler from delaying the loads

      float sums[LANE_ROWS / 2][COLUMNS / 8][4] = {};
      UNROLL for (int step = 0; step < STEPS; step++) {
        u32 a[LANE_ROWS / 2][8];
        UNROLL for (int m = 0; m < LANE_ROWS / 2; m++) interleave(a[m], x[step][2 * m], x[step][2 * m + 1]);
        UNROLL for (int n = 0; n < COLUMNS / 8; n++) {
          const uint4 w = chunk_at(weights + (n / 4 * 32 + n % 4 * 2) * PITCH + 32 * step);
          const u32 b[4] = {w.x, w.y, w.z, w.w};
          UNROLL for (int m = 0; m < LANE_ROWS / 2; m++) mma(sums[m][n], a[m], b), mma(sums[m][n], a[m] + 4, b + 2);
        }
        fetch(step + AHEAD);
      }

      UNROLL for (int r = 0; r < LANE_ROWS; r++) {
        if (first + 8 * r + group >= rows) continue;
        UNROLL for (int n = 0; n < COLUMNS / 8; n += 4) {
          const int at = r % 2 * 2;
          const auto pair = [&](int i) { return pack(sums[r / 2][n + i][at], sums[r / 2][n + i][at + 1]); };
          const int output = blockIdx.x * COLUMNS + 8 * n + own;
          if (output < OUTPUTS) row[r].store(output, {pair(0), pair(1), pair(2), pair(3)});
        }
      }
    }
  }
};
