// From a router's logits to its choices and their weights, as route.py describes. A warp takes a token.
// Definitions: WARPS, EXPERTS, TOP_K, SIGMOID, BY_LOGITS, GROUPS, TOP_GROUPS, GROUP_BEST, NORMALIZE, SHARED and
// SHARED_GATE.
#include "csrc/activation.cuh"
#include "experts/ranking.cuh"

constexpr int HELD = ceil_div(EXPERTS, 32), GROUP_SIZE = EXPERTS / GROUPS;

#define EACH_HELD(i, expert) UNROLL for (int i = 0, expert = lane(); i < HELD; i++, expert += 32)

// A bit for each of the TOP_GROUPS groups whose GROUP_BEST best `merits` have the largest sum.
DEVICE u32 best_groups(const float (&merits)[HELD]) {
  __shared__ float all[WARPS][32 * HELD];
  float* const own = all[threadIdx.x / 32];
  EACH_HELD(i, expert) own[expert] = merits[i];
  __syncwarp();
  float best = -INF, second = -INF;
  for (int member = 0; member < GROUP_SIZE; member++) {
    const float merit = own[lane() % GROUPS * GROUP_SIZE + member];
    second = fmaxf(second, fminf(best, merit));
    best = fmaxf(best, merit);
  }
  const u32 key = ordered(GROUP_BEST == 2 ? best + second : best);
  int better = 0;
  for (int group = 0; group < GROUPS; group++) {
    const u32 other = __shfl_sync(ALL_LANES, key, group);
    better += other > key || (other == key && group < lane());
  }
  return __ballot_sync(ALL_LANES, better < TOP_GROUPS);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    route(float* weights, i64* choices, const float* all_logits, int stride, int tokens, const float* bias,
          const float* choice_bias, const float* expert_scales, float closed, float eps, float scale) {
  __shared__ float all_scores[WARPS][32 * HELD];
  const i64 token = blockIdx.x * WARPS + threadIdx.x / 32;
  const float* const logits = all_logits + token * stride;
  start_next_kernel();
  float scores[HELD], merits[HELD];
  EACH_HELD(i, expert) {
    scores[i] = expert >= EXPERTS ? -INF : bias ? bias[expert] : 0.f;
    merits[i] = expert < EXPERTS && choice_bias ? choice_bias[expert] : 0.f;
  }
  wait_for_inputs();
  if (token >= tokens) return;
  EACH_HELD(i, expert) if (expert < EXPERTS) scores[i] += logits[expert];
  const float shared_weight = SHARED_GATE ? sigmoid(logits[EXPERTS]) : 1.f;

  if (BY_LOGITS) EACH_HELD(i, expert) merits[i] += scores[i];

  if (SIGMOID) {
    EACH_HELD(i, expert) scores[i] = sigmoid(scores[i]);
  } else {
    float largest = -INF, total = 0.f;
    EACH_HELD(i, expert) largest = fmaxf(largest, scores[i]);
    largest = warp_max(largest);
    EACH_HELD(i, expert) total += scores[i] = __expf(scores[i] - largest);
    const float inverse = __fdividef(1.f, warp_sum(total));
    EACH_HELD(i, expert) scores[i] *= inverse;
  }
  EACH_HELD(i, expert) {
    all_scores[threadIdx.x / 32][expert] = scores[i];
    if (!BY_LOGITS) merits[i] += scores[i];
  }
  __syncwarp();

  const u32 open = TOP_GROUPS < GROUPS ? best_groups(merits) : ALL_LANES;
  u32 keys[HELD];
  EACH_HELD(i, expert) {
    const bool is_open = open >> expert / GROUP_SIZE & 1;
    keys[i] = expert < EXPERTS && (is_open || closed > -INF) ? ordered(is_open ? merits[i] : closed) : 0;
  }
  const int choice = take_largest<TOP_K>(keys, EXPERTS + lane() - TOP_K);  // The shared experts follow the chosen.

  float weight = lane() < TOP_K ? all_scores[threadIdx.x / 32][choice] : 0.f;
  if (NORMALIZE) weight /= warp_sum(weight) + eps;
  if (expert_scales && lane() < TOP_K) weight *= expert_scales[choice];
  if (lane() < TOP_K + SHARED) {
    weights[token * (TOP_K + SHARED) + lane()] = lane() < TOP_K ? weight * scale : shared_weight;
    choices[token * (TOP_K + SHARED) + lane()] = choice;
  }
}
