// The two products of attention on Hopper's wgmma, for 64 rows of a warpgroup.
//
// A warpgroup's registers cannot hold 64 rows that are wider than 256. Then two warpgroups have the same rows, and each
// computes its own columns of their results.
#pragma once
#include "attention/softmax.cuh"
#include "csrc/wgmma.cuh"

constexpr bool SHARES_ROWS = COLUMN_WARPS > 1;
constexpr int OWN_PANELS = SHARES_ROWS ? VALUE_PANELS / 2 : VALUE_PANELS;

// `queries` is the warpgroup's first row in a tile of TILE_ROWS.
template <int TILE_ROWS>
DEVICE void start_scores(float (&scores)[KEYS / 2], u32 queries, u32 keys) {
  const u64 a = describe(queries, 16);
  const u64 b = describe(keys, 16);
  wgmma_begin();
  UNROLL for (int d = 0; d < ceil_div(KEY_DIM, 32) * 2; d++)
    wgmma_transposed<KEYS>(scores, a + swizzled<TILE_ROWS>(0, 2 * d) / 16, b + swizzled<KEYS>(0, 2 * d) / 16, d > 0);
  wgmma_commit();
}

// `values` is the warpgroup's first panel.
DEVICE void start_values(float (&out)[OWN_PANELS * 32], const u32 (&weights)[KEYS / 4], u32 values) {
  constexpr int WIDTH = OWN_PANELS % 2 ? 64 : 128;
  const u64 b = describe(values, KEYS * 128);
  pin(out);
  wgmma_begin();
  UNROLL for (int k = 0; k < KEYS / 16; k++) {
    UNROLL for (int column = 0; column < OWN_PANELS * 64; column += WIDTH)
      wgmma<WIDTH>(out + column / 2, weights + 4 * k, b + swizzled<KEYS>(16 * k, column / 8) / 16);
  }
  wgmma_commit();
}
