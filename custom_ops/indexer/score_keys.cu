// Scores a group by its last token's key: the sum over the heads of weight * relu(query . key).
#include "indexer/key_tiles.cuh"

constexpr int MOST_HEAD_TILES = STEPS <= 4 ? 8 : 2;  // of 8 heads. More would not fit in the registers
constexpr int HEAD_TILES = ceil_div(HEADS, 8) < MOST_HEAD_TILES ? ceil_div(HEADS, 8) : MOST_HEAD_TILES;

// The score of the lane's row r, over some of the heads.
DEVICE float score(const float (&products)[HEAD_TILES][4], const float2 (&weights)[HEAD_TILES], int r) {
  float sum = 0.f;
  UNROLL for (int tile = 0; tile < HEAD_TILES; tile++) {
    sum += weights[tile].x * fmaxf(products[tile][2 * r], 0.f);
    sum += weights[tile].y * fmaxf(products[tile][2 * r + 1], 0.f);
  }
  UNROLL for (int bit = 1; bit < 4; bit *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, bit);
  return sum;
}

// scores: [tokens, score_stride].
extern "C" __global__ void __launch_bounds__(32 * WARPS) score_keys(float* scores, const Scoring scoring) {
  start_next_kernel();
  const Part part(scoring);
  if (part.begin >= part.end) return;
  // Candidates past the end repeat the last, so nothing stale is read.
  const auto keys_from = [&](int first) {
    KeyTile tile;
    tile.load(scoring, part, [&](int row) { return last_of_group(min(first + row, part.end - 1)); });
    return tile;
  };
  const auto weight_of = [&](int head) { return head < HEADS ? scoring.weights[part.token * HEADS + head] : 0.f; };

  for (int first_head = 0; first_head < HEADS; first_head += 8 * HEAD_TILES) {
    Columns queries[HEAD_TILES];
    float2 weights[HEAD_TILES];
    UNROLL for (int tile = 0; tile < HEAD_TILES; tile++) {
      const int head = first_head + 8 * tile;
      queries[tile].load_queries(scoring, part.token, head);
      weights[tile] = {weight_of(head + lane() % 4 * 2), weight_of(head + lane() % 4 * 2 + 1)};
    }
    KeyTile next = keys_from(part.begin);
    for (int first = part.begin; first < part.end; first += 16) {
      const KeyTile keys = next;
      next = keys_from(first + 16);
      float products[HEAD_TILES][4] = {};
      keys.multiply(products, queries);
      const float upper = score(products, weights, 0);
      const float lower = score(products, weights, 1);
      // All four lanes of a row have both scores, and the first two store one each.
      const int candidate = first + lane() / 4 + lane() % 4 * 8;
      if (lane() % 4 < 2 && candidate < part.end) {
        float& target = scores[part.token * scoring.score_stride + candidate];
        target = (lane() % 4 ? lower : upper) + (first_head ? target : 0.f);
      }
    }
  }
}
