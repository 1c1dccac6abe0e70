// A whole block takes one row through norm.cuh and an activation, and rounds it to FP8 with a scale of its own.
//   ACTIVATION  its number in activation.cuh
//   GATED       whether a row of x is the gate and then as many values that multiply its activation
#pragma once
#include "activation.cuh"
#include "fp8.cuh"
#include "norm.cuh"

// Every thread gets the scale.
DEVICE float quantize_row(const Norm& norm, i64 row, fp8_t* codes, half_t* total) {
  const NormArguments& args = norm.args;
  uint4 up_bits[VECTORS];
  if (GATED) EACH_VECTOR(v, column)
    up_bits[v] = *reinterpret_cast<const uint4*>(args.x + row * args.x_stride + args.width + column);
  Vector x[VECTORS];
  norm.before_bias(x, row, total);
  float largest = 0.f;
  EACH_VECTOR(v, column) {
    if (BIAS) EACH(i) x[v].at[i] += norm.bias[v].at[i];
    EACH(i) x[v].at[i] = activated(x[v].at[i], ACTIVATION);
    if (GATED) EACH(i) x[v].at[i] *= to_vector(up_bits[v]).at[i];
    EACH(i) largest = fmaxf(largest, fabsf(x[v].at[i]));
  }
  const float scale = fp8_scale(block_max(largest)), inverse = 1.f / scale;
  EACH_VECTOR(v, column) *reinterpret_cast<uint2*>(codes + column) = to_fp8(x[v], inverse);
  return scale;
}
