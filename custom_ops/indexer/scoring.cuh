// The inputs of the kernels that score an indexer's keys.
//
// Definitions: HEADS, DIM, TOKENS_PER_BLOCK, and TEAM_TOKENS, which is 0 unless a kernel of teams.cuh may run.
#pragma once
#include "indexer/selection.cuh"

struct Scoring {  // mirrored in scoring_kernels.py
  const half_t* query;   // [tokens, HEADS, DIM]
  const float* weights;  // [tokens, HEADS]
  const half_t* cache;
  const int *table, *slots, *positions;
  int table_stride, score_stride, tokens;
  int parts;  // of each token's candidates, where a warp takes each
  int teams;  // The grid of teams.cuh covers so many.

  DEVICE const int* blocks_of(int token) const { return table + i64(slots[token]) * table_stride; }

  DEVICE const half_t* key(const int* blocks, u32 position) const {
    return cache + (i64(blocks[position / TOKENS_PER_BLOCK]) * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK) * DIM;
  }

  // Whether a kernel of teams.cuh scores this token. A sequence's tokens are neighbours, so a team's two ends tell.
  DEVICE bool is_in_team(int token) const {
    if constexpr (TEAM_TOKENS > 0) {
      const int first = token - token % TEAM_TOKENS;
      const int last = first + TEAM_TOKENS - 1;
      if (token < teams * TEAM_TOKENS)
        return slots[first] == slots[last] && positions[last] - positions[first] == last - first;
    }
    return false;
  }
};

DEVICE int last_of_group(int group) { return (group + 1) * GROUP_SIZE - 1; }
