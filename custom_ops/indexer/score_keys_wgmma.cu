// score_keys.cu for the tokens of prompts, on Hopper. The grid is (teams, parts of their candidates).
//
// A team is TEAM_TOKENS neighbouring tokens of one sequence, which read their keys together. The first warpgroup copies
// tiles of 64 keys. Each of the other two multiplies them by half of the team's queries, 128 heads at a time.
#include "csrc/ring.cuh"
#include "indexer/scoring.cuh"

constexpr int KEYS = 64, COLUMNS = 128, ROUNDS = 2, CONSUMERS = 2, STAGES = 4;
constexpr int ROUND_TOKENS = COLUMNS / HEADS;
constexpr int PANELS = DIM / 64, ROUND_BYTES = COLUMNS * PANELS * 128, TILE_BYTES = KEYS * PANELS * 128;
constexpr int QUERY_BYTES = CONSUMERS * ROUNDS * ROUND_BYTES;
constexpr int FEWEST_KEYS = 512;  // in a part, since for fewer, reading the queries would take too long

static_assert(TEAM_TOKENS == CONSUMERS * ROUNDS * ROUND_TOKENS && HEADS % 8 == 0 && DIM % 64 == 0);

using KeyRing = Ring<STAGES, TILE_BYTES>;

// A warpgroup starts copying ROWS rows, of which `row_at(i)` gives each.
template <int ROWS, class RowAt>
DEVICE void copy_rows(u32 tile, RowAt row_at) {
  const int first = threadIdx.x % 128 / 8;
  const int chunk = threadIdx.x % 8;
  const half_t* rows[ROWS / 16];
  UNROLL for (int i = 0; i < ROWS / 16; i++) rows[i] = row_at(first + 16 * i) + 8 * chunk;
  UNROLL for (int i = 0; i < ROWS / 16; i++) {
    UNROLL for (int panel = 0; panel < PANELS; panel++)
      copy_chunk(tile + swizzled<ROWS>(first, chunk) + (16 * i + ROWS * panel) * 128, rows[i] + 64 * panel, true);
  }
}

// One token's score for a key of the warp's 16. Of each four lanes, the even ones get the upper row's.
DEVICE float score(const float* products, const float2* weights) {
  float sums[2] = {};
  UNROLL for (int i = 0; i < HEADS / 2; i++)
    sums[i / 2 % 2] += (i % 2 ? weights[i / 4].y : weights[i / 4].x) * fmaxf(products[i], 0.f);
  const bool odd = lane() % 2;
  const float sum = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, odd ? sums[0] : sums[1], 1);
  return sum + __shfl_xor_sync(ALL_LANES, sum, 2);
}

DEVICE void consume(float* scores, const Scoring& scoring, const KeyRing& ring, int consumer, int begin, int end) {
  const i64 first_token = i64(blockIdx.x) * TEAM_TOKENS + consumer * ROUNDS * ROUND_TOKENS;
  const u32 queries = shared_base() + consumer * ROUNDS * ROUND_BYTES;
  float2 weights[ROUNDS][COLUMNS / 8];
  UNROLL for (int round = 0; round < ROUNDS; round++) {
    const i64 first_head = first_token * HEADS + round * COLUMNS;
    copy_rows<COLUMNS>(queries + round * ROUND_BYTES, [&](int i) { return scoring.query + (first_head + i) * DIM; });
    const float* const own = scoring.weights + first_head + lane() % 4 * 2;
    UNROLL for (int i = 0; i < COLUMNS / 8; i++) weights[round][i] = {own[8 * i], own[8 * i + 1]};
  }
  wait_for_all_copies();
  fence_copies();
  asm volatile("bar.sync %0, 128;" ::"r"(1 + consumer) : "memory");

  int candidate = begin + threadIdx.x / 32 % 4 * 16 + lane() % 2 * 8 + lane() / 4;
  for (int use = 0; begin + use * KEYS < end; use++, candidate += KEYS) {
    const u64 a = describe(ring.acquire(use), 16);
    fence_copies();
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      const u64 b = describe(queries + round * ROUND_BYTES, 16);
      float products[COLUMNS / 2];
      wgmma_begin();
      UNROLL for (int d = 0; d < DIM / 8; d += 2)
        wgmma_transposed<COLUMNS>(products, a + swizzled<KEYS>(0, d) / 16, b + swizzled<COLUMNS>(0, d) / 16, d > 0);
      wgmma_commit();
      wgmma_wait<0>(products);
      if (round == ROUNDS - 1) ring.release(use);
      UNROLL for (int i = 0; i < ROUND_TOKENS; i++) {
        const float own = score(products + i * HEADS / 2, weights[round] + i * HEADS / 8);
        const i64 token = first_token + round * ROUND_TOKENS + i;
        if (lane() % 4 < 2 && candidate < end) scores[token * scoring.score_stride + candidate] = own;
      }
    }
  }
}

// Every token of a team gets scores for the last one's candidates. top_keys reads only those of its own.
extern "C" __global__ void __launch_bounds__(128 * (1 + CONSUMERS), 1)
    score_keys_wgmma(float* scores, const Scoring scoring) {
  start_next_kernel();
  const int last_token = (blockIdx.x + 1) * TEAM_TOKENS - 1;
  const int candidates = scoring.is_in_team(last_token) ? candidates_of(scoring.positions[last_token]) : 0;
  const int size = max(FEWEST_KEYS, ceil_div(candidates, KEYS * gridDim.y) * KEYS);
  const int begin = blockIdx.y * size;
  const int end = candidates > KEPT ? min(candidates, begin + size) : 0;
  if (begin < end || blockIdx.x + blockIdx.y == 0) wait_for_inputs();  // One idle block keeps the kernels in order.
  if (begin >= end) return;

  const KeyRing ring = {shared_base() + QUERY_BYTES, shared_base() + QUERY_BYTES + STAGES * TILE_BYTES};
  if (threadIdx.x == 0) ring.init(128, 4 * CONSUMERS);
  __syncthreads();
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);  // The shuffle shows that it is uniform.
  if (warpgroup) return consume(scores, scoring, ring, warpgroup - 1, begin, end);

  const int* const blocks = scoring.blocks_of(last_token);
  for (int use = 0; begin + use * KEYS < end; use++) {
    // Candidates past the end repeat the last, so nothing stale is read.
    const auto key_at = [&](int i) { return scoring.key(blocks, last_of_group(min(begin + use * KEYS + i, end - 1))); };
    ring.fill(use, [&](u32 tile) { copy_rows<KEYS>(tile, key_at); });
  }
  wait_for_all_copies();
}
