// What the kernels that group pairs by expert share.
#pragma once
#include "csrc/mma.cuh"

struct alignas(16) Tile {  // `count` pairs of one expert, from `first` on in the sorted order
  int expert, first, count;
};

// Choices that name no expert, as a padding row's may, form one more group.
DEVICE int group_of(i64 choice, int experts) { return min(u64(choice), u64(experts)); }
