// How the mma.sync loop holds a half-precision cache in shared memory, and multiplies by it.
// A stage is a swizzled tile of keys and then, unless the cache is latent, one of values.
#pragma once

constexpr int STAGE_BYTES = KEY_TILE_BYTES + (LATENT ? 0 : VALUE_TILE_BYTES);
constexpr int KEY_PITCH = 128;

template <int COPIERS>
DEVICE void copy_stage(u32 stage, const Batch& batch, const Work& work, const CacheTile<COPIERS>& source) {
  source.template copy<KEY_DIM, KEY_PANELS>(stage, work, batch.keys);
  if (!LATENT) source.template copy<VALUE_DIM, VALUE_PANELS>(stage + KEY_TILE_BYTES, work, batch.values);
}

// The pair of query columns that a lane holds where mma expects one from the eight columns of `chunk`.
DEVICE u32 query_pair(const u32* row, int chunk) { return row[chunk * 4 + lane() % 4]; }

DEVICE void prepare_query(u32 (&query)[4 * QUERY_STEPS]) {}

template <int N>
DEVICE void add_scores(float (&scores)[N], const u32 (&query)[4 * QUERY_STEPS], u32 keys) {
  constexpr int STEP_KEYS = 2 * N;
  UNROLL for (int d = 0; d < QUERY_STEPS; d++) {
    const int chunk = (d * COLUMN_WARPS % 4 + column_warp()) * 2 + lane() / 8 % 2;
    const u32 address = keys + swizzled<KEYS>(lane() / 16 * 8 + lane() % 8, chunk);
    UNROLL for (int k = 0; k < STEP_KEYS / 16; k++)
      multiply<false>(scores + 8 * k, query + 4 * d, address + swizzled<KEYS>(16 * k, d * COLUMN_WARPS / 4 * 8));
  }
}

template <int N>
DEVICE void add_values(float (&out)[WARP_DIM / 2], const float (&scores)[N], u32 keys) {
  constexpr int STEP_KEYS = 2 * N;
  u32 weights[STEP_KEYS / 4];
  round_weights(weights, scores);
  const u32 values = keys + (LATENT ? 0 : KEY_TILE_BYTES);
  UNROLL for (int k = 0; k < STEP_KEYS / 16; k++) {
    UNROLL for (int d = 0; d < WARP_DIM / 16; d++) {
      const int chunk = column_warp() * WARP_DIM / 8 + d % 4 * 2 + lane() / 16;
      const u32 address = values + swizzled<KEYS>(lane() % 16, chunk);
      multiply<true>(out + 8 * d, weights + 4 * k, address + swizzled<KEYS>(16 * k, d / 4 * 8));
    }
  }
}

DEVICE void order_columns(float (&out)[WARP_DIM / 2]) {}
