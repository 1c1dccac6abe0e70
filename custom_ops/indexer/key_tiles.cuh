// What the kernels that score an indexer's keys on mma.sync share.
//
// A warp takes a part of one token's candidates. It keeps that token's queries in its registers, and streams the keys
// straight from the paged cache. A block's warps take neighbouring tokens, so in a prompt they find each other's keys
// in L1. A lane reads eight neighbouring columns where mma would give it scattered pairs. Queries and keys use the same
// order, so the product is the same.
//
// Definitions: WARPS in a block, of which the GPU runs a WAVE at once. A part is a multiple of PART_UNIT candidates. It
// has at least USUAL_PART, so that reading the queries takes little of the time, unless warps would be left idle.
#pragma once
#include "csrc/mma.cuh"
#include "indexer/scoring.cuh"

constexpr int STEPS = ceil_div(DIM, 32);

// This warp's candidates. Making it waits for the inputs, unless there are none.
struct Part {
  i64 token;
  int begin, end;
  const int* blocks;

  DEVICE Part(const Scoring& scoring) {
    const int warp = blockIdx.x * WARPS + threadIdx.x / 32;
    token = warp % scoring.tokens;
    blocks = scoring.blocks_of(token);
    const int candidates = candidates_of(scoring.positions[token]);
    const int fewest = min(USUAL_PART, candidates / max(1, WAVE / scoring.tokens));
    const int size = ceil_div(max(fewest, ceil_div(candidates, scoring.parts)), PART_UNIT) * PART_UNIT;
    begin = warp / scoring.tokens * size;
    // A token that keeps all its candidates needs no scores.
    end = candidates > KEPT && !scoring.is_in_team(token) ? min(candidates, begin + size) : 0;
    if (begin < end || warp == 0) wait_for_inputs();  // One idle warp keeps the kernels in order.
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
    UNROLL for (int r = 0; r < 2; r++) rows[r].load(scoring.key(part.blocks, position_of(8 * r + lane() / 4)));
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
