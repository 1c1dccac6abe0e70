// Spans, states and snapshots, as state.py describes them. Definitions: FLOAT32, BF16 and TOKENS_PER_BLOCK.
#pragma once
#include "csrc/common.cuh"

#if FLOAT32
typedef float scalar_t;
DEVICE float to_scalar(float value) { return value; }
#else
typedef half_t scalar_t;
DEVICE half_t to_scalar(float value) { return to_half(value); }
#endif

struct alignas(16) Span {
  int slot, row, length, end;  // the first packed row, and the position after the last token
};

#define STATE_PARAMETERS                                                                                 \
  float *states, int state_rows, int state_stride, const int *table, int table_stride, const Span *decodes, \
      int decode_count, const Span *prefills, int prefill_count
#define STATE_ARGUMENTS \
  states, state_rows, state_stride, table, table_stride, decodes, decode_count, prefills, prefill_count

struct Batch {
  float* states;
  int state_rows, state_stride;
  const int* table;
  int table_stride;
  const Span* decodes;
  int decode_count;
  const Span* prefills;
  int prefill_count;

  DEVICE int spans() const { return prefill_count + decode_count; }

  // The long ones come first, so that they start first.
  DEVICE Span span(int index) const { return index < prefill_count ? prefills[index] : decodes[index - prefill_count]; }

  DEVICE float* state(int slot) const { return states + i64(state_rows - 1 - slot) * state_stride; }

  // Where to copy the state of the tokens before `position`, or 0.
  DEVICE int snapshot_row(int slot, int position) const {
    return position % TOKENS_PER_BLOCK ? 0 : table[i64(slot) * table_stride + position / TOKENS_PER_BLOCK - 1];
  }

  DEVICE float* snapshot(int slot, int position) const {
    const int row = snapshot_row(slot, position);
    return row ? states + i64(row) * state_stride : nullptr;
  }
};
