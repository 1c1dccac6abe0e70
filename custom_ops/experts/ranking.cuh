// A warp finds the largest of up to 1,024 values, which its lanes hold in turn.
#pragma once
#include "csrc/mma.cuh"

// Integers in the order of the floats. None is 0, which marks what cannot be chosen: even NaNs choose real places.
DEVICE u32 ordered(float value) {
  const u32 bits = __float_as_uint(value);
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

// Lane k gets the place of the k-th largest key, and lanes from COUNT on get `otherwise`. Of equals, the first wins.
template <int COUNT, int HELD>
DEVICE int take_largest(u32 (&keys)[HELD], int otherwise) {
  int choice = otherwise;
  UNROLL for (int k = 0; k < COUNT; k++) {
    u32 best = 0, first = 32 * HELD;
    UNROLL for (int i = 0; i < HELD; i++) best = max(best, keys[i]);
    best = __reduce_max_sync(ALL_LANES, best);
    UNROLL for (int i = 0; i < HELD; i++) first = min(first, keys[i] == best ? 32 * i + lane() : 32 * HELD);
    first = __reduce_min_sync(ALL_LANES, first);
    UNROLL for (int i = 0; i < HELD; i++)
      if (32 * i + lane() == first) keys[i] = 0;
    if (lane() == k) choice = first;
  }
  return choice;
}
