// The wgmma loop for rows that are wider than one warpgroup's registers, such as latent attention's.
//
// Two warpgroups have the same 64 rows, and each keeps half of their columns. Only the second one scores the keys,
// while the first starts copying the next tile. Each thread then hands its weights to its twin, which needs the same.
#pragma once
#include "attention/attention_mma.cuh"
#include "attention/attention_wgmma.cuh"

constexpr int WARPGROUP = 128;
constexpr int WIDE_LAG = 8;  // of the softmax. Weights of up to 256 still fit in float16.
using WideSoftmax = Softmax<OWN_PANELS * 64, WIDE_LAG>;
using Tile = CacheTile<WARPGROUP>;

// What a scoring thread tells its twin: its weights, and four more numbers. It lies in shared memory after the queries.
struct Handover {
  uint4* own;

  DEVICE Handover() {
    char* const start = shared_memory + STAGES * STAGE_BYTES + 64 * KEY_PANELS * 128;
    own = reinterpret_cast<uint4*>(start) + threadIdx.x % WARPGROUP;
  }

  DEVICE uint4& four_weights(int i) const { return own[(1 + i / 4) * WARPGROUP]; }
  DEVICE float4& numbers() const { return *reinterpret_cast<float4*>(own); }

  // The two warpgroups run different code, so they meet at numbered barriers.
  DEVICE static void send() { asm volatile("bar.arrive 1, 256;" ::: "memory"); }
  DEVICE static void receive() { asm volatile("bar.sync 1, 256;" ::: "memory"); }
  DEVICE static void meet() { asm volatile("bar.sync 2, 256;" ::: "memory"); }
};

DEVICE void add_own_columns(WideSoftmax& softmax, const u32 (&weights)[KEYS / 4], int turn, int first_panel) {
  softmax.rescale();
  start_values(softmax.out, weights, stage_of(turn) + (LATENT ? 0 : KEY_TILE_BYTES) + first_panel * KEYS * 128);
  wgmma_wait<0>(softmax.out);
}

DEVICE void score_and_add(WideSoftmax& softmax, const Batch& batch, const Work& work, u32 queries) {
  const Handover handover;
  wait_for_all_copies();
  fence_copies();
  for (int turn = 0; turn < work.tiles(); turn++) {
    handover.meet();
    float scores[KEYS / 2];
    u32 weights[KEYS / 4];
    start_scores<64>(scores, queries, stage_of(turn));
    wgmma_wait<0>(scores);
    softmax.weigh(batch, scores, work.key_in_turn(turn));
    round_weights(weights, scores);
    UNROLL for (int i = 0; i < KEYS / 4; i += 4)
      handover.four_weights(i) = {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
    handover.numbers() = {softmax.shrink[0], softmax.shrink[1]};
    handover.send();
    add_own_columns(softmax, weights, turn, OWN_PANELS);
  }
  handover.meet();
  handover.numbers() = {softmax.top[0], softmax.top[1], softmax.sum[0], softmax.sum[1]};
  handover.send();
}

DEVICE void copy_and_add(WideSoftmax& softmax, const Batch& batch, const Work& work) {
  const Handover handover;
  const auto start = [&](int turn, const Tile& tile) {
    if (turn < work.tiles()) copy_stage(stage_of(turn), batch, work, tile);
    commit_copies();
  };
  if (work.tiles()) {
    // A tile's rows are looked up a turn before it is copied, since that takes up to two dependent loads.
    Tile next(batch, work, 0);
    _Pragma("unroll 1") for (int turn = 0; turn < STAGES; turn++) {
      const Tile later(batch, work, turn + 1);
      start(turn, next);
      next = later;
    }
    wait_for_copies<STAGES - 1>();
    for (int turn = 0; turn < work.tiles(); turn++) {
      fence_copies();
      handover.meet();
      if (turn) {  // Both warpgroups have now left the stage of the turn before.
        const Tile later(batch, work, turn + STAGES);
        start(turn + STAGES - 1, next);
        next = later;
      }
      handover.receive();
      u32 weights[KEYS / 4];
      UNROLL for (int i = 0; i < KEYS / 4; i += 4) {
        const uint4 four = handover.four_weights(i);
        weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z, weights[i + 3] = four.w;
      }
      const float4 numbers = handover.numbers();
      softmax.shrink[0] = numbers.x, softmax.shrink[1] = numbers.y;
      add_own_columns(softmax, weights, turn, 0);
      wait_for_copies<STAGES - 2>();
    }
  }
  handover.meet();
  handover.receive();
  const float4 numbers = handover.numbers();
  softmax.top[0] = numbers.x, softmax.top[1] = numbers.y;
  softmax.sum[0] = numbers.z, softmax.sum[1] = numbers.w;
}

// All threads have started to copy the queries.
DEVICE void attend_to_wide_rows(const Batch& batch, const Work& work, u32 queries, half_t* result,
                                PartialRow* partials) {
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // The shuffle shows that it is uniform.
  WideSoftmax softmax(work, threadIdx.x / 32 % 4 * 16);
  if (warpgroup) score_and_add(softmax, batch, work, queries);
  else copy_and_add(softmax, batch, work);
  softmax.store(batch, work, result, partials, warpgroup * OWN_PANELS * 64);
}
