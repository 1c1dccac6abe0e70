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
