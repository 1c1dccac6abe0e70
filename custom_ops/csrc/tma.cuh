// Hopper's TMA brings a box of a matrix into shared memory, as one panel of mma.cuh: 128 bytes of each row.
#pragma once
#include "csrc/wgmma.cuh"

// Made by tensor_map.py. A kernel takes it as a `const __grid_constant__` parameter.
struct __align__(64) TensorMap {
  char opaque[128];
};

// How long the L2 cache keeps what is copied: createpolicy's results for evict_normal and evict_first.
constexpr u64 READ_AGAIN = 0x1000000000000000, READ_ONCE = 0x12F0000000000000;

// Arrives, and holds the barrier until so many more bytes have been copied.
DEVICE void expect_bytes(Barrier barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier.address), "r"(bytes) : "memory");
}

// The box starts at `byte` of `row`. What lies outside the matrix arrives as zeros, and counts.
DEVICE void copy_box(u32 to, const TensorMap& from, int row, int byte, Barrier done, u64 policy = READ_AGAIN) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(to), "l"(&from), "r"(byte), "r"(row), "r"(done.address), "l"(policy) : "memory");
}

// The same from an interleaved map: eight rows of the matrix's first half alternate with eight of its second.
DEVICE void copy_interleaved(u32 to, const TensorMap& from, int row, int byte, Barrier done, u64 policy) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, 0, 0, %3}], [%4], %5;"
               ::"r"(to), "l"(&from), "r"(byte), "r"(row / 8), "r"(done.address), "l"(policy) : "memory");
}
