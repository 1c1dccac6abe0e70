// Eight neighbouring values of a row: what one 16-byte access moves in half precision.
#pragma once
#include "csrc/common.cuh"

struct Vector {
  float at[8];
};

DEVICE Vector to_vector(uint4 bits) {
  const float2 a = unpack(bits.x), b = unpack(bits.y), c = unpack(bits.z), d = unpack(bits.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

DEVICE uint4 to_bits(const Vector& v) {
  return {pack(v.at[0], v.at[1]), pack(v.at[2], v.at[3]), pack(v.at[4], v.at[5]), pack(v.at[6], v.at[7])};
}

DEVICE Vector load_vector(const half_t* from) { return to_vector(*reinterpret_cast<const uint4*>(from)); }

DEVICE Vector load_vector(const float* from) {
  const float4 a = reinterpret_cast<const float4*>(from)[0], b = reinterpret_cast<const float4*>(from)[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE void store_vector(half_t* to, const Vector& v) { *reinterpret_cast<uint4*>(to) = to_bits(v); }

// Rounds to half precision where the unfused ops would have stored a result.
DEVICE Vector rounded(const Vector& v) { return to_vector(to_bits(v)); }

#define EACH(i) UNROLL for (int i = 0; i < 8; ++i)
