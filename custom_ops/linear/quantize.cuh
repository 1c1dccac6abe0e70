// A whole block takes one row through norm.cuh and an activation, and rounds it to FP8 with a scale of its own.
//   NORMS       whether there is a norm or a residual
//   ACTIVATION  its number in activation.cuh
//   GATED       whether a row of x is the gate and then as many values that multiply its activation
#pragma once
#include "csrc/activation.cuh"
#include "csrc/fp8.cuh"
#include "linear/norm.cuh"

// Every thread gets the scale.
DEVICE float quantize_row(const Norm& norm, i64 row, fp8_t* codes, half_t* total) {
  const NormArguments& args = norm.args;
  Vector x[VECTORS];
  uint4 bits[VECTORS][2] = {};  // unpacked later, so that all loads are in flight together
  if (NORMS) norm.before_bias(x, row, total);
  else EACH_VECTOR(v, column)
    for (int half = 0; half <= GATED; ++half)
      bits[v][half] = *reinterpret_cast<const uint4*>(args.x + row * args.x_stride + half * args.width + column);
  float largest = 0.f;
  EACH_VECTOR(v, column) {
    if (!NORMS) x[v] = to_vector(bits[v][0]);
    if (BIAS) EACH(i) x[v].at[i] += norm.bias[v].at[i];
    EACH(i) x[v].at[i] = activated(x[v].at[i], ACTIVATION);
    if (GATED) EACH(i) x[v].at[i] *= to_vector(bits[v][1]).at[i];
    EACH(i) largest = fmaxf(largest, fabsf(x[v].at[i]));
  }
  const float scale = fp8_scale(block_max(largest)), inverse = 1.f / scale;
  EACH_VECTOR(v, column) *reinterpret_cast<uint2*>(codes + column) = to_fp8(x[v], inverse);
  return scale;
}
