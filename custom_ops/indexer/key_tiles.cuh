// What the kernels that score an indexer's keys share.
//
// A warp takes a part of one token's candidates. It keeps that token's queries in its registers, and streams the keys
// straight from the paged cache. A block's warps take neighbouring tokens, so in a prompt they find each other's keys
// in L1. A lane reads eight neighbouring columns where mma would give it scattered pairs. Queries and keys use the same
// order, so the product is the same.
//
// Definitions: HEADS, DIM, TOKENS_PER_BLOCK, and WARPS in a block. A part has at least SMALLEST_PART candidates, since
// for fewer, reading the queries would take too long.
#pragma once
#include "csrc/mma.cuh"
#include "indexer/selection.cuh"

constexpr int STEPS = ceil_div(DIM, 32);

struct Scoring {  // mirrored in select_keys.py
  const half_t* query;   // [tokens, HEADS, DIM]
  const float* weights;  // [tokens, HEADS]
  const half_t* cache;
  const int *table, *slots, *positions;
  int table_stride, score_stride, tokens;
  int parts;  // of each token. The grid has a warp for each
};

// This warp's candidates. Making it waits for the inputs, unless there are none.
struct Part {
  i64 token;
  int begin, end;
  const int* blocks;

  DEVICE Part(const Scoring& scoring) {
    const int warp = blockIdx.x * WARPS + threadIdx.x / 32;
    token = warp % scoring.tokens;
    blocks = scoring.table + i64(scoring.slots[token]) * scoring.table_stride;
    const int candidates = candidates_of(scoring.positions[token]);
    const int size = ceil_div(candidates, SMALLEST_PART * scoring.parts) * SMALLEST_PART;
    begin = warp / scoring.tokens * size;
    end = candidates > KEPT ? min(candidates, begin + size) : 0;  // a token that keeps them all needs no scores
    if (begin < end || warp == 0) wait_for_inputs();              // one idle warp keeps the kernels in order
  }
};

// A lane's columns of one query or key.
struct Columns {
  uint4 at[STEPS];

  DEVICE void load(const half_t* row) {
    UNROLL for (int step = 0; step < STEPS; step++) {
      const int column = 32 * step + lane() % 4 * 8;
      at[step] = DIM % 32 == 0 || column < DIM ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
    }
  }

  // A lane's share of eight heads. Those past the last repeat it.
  DEVICE void load_queries(const Scoring& scoring, i64 token, int first_head) {
    load(scoring.query + (token * HEADS + min(first_head + lane() / 4, HEADS - 1)) * DIM);
  }
};

// A lane's share of 16 keys: the rows lane / 4 and lane / 4 + 8.
struct KeyTile {
  Columns rows[2];

  // Row i is the key at `position_of(i)`.
  template <class PositionOf>
  DEVICE void load(const Scoring& scoring, const Part& part, PositionOf position_of) {
    UNROLL for (int r = 0; r < 2; r++) {
      const u32 position = position_of(8 * r + lane() / 4);
      const i64 row = i64(part.blocks[position / TOKENS_PER_BLOCK]) * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK;
      rows[r].load(scoring.cache + row * DIM);
    }
  }

  // Adds the products with tiles of eight heads. Element i of a tile is row i / 2, and head lane % 4 * 2 + i % 2.
  template <int TILES>
  DEVICE void multiply(float (&products)[TILES][4], const Columns (&queries)[TILES]) const {
    UNROLL for (int step = 0; step < STEPS; step++) {
      const uint4 upper = rows[0].at[step];
      const uint4 lower = rows[1].at[step];
      const u32 a[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
      UNROLL for (int tile = 0; tile < TILES; tile++) {
        const uint4 query = queries[tile].at[step];
        const u32 b[4] = {query.x, query.y, query.z, query.w};
        mma(products[tile], a, b);
        mma(products[tile], a + 4, b + 2);
      }
    }
  }
};
