// What the generated kernels call. section.py writes them.
#pragma once
#include "csrc/activation.cuh"
#include "csrc/vector.cuh"

template <typename T>
DEVICE T absolute(T x) { return x < 0 ? -x : x; }

template <typename T>
DEVICE T maximum(T a, T b) { return a > b ? a : b; }

template <typename T>
DEVICE T minimum(T a, T b) { return a < b ? a : b; }

// As in torch, and unlike in fmaxf, a NaN wins.
DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// As in torch, and unlike with %, the result has the divisor's sign.
DEVICE i64 floored_remainder(i64 a, i64 b) {
  const i64 rest = a % b;
  return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

DEVICE float sum(float a, float b) { return a + b; }
DEVICE float amax(float a, float b) { return maximum(a, b); }

// Reduces over each aligned run of LANES lanes. The whole warp must call it.
template <float REDUCE(float, float), int LANES>
DEVICE float across_lanes(float value) {
  UNROLL for (int offset = LANES / 2; offset; offset /= 2)
    value = REDUCE(value, __shfl_xor_sync(ALL_LANES, value, offset));
  return value;
}

template <float REDUCE(float, float), int COUNT>
DEVICE float across_partials(const float* partials) {
  float value = partials[0];
  _Pragma("unroll 32") for (int i = 1; i < COUNT; ++i) value = REDUCE(value, partials[i]);
  return value;
}

DEVICE uint4 load_bits(const void* from) { return *static_cast<const uint4*>(from); }

// One of the values in 16 bytes. `lane` is always a literal.
DEVICE float float_in(const uint4& bits, int lane) {
  return __uint_as_float(lane == 0 ? bits.x : lane == 1 ? bits.y : lane == 2 ? bits.z : bits.w);
}

DEVICE float half_in(const uint4& bits, int lane) {
  const float2 pair = unpack(__float_as_uint(float_in(bits, lane / 2)));
  return lane % 2 ? pair.y : pair.x;
}

DEVICE void store_vector(float* to, const Vector& v) {
  reinterpret_cast<float4*>(to)[0] = {v.at[0], v.at[1], v.at[2], v.at[3]};
  reinterpret_cast<float4*>(to)[1] = {v.at[4], v.at[5], v.at[6], v.at[7]};
}

// A row outside its table ends the kernel with an error, as it does in torch.
DEVICE i64 checked_row(i64 row, i64 rows) {
  if (row < 0 || row >= rows) __trap();
  return row;
}
