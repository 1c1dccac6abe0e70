// One mma for operands in half precision or, with the definition FP8, in twice as many FP8 codes.
#pragma once
#include "csrc/fp8.cuh"
#include "csrc/mma.cuh"

DEVICE void mma_operands(float* c, const u32* a, const u32* b) {
#if FP8
  mma_fp8(c, a, b);
#else
  mma(c, a, b);
#endif
}
