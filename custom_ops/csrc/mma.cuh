// Matrix products on mma.sync, for sm_80 and newer, and the layout of their operands in shared memory.
#pragma once
#include "csrc/common.cuh"

extern __shared__ __align__(1024) char shared_memory[];

DEVICE u32 shared_base() { return u32(__cvta_generic_to_shared(shared_memory)); }

DEVICE int lane() { return threadIdx.x % 32; }

// A tile in shared memory is panels of HEIGHT x 128 bytes, each row's 16-byte chunks permuted. This is wgmma's
// 128-byte swizzle, and spares ldmatrix its bank conflicts too.
template <int HEIGHT>
DEVICE u32 swizzled(u32 row, u32 chunk) {
  return chunk / 8 * (HEIGHT * 128) + row * 128 + (chunk % 8 ^ row % 8) * 16;
}

// Starts copying 16 bytes to shared memory: zeros unless they are `real`.
DEVICE void copy_chunk(u32 target, const half_t* source, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(real ? 16 : 0)
               : "memory");
}

// Four 8 x 8 matrices, each lane giving the address of one 16-byte row.
template <bool TRANSPOSE>
DEVICE void load_matrices(u32 (&m)[4], u32 address) {
#define LOAD_MATRICES(HOW)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                          \
               : "r"(address)                                                            \
               : "memory")
  if (TRANSPOSE) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
}

// c[16 x 8] += a[16 x 16] b[16 x 8]
DEVICE void mma(float* c, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF_PTX "." HALF_PTX
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// c[16 x 16] += a[16 x 16] b[16 x 16], with b's four quarters at the lanes' addresses.
template <bool TRANSPOSE>
DEVICE void multiply(float* c, const u32* a, u32 address) {
  u32 b[4];
  load_matrices<TRANSPOSE>(b, address);
  mma(c, a, b);
  mma(c + 4, a, b + 2);
}
