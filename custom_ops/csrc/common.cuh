// What all kernels share. No CUDA header is included: users have none, and NVRTC is faster without.
// BF16 is 1 for bfloat16 and 0 for float16.
#pragma once

typedef unsigned short half_t;  // the bits of one half-precision value
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INF __int_as_float(0x7f800000)
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2E = 1.4426950408889634f;

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

#if BF16
#define HALF_PTX "bf16"
DEVICE float to_float(half_t bits) { return __uint_as_float(u32(bits) << 16); }
DEVICE float2 unpack(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)}; }
#else
#define HALF_PTX "f16"
DEVICE float to_float(half_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE float2 unpack(u32 pair) { return {to_float(half_t(pair)), to_float(half_t(pair >> 16))}; }
#endif

DEVICE float to_float(float value) { return value; }

DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." HALF_PTX "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE half_t to_half(float value) { return half_t(pack(value, 0.f)); }

DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float warp_sum(float value) {
  for (int offset = 16; offset; offset /= 2) value += __shfl_xor_sync(ALL_LANES, value, offset);
  return value;
}

DEVICE float warp_max(float value) {
  for (int offset = 16; offset; offset /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, offset));
  return value;
}

// Every thread of the block must call it, and gets the result. Zero must be neutral.
template <float IN_WARP(float)>
DEVICE float block_reduce(float value) {
  __shared__ float by_warp[32];
  const int lane = threadIdx.x % 32;
  value = IN_WARP(value);
  __syncthreads();  // the previous call has read its values
  if (lane == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return IN_WARP(lane < blockDim.x / 32 ? by_warp[lane] : 0.f);
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last PENDING committed groups.
template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Programmatic dependent launch. Until wait_for_inputs() returns, any number of earlier kernels may still be
// running: a kernel may read only weights and the batch's metadata, and may write nothing. Some block must call
// it even if there is no work, or the kernel could finish before its predecessor and break the chain.
//
// Metadata that a kernel writes may be read before the wait only if that kernel never calls start_next_kernel() and
// ends in __threadfence(). No later kernel can then start before its writes are in L2, from where they must be read.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel's blocks start, as far as their own wait_for_inputs().
DEVICE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
