// What the kernels that group pairs by expert share.
#pragma once
#include "csrc/mma.cuh"

struct alignas(16) Tile {  // `count` pairs of one expert, from `first` on in the sorted order
  int expert, first, count;
};

// Choices that name no expert, as a padding row's may, form one more group.
DEVICE int group_of(i64 choice, int experts) { return min(u64(choice), u64(experts)); }

// At most 32 pairs need no sorting. Each pair has a block, and an expert's every MOST-th starts a tile.
template <int MOST>
DEVICE Tile tile_among_few(const i64* choices, int pairs, int experts, int* tile_pairs) {
  const int own = lane() < pairs ? group_of(choices[lane()], experts) : -1;
  const int expert = __shfl_sync(ALL_LANES, own, blockIdx.y);
  const u32 same = __ballot_sync(ALL_LANES, own == expert);
  const auto rank = [&](int pair) { return __popc(same & (1u << pair) - 1); };
  const int first = rank(blockIdx.y), row = rank(lane()) - first;
  if (threadIdx.x < 32 && own == expert && row >= 0 && row < MOST) tile_pairs[row] = lane();
  return {expert, first, first % MOST ? 0 : min(MOST, __popc(same) - first)};
}

// The tile of the grid's row blockIdx.y. Its pairs' numbers are written to `tile_pairs`, in shared memory.
// `order` and `tiles` come from sort_by_expert, or are null for few pairs.
template <int MOST>
DEVICE Tile block_tile(const i64* choices, const int* order, const Tile* tiles, int pairs, int experts,
                       int* tile_pairs) {
  const Tile tile = tiles ? tiles[blockIdx.y] : tile_among_few<MOST>(choices, pairs, experts, tile_pairs);
  if (tiles && threadIdx.x < tile.count) tile_pairs[threadIdx.x] = order[tile.first + threadIdx.x];
  __syncthreads();
  return tile;
}

// Each tile has so many `parts` across its columns. Calls visit(tile, part) for this block's share of them all.
// Neighbouring blocks meet the same rows and weights in L2.
template <class Visit>
DEVICE void for_each_part(const Tile* tiles, int most_tiles, int parts, Visit visit) {
  const auto tile_at = [&](int work) { return work / parts < most_tiles ? tiles[work / parts] : Tile{}; };
  int work = blockIdx.x;
  for (Tile tile = tile_at(work); tile.count; work += gridDim.x) {
    const Tile next = tile_at(work + gridDim.x);
    visit(tile, work % parts);
    tile = next;
  }
}
