// Attention for a whole row tile, in a block of attention_mma.cuh.
//
// On mma.sync every warp reads all of a key tile from shared memory, which then limits the speed. With the definition
// USES_WGMMA, a warpgroup reads it once for 64 rows. Their queries lie in shared memory, after the stages.
#pragma once
#include "attention/attention_mma.cuh"

#if USES_WGMMA
#include "attention/wide_rows.cuh"

constexpr int TILE_ROWS = 64;

static_assert(THREADS == (SHARES_ROWS ? 256 : 128) && !FP8_CACHE && (STAGES > 1 || !SHARES_ROWS));

// All threads have started to copy the queries.
DEVICE void attend_to_narrow_rows(const Batch& batch, const Work& work, u32 queries, half_t* result,
                                  PartialRow* partials) {
  _Pragma("unroll 1") for (int turn = 0; turn < STAGES; turn++) start_copy(batch, work, turn);
  Softmax<OWN_PANELS * 64> softmax(work, threadIdx.x / 32 * 16);
  for (int turn = 0; turn < work.tiles(); turn++) {
    wait_for_copies<STAGES - 1>();
    fence_copies();
    __syncthreads();
    float scores[KEYS / 2];
    u32 weights[KEYS / 4];
    start_scores<TILE_ROWS>(scores, queries, stage_of(turn));
    wgmma_wait<0>(scores);
    softmax.weigh(batch, scores, work.key_in_turn(turn));
    round_weights(weights, scores);
    softmax.rescale();
    start_values(softmax.out, weights, stage_of(turn) + KEY_TILE_BYTES);
    wgmma_wait<0>(softmax.out);
    __syncthreads();
    start_copy(batch, work, turn + STAGES);
  }
  softmax.store(batch, work, result, partials, 0);
}

DEVICE void attend_to_row_tile(const Batch& batch, const Work& work, half_t* result, PartialRow* partials) {
  const u32 queries = shared_base() + STAGES * STAGE_BYTES;
  _Pragma("unroll 1") for (int row = threadIdx.x / 8; row < TILE_ROWS; row += THREADS / 8)
    copy_row<TILE_ROWS, KEY_DIM, KEY_PANELS>(queries, row, work.query(batch, row) + own_column());
  if constexpr (SHARES_ROWS) attend_to_wide_rows(batch, work, queries, result, partials);
  else attend_to_narrow_rows(batch, work, queries, result, partials);
}
#else
constexpr int TILE_ROWS = 16 * WARPS;

DEVICE void attend_to_row_tile(const Batch& batch, const Work& work, half_t* result, PartialRow* partials) {
  attend<WARPS>(batch, work).store(batch, work, result, partials, column_warp() * WARP_DIM);
}
#endif
