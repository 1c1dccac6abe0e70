// The attention loop on mma.sync, for sm_80 and newer.
//
// Definitions: a block has ROW_WARPS x KEY_WARPS warps. Each takes 16 rows and its share of every tile's keys.
// With a latent cache each of them is COLUMN_WARPS warps, which share out the columns.
#pragma once
#include "attention.cuh"

constexpr int THREADS = 32 * ROW_WARPS * KEY_WARPS * COLUMN_WARPS;
constexpr int ROWS = 16 * ROW_WARPS;
constexpr int WARP_KEYS = KEYS / KEY_WARPS;
constexpr int STAGE_BYTES = (LATENT ? 1 : 2) * TILE_BYTES;
constexpr int QUERY_STEPS = LATENT ? PANELS : DIM / 16;  // of 16 columns, which the column warps take in turn

DEVICE int key_warp() { return threadIdx.x / 32 / ROW_WARPS / COLUMN_WARPS; }
DEVICE int column_warp() { return threadIdx.x / 32 / ROW_WARPS % COLUMN_WARPS; }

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
      source.copy(stage_of(tile), work, batch.keys);
      if (!LATENT) source.copy(stage_of(tile) + TILE_BYTES, work, batch.values);
    }
    commit_copies();
  };

  Softmax<WARP_DIM> softmax(work, threadIdx.x / 32 % ROW_WARPS * 16);
  u32 query[4 * QUERY_STEPS];
  UNROLL for (int i = 0; i < 4 * QUERY_STEPS; i++) {
    const u32* row = reinterpret_cast<const u32*>(work.query(batch, softmax.row(i % 2)));
    const int chunk = (i / 4 * COLUMN_WARPS + column_warp()) * 2 + i / 2 % 2;
    query[i] = chunk * 8 < KEY_DIM ? row[chunk * 4 + lane() % 4] : 0;
  }
  _Pragma("unroll 1") for (int tile = 0; tile < STAGES; tile++) start_copy(tile);

  const int first_key = key_warp() * WARP_KEYS;
  for (int tile = 0; tile < tiles; tile++) {
    wait_for_copies<STAGES - 1>();
    __syncthreads();
    const u32 keys = stage_of(tile) + first_key * 128, values = keys + STAGE_BYTES - TILE_BYTES;

    float scores[WARP_KEYS / 2] = {};
    UNROLL for (int d = 0; d < QUERY_STEPS; d++) {
      const int chunk = (d * COLUMN_WARPS % 4 + column_warp()) * 2 + lane() / 8 % 2;
      const u32 address = keys + swizzled<KEYS>(lane() / 16 * 8 + lane() % 8, chunk);
      UNROLL for (int k = 0; k < WARP_KEYS / 16; k++)
        multiply<false>(scores + 8 * k, query + 4 * d, address + swizzled<KEYS>(16 * k, d * COLUMN_WARPS / 4 * 8));
    }
    if (LATENT) sum_over_columns(scores);
    softmax.weigh(batch, scores, work.begin + tile * KEYS + first_key);
    softmax.rescale();
    u32 weights[WARP_KEYS / 4];
    round_weights(weights, scores);
    UNROLL for (int k = 0; k < WARP_KEYS / 16; k++) {
      UNROLL for (int d = 0; d < WARP_DIM / 16; d++) {
        const int chunk = column_warp() * WARP_DIM / 8 + d % 4 * 2 + lane() / 16;
        const u32 address = values + swizzled<KEYS>(lane() % 16, chunk);
        multiply<true>(softmax.out + 8 * d, weights + 4 * k, address + swizzled<KEYS>(16 * k, d / 4 * 8));
      }
    }
    __syncthreads();
    start_copy(tile + STAGES);
  }
  return softmax;
}
