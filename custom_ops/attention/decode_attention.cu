// Attention for a step of one short span, where latency counts for most: it needs no plan and no second kernel.
// The grid is (KV heads x row tiles, workers), whatever the length. The key tiles are cut into equal shares, one for
// each worker. If several have work, each leaves a partial result, and the last to arrive merges them.
//
// Definitions: a block computes LIVE_ROWS rows with ROW_WARPS warps. It finishes UNSPLIT_TILES sooner than several
// blocks and a merge would, and merges MERGES_PER_TILE parts in the time that one tile takes.
#define READ_ONCE 1
#include "attention/attention_mma.cuh"

constexpr int ROW_TILES = ceil_div(GROUP, LIVE_ROWS);

// Publishes this block's writes. The last of `count` blocks also sees the others', and leaves the counter at zero.
DEVICE bool arrives_last(u32* counter, int count) {
  __syncthreads();
  u32 earlier = 0;
  if (threadIdx.x == 0)
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(count - 1)
                 : "memory");
  return __syncthreads_or(earlier == count - 1);
}

// partials: [gridDim.x, gridDim.y, LIVE_ROWS]. arrivals: [gridDim.x], all zero before and after.
extern "C" __global__ void __launch_bounds__(THREADS)
    decode_attention(half_t* result, PartialRow* partials, u32* arrivals, const Batch batch) {
  start_next_kernel();
  const Span span = batch.spans[0];
  const int worker = blockIdx.y;
  const int first_key = span.count ? batch.first_key(span.length - span.count) : span.length;
  const int tiles = ceil_div(span.length - first_key, KEYS);
  // Shorter shares finish sooner but leave more to merge. The square root minimises the sum.
  const int quickest = tiles <= UNSPLIT_TILES ? tiles : int(ceilf(sqrtf(float(tiles) / MERGES_PER_TILE)));
  const int share = max(quickest, ceil_div(tiles, gridDim.y));
  if (worker * share >= tiles) {
    // One waiting worker keeps the kernels in order. The other idle ones make room for the next kernel at once.
    if (worker == 0) wait_for_inputs();
    return;
  }

  Work work = {span, int(blockIdx.x / ROW_TILES), int(blockIdx.x % ROW_TILES * LIVE_ROWS)};
  work.begin = first_key + worker * share * KEYS;
  work.end = min(span.length, work.begin + share * KEYS);
  const int workers = ceil_div(tiles, share);
  const int rows = min(LIVE_ROWS, work.rows());
  const auto part = [&](int worker, int row) { return partials + (blockIdx.x * gridDim.y + worker) * LIVE_ROWS + row; };
  prefetch(batch, work, share <= UNSPLIT_TILES ? share : 1);  // more slows a long stream down
  wait_for_inputs();

  attend_and_merge<ROW_WARPS, LIVE_ROWS>(batch, work, rows, [&](int row, const Slice& slice) {
    if (workers == 1) slice.store_result(batch, work.head(row), work.in_result(result, row));
    else slice.store_partial(part(worker, row));
  });
  if (workers == 1 || !arrives_last(arrivals + blockIdx.x, workers)) return;
  for (int i = threadIdx.x; i < rows * SLICES; i += THREADS) {
    const int row = i / SLICES;
    Slice slice = {i % SLICES * 8};
    slice.merge<8>(workers, [&](int other) { return part(other, row); });
    slice.store_result(batch, work.head(row), work.in_result(result, row));
  }
}
