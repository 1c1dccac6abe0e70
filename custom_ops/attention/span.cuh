// The spans of a step, and which keys their tokens see.
#pragma once
#include "csrc/common.cuh"

constexpr int FINAL = -1;  // in place of a row of partial results: the work covers all keys, and needs no merge

// A row of cached_attention's `decodes` or `prefills`.
struct alignas(16) Span {
  int slot, row, count, length;
};

// How many keys the token at `position` may see, counting back from its own. A `chunk` of 0 is none.
DEVICE int reach(int position, int window, int chunk) {
  return chunk ? min(window, int(u32(position) % chunk) + 1) : window;
}

// Reads what an earlier kernel wrote from L2, so that no older copy in L1 can stand in for it.
template <class T>
DEVICE T load_fresh(const T* source) {
  static_assert(alignof(T) == 16);
  T loaded;
  UNROLL for (int i = 0; i < sizeof(T) / 16; i++)
    reinterpret_cast<int4*>(&loaded)[i] = __ldcg(reinterpret_cast<const int4*>(source) + i);
  return loaded;
}
