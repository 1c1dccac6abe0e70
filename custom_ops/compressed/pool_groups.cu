// Compresses each group that ends in this step. See pool_groups.py.
// The grid is (tokens, parts of an entry). A warp takes eight columns, and its lanes share out the pooled tokens.
//
// Definitions: GROUP_TOKENS, OVERLAP, DIM (of an entry), TOKENS_PER_BLOCK and WARPS.
#include "csrc/vector.cuh"

constexpr int WIDTH = (1 + OVERLAP) * DIM;  // of a token's values, and of its gates
constexpr int POOLED = (1 + OVERLAP) * GROUP_TOKENS;
constexpr int TURNS = ceil_div(POOLED, 32);

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    pool_groups(half_t* result, const half_t* cache, const int* table, int table_stride, const int* slots,
                const int* positions, const float* bias) {
  start_next_kernel();
  wait_for_inputs();
  const int token = blockIdx.x;
  const int lane = threadIdx.x % 32;
  const int column = (blockIdx.y * WARPS + threadIdx.x / 32) * 8;
  if (column >= DIM) return;
  half_t* const target = result + i64(token) * DIM + column;
  const int end = positions[token] + 1;
  if (end % GROUP_TOKENS) {
    if (lane == 0) store_vector(target, Vector{});
    return;
  }

  const int* blocks = table + i64(slots[token]) * table_stride;
  Vector values[TURNS] = {};
  Vector gates[TURNS];
  UNROLL for (int turn = 0; turn < TURNS; turn++) {
    const int index = 32 * turn + lane;
    const int position = end - POOLED + index;
    EACH(i) gates[turn].at[i] = -INF;
    if (index >= POOLED || position < 0) continue;
    const int own_column = index / GROUP_TOKENS * DIM + column;  // with overlap, the later group's second half
    const i64 row = i64(blocks[position / TOKENS_PER_BLOCK]) * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK;
    const half_t* source = cache + row * 2 * WIDTH + own_column;
    values[turn] = load_vector(source);
    const Vector gate = load_vector(source + WIDTH);
    const Vector offset = load_vector(bias + index % GROUP_TOKENS * WIDTH + own_column);
    EACH(i) gates[turn].at[i] = gate.at[i] + offset.at[i];
  }

  Vector entry;
  EACH(i) {
    float top = -INF;
    UNROLL for (int turn = 0; turn < TURNS; turn++) top = fmaxf(top, gates[turn].at[i]);
    top = warp_max(top);
    float weights = 0.f;
    float weighted = 0.f;
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      const float weight = fast_exp2((gates[turn].at[i] - top) * LOG2E);
      weights += weight;
      weighted += weight * values[turn].at[i];
    }
    entry.at[i] = warp_sum(weighted) / warp_sum(weights);
  }
  if (lane == 0) store_vector(target, entry);
}
