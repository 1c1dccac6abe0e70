// Partial results of attention over some of the keys, and their merge by log-sum-exp.
#pragma once
#include "attention/attention.cuh"

constexpr float LOWEST = -1e30f;  // the top score of a row that has seen no key: -INF would give INF - INF
constexpr int SLICES = VALUE_DIM / 8;  // of a row. A thread merges one at a time

// Of one row. `top` is at or near its highest score, in powers of two, and the weights are relative to it.
// It fills whole sectors of L2, so that no store has to read one first.
struct alignas(32) PartialRow {
  float out[PADDED_DIM], top, sum;
};

// What a row's weighted values are multiplied by in the end.
DEVICE float normalizer(const Batch& batch, int head, float top, float sum) {
  if (SINK_BYTES) {
    const float sink = SINK_BYTES == 4 ? static_cast<const float*>(batch.sinks)[head]
                                       : to_float(static_cast<const half_t*>(batch.sinks)[head]);
    sum += fast_exp2(sink * LOG2E - top);
  }
  return __fdividef(1.f, sum);
}

// The eight columns of a row from `column` on, as they are merged.
struct Slice {
  int column;
  float out[8] = {};
  float top = LOWEST;
  float sum = 0.f;

  // Adds `count` partial results, of which `part_at(i)` gives each. AT_ONCE of them are loaded together.
  template <int AT_ONCE, class PartAt>
  DEVICE void merge(int count, PartAt part_at) {
    for (int base = 0; base < count; base += AT_ONCE) {
      float4 low[AT_ONCE], high[AT_ONCE];
      float2 stats[AT_ONCE];
      float best = top;
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const PartialRow* part = part_at(min(base + i, count - 1));
        low[i] = *reinterpret_cast<const float4*>(part->out + column);
        high[i] = *reinterpret_cast<const float4*>(part->out + column + 4);
        stats[i] = *reinterpret_cast<const float2*>(&part->top);
        best = fmaxf(best, stats[i].x);
      }
      const float shrink = fast_exp2(top - best);
      top = best;
      sum *= shrink;
      UNROLL for (int c = 0; c < 8; c++) out[c] *= shrink;
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const float weight = base + i < count ? fast_exp2(stats[i].x - top) : 0.f;
        const float values[8] = {low[i].x, low[i].y, low[i].z, low[i].w, high[i].x, high[i].y, high[i].z, high[i].w};
        sum += weight * stats[i].y;
        UNROLL for (int c = 0; c < 8; c++) out[c] += weight * values[c];
      }
    }
  }

  DEVICE void store_partial(PartialRow* target) const {
    *reinterpret_cast<float4*>(target->out + column) = {out[0], out[1], out[2], out[3]};
    *reinterpret_cast<float4*>(target->out + column + 4) = {out[4], out[5], out[6], out[7]};
    if (column == 0) *reinterpret_cast<float2*>(&target->top) = {top, sum};
  }

  DEVICE void store_result(const Batch& batch, int head, half_t* row) const {
    const float factor = normalizer(batch, head, top, sum);
    const auto pair = [&](int c) { return pack(out[c] * factor, out[c + 1] * factor); };
    *reinterpret_cast<uint4*>(row + column) = {pair(0), pair(2), pair(4), pair(6)};
  }
};

// The partial results of a plan's tasks are [rows, KV_HEADS].
template <class Row>
DEVICE Row* planned_partial(Row* partials, int row, int kv_head) {
  return partials + i64(row) * KV_HEADS + kv_head;
}
