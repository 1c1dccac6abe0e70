// The arguments of a product of rows and their experts' weights, and what becomes of its sums.
// Definitions:
//   BF16, BIAS
//   FP8            whether rows and weights are codes. Two of them move, and are counted, as one half_t
//   SCALED_BLOCKS  whether FP8 weights have a scale for every 8 channels by 128 inputs, not for each channel
//   ACTIVATION     its number in activation.cuh
//   GATED          whether an expert's weight is its gate's rows and then as many of its up projection
//   SHAPED         whether the gate is clamped, as inner.py describes
//   WEIGHED        whether each pair's row is multiplied by its weight
#pragma once
#include "csrc/activation.cuh"
#include "experts/experts.cuh"

constexpr bool SCALED_CHANNELS = FP8 && !SCALED_BLOCKS;

struct Product {  // product.py has its twin
  half_t* result;
  const half_t *x, *weight, *bias;
  const float *x_scales, *weight_scales, *pair_weights;
  int repeats;  // pairs that share a row of x
  int x_stride, experts, outputs, inputs;
  float slope, gate_limit, activated_limit, up_limit, up_offset;

  DEVICE const half_t* row(int pair) const { return x + i64(pair / repeats) * x_stride; }

  DEVICE float row_scale(int pair) const {
    return (FP8 ? x_scales[pair / repeats] : 1.f) * (WEIGHED ? pair_weights[pair] : 1.f);
  }

  // Among the rows of all experts' weights. Columns past the last repeat it, and are never stored.
  DEVICE int channel(int expert, int column, bool up = false) const {
    return (expert * (1 + GATED) + up) * outputs + min(column, outputs - 1);
  }

  DEVICE int blocks_along() const { return ceil_div(inputs, 64); }

  // The scales of the blocks that a channel runs through.
  DEVICE const float* block_scales(int channel) const { return weight_scales + i64(channel / 8) * blocks_along(); }

  DEVICE float activate(float gate, float up) const {
    if (!SHAPED) return activated(gate, ACTIVATION) * (GATED ? up : 1.f);
    gate = fminf(gate, gate_limit);
    const float value = ACTIVATION == 1 ? gate * sigmoid(slope * gate) : activated(gate, ACTIVATION);
    return fminf(value, activated_limit) * (fminf(fmaxf(up, -up_limit), up_limit) + up_offset);
  }

  // The results of one mma's four `sums`, packed by row. `ups` are the up projection's sums for the same columns.
  DEVICE uint2 finish(const float* sums, const float* ups, int expert, int column, float2 row_scales) const {
    const auto linear = [&](const float* c, bool up) -> float4 {
      const int at = channel(min(expert, experts - 1), column, up) & ~1;
      const float2 by = SCALED_CHANNELS ? *reinterpret_cast<const float2*>(weight_scales + at) : float2{1.f, 1.f};
      float4 v = {c[0] * by.x * row_scales.x, c[1] * by.y * row_scales.x, c[2] * by.x * row_scales.y,
                  c[3] * by.y * row_scales.y};
      if (BIAS && expert < experts) {
        const float2 added = unpack(*reinterpret_cast<const u32*>(bias + at));
        v = {v.x + added.x, v.y + added.y, v.z + added.x, v.w + added.y};
      }
      return v;
    };
    const float4 v = linear(sums, false);
    const float4 up = GATED ? linear(ups, true) : float4{};
    return {pack(activate(v.x, up.x), activate(v.y, up.y)), pack(activate(v.z, up.z), activate(v.w, up.w))};
  }
};
