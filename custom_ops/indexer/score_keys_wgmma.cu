// score_keys.cu for the teams of teams.cuh. The keys are the rows of a product, so a thread can sum over the heads.
#include "indexer/teams.cuh"

constexpr int COLUMNS = 128, ROUNDS = OWN_HEADS / COLUMNS;
// Each eight columns are shared out in pairs among four lanes. So with four heads, two tokens lie side by side.
constexpr int RUN = HEADS < 8 ? 8 : HEADS;

static_assert(HEADS >= 4 && COLUMNS % HEADS == 0);

// A token's score for one of the warp's 16 keys, from a run of columns. Even lanes get the upper row's.
DEVICE float score(const float* products, const float2* weights) {
  float sums[2] = {};
  UNROLL for (int i = 0; i < RUN / 2; i++)
    sums[i / 2 % 2] += (i % 2 ? weights[i / 4].y : weights[i / 4].x) * fmaxf(products[i], 0.f);
  const bool odd = lane() % 2;
  const float sum = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, odd ? sums[0] : sums[1], 1);
  return HEADS < 8 ? sum : sum + __shfl_xor_sync(ALL_LANES, sum, 2);
}

DEVICE void consume(float* scores, const Scoring& scoring, const Consumer& own) {
  float2 weights[OWN_HEADS / 8];
  const float* const own_weights = scoring.weights + own.first_head + lane() % 4 * 2;
  UNROLL for (int i = 0; i < OWN_HEADS / 8; i++) weights[i] = {own_weights[8 * i], own_weights[8 * i + 1]};
  float* const own_scores = scores + (own.first_head + lane() % 4 * 2) / HEADS * scoring.score_stride;
  const bool stores = HEADS < 8 || lane() % 4 < 2;

  int candidate = own.begin + threadIdx.x / 32 % 4 * 16 + lane() % 2 * 8 + lane() / 4;
  for (int use = 0; own.begin + use * KEYS < own.end; use++, candidate += KEYS) {
    const u32 keys = own.ring.acquire(use);
    fence_copies();
    float* target = own_scores + candidate;
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      float products[COLUMNS / 2];
      multiply_tiles<COLUMNS, KEYS, OWN_HEADS>(products, keys, own.queries + round * COLUMNS * 128);
      if (round == ROUNDS - 1) own.ring.release(use);
      UNROLL for (int column = 0; column < COLUMNS; column += RUN, target += RUN / HEADS * scoring.score_stride) {
        const float sum = score(products + column / 2, weights + (round * COLUMNS + column) / 8);
        if (stores && candidate < own.end) *target = sum;
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(128 * (1 + CONSUMERS), 1)
    score_keys_wgmma(float* scores, const Scoring scoring) {
  const auto position_of = [](int key) { return last_of_group(key); };
  run_team<1>(scoring, position_of, [&](const Consumer& own) { consume(scores, scoring, own); });
}
