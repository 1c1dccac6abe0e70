// The activation functions, numbered as in activation.py. Any other number is the identity.
#pragma once
#include "csrc/common.cuh"

#if ROUGH_SIGMOID
// Within 0.0003, at half of the cost.
DEVICE float sigmoid(float x) {
  asm("tanh.approx.f32 %0, %1;" : "=f"(x) : "f"(0.5f * x));
  return 0.5f * x + 0.5f;
}
#else
DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }
#endif

DEVICE float activated(float x, int kind) {
  if (kind == 1) return x * sigmoid(x);
  if (kind == 2) return x * sigmoid(x * (1.5957691216f + 0.0713548163f * x * x));  // (1 + tanh(u)) / 2 is sigmoid(2u)
  if (kind == 3) return 0.5f * x * (1.f + erff(0.7071067812f * x));
  if (kind == 4) return x < 0.f ? 0.f : x;  // fmaxf would hide a NaN
  if (kind == 5) return fmaxf(x, 0.f) * x;
  return x;
}
