// A product whose weights stay packed, in slabs [expert][strip][slab]. The weights are the tensor cores' left operand,
// which is widened in registers, and the pairs' rows are the right one. So a thread's sums are those of two channels.
// Definitions: those of expert_product.cuh and slab.cuh.
#pragma once
#include "experts/expert_product.cuh"
#include "quantized/slab.cuh"

constexpr int STRIP_RESULTS = SLAB_ROWS >> GATED;  // A gated strip has eight rows of the gate over eight of the other.

DEVICE int strip_count(const Product& product) { return ceil_div(product.outputs, STRIP_RESULTS); }
DEVICE int slab_count(const Product& product) { return ceil_div(product.inputs, SLAB_COLUMNS); }

// Strips past the last repeat it, and are never stored.
DEVICE const char* first_slab(const Product& product, int expert, int strip) {
  const int strips = strip_count(product);
  const i64 index = i64(expert * strips + min(strip, strips - 1)) * slab_count(product);
  return reinterpret_cast<const char*>(product.weight) + index * SLAB_BYTES;
}

// What turns the sum of one of a strip's rows into its linear layer's result.
struct Channel {
  float scale = 1.f;
  float bias = 0.f;

  DEVICE Channel(const Product& product, int expert, int strip, int row) {
    if (expert >= product.experts) return;
    const int channel = product.channel(expert, strip * STRIP_RESULTS + row % STRIP_RESULTS, GATED && row >= 8);
    if (ROW_SCALES) scale = product.weight_scales[channel];
    if (BIAS) bias = to_float(product.bias[channel]);
  }

  DEVICE float operator()(float sum) const { return sum * scale + bias; }
};

// An 8 x 8 matrix in mma's layout, transposed.
DEVICE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A warp stores a strip's results for a tile's pairs, whose numbers are in `pairs`. `sums` has four for every eight.
template <int SUMS>
DEVICE void store_strip(const Product& product, const float (&sums)[SUMS], Tile tile, const int* pairs, int strip) {
  const Channel upper(product, tile.expert, strip, lane() / 4);
  const Channel lower(product, tile.expert, strip, lane() / 4 + 8);
  const int column = strip * STRIP_RESULTS + lane() % 4 * 2;
  const auto pair_of = [&](int row) { return pairs[min(row, tile.count - 1)]; };
  UNROLL for (int first = 0; first < 2 * SUMS; first += 8) {
    if (first >= tile.count) break;
    float above[2], below[2];
    UNROLL for (int i = 0; i < 2; i++) {
      const float weight = product.row_scale(WEIGHED ? pair_of(first + lane() % 4 * 2 + i) : 0);
      const float top = upper(sums[first / 2 + i] * weight);
      const float bottom = lower(sums[first / 2 + 2 + i] * weight);
      above[i] = product.activate(top, bottom);
      below[i] = product.activate(bottom, 0.f);
    }
    const int row = first + lane() / 4;
    half_t* const target = product.result + i64(pair_of(row)) * product.outputs + column;
    UNROLL for (int half = 0; half < STRIP_RESULTS / 8; half++) {
      const u32 results = transposed(half ? pack(below[0], below[1]) : pack(above[0], above[1]));
      if (row < tile.count && column + 8 * half < product.outputs) *reinterpret_cast<u32*>(target + 8 * half) = results;
    }
  }
}
