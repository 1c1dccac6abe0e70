// Buffers in shared memory that a producer fills and consumers drain in order. Both sides count their own uses.
#pragma once
#include "csrc/mma.cuh"
#include "csrc/wgmma.cuh"

template <int DEPTH, int BYTES>
struct Ring {
  u32 buffers, barriers;  // the barriers take 16 bytes for each buffer

  DEVICE u32 buffer(u32 use) const { return buffers + use % DEPTH * BYTES; }
  DEVICE Barrier filled(u32 use) const { return {barriers + use % DEPTH * 16}; }
  DEVICE Barrier drained(u32 use) const { return {barriers + use % DEPTH * 16 + 8}; }

  DEVICE void init(int producer_arrivals, int consumer_warps) const {
    for (int i = 0; i < DEPTH; i++) filled(i).init(producer_arrivals), drained(i).init(consumer_warps);
  }

  template <class Copy>
  DEVICE void fill(u32 use, Copy copy) const {
    drained(use).wait(use / DEPTH - 1);
    copy(buffer(use));
    filled(use).arrive_after_copies();
  }

  template <class Store>
  DEVICE void fill_at_once(u32 use, Store store) const {
    drained(use).wait(use / DEPTH - 1);
    store(buffer(use));
    filled(use).arrive();
  }

  DEVICE u32 acquire(u32 use) const {
    filled(use).wait(use / DEPTH);
    return buffer(use);
  }

  DEVICE void release(u32 use) const {
    if (lane() == 0) drained(use).arrive();
  }
};
