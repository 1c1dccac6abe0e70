// From the sums of a tile of tiled_linear.cu to its results. They are finished in registers, and transposed through
// shared memory, so that whole rows are stored.
#pragma once
#define ROUGH_SIGMOID FP8  // its result is rounded to FP8 next
#include "csrc/activation.cuh"
#include "linear/tiled_linear.cuh"

// A group is 16 tokens, or eight sums of a thread. The blocks of a cluster finish them in turns.
constexpr int GROUPS = TOKENS / 16, TURNS = ceil_div(GROUPS, SPLIT);
typedef float OwnSums[8 * TURNS];

DEVICE int own_group(int turn) { return turn * SPLIT + (SPLIT > 1 ? blockIdx.x : 0); }
DEVICE void meet_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// These only wait. The usual barrier would also publish this thread's writes to the whole GPU, which takes 0.5 us.
DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE void publish_to_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  arrive_in_cluster();
}

// The whole cluster's sums for this block's groups. They pass through the ring's place, as they lie in registers.
DEVICE void add_up(OwnSums& own, const Sums& sums) {
  float4* const shared = reinterpret_cast<float4*>(shared_memory) + threadIdx.x;
  UNROLL for (int i = 0; i < TOKENS / 2; i += 4) {
    const bool kept = SPLIT == 1 || i / 8 % SPLIT == blockIdx.x;
    if (kept) UNROLL for (int j = i; j < i + 4; ++j) own[j / 8 / SPLIT * 8 + j % 8] = sums[j];
    else shared[i / 4 * THREADS] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }
  if (SPLIT == 1) return;
  publish_to_cluster();
  wait_for_cluster();
  float4 parts[SPLIT][2 * TURNS];  // added later, so that all loads are in flight together
  UNROLL for (int other = 1; other < SPLIT; ++other) {
    u32 theirs = __cvta_generic_to_shared(shared);
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(theirs) : "r"((blockIdx.x + other) % SPLIT));
    UNROLL for (int i = 0; i < 2 * TURNS; ++i) {
      const int group = min(own_group(i / 2), GROUPS - 1);  // what is added for a later one is never stored
      float4& part = parts[other][i];
      asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
                   : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w)
                   : "r"(theirs + (2 * group + i % 2) * THREADS * 16)
                   : "memory");
    }
  }
  UNROLL for (int other = 1; other < SPLIT; ++other)
    UNROLL for (int i = 0; i < 2 * TURNS; ++i) {
      const float4 part = parts[other][i];
      own[4 * i] += part.x, own[4 * i + 1] += part.y, own[4 * i + 2] += part.z, own[4 * i + 3] += part.w;
    }
}

__shared__ float2 token_scales[TOKENS / 2];

struct Results {
  const Linear& linear;
  const Tile tile;
  const int warp, tokens;
  float scales[2];  // of the thread's two channels
  half_t biases[2];

  // Reads only weights, so it may run before wait_for_inputs().
  DEVICE Results(const Linear& linear, Tile tile, int warp)
      : linear(linear), tile(tile), warp(warp), tokens(min(TOKENS, linear.rows - tile.token)) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int channel = linear.channel(tile, warp, half);
      scales[half] = ROW_SCALES ? linear.weight_scales[channel] : 1.f;
      biases[half] = linear.bias ? linear.bias[channel] : 0;
    }
  }

  DEVICE void fetch_token_scales() const {
    for (int i = threadIdx.x; FP8 && i < tokens; i += THREADS)
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                   ::"r"(u32(__cvta_generic_to_shared(token_scales)) + 4 * i), "l"(linear.x_scales + tile.token + i)
                   : "memory");
  }

  DEVICE void store(const Sums& sums, half_t* out) const {
    if (FP8) wait_for_all_copies();
    meet_consumers();  // no warp still reads the ring, or the last tile's results
    OwnSums own = {};
    add_up(own, sums);
    UNROLL for (int turn = 0; turn < TURNS; ++turn)
      if ((turn + 1) * SPLIT <= GROUPS || own_group(turn) < GROUPS) stage(own + 8 * turn, turn);
    if (SPLIT > 1) arrive_in_cluster();
    meet_consumers();
    copy_to(out);
    if (SPLIT > 1) wait_for_cluster();  // the others may still be reading this block's sums
  }

  // The staged results are a swizzled tile, with 16 rows for each turn.
  DEVICE static u32 place(int row, int chunk) { return swizzled<16 * TURNS>(row, chunk); }

  DEVICE void stage(const float* sums, int turn) const {
    u32 pairs[2][2];  // by channel, and by half of the group
    UNROLL for (int half = 0; half < 2; ++half) {
      const float2 by_token = FP8 ? token_scales[8 * own_group(turn) + 4 * half + lane() % 4] : float2{};
      float values[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        float sum = sums[4 * half + i];
        if (FP8) sum *= i % 2 ? by_token.y : by_token.x;
        if (ROW_SCALES) sum *= scales[i / 2];
        values[i] = sum + to_float(biases[i / 2]);
        if (!GATED || i < 2) values[i] = activated(values[i], ACTIVATION);
      }
      pairs[0][half] = GATED ? pack(values[0] * values[2], values[1] * values[3]) : pack(values[0], values[1]);
      pairs[1][half] = pack(values[2], values[3]);
    }
    const int chunk = GATED ? warp : 2 * warp + lane() / 16;
    const u32 to = shared_base() + linear.staging + place(lane() % 16, chunk) + 16 * turn * PANEL;
    if (GATED)
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                   ::"r"(to), "r"(pairs[0][0]), "r"(pairs[0][1]));
    else
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(to), "r"(pairs[0][0]), "r"(pairs[0][1]), "r"(pairs[1][0]), "r"(pairs[1][1]));
  }

  DEVICE void copy_to(half_t* out) const {
    constexpr int CHUNKS = OUTPUTS / 8, AT_ONCE = THREADS / CHUNKS;
    const int chunk = threadIdx.x % CHUNKS, output = tile.output + 8 * chunk;
    UNROLL for (int first = 0; first < 16 * TURNS; first += AT_ONCE) {
      const int row = first + threadIdx.x / CHUNKS, token = 16 * own_group(row / 16) + row % 16;
      if (token < tokens && output < linear.outputs)
        *reinterpret_cast<uint4*>(out + i64(tile.token + token) * linear.outputs + output) =
            *reinterpret_cast<const uint4*>(shared_memory + linear.staging + place(row, chunk));
    }
  }
};
