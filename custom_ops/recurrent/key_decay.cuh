// What prepare_chunks.cu does besides where each value of the key has its own decay.
//
// The decay from token s to t is exp(g[t] - g[s]), which now differs within a product. It is split at a token between
// the two, into a factor for each. Neither is above 1, so no decay is too strong, as it would be for exp(-g[s]).
#pragma once
#include "csrc/vector.cuh"
#include "recurrent/scan_chunks.cuh"

// The running sums g, in powers of two, lie after the queries and keys. The padding spreads a warp over the banks.
DEVICE float* sums_of(int token) {
  return reinterpret_cast<float*>(shared_memory + 2 * KEY_BYTES) + token * (KEY_DIM + 8);
}

// `decay` is at the chunk's first token and its head.
DEVICE void sum_decays(float* kept, const float* decay, int stride, float rate, int count) {
  if (threadIdx.x >= KEY_DIM) return;
  float own[CHUNK];  // All reads are issued before the first is used.
  UNROLL for (int t = 0; t < CHUNK; t++) own[t] = t < count ? decay[t * stride + threadIdx.x] : 0.f;
  float sum = 0.f;
  UNROLL for (int t = 0; t < CHUNK; t++) sums_of(t)[threadIdx.x] = sum += own[t] * (rate * LOG2E);
  kept[threadIdx.x] = fast_exp2(sum);
}

// Fills the chunk's rows of KeyDecay::rows, from its first token and its head on.
DEVICE void store_decayed(half_t* rows, int count) {
  for (int index = threadIdx.x; index < count * KEY_DIM / 8; index += THREADS) {
    const int t = index / (KEY_DIM / 8), column = index % (KEY_DIM / 8) * 8;
    const half_t* const own = reinterpret_cast<const half_t*>(shared_memory + swizzled<CHUNK>(t, column / 8));
    const Vector g = load_vector(sums_of(t) + column), last = load_vector(sums_of(CHUNK - 1) + column);
    Vector query = load_vector(own), key = load_vector(own + KEY_BYTES / 2), key_at_end;
    EACH(i) {
      key_at_end.at[i] = key.at[i] * fast_exp2(last.at[i] - g.at[i]);
      key.at[i] *= fast_exp2(g.at[i]);
      query.at[i] *= fast_exp2(g.at[i]);
    }
    half_t* const target = rows + t * DECAYED_STRIDE + column;
    store_vector(target, query);
    store_vector(target + KEY_DIM, key);
    store_vector(target + 2 * KEY_DIM, key_at_end);
  }
}

// A lane's eight values of a 16 x 16 block, in the order of row_of and column_of.
struct Block {
  float at[8];
};

// For the block (row, column), each token's decay to or from `split_for(token)`.
template <class SplitFor>
DEVICE Block decays(int row, int column, SplitFor split_for) {
  Block factors;
  UNROLL for (int i = 0; i < 8; i += 2) {
    const int token = 16 * row + row_of(i), split = split_for(token), d = 16 * column + column_of(i);
    const float2 later = *reinterpret_cast<const float2*>(sums_of(max(token, split)) + d);
    const float2 earlier = *reinterpret_cast<const float2*>(sums_of(min(token, split)) + d);
    factors.at[i] = fast_exp2(later.x - earlier.x);
    factors.at[i + 1] = fast_exp2(later.y - earlier.y);
  }
  return factors;
}

DEVICE Block load_decayed(u32 tile, int row, int column, Block factors) {
  u32 pairs[4];
  load_matrices<false>(pairs, tile + by_columns(row, column));
  EACH(i) factors.at[i] *= i % 2 ? unpack(pairs[i / 2]).y : unpack(pairs[i / 2]).x;
  return factors;
}

DEVICE u32 to_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// sums += a b^T. In bfloat16 the operands' rounding would show wherever a query is nearly at right angles to a key.
DEVICE void add_products(float (&sums)[8], const Block& a, const Block& b) {
  UNROLL for (int i = 0; i < 8; i += 4) {
    UNROLL for (int j = 0; j < 4; j += 2)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
          " {%0, %1, %2, %3};"
          : "+f"(sums[2 * j]), "+f"(sums[2 * j + 1]), "+f"(sums[2 * j + 2]), "+f"(sums[2 * j + 3])
          : "r"(to_tf32(a.at[i])), "r"(to_tf32(a.at[i + 2])), "r"(to_tf32(a.at[i + 1])), "r"(to_tf32(a.at[i + 3])),
            "r"(to_tf32(b.at[i + j])), "r"(to_tf32(b.at[i + j + 1])));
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
      const Block factors = decays(warp, d, split_for);
      const Block query = load_decayed(queries, warp, d, factors), key = load_decayed(keys, warp, d, factors);
      const Block other = within ? key : load_decayed(keys, other_warp, d, decays(other_warp, d, split_for));
      add_products(new_scores, query, other);
      add_products(new_overlaps, key, other);
    }
    UNROLL for (int i = 0; i < CHUNK / 2; i++) {
      const bool parted = !within || ((16 * warp + row_of(i)) ^ column_of(i)) >> pass == 1;
      if (i / 8 == other_warp && parted) scores[i] = new_scores[i % 8], overlaps[i] = new_overlaps[i % 8];
    }
  }
}
