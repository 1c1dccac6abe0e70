// What the kernels that score the tokens of prompts on Hopper share. The grid is (teams, parts of their keys).
//
// A team is TEAM_TOKENS neighbouring tokens of one sequence, which read their keys together. The first warpgroup copies
// tiles of keys, and each of the other two multiplies them by half of the team's queries. Every token of a team gets
// scores for the last one's candidates, and top_keys reads only those of its own.
#pragma once
#include "csrc/ring.cuh"
#include "indexer/scoring.cuh"

constexpr int KEYS = 64, STAGES = 4;
constexpr int CONSUMERS = 2, OWN_HEADS = 256;  // A consumer counts on through the heads of its tokens.
constexpr int PANELS = DIM / 64, TILE_BYTES = KEYS * PANELS * 128, OWN_BYTES = OWN_HEADS * PANELS * 128;
constexpr int FEWEST_KEYS = 512;  // in a part, since for fewer, reading the queries would take too long

static_assert(TEAM_TOKENS * HEADS == CONSUMERS * OWN_HEADS && DIM % 64 == 0);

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

// The products of 64 rows of one tile with COLUMNS rows of another, whose heights are given.
template <int COLUMNS, int LEFT_HEIGHT, int RIGHT_HEIGHT>
DEVICE void multiply_tiles(float (&products)[COLUMNS / 2], u32 left, u32 right) {
  const u64 a = describe(left, 16);
  const u64 b = describe(right, 16);
  wgmma_begin();
  UNROLL for (int chunk = 0; chunk < DIM / 8; chunk += 2)
    wgmma_transposed<COLUMNS>(products, a + swizzled<LEFT_HEIGHT>(0, chunk) / 16,
                              b + swizzled<RIGHT_HEIGHT>(0, chunk) / 16, chunk > 0);
  wgmma_commit();
  wgmma_wait<0>(products);
}

struct Consumer {
  Ring<STAGES, TILE_BYTES> ring;
  u32 queries;
  i64 first_head;  // among those of all tokens
  int begin, end;  // of the keys
};

// Each candidate has CANDIDATE_KEYS of the keys, and `position_of(key)` gives a key's token.
template <int CANDIDATE_KEYS, class PositionOf, class Consume>
DEVICE void run_team(const Scoring& scoring, PositionOf position_of, Consume consume) {
  constexpr int UNIT = CANDIDATE_KEYS > KEYS ? CANDIDATE_KEYS : KEYS;
  start_next_kernel();
  const int last_token = (blockIdx.x + 1) * TEAM_TOKENS - 1;
  const int candidates = scoring.is_in_team(last_token) ? candidates_of(scoring.positions[last_token]) : 0;
  const int keys = candidates > KEPT ? candidates * CANDIDATE_KEYS : 0;
  const int size = ceil_div(max(FEWEST_KEYS, ceil_div(keys, gridDim.y)), UNIT) * UNIT;
  const int begin = blockIdx.y * size;
  const int end = min(keys, begin + size);
  if (begin < end || blockIdx.x + blockIdx.y == 0) wait_for_inputs();  // One idle block keeps the kernels in order.
  if (begin >= end) return;

  const u32 stages = shared_base() + CONSUMERS * OWN_BYTES;
  const Ring<STAGES, TILE_BYTES> ring = {stages, stages + STAGES * TILE_BYTES};
  if (threadIdx.x == 0) ring.init(128, 4 * CONSUMERS);
  __syncthreads();
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);  // The shuffle shows that it is uniform.
  if (warpgroup) {
    const u32 queries = shared_base() + (warpgroup - 1) * OWN_BYTES;
    const i64 first_head = (i64(blockIdx.x) * CONSUMERS + warpgroup - 1) * OWN_HEADS;
    copy_rows<OWN_HEADS>(queries, [&](int head) { return scoring.query + (first_head + head) * DIM; });
    wait_for_all_copies();
    fence_copies();
    asm volatile("bar.sync %0, 128;" ::"r"(warpgroup) : "memory");
    consume(Consumer{ring, queries, first_head, begin, end});
  } else {
    const int* const blocks = scoring.blocks_of(last_token);
    for (int use = 0; begin + use * KEYS < end; use++) {
      // Keys past the end repeat the last, so nothing stale is read.
      const auto key_at = [&](int i) { return scoring.key(blocks, position_of(min(begin + use * KEYS + i, end - 1))); };
      ring.fill(use, [&](u32 tile) { copy_rows<KEYS>(tile, key_at); });
    }
    wait_for_all_copies();
  }
}
