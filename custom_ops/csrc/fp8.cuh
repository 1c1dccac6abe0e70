// FP8 values (e4m3) and their scales. The arithmetic is that of `quantize` in fp8.py, to the bit.
#pragma once
#include "csrc/vector.cuh"

typedef unsigned char fp8_t;

// A row's values are its codes times this.
DEVICE float fp8_scale(float largest) { return fmaxf(largest, 1e-20f) * (1.f / 448.f); }

// `inverse` is 1.f / scale.
DEVICE uint2 to_fp8(const Vector& v, float inverse) {
  unsigned short pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(pairs[i]) : "f"(v.at[2 * i + 1] * inverse), "f"(v.at[2 * i] * inverse));
  return {pairs[0] | u32(pairs[1]) << 16, pairs[2] | u32(pairs[3]) << 16};
}

// Of values that are not negative. Their bits are in the same order, and one instruction reduces integers.
DEVICE float warp_peak(float value) { return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(value))); }
DEVICE float block_max(float value) { return block_reduce<warp_peak>(value); }

// c[16 x 8] += a[16 x 32] b[32 x 8]. Byte for byte, the operands lie as those of half precision's m16n8k16 do.
DEVICE void mma_fp8(float* c, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
