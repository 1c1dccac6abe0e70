// The online softmax of a warp's 16 rows, in the accumulator layout that mma and wgmma share: element i of a thread
// is in row lane / 4 + 8 * (i / 2 % 2) and column lane % 4 * 2 + i / 4 * 8 + i % 2.
#pragma once
#include "attention/partials.cuh"

// `top` follows a row's highest score only once that leads by LAG powers of two, which saves most of the rescaling.
template <int COLUMNS, int LAG = 0>
struct Softmax {
  float out[COLUMNS / 2] = {};
  float top[2] = {LOWEST, LOWEST};
  float sum[2] = {};
  float shrink[2];
  int first_row, length, position[2];
#ifdef BIAS_DISTANCES
  int token[2], head[2];
#endif

  DEVICE Softmax(const Work& work, int warp_row) : first_row(warp_row + lane() / 4), length(work.span.length) {
    UNROLL for (int r = 0; r < 2; r++) position[r] = work.position(row(r));
#ifdef BIAS_DISTANCES
    UNROLL for (int r = 0; r < 2; r++) token[r] = work.token(row(r)), head[r] = work.head(row(r));
#endif
  }

  DEVICE int row(int r) const { return first_row + 8 * r; }

  // Turns the products with the keys from `key` on into weights. Call rescale() before adding their values to `out`.
  template <int N>
  DEVICE void weigh(const Batch& batch, float (&scores)[N], int key) {
    add_bias(batch, scores, key);
    if (SOFTCAP) {  // tanh.approx is too coarse once it is multiplied by the cap
      const float inner = __fdividef(2 * LOG2E * batch.scale, batch.softcap);
      UNROLL for (int i = 0; i < N; i++) scores[i] = 1.f - __fdividef(2.f, fast_exp2(scores[i] * inner) + 1.f);
    }
    mask(batch, scores, key);
    const float unit = (SOFTCAP ? batch.softcap : batch.scale) * LOG2E;
    UNROLL for (int r = 0; r < 2; r++) {
      float best = fmaxf(scores[2 * r], scores[2 * r + 1]);
      UNROLL for (int i = 4 + 2 * r; i < N; i += 4) best = fmaxf(best, fmaxf(scores[i], scores[i + 1]));
      UNROLL for (int bit = 1; bit < 4; bit *= 2) best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, bit));
      best = best * unit > top[r] + LAG ? best * unit : top[r];
      shrink[r] = fast_exp2(top[r] - best);
      top[r] = best;
      sum[r] *= shrink[r];
    }
    UNROLL for (int i = 0; i < N; i++) {
      scores[i] = fast_exp2(scores[i] * unit - top[i / 2 % 2]);
      sum[i / 2 % 2] += scores[i];
    }
  }

  // The tokens that share a prefix are gathered into one span, whose `position` is not theirs. So theirs is read.
  template <int N>
  DEVICE void add_bias(const Batch& batch, float (&scores)[N], int key) const {
#ifdef BIAS_DISTANCES
    const float unscale = 1.f / batch.scale;
    UNROLL for (int r = 0; r < 2; r++) {
      const int farthest = batch.positions[token[r]] - key - lane() % 4 * 2;
      if (farthest - 2 * N >= BIAS_DISTANCES) continue;
      const half_t* bias = batch.bias + (i64(token[r]) * KV_HEADS * GROUP + head[r]) * BIAS_DISTANCES;
      UNROLL for (int i = 0; i < N / 2; i++) {
        const u32 distance = farthest - (i / 2 * 8 + i % 2);
        const half_t entry = distance < BIAS_DISTANCES ? bias[distance] : 0;
        scores[i / 2 * 4 + 2 * r + i % 2] += to_float(entry) * unscale;
      }
    }
#endif
  }

  template <int N>
  DEVICE void mask(const Batch& batch, float (&scores)[N], int key) const {
    if (!CAUSAL) {
      const int last = key + 2 * N - 1;
      const int farthest = max(position[1] - key, SEES_SPAN ? 0 : last - position[0]);
      if (!__any_sync(ALL_LANES, last >= length || farthest >= batch.window)) return;  // most tiles are seen whole
      UNROLL for (int i = 0; i < N; i++) {
        const int column = key + lane() % 4 * 2 + i / 4 * 8 + i % 2;
        const int back = position[i / 2 % 2] - column;
        if (column >= length || (SEES_SPAN ? back : abs(back)) >= batch.window) scores[i] = -INF;
      }
      return;
    }
    const int reach[2] = {batch.reach(position[0]), batch.reach(position[1])};
    if (__any_sync(ALL_LANES, key + 2 * N - 1 > position[0] || position[1] - key >= reach[1])) {
      UNROLL for (int i = 0; i < N; i++) {
        const u32 distance = position[i / 2 % 2] - key - lane() % 4 * 2 - (i / 4 * 8 + i % 2);
        if (distance >= reach[i / 2 % 2]) scores[i] = -INF;
      }
    }
  }

  DEVICE void rescale() {
    if (__all_sync(ALL_LANES, shrink[0] == 1.f && shrink[1] == 1.f)) return;  // usual late in a long row
    UNROLL for (int i = 0; i < COLUMNS / 2; i++) out[i] *= shrink[i / 2 % 2];
  }

  DEVICE float row_sum(int r) const {
    const float pair = sum[r] + __shfl_xor_sync(ALL_LANES, sum[r], 1);
    return pair + __shfl_xor_sync(ALL_LANES, pair, 2);
  }

  DEVICE void store_result(const Batch& batch, const Work& work, half_t* result, int first_column) const {
    UNROLL for (int r = 0; r < 2; r++) {
      const float factor = normalizer(batch, work.head(row(r)), top[r], row_sum(r));
      half_t* target = work.in_result(result, row(r));
      UNROLL for (int base = 0; base < COLUMNS && base < VALUE_DIM; base += 32) {
        u32 pairs[4];
        UNROLL for (int i = 0; i < 4; i++) {
          const int at = base / 2 + 4 * i + 2 * r;
          pairs[i] = pack(out[at] * factor, out[at + 1] * factor);
        }
        // A 4 x 4 transpose among the row's four lanes gives each 16 bytes in one piece.
        UNROLL for (int bit = 1; bit < 4; bit *= 2) {
          const bool upper = lane() & bit;
          UNROLL for (int i = 0; i < 4; i++) {
            if (i & bit) continue;
            const u32 other = __shfl_xor_sync(ALL_LANES, upper ? pairs[i] : pairs[i + bit], bit);
            pairs[i] = upper ? other : pairs[i];
            pairs[i + bit] = upper ? pairs[i + bit] : other;
          }
        }
        const int column = first_column + base + lane() % 4 * 8;
        if (row(r) < work.rows() && column < VALUE_DIM)
          *reinterpret_cast<uint4*>(target + column) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }

  // Stores the block's first `rows` rows as they are, each where `target_of(row)` says.
  template <class TargetOf>
  DEVICE void store_partials(int rows, int first_column, TargetOf target_of) const {
    UNROLL for (int r = 0; r < 2; r++) {
      const float total = row_sum(r);
      if (row(r) >= rows) continue;
      PartialRow* target = target_of(row(r));
      float* columns = target->out + first_column + lane() % 4 * 2;
      UNROLL for (int base = 0; base < COLUMNS && base < VALUE_DIM; base += 8)
        *reinterpret_cast<float2*>(columns + base) = {out[base / 2 + 2 * r], out[base / 2 + 2 * r + 1]};
      if (lane() % 4 == 0 && first_column == 0) *reinterpret_cast<float2*>(&target->top) = {top[r], total};
    }
  }

  // Stores the rows of a piece of a plan, as results or for the merge.
  DEVICE void store(const Batch& batch, const Work& work, half_t* result, PartialRow* partials,
                    int first_column) const {
    const auto target_of = [&](int row) { return planned_partial(partials, work.first_partial + row, work.kv_head); };
    if (work.first_partial == FINAL) store_result(batch, work, result, first_column);
    else store_partials(work.rows(), first_column, target_of);
  }
};

// Accumulators, rounded, are the left operand of the next product as they lie: four words for each 16 keys.
template <int N>
DEVICE void round_weights(u32 (&weights)[N], const float (&scores)[2 * N]) {
  UNROLL for (int i = 0; i < N; i++) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
}
