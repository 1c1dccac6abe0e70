// The arguments of a product of rows and their experts' weights, and what becomes of its sums.
// Definitions: BF16, FP8, BIAS and ACTIVATION. With an activation, an expert's weight is its gate's rows and then as
// many of its up projection. Two FP8 codes move, and are counted, as one half_t.
#pragma once
#include "csrc/activation.cuh"
#include "experts/experts.cuh"

constexpr bool GATED = ACTIVATION >= 0;

struct Product {  // expert_kernels.py has its twin
  half_t* result;
  const half_t *x, *weight, *bias;
  const float *x_scales, *weight_scales;
  int repeats;  // pairs that share a row of x
  int x_stride, experts, outputs, inputs;

  DEVICE const half_t* row(int pair) const { return x + i64(pair / repeats) * x_stride; }

  DEVICE float row_scale(int pair) const { return FP8 ? x_scales[pair / repeats] : 1.f; }

  // Among the rows of all experts' weights. Columns past the last repeat it, and are never stored.
  DEVICE int channel(int expert, int column, bool up = false) const {
    return (expert * (1 + GATED) + up) * outputs + min(column, outputs - 1);
  }

  // The results of one mma's four `sums`, packed by row. `ups` are the up projection's sums for the same columns.
  DEVICE uint2 finish(const float* sums, const float* ups, int expert, int column, float2 row_scales) const {
    const auto linear = [&](const float* c, bool up) -> float4 {
      const int at = channel(min(expert, experts - 1), column, up) & ~1;
      const float2 by = FP8 ? *reinterpret_cast<const float2*>(weight_scales + at) : float2{1.f, 1.f};
      float4 v = {c[0] * by.x * row_scales.x, c[1] * by.y * row_scales.x, c[2] * by.x * row_scales.y,
                  c[3] * by.y * row_scales.y};
      if (BIAS && expert < experts) {
        const float2 added = unpack(*reinterpret_cast<const u32*>(bias + at));
        v = {v.x + added.x, v.y + added.y, v.z + added.x, v.w + added.y};
      }
      return v;
    };
    const float4 v = linear(sums, false), up = GATED ? linear(ups, true) : float4{1.f, 1.f, 1.f, 1.f};
    const auto gate = [](float value) { return activated(value, ACTIVATION); };
    return {pack(gate(v.x) * up.x, gate(v.y) * up.y), pack(gate(v.z) * up.z, gate(v.w) * up.w)};
  }
};
