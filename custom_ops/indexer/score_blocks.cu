// Scores a group for each head on its own: the highest query . key among the group's tokens.
#include "indexer/key_tiles.cuh"

// scores: [tokens, HEADS, score_stride].
extern "C" __global__ void __launch_bounds__(32 * WARPS) score_blocks(float* scores, const Scoring scoring) {
  start_next_kernel();
  const Part part(scoring);
  if (part.begin >= part.end) return;
  for (int first_head = 0; first_head < HEADS; first_head += 8) {
    Columns queries[1];
    queries[0].load_queries(scoring, part.token, first_head);
    for (int group = part.begin; group < part.end; group++) {
      float best[2] = {-INF, -INF};  // for the lane's two heads
#pragma unroll 4
      for (int first = 0; first < GROUP_SIZE; first += 16) {
        KeyTile keys;  // rows past the group's end repeat its last key, which changes no maximum
        keys.load(scoring, part, [&](int row) { return group * GROUP_SIZE + min(first + row, GROUP_SIZE - 1); });
        float products[1][4] = {};
        keys.multiply(products, queries);
        UNROLL for (int i = 0; i < 4; i++) best[i % 2] = fmaxf(best[i % 2], products[0][i]);
      }
      UNROLL for (int i = 0; i < 2; i++) {
        UNROLL for (int bit = 4; bit < 32; bit *= 2) best[i] = fmaxf(best[i], __shfl_xor_sync(ALL_LANES, best[i], bit));
        const int head = first_head + 2 * lane() + i;
        if (lane() < 4 && head < HEADS) scores[(part.token * HEADS + head) * scoring.score_stride + group] = best[i];
      }
    }
  }
}
