// A warp multiplies an even number of weight rows by one vector, straight from global memory.
// Definitions: INPUTS (a row's length in half_t) and those of operands.cuh.
#pragma once
#include "csrc/operands.cuh"

// Not as read-only data, which the compiler would read after wait_for_inputs() to save registers.
DEVICE uint4 read_once(const half_t* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

// Every lane gets all `dots`. The first weights are on their way before wait_for_inputs(), which this calls.
//
// Each lane holds the same columns of the rows and of x. An mma then has the sums of each four lanes on the diagonals
// of its result's two halves, and nothing needs to be unpacked.
//
// If SCALED, each row has a scale for every 128 bytes, which is what eight lanes hold.
template <int ROWS, bool SCALED = false>
DEVICE void warp_dots(float (&dots)[ROWS], const half_t* const (&rows)[ROWS], const half_t* x,
                      const float* const* scales = nullptr) {
  constexpr int VECTORS = ceil_div(INPUTS, 256), BATCH = ceil_div(VECTORS, ceil_div(VECTORS * ROWS, 16));
  float sums[ROWS / 2][4] = {};
#pragma unroll 1
  for (int first = 0; first < VECTORS; first += BATCH) {
    const auto column = [&](int i) { return (first + i) * 256 + 8 * lane(); };
    uint4 w[BATCH][ROWS];
    UNROLL for (int i = 0; i < BATCH; i++) {
      UNROLL for (int row = 0; row < ROWS; row++)
        w[i][row] = column(i) < INPUTS ? read_once(rows[row] + column(i)) : uint4{};
    }
    float by[BATCH][ROWS];
    UNROLL for (int i = 0; SCALED && i < BATCH; i++) {
      UNROLL for (int row = 0; row < ROWS; row++) by[i][row] = scales[row][min(column(i), INPUTS - 1) / 64];
    }
    wait_for_inputs();
    UNROLL for (int i = 0; i < BATCH; i++) {
      const uint4 v = column(i) < INPUTS ? *reinterpret_cast<const uint4*>(x + column(i)) : uint4{};
      UNROLL for (int row = 0; row < ROWS; row += 2) {
        const uint4 upper = w[i][row], lower = w[i][row + 1];
        const u32 a[] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
        const u32 b[] = {v.x, v.y, v.z, v.w};
        float part[4] = {};
        float* const target = SCALED ? part : sums[row / 2];
        mma_operands(target, a, b);
        mma_operands(target, a + 4, b + 2);
        UNROLL for (int j = 0; SCALED && j < 4; j++) sums[row / 2][j] += part[j] * by[i][row + j / 2];
      }
    }
  }
  UNROLL for (int row = 0; row < ROWS; row++) {
    const float* pair = sums[row / 2] + row % 2 * 2;
    dots[row] = warp_sum(lane() % 4 != lane() / 8 ? 0.f : lane() / 4 % 2 ? pair[1] : pair[0]);
  }
}
