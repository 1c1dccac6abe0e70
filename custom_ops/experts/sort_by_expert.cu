// A counting sort of the pairs by expert. Each expert's pairs are cut into tiles of `tile_rows`. Every block counts
// them all, which spares a barrier between blocks, and places those of its own experts: scattered stores are slow.
// The order within an expert varies from run to run, but no result depends on it. Definitions: EXPERTS.
#include "experts/experts.cuh"

constexpr int THREADS = 1024, AT_ONCE = 8;

template <class Visit>
DEVICE void for_each_pair(const i64* choices, int pairs, Visit visit) {
  for (int base = threadIdx.x; base < pairs; base += AT_ONCE * THREADS) {
    int groups[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) groups[i] = group_of(choices[min(base + i * THREADS, pairs - 1)], EXPERTS);
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (base + i * THREADS < pairs) visit(base + i * THREADS, groups[i]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sort_by_expert(int* order, Tile* tiles, const i64* choices, int pairs, int tile_rows, int most_tiles) {
  __shared__ int counts[EXPERTS + 1], tile_counts[EXPERTS + 1], next[EXPERTS + 1];
  __shared__ bool own[EXPERTS + 1];
  start_next_kernel();
  for (int group = threadIdx.x; group <= EXPERTS; group += THREADS) counts[group] = 0;
  wait_for_inputs();
  if (!blockIdx.x)
    for (int tile = threadIdx.x; tile < most_tiles; tile += THREADS) tiles[tile] = {};
  __syncthreads();
  for_each_pair(choices, pairs, [&](int, int group) { atomicAdd(counts + group, 1); });
  __syncthreads();
  for (int group = threadIdx.x; group <= EXPERTS; group += THREADS)
    tile_counts[group] = ceil_div(counts[group], tile_rows);
  __syncthreads();
  for (int group = threadIdx.x; group <= EXPERTS; group += THREADS) {
    int first = 0, tile = 0;
    for (int earlier = 0; earlier < group; earlier++) first += counts[earlier], tile += tile_counts[earlier];
    next[group] = first, own[group] = group % gridDim.x == blockIdx.x;
    for (int done = 0; !blockIdx.x && done < counts[group]; done += tile_rows)
      tiles[tile++] = {group, first + done, min(tile_rows, counts[group] - done)};
  }
  __syncthreads();
  for_each_pair(choices, pairs, [&](int pair, int group) {
    if (own[group]) order[atomicAdd(next + group, 1)] = pair;
  });
}
