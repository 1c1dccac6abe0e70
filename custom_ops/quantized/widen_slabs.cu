// Writes out the matrices that slabs stand for, with a warp for each slab. The grid is (slabs / WARPS, matrices).
#include "quantized/slab.cuh"

constexpr int WARPS = 4;
constexpr int PITCH = SLAB_COLUMNS / 2 + 4;  // This counts words. Four more put neighbouring rows in different banks.

// `outputs` counts the rows of a matrix, and so both halves of a gated one.
extern "C" __global__ void __launch_bounds__(32 * WARPS) widen_slabs(
    half_t* weight, const char* slabs, const float* row_scales, int outputs, int width, int gated) {
  // Whole rows are stored from here, since a thread's operands are only pairs.
  __shared__ __align__(16) u32 staged[WARPS][SLAB_ROWS][PITCH];
  const int warp = threadIdx.x / 32;
  const int slabs_in_strip = ceil_div(width, SLAB_COLUMNS);
  const int count = ceil_div(outputs, SLAB_ROWS) * slabs_in_strip;
  const int index = min(blockIdx.x * WARPS + warp, count - 1);
  const int strip = index / slabs_in_strip;
  const i64 first_row = i64(blockIdx.y) * outputs;

  // The matrix's row for a row of the strip, or -1 for the padding.
  const auto row_at = [&](int place) {
    const int row = gated ? 8 * strip + place % 8 : SLAB_ROWS * strip + place;
    return row < outputs >> gated ? row + gated * (place / 8) * (outputs / 2) : -1;
  };

  const Slab slab(slabs + (i64(blockIdx.y) * count + index) * SLAB_BYTES);
  float factors[2];
  UNROLL for (int half = 0; half < 2; ++half)
    factors[half] = ROW_SCALES ? row_scales[first_row + max(row_at(8 * half + lane() / 4), 0)] : 1.f;
  UNROLL for (int step = 0; step < SLAB_STEPS; ++step) {
    u32 pairs[4];
    slab.widen(step, pairs);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float2 values = unpack(pairs[i]);
      const u32 pair = ROW_SCALES ? pack(values.x * factors[i % 2], values.y * factors[i % 2]) : pairs[i];
      staged[warp][i % 2 * 8 + lane() / 4][8 * step + i / 2 * 4 + lane() % 4] = pair;
    }
  }
  __syncwarp();

  wait_for_inputs();
  const int column = index % slabs_in_strip * SLAB_COLUMNS + lane() % 16 * 8;
  UNROLL for (int place = lane() / 16; place < SLAB_ROWS; place += 2)
    if (const int row = row_at(place); row >= 0 && column < width)
      *reinterpret_cast<uint4*>(weight + (first_row + row) * width + column) =
          *reinterpret_cast<const uint4*>(&staged[warp][place][lane() % 16 * 4]);
}
