// An indexer's scores: for a token and a candidate, the sum over the heads of weight * relu(query . key).
//
// A warp takes a part of one token's candidates. It keeps that token's queries in its registers, and streams the keys
// straight from the paged cache. A block's warps take neighbouring tokens, so in a prompt they find each other's keys
// in L1. A lane reads eight neighbouring columns where mma would give it scattered pairs. Queries and keys use the same
// order, so the product is the same.
//
// Definitions: HEADS, DIM, TOKENS_PER_BLOCK, and WARPS in a block.
#include "csrc/mma.cuh"
#include "indexer/selection.cuh"

constexpr int STEPS = ceil_div(DIM, 32);
constexpr int MOST_HEAD_TILES = STEPS <= 4 ? 8 : 2;  // of 8 heads. More would not fit in the registers
constexpr int HEAD_TILES = ceil_div(HEADS, 8) < MOST_HEAD_TILES ? ceil_div(HEADS, 8) : MOST_HEAD_TILES;
constexpr int SMALLEST_PART = 256;  // of a token's candidates. For fewer, reading the queries would take too long

// A lane's columns of one query or key.
struct Columns {
  uint4 at[STEPS];

  DEVICE void load(const half_t* row) {
    UNROLL for (int step = 0; step < STEPS; step++) {
      const int column = 32 * step + lane() % 4 * 8;
      at[step] = DIM % 32 == 0 || column < DIM ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
    }
  }
};

// A lane's share of 16 keys: the rows lane / 4 and lane / 4 + 8.
struct KeyTile {
  Columns rows[2];

  // Candidates from `end` on repeat the one before, so nothing stale is read.
  DEVICE void load(const half_t* cache, const int* blocks, int first, int end) {
    UNROLL for (int r = 0; r < 2; r++) {
      const u32 position = (min(first + 8 * r + lane() / 4, end - 1) + 1) * GROUP_SIZE - 1;
      const i64 row = i64(blocks[position / TOKENS_PER_BLOCK]) * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK;
      rows[r].load(cache + row * DIM);
    }
  }
};

// The scores of a lane's two keys, over some of the heads.
DEVICE float2 score(const KeyTile& keys, const Columns (&queries)[HEAD_TILES], const float2 (&weights)[HEAD_TILES]) {
  float products[HEAD_TILES][4] = {};
  UNROLL for (int step = 0; step < STEPS; step++) {
    const uint4 upper = keys.rows[0].at[step];
    const uint4 lower = keys.rows[1].at[step];
    const u32 a[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
    UNROLL for (int tile = 0; tile < HEAD_TILES; tile++) {
      const uint4 query = queries[tile].at[step];
      const u32 b[4] = {query.x, query.y, query.z, query.w};
      mma(products[tile], a, b);
      mma(products[tile], a + 4, b + 2);
    }
  }
  float sums[2] = {};
  UNROLL for (int r = 0; r < 2; r++) {
    UNROLL for (int tile = 0; tile < HEAD_TILES; tile++) {
      sums[r] += weights[tile].x * fmaxf(products[tile][2 * r], 0.f);
      sums[r] += weights[tile].y * fmaxf(products[tile][2 * r + 1], 0.f);
    }
    UNROLL for (int bit = 1; bit < 4; bit *= 2) sums[r] += __shfl_xor_sync(ALL_LANES, sums[r], bit);
  }
  return {sums[0], sums[1]};
}

// scores: [tokens, score_stride]. query: [tokens, HEADS, DIM]. weights: [tokens, HEADS].
// The grid has a warp for each of the `parts` of each token.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    score_keys(float* scores, int score_stride, const half_t* query, const float* weights, const half_t* cache,
               const int* table, int table_stride, const int* slots, const int* positions, int tokens, int parts) {
  start_next_kernel();
  const int warp = blockIdx.x * WARPS + threadIdx.x / 32;
  const i64 token = warp % tokens;
  const int candidates = candidates_of(positions[token]);
  const int part_size = max(SMALLEST_PART, ceil_div(candidates, 16 * parts) * 16);
  const int begin = warp / tokens * part_size;
  const int end = min(candidates, begin + part_size);
  // A token that keeps all its candidates needs no scores. One warp waits even so, to keep the kernels in order.
  const bool is_idle = candidates <= KEPT || begin >= end;
  if (!is_idle || warp == 0) wait_for_inputs();
  if (is_idle) return;

  const int* blocks = table + i64(slots[token]) * table_stride;
  for (int first_head = 0; first_head < HEADS; first_head += 8 * HEAD_TILES) {
    Columns queries[HEAD_TILES];
    float2 own_weights[HEAD_TILES];
    const auto weight_of = [&](int head) { return head < HEADS ? weights[token * HEADS + head] : 0.f; };
    UNROLL for (int tile = 0; tile < HEAD_TILES; tile++) {
      const int head = first_head + 8 * tile;
      queries[tile].load(query + (token * HEADS + min(head + lane() / 4, HEADS - 1)) * DIM);
      own_weights[tile] = {weight_of(head + lane() % 4 * 2), weight_of(head + lane() % 4 * 2 + 1)};
    }
    KeyTile next;
    next.load(cache, blocks, begin, end);
    for (int first = begin; first < end; first += 16) {
      const KeyTile keys = next;
      next.load(cache, blocks, first + 16, end);
      const float2 sums = score(keys, queries, own_weights);
      // All four lanes of a row have both sums, and the first two store one each.
      const int candidate = first + lane() / 4 + lane() % 4 * 8;
      if (lane() % 4 < 2 && candidate < end) {
        float& target = scores[token * score_stride + candidate];
        target = (lane() % 4 ? sums.y : sums.x) + (first_head ? target : 0.f);
      }
    }
  }
}
