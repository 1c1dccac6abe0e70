// Hopper's warpgroup matrix instructions and shared-memory barriers. Needs sm_90a.
#pragma once
#include "csrc/common.cuh"

#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." HALF_PTX "." HALF_PTX
#define SLOTS_32                                                            \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SLOTS_64                                                                             \
  SLOTS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
           "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FLOATS_4(c, i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define FLOATS_16(c, i) FLOATS_4(c, i), FLOATS_4(c, i + 4), FLOATS_4(c, i + 8), FLOATS_4(c, i + 12)
#define FLOATS_32(c) FLOATS_16(c, 0), FLOATS_16(c, 16)
#define FLOATS_64(c) FLOATS_32(c), FLOATS_16(c, 32), FLOATS_16(c, 48)

// A matrix in shared memory with the 128-byte swizzle, in panels of 64 columns that lie `panel_bytes` apart.
// Adding n moves it on by 16 n bytes.
DEVICE u64 describe(u32 address, u32 panel_bytes) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64(1024 / 16) << 32;
  return SWIZZLE_128 | EIGHT_ROWS | (panel_bytes / 16 << 16 | address % (1 << 18) / 16);
}

// c[64 x N] = a[64 x 16] b[N x 16]^T, plus c if `add`.
template <int N>
DEVICE void wgmma_transposed(float* c, u64 a, u64 b, bool add) {
  static_assert(N == 32 || N == 64 || N == 128);
  if constexpr (N == 32)
    asm volatile("{.reg .pred add; setp.ne.b32 add, %18, 0;" WGMMA(32)
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, add, 1, 1, 0, 0;}"
                 : FLOATS_16(c, 0)
                 : "l"(a), "l"(b), "r"(int(add)));
  else if constexpr (N == 64)
    asm volatile("{.reg .pred add; setp.ne.b32 add, %34, 0;" WGMMA(64) " {" SLOTS_32 "}, %32, %33, add, 1, 1, 0, 0;}"
                 : FLOATS_32(c)
                 : "l"(a), "l"(b), "r"(int(add)));
  else
    asm volatile("{.reg .pred add; setp.ne.b32 add, %66, 0;" WGMMA(128) " {" SLOTS_64 "}, %64, %65, add, 1, 1, 0, 0;}"
                 : FLOATS_64(c)
                 : "l"(a), "l"(b), "r"(int(add)));
}

// c[64 x N] += a[64 x 16] b[16 x N], with a in registers.
template <int N>
DEVICE void wgmma(float* c, const u32* a, u64 b) {
  static_assert(N == 64 || N == 128);
  if constexpr (N == 64)
    asm volatile(WGMMA(64) " {" SLOTS_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : FLOATS_32(c)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  else
    asm volatile(WGMMA(128) " {" SLOTS_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : FLOATS_64(c)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// Lets wgmma see what cp.async has written.
DEVICE void fence_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving arithmetic on `c` across this point.
template <int N>
DEVICE void pin(float (&c)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(c[i])::"memory");
}

// Waits for `c`, which all but the last PENDING committed groups have computed.
template <int PENDING, int N>
DEVICE void wgmma_wait(float (&c)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  pin(c);
}

struct Barrier {
  u32 address;

  DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }

  DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  // Waits for phase number `phase` to complete. Phase -1 is complete from the start.
  DEVICE void wait(u32 phase) const {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
                 :
                 : "r"(address), "r"(phase % 2)
                 : "memory");
  }
};
