// The attention loop on mma.sync, for sm_80 and newer.
//
// Definitions: a block has ROW_WARPS x KEY_WARPS warps. Each takes 16 rows and its share of every tile's keys.
// With a latent cache each of them is COLUMN_WARPS warps, which share out the columns.
#pragma once
#include "attention/attention.cuh"

constexpr int THREADS = 32 * ROW_WARPS * KEY_WARPS * COLUMN_WARPS;
constexpr int ROWS = 16 * ROW_WARPS;
constexpr int WARP_KEYS = KEYS / KEY_WARPS;
constexpr int QUERY_STEPS = LATENT ? PANELS : DIM / 16;  // of 16 columns, which the column warps take in turn

DEVICE int key_warp() { return threadIdx.x / 32 / ROW_WARPS / COLUMN_WARPS; }
DEVICE int column_warp() { return threadIdx.x / 32 / ROW_WARPS % COLUMN_WARPS; }

#if FP8_CACHE
#include "attention/attention_tiles_fp8.cuh"
#else
#include "attention/attention_tiles.cuh"
#endif

// Gives all column warps the same totals of their scores, through the shared memory that follows the stages.
DEVICE void sum_over_columns(float (&scores)[WARP_KEYS / 2]) {
  float4* own = reinterpret_cast<float4*>(shared_memory + STAGES * STAGE_BYTES) + threadIdx.x;
  UNROLL for (int i = 0; i < WARP_KEYS / 2; i += 4)
    own[i / 4 * THREADS] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
  __syncthreads();
  UNROLL for (int i = 0; i < WARP_KEYS / 2; i += 4) {
    UNROLL for (int warp = 0; warp < COLUMN_WARPS; warp++) {
      const float4 loaded = own[i / 4 * THREADS + (warp - column_warp()) * ROW_WARPS * 32];
      const float part[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
      UNROLL for (int j = 0; j < 4; j++) scores[i + j] = warp ? scores[i + j] + part[j] : part[j];
    }
  }
}

// Takes the whole block, and leaves shared memory free.
DEVICE Softmax<WARP_DIM> attend(const Batch& batch, const Work& work) {
  const int tiles = work.tiles();
  const auto stage_of = [](int tile) { return shared_base() + tile % STAGES * STAGE_BYTES; };
  const auto start_copy = [&](int tile) {
    if (tile < tiles) {
      const CacheTile<THREADS> source(batch, work, tile);
      copy_stage(stage_of(tile), batch, work, source);
    }
    commit_copies();
  };

  Softmax<WARP_DIM> softmax(work, threadIdx.x / 32 % ROW_WARPS * 16);
  u32 query[4 * QUERY_STEPS];
  UNROLL for (int i = 0; i < 4 * QUERY_STEPS; i++) {
    const u32* row = reinterpret_cast<const u32*>(work.query(batch, softmax.row(i % 2)));
    const int chunk = (i / 4 * COLUMN_WARPS + column_warp()) * 2 + i / 2 % 2;
    query[i] = chunk * 8 < KEY_DIM ? query_pair(row, chunk) : 0;
  }
  _Pragma("unroll 1") for (int tile = 0; tile < STAGES; tile++) start_copy(tile);
  prepare_query(query);

  const int first_key = key_warp() * WARP_KEYS;
  for (int tile = 0; tile < tiles; tile++) {
    wait_for_copies<STAGES - 1>();
    __syncthreads();
    const u32 keys = stage_of(tile) + first_key * KEY_PITCH;

    float scores[WARP_KEYS / 2] = {};
    add_scores(scores, query, keys);
    if (LATENT) sum_over_columns(scores);
    softmax.weigh(batch, scores, work.begin + tile * KEYS + first_key);
    softmax.rescale();
    add_values(softmax.out, scores, keys);
    __syncthreads();
    start_copy(tile + STAGES);
  }
  order_columns(softmax.out);
  return softmax;
}
