// out = activation((y + sums @ B.T) * scale + offset), with each token's own B, scale and offset.
//
// The grid is (tiles, blocks of columns). A block's columns lie in one of the merged layers, or if GATED in the gate
// and at the same place in the up projection, which are its two sides. A warp takes only 32 columns, since the next
// matmul waits for its every instruction. Four mmas share them out so that a lane ends up with eight neighbours, which
// it loads and stores at once.
#include "csrc/activation.cuh"
#include "csrc/vector.cuh"
#include "lora/tiles.cuh"

constexpr int COLUMNS = THREADS, SIDES = 1 + GATED, MAX_LAYERS = 8;
constexpr int AT_ONCE = 8;  // This many stretches' sums are in flight together.

struct Layers {  // products.py has its twin.
  int count;
  int starts[MAX_LAYERS + 1];  // Each layer's first column is followed by the width of all.
};

// y: [rows, width]. sums: see lora_shrink.cu. b: [slots, max_rank / GROUP, width, GROUP]. affine: [slots, 2, width].
extern "C" __global__ void __launch_bounds__(THREADS) lora_expand(
    half_t* out, const half_t* y, const float* sums, const half_t* b, const float* affine, const Usage* usages,
    const int* tiles, const __grid_constant__ Layers layers, int rows, int stretches, int max_rank) {
  __shared__ u32 shrunk[SIDES][TILE][GROUP / 2];
  start_next_kernel();
  const Tile tile(tiles, rows);
  const int own_rows[2] = {tile.row(lane() / 4), tile.row(lane() / 4 + 8)};
  const int summed_row = tile.row(threadIdx.x / 8 % TILE);
  if (tile.row(0) < 0) return;  // The first tile is never empty, so some block waits.

  const int width = layers.starts[layers.count], outputs = width / SIDES;
  int layer = 0, block = blockIdx.y;
  for (; !GATED; ++layer) {
    const int blocks = ceil_div(layers.starts[layer + 1] - layers.starts[layer], COLUMNS);
    if (block < blocks) break;
    block -= blocks;
  }
  const int first_column = layers.starts[layer] + block * COLUMNS + threadIdx.x / 32 * 32;
  const int end_column = GATED ? outputs : layers.starts[layer + 1];
  const auto layer_of = [&](int side) { return GATED ? side * (layers.count - 1) : layer; };
  const int own_column = first_column + lane() % 4 * 8;

  Usage usage[SIDES] = {};
  uint2 weights[SIDES][4];
  const auto load_weights = [&](int group) {
    const half_t* from = b + (i64(tile.slot) * (max_rank / GROUP) + group) * width * GROUP + lane() % 4 * 4;
    UNROLL for (int side = 0; side < SIDES; ++side)
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        const int column = first_column + lane() / 8 * 8 + 2 * pair + lane() / 4 % 2;
        const uint2* place = reinterpret_cast<const uint2*>(from + (side * outputs + column) * GROUP);
        weights[side][pair] = column < end_column ? *place : uint2{};
      }
  };
  if (tile.slot >= 0) {
    UNROLL for (int side = 0; side < SIDES; ++side) usage[side] = usages[tile.slot * layers.count + layer_of(side)];
    if (!BY_ROW || usage[0].groups || usage[GATED].groups) load_weights(0);
  }
  wait_for_inputs();

  uint4 base[SIDES][2];
  UNROLL for (int side = 0; side < SIDES; ++side)
    UNROLL for (int half = 0; half < 2; ++half)
      if (own_rows[half] >= 0 && own_column < end_column)
        base[side][half] =
            *reinterpret_cast<const uint4*>(y + i64(own_rows[half]) * width + side * outputs + own_column);

  float changes[SIDES][4][4] = {};
  for (int group = 0; group < max(usage[0].groups, usage[GATED].groups); ++group) {
    if (group) {
      load_weights(group);
      __syncthreads();  // The last group's sums have been read.
    }
    if (threadIdx.x < TILE * GROUP / 2) {
      float2 totals[SIDES] = {};
      for (int first = 0; first < stretches && summed_row >= 0; first += AT_ONCE) {
        float2 parts[SIDES][AT_ONCE];
        UNROLL for (int side = 0; side < SIDES; ++side)
          UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            const i64 place = (i64(summed_row) * stretches + first + i) * layers.count + layer_of(side);
            const float2* from = reinterpret_cast<const float2*>(sums + place * max_rank + group * GROUP);
            parts[side][i] = first + i < stretches && group < usage[side].groups ? from[threadIdx.x % 8] : float2{};
          }
        UNROLL for (int side = 0; side < SIDES; ++side)
          UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            totals[side].x += parts[side][i].x;
            totals[side].y += parts[side][i].y;
          }
      }
      UNROLL for (int side = 0; side < SIDES; ++side)
        shrunk[side][threadIdx.x / 8][threadIdx.x % 8] = pack(totals[side].x, totals[side].y);
    }
    __syncthreads();
    UNROLL for (int side = 0; side < SIDES; ++side) {
      if (group >= usage[side].groups) continue;  // B holds what an earlier adapter has left there.
      const u32* upper = shrunk[side][lane() / 4] + lane() % 4 * 2;
      const u32* lower = shrunk[side][lane() / 4 + 8] + lane() % 4 * 2;
      const u32 left[4] = {upper[0], lower[0], upper[1], lower[1]};
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        const u32 right[2] = {weights[side][pair].x, weights[side][pair].y};
        mma(changes[side][pair], left, right);
      }
    }
  }

  UNROLL for (int half = 0; half < 2; ++half) {
    if (own_rows[half] < 0 || own_column >= end_column) continue;
    Vector result;
    UNROLL for (int side = 0; side < SIDES; ++side) {
      Vector values = to_vector(base[side][half]);
      EACH(i) values.at[i] += changes[side][i / 2][2 * half + i % 2];
      if (usage[side].rescales) {
        const float* from = affine + i64(tile.slot) * 2 * width + side * outputs + own_column;
        const Vector scale = load_vector(from), offset = load_vector(from + width);
        EACH(i) values.at[i] = values.at[i] * scale.at[i] + offset.at[i];
      }
      EACH(i) result.at[i] = side ? result.at[i] * values.at[i] : activated(values.at[i], ACTIVATION);
    }
    store_vector(out + i64(own_rows[half]) * outputs + own_column, result);
  }
}
