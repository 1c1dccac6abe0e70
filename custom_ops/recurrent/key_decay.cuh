// What prepare_chunks.cu does besides where each value of the key has its own decay.
//
// The decay from token s to t is exp(g[t] - g[s]), which now differs within a product. It is split at a token between
// the two, into a factor for each. Neither is above 1, so no decay is too strong, as it would be for exp(-g[s]).
#pragma once
#include "csrc/vector.cuh"
#include "recurrent/scan_chunks.cuh"

// The running sums g lie after the queries and keys. The padding keeps a warp's rows in different banks.
DEVICE float* sums_of(int token) {
  return reinterpret_cast<float*>(shared_memory + 2 * KEY_BYTES) + token * (KEY_DIM + 8);
}

// `decay` is at the chunk's first token and its head.
DEVICE void sum_decays(float* kept, const float* decay, int stride, float rate, int count) {
  if (threadIdx.x >= KEY_DIM) return;
  float own[CHUNK];  // All reads are issued before the first is used.
  UNROLL for (int t = 0; t < CHUNK; t++) own[t] = t < count ? decay[t * stride + threadIdx.x] : 0.f;
  float sum = 0.f;
  UNROLL for (int t = 0; t < CHUNK; t++) sums_of(t)[threadIdx.x] = sum += own[t] * rate;
  kept[threadIdx.x] = __expf(sum);
}

// Fills the chunk's rows of KeyDecay::rows, from its first token and its head on.
DEVICE void store_decayed(half_t* rows, int count) {
  for (int index = threadIdx.x; index < count * KEY_DIM / 8; index += THREADS) {
    const int t = index / (KEY_DIM / 8), column = index % (KEY_DIM / 8) * 8;
    const half_t* const own = reinterpret_cast<const half_t*>(shared_memory + swizzled<CHUNK>(t, column / 8));
    const Vector g = load_vector(sums_of(t) + column), last = load_vector(sums_of(CHUNK - 1) + column);
    Vector query = load_vector(own), key = load_vector(own + KEY_BYTES / 2), key_at_end;
    EACH(i) {
      key_at_end.at[i] = key.at[i] * __expf(last.at[i] - g.at[i]);
      key.at[i] *= __expf(g.at[i]);
      query.at[i] *= __expf(g.at[i]);
    }
    half_t* const target = rows + t * DECAYED_STRIDE + column;
    store_vector(target, query);
    store_vector(target + KEY_DIM, key);
    store_vector(target + 2 * KEY_DIM, key_at_end);
  }
}

// The 16 x 16 block (row, column) of a tile as an operand, with each token's decay to or from `split_for(token)`.
template <class SplitFor>
DEVICE void load_decayed(u32 (&operand)[4], u32 tile, int row, int column, SplitFor split_for) {
  load_matrices<false>(operand, tile + by_columns(row, column));
  UNROLL for (int i = 0; i < 4; i++) {
    const int token = 16 * row + row_of(2 * i), split = split_for(token), d = 16 * column + column_of(2 * i);
    const float2 later = *reinterpret_cast<const float2*>(sums_of(max(token, split)) + d);
    const float2 earlier = *reinterpret_cast<const float2*>(sums_of(min(token, split)) + d);
    const float2 two = unpack(operand[i]);
    operand[i] = pack(two.x * __expf(later.x - earlier.x), two.y * __expf(later.y - earlier.y));
  }
}

// Replaces the products of a warp's queries and keys with all earlier keys by their decayed ones.
//
// For the keys of an earlier warp, the split is the token before this warp's. Its own 16 tokens are halved four times,
// and each halving gives the pairs that it parts.
DEVICE void decay_products(float (&scores)[CHUNK / 2], float (&overlaps)[CHUNK / 2], u32 queries, u32 keys) {
  constexpr int HALVINGS = 4;
  const int warp = threadIdx.x / 32;
  for (int pass = 0; pass < HALVINGS + warp; pass++) {
    const bool within = pass < HALVINGS;
    const int other_warp = within ? warp : pass - HALVINGS, half = 1 << pass;
    const auto split_for = [&](int token) { return within ? (token & -2 * half) + half - 1 : 16 * warp - 1; };
    float new_scores[8] = {}, new_overlaps[8] = {};
    _Pragma("unroll 2") for (int d = 0; d < KEY_STEPS; d++) {
      u32 query[4], key[4];
      load_decayed(query, queries, warp, d, split_for);
      load_decayed(key, keys, warp, d, split_for);
      u32 other[4] = {key[0], key[1], key[2], key[3]};
      if (!within) load_decayed(other, keys, other_warp, d, split_for);
      UNROLL for (int j = 0; j < 2; j++) {
        const u32 eight_keys[2] = {other[j], other[j + 2]};
        mma(new_scores + 4 * j, query, eight_keys);
        mma(new_overlaps + 4 * j, key, eight_keys);
      }
    }
    UNROLL for (int i = 0; i < CHUNK / 2; i++) {
      const bool parted = !within || ((16 * warp + row_of(i)) ^ column_of(i)) >> pass == 1;
      if (i / 8 == other_warp && parted) scores[i] = new_scores[i % 8], overlaps[i] = new_overlaps[i % 8];
    }
  }
}
