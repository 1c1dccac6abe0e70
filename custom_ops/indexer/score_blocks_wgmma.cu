// score_blocks.cu for the teams of teams.cuh. The heads are the rows of a product, so a thread can take the maximum
// over the keys.
#include "indexer/teams.cuh"

constexpr int ROUNDS = OWN_HEADS / 64;

static_assert(GROUP_SIZE % KEYS == 0);

DEVICE void consume(float* scores, const Scoring& scoring, const Consumer& own) {
  const i64 own_head = own.first_head + threadIdx.x / 32 % 4 * 16 + lane() / 4;
  int use = 0;
  for (int group = own.begin / GROUP_SIZE; group < own.end / GROUP_SIZE; group++) {
    float best[2 * ROUNDS];  // A thread has two rows in each round.
    UNROLL for (int row = 0; row < 2 * ROUNDS; row++) best[row] = -INF;
    for (int tile = 0; tile < GROUP_SIZE / KEYS; tile++, use++) {
      const u32 keys = own.ring.acquire(use);
      fence_copies();
      UNROLL for (int round = 0; round < ROUNDS; round++) {
        float products[KEYS / 2];
        multiply_tiles<KEYS, OWN_HEADS, KEYS>(products, own.queries + round * 64 * 128, keys);
        UNROLL for (int i = 0; i < KEYS / 2; i++) {
          float& so_far = best[2 * round + i / 2 % 2];
          so_far = fmaxf(so_far, products[i]);
        }
      }
      own.ring.release(use);
    }
    UNROLL for (int row = 0; row < 2 * ROUNDS; row++) {
      UNROLL for (int bit = 1; bit < 4; bit *= 2)
        best[row] = fmaxf(best[row], __shfl_xor_sync(ALL_LANES, best[row], bit));
      if (lane() % 4 == 0) scores[(own_head + row / 2 * 64 + row % 2 * 8) * scoring.score_stride + group] = best[row];
    }
  }
}

extern "C" __global__ void __launch_bounds__(128 * (1 + CONSUMERS), 1)
    score_blocks_wgmma(float* scores, const Scoring scoring) {
  const auto position_of = [](int key) { return key; };
  run_team<GROUP_SIZE>(scoring, position_of, [&](const Consumer& own) { consume(scores, scoring, own); });
}
