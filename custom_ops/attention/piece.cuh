// Attention for a piece of work that may have few rows or many.
#pragma once
#include "attention/row_tile.cuh"

template <int ROWS>
DEVICE void attend_to_few_rows(const Batch& batch, const Work& work, half_t* result, PartialRow* partials) {
  attend_and_merge<ROWS / 16, ROWS>(batch, work, work.rows(), [&](int row, const Slice& slice) {
    if (work.first_partial == FINAL) slice.store_result(batch, work.head(row), work.in_result(result, row));
    else slice.store_partial(planned_partial(partials, work.first_partial + row, work.kv_head));
  });
  __syncthreads();
}

// The warps share out the rows of a full row tile. Where only a few rows are left, they share out the keys instead.
DEVICE void attend_to_piece(const Batch& batch, const Work& work, half_t* result, PartialRow* partials) {
  if constexpr (GROUP <= 16 && WARPS > 1)
    if (work.rows() <= 16) return attend_to_few_rows<16>(batch, work, result, partials);
  if constexpr (GROUP <= 32 && WARPS > 2 && !USES_WGMMA)
    if (work.rows() <= 32) return attend_to_few_rows<32>(batch, work, result, partials);
  attend_to_row_tile(batch, work, result, partials);
}

constexpr int TOKEN_ROW_TILES = ceil_div(GROUP, TILE_ROWS);

// This block's work in a grid of (tokens, KV heads x row tiles, parts), where each token has `keys` of its own. The
// token is taken as the last of a sequence that is made of them.
DEVICE Work part_of_token(int slot, int keys) {
  const int token = blockIdx.x;
  const Span span = {slot, token, 1, keys};
  Work work = {span, int(blockIdx.y / TOKEN_ROW_TILES), int(blockIdx.y % TOKEN_ROW_TILES * TILE_ROWS)};
  const int part_keys = ceil_div(keys, KEYS * gridDim.z) * KEYS;
  work.begin = min(keys, int(blockIdx.z) * part_keys);
  work.end = min(keys, work.begin + part_keys);
  if (gridDim.z > 1) work.first_partial = (token * gridDim.z + blockIdx.z) * GROUP + work.first_row;
  return work;
}
