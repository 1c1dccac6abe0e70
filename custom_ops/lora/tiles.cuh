// The tokens that one block works on. They share a slot, so an adapter is read once for all of them.
//   BY_ROW  0: the host has sorted the tokens into tiles (tiles.py)
//           1: each row is a tile of its own, and an earlier kernel has written its slot
#pragma once
#include "csrc/mma.cuh"

constexpr int TILE = 16, GROUP = 16;  // An mma takes this many tokens, and this many ranks.

// How one slot changes one of the layers that a matmul has merged.
struct __align__(8) Usage {
  int groups;    // of ranks
  int rescales;  // whether its scales and offsets count
};

struct Tile {
  const int* entries;
  int rows, slot;  // The base model has the slot -1.

  // With BY_ROW this waits for the kernels before. Else it reads only the batch's metadata.
  DEVICE Tile(const int* tiles, int rows) : entries(tiles + blockIdx.x * (BY_ROW ? 1 : 1 + TILE)), rows(rows) {
    if (BY_ROW) wait_for_inputs();
    slot = entries[0];
  }

  // The row of the batch at a place of the tile, or -1.
  DEVICE int row(int place) const {
    if (BY_ROW) return place == 0 ? blockIdx.x : -1;
    const int found = entries[1 + place];
    return found < rows ? found : -1;
  }
};
