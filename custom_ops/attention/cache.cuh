// What a KV cache is made of: half precision, or with FP8_CACHE e4m3 without a scale, which needs sm_89.
#pragma once
#include "csrc/common.cuh"

#if FP8_CACHE
typedef unsigned char cache_t;
typedef uint2 cached_vector_t;  // eight values

// Four values as two pairs of float16, which holds them exactly.
DEVICE uint2 to_float16(u32 bytes) {
  uint2 pairs;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(bytes));
  return pairs;
}

// So does bfloat16.
DEVICE u32 from_float16(u32 pair) {
  if (!BF16) return pair;
  float low, high;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(low), "=f"(high)
      : "r"(pair));
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

DEVICE u32 narrow_pair(u32 pair) {
  const float2 values = unpack(pair);
  half_t bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(values.y), "f"(values.x));
  return bits;
}

DEVICE uint4 from_cache(uint2 v) {
  const uint2 low = to_float16(v.x), high = to_float16(v.y);
  return {from_float16(low.x), from_float16(low.y), from_float16(high.x), from_float16(high.y)};
}

DEVICE uint2 to_cache(uint4 v) {
  return {narrow_pair(v.x) | narrow_pair(v.y) << 16, narrow_pair(v.z) | narrow_pair(v.w) << 16};
}
#else
typedef half_t cache_t;
typedef uint4 cached_vector_t;

DEVICE uint4 from_cache(uint4 v) { return v; }
DEVICE uint4 to_cache(uint4 v) { return v; }
#endif

DEVICE void store_cached(cache_t* to, uint4 bits) { *reinterpret_cast<cached_vector_t*>(to) = to_cache(bits); }
