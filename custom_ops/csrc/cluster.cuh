// The BLOCKS blocks of a cluster, which share out one row of work. More than one needs sm_90.
#pragma once
#include "csrc/common.cuh"

#if BLOCKS > 1
#define CLUSTER __cluster_dims__(BLOCKS, 1, 1)
DEVICE void sync_row() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// A block must be running before another writes to its shared memory.
DEVICE void announce_start() { asm volatile("barrier.cluster.arrive.relaxed;"); }
DEVICE void wait_for_all_to_start() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

template <typename T>
DEVICE T* in_block(T* shared, int block) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(block));
  return shared;
}
#else
#define CLUSTER
DEVICE void sync_row() { __syncthreads(); }
DEVICE void announce_start() {}
DEVICE void wait_for_all_to_start() {}

template <typename T>
DEVICE T* in_block(T* shared, int) { return shared; }
#endif
