// One wgmma for each height of its right operand, in half precision or FP8.
#pragma once
#include "csrc/wgmma.cuh"

#if FP8
#define PRODUCT(N) "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3"
#define AS_THEY_ARE ", 1, 1, 1;"
#else
#define PRODUCT(N) WGMMA(N)
#define AS_THEY_ARE ", 1, 1, 1, 0, 0;"
#endif

// The instruction names each of its sums, and asm cannot count.
#define SLOTS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SLOTS_16 SLOTS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SLOTS_24 SLOTS_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SLOTS_40 SLOTS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SLOTS_48 SLOTS_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SLOTS_56 SLOTS_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SLOTS_80 SLOTS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define SLOTS_96 SLOTS_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SLOTS_112 \
  SLOTS_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define SLOTS_128 \
  SLOTS_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FLOATS_8(c, i) FLOATS_4(c, i), FLOATS_4(c, i + 4)

// c[64 x HEIGHT] += a b^T, over 32 bytes of each row.
template <int HEIGHT>
DEVICE void add_product(float* c, u64 a, u64 b) {
#define CASE(N, SLOTS, A_AND_B, ...) \
  if constexpr (HEIGHT == N)         \
    asm volatile(PRODUCT(N) " {" SLOTS "}, " A_AND_B AS_THEY_ARE : __VA_ARGS__ : "l"(a), "l"(b));
  CASE(16, SLOTS_8, "%8, %9", FLOATS_8(c, 0))
  CASE(32, SLOTS_16, "%16, %17", FLOATS_16(c, 0))
  CASE(48, SLOTS_24, "%24, %25", FLOATS_16(c, 0), FLOATS_8(c, 16))
  CASE(64, SLOTS_32, "%32, %33", FLOATS_32(c))
  CASE(80, SLOTS_40, "%40, %41", FLOATS_32(c), FLOATS_8(c, 32))
  CASE(96, SLOTS_48, "%48, %49", FLOATS_32(c), FLOATS_16(c, 32))
  CASE(112, SLOTS_56, "%56, %57", FLOATS_32(c), FLOATS_16(c, 32), FLOATS_8(c, 48))
  CASE(128, SLOTS_64, "%64, %65", FLOATS_64(c))
  CASE(160, SLOTS_80, "%80, %81", FLOATS_64(c), FLOATS_16(c, 64))
  CASE(192, SLOTS_96, "%96, %97", FLOATS_64(c), FLOATS_32((c + 64)))
  CASE(224, SLOTS_112, "%112, %113", FLOATS_64(c), FLOATS_32((c + 64)), FLOATS_16(c, 96))
  CASE(256, SLOTS_128, "%128, %129", FLOATS_64(c), FLOATS_64((c + 64)))
#undef CASE
}

// Keeps the compiler from moving the making of an operand past this point, and so between two wgmmas.
DEVICE void pin(u32 (&a)[4]) { asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory"); }

// The same product in half precision, with `a` in registers.
template <int HEIGHT>
DEVICE void add_product(float* c, const u32 (&a)[4], u64 b) {
#define CASE(N, SLOTS, A_AND_B, ...)                                    \
  if constexpr (HEIGHT == N)                                            \
    asm volatile(WGMMA(N) " {" SLOTS "}, " A_AND_B ", 1, 1, 1, 0;"      \
                 : __VA_ARGS__                                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  CASE(16, SLOTS_8, "{%8, %9, %10, %11}, %12", FLOATS_8(c, 0))
  CASE(32, SLOTS_16, "{%16, %17, %18, %19}, %20", FLOATS_16(c, 0))
  CASE(48, SLOTS_24, "{%24, %25, %26, %27}, %28", FLOATS_16(c, 0), FLOATS_8(c, 16))
  CASE(64, SLOTS_32, "{%32, %33, %34, %35}, %36", FLOATS_32(c))
  CASE(96, SLOTS_48, "{%48, %49, %50, %51}, %52", FLOATS_32(c), FLOATS_16(c, 32))
  CASE(128, SLOTS_64, "{%64, %65, %66, %67}, %68", FLOATS_64(c))
  CASE(192, SLOTS_96, "{%96, %97, %98, %99}, %100", FLOATS_64(c), FLOATS_32((c + 64)))
  CASE(256, SLOTS_128, "{%128, %129, %130, %131}, %132", FLOATS_64(c), FLOATS_64((c + 64)))
#undef CASE
}
