// The tiles of tiled_linear.cu.
//
// The weights are wgmma's left operand, 64 channels for each of CONSUMERS warpgroups, so that the other can be as few
// as TOKENS rows of x, a multiple of 16.
//   GATED       eight channels of the gate alternate with the same eight of the up projection, so a thread has both
//   SPLIT       where a layer has too few tiles to occupy the GPU, so many blocks of a cluster take a part of the
//               columns each. Then there is a cluster for every tile
//   LAG         1 if a warpgroup starts on a panel before it has finished the last
//   ACTIVATION  its number in activation.cuh
//   ROW_SCALES  whether each channel's sums are multiplied by a scale
#pragma once
#include "csrc/mma.cuh"

constexpr int THREADS = 128 * CONSUMERS, CHANNELS = 64 * CONSUMERS, OUTPUTS = CHANNELS >> GATED, PANEL = 128;
constexpr int BAND = 8;  // tiles of tokens that stay in L2 while all weights pass

// Sum i of a thread is for token i / 4 * 8 + lane % 4 * 2 + i % 2, and its warp's channel i / 2 % 2 * 8 + lane / 4.
typedef float Sums[TOKENS / 2];

struct Tile {
  int token, output;  // the first of each
};

struct Linear {  // tiled_linear.py has its twin
  const half_t* bias;
  const float *x_scales, *weight_scales;
  int rows, outputs, panels, token_tiles, output_tiles;
  int stages;         // of the ring
  int staging;        // where in shared memory a tile's results are gathered
  int keeps_weights;  // in L2

  DEVICE int tiles() const { return token_tiles * output_tiles; }

  // The weight's row behind one half of a thread's sums. Past the last output, it repeats that.
  DEVICE int channel(Tile tile, int warp, int half) const {
    const int output = tile.output + (GATED ? 8 * warp : 16 * warp + 8 * half) + lane() / 4;
    return min(output, outputs - 1) + GATED * half * outputs;
  }

  DEVICE Tile tile(u32 index) const {
    if (token_tiles == 1) return {0, int(index) * OUTPUTS};  // spares the first copies two divisions
    const u32 first = index / (BAND * output_tiles) * BAND, count = min(BAND, token_tiles - first);
    index -= first * output_tiles;
    return {int(first + index % count) * TOKENS, int(index / count) * OUTPUTS};
  }
};
