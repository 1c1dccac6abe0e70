// Attention for spans of one token. The grid is (KV heads x row tiles of the group, workers), whatever the lengths.
//
// All spans' key tiles are laid end to end and cut into equal shares, one for each worker. A worker that holds only a
// part of a span leaves a partial result, and the last of them to arrive merges the parts.
//
// Definitions: a block computes LIVE_ROWS of the group's heads. It finishes UNSPLIT_TILES sooner than several blocks
// and a merge would, and merges MERGES_PER_TILE parts in the time that one tile takes.
#define READ_ONCE 1
#include "attention/attention_mma.cuh"

constexpr int ROW_TILES = ceil_div(GROUP, LIVE_ROWS);
constexpr int SLICES = HEAD_DIM / 8;

template <int COLUMNS>
struct alignas(16) Partial {  // of one row, over some of its keys
  float out[COLUMNS], top, sum;
};

// Eight columns of `count` partial results that lie LIVE_ROWS apart. AT_ONCE of them are loaded together.
template <int AT_ONCE>
DEVICE Partial<8> merge(const Partial<DIM>* parts, int count, int column) {
  Partial<8> merged = {{}, LOWEST, 0.f};
  for (int base = 0; base < count; base += AT_ONCE) {
    float4 low[AT_ONCE], high[AT_ONCE];
    float2 stats[AT_ONCE];
    float top = merged.top;
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const Partial<DIM>& part = parts[min(base + i, count - 1) * LIVE_ROWS];
      low[i] = *reinterpret_cast<const float4*>(part.out + column);
      high[i] = *reinterpret_cast<const float4*>(part.out + column + 4);
      stats[i] = *reinterpret_cast<const float2*>(&part.top);
      top = fmaxf(top, stats[i].x);
    }
    const float shrink = fast_exp2(merged.top - top);
    merged.top = top;
    merged.sum *= shrink;
    UNROLL for (int c = 0; c < 8; c++) merged.out[c] *= shrink;
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const float weight = base + i < count ? fast_exp2(stats[i].x - top) : 0.f;
      const float out[8] = {low[i].x, low[i].y, low[i].z, low[i].w, high[i].x, high[i].y, high[i].z, high[i].w};
      merged.sum += weight * stats[i].y;
      UNROLL for (int c = 0; c < 8; c++) merged.out[c] += weight * out[c];
    }
  }
  return merged;
}

DEVICE void store_partial(Partial<DIM>& target, int column, const Partial<8>& slice) {
  const float* out = slice.out;
  *reinterpret_cast<float4*>(target.out + column) = {out[0], out[1], out[2], out[3]};
  *reinterpret_cast<float4*>(target.out + column + 4) = {out[4], out[5], out[6], out[7]};
  if (column == 0) *reinterpret_cast<float2*>(&target.top) = {slice.top, slice.sum};
}

DEVICE void store_result(const Batch& batch, const Work& work, half_t* result, int row, int column,
                         const Partial<8>& slice) {
  const float factor = normalizer(batch, work.head(row), slice.top, slice.sum);
  const auto pair = [&](int c) { return pack(slice.out[c] * factor, slice.out[c + 1] * factor); };
  *reinterpret_cast<uint4*>(result + work.result_offset(row) + column) = {pair(0), pair(2), pair(4), pair(6)};
}

DEVICE void share_with_block(const Softmax<WARP_DIM>& softmax, Partial<DIM>* by_warp) {
  UNROLL for (int r = 0; r < 2; r++) {
    const float sum = softmax.row_sum(r);
    if (softmax.row(r) >= LIVE_ROWS) continue;
    Partial<DIM>& target = by_warp[key_warp() * LIVE_ROWS + softmax.row(r)];
    float* out = target.out + column_warp() * WARP_DIM;
    UNROLL for (int i = 2 * r; i < WARP_DIM / 2; i += 4)
      *reinterpret_cast<float2*>(out + i / 4 * 8 + lane() % 4 * 2) = {softmax.out[i], softmax.out[i + 1]};
    if (lane() % 4 == 0 && column_warp() == 0) target.top = softmax.top[r], target.sum = sum;
  }
  __syncthreads();
}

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

// Earlier kernels may still be writing the cache, but L2 is coherent, so it can be filled from there already.
DEVICE void prefetch(const Batch& batch, const Work& work, int tiles) {
  const int end = min(work.end, work.begin + tiles * KEYS);
  for (int key = work.begin + threadIdx.x; key < end; key += THREADS) {
    const u32 row = work.cache_row(batch, key);
    UNROLL for (int column = 0; column < KEY_DIM; column += 128 / sizeof(cache_t)) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(work.in_cache(batch.keys, row) + column));
      if (!LATENT) asm volatile("prefetch.global.L2 [%0];" ::"l"(work.in_cache(batch.values, row) + column));
    }
  }
}

// partials: [gridDim.x, workers + spans, LIVE_ROWS]. arrivals: [workers, gridDim.x], all zero before and after.
extern "C" __global__ void __launch_bounds__(THREADS)
    decode_attention(half_t* result, Partial<DIM>* partials, u32* arrivals, const Batch batch) {
  start_next_kernel();
  const auto tiles_of = [&](Span span) { return span.count ? ceil_div(min(span.length, batch.window), KEYS) : 0; };
  int total = 0, longest = 0;
  for (int i = lane(); i < batch.span_count; i += 32) {
    const int tiles = tiles_of(batch.spans[i]);
    total += tiles, longest = max(longest, tiles);
  }
  total = __reduce_add_sync(ALL_LANES, total), longest = __reduce_max_sync(ALL_LANES, longest);
  // Shorter shares finish sooner but leave more to merge. The square root minimises the sum.
  const int quickest = longest <= UNSPLIT_TILES ? longest : int(ceilf(sqrtf(float(longest) / MERGES_PER_TILE)));
  const int share = max(quickest, ceil_div(total, gridDim.y));
  const int worker = blockIdx.y, start = worker * share, stop = min(total, start + share);

  for (int next = start; next < stop;) {
    const Located found = locate(batch, next, tiles_of);
    Work work = {batch.spans[found.index], int(blockIdx.x / ROW_TILES), int(blockIdx.x % ROW_TILES * LIVE_ROWS)};
    work.begin = max(0, work.span.length - batch.window) + (next - found.first_item) * KEYS;
    work.end = min(work.span.length, work.begin + (stop - next) * KEYS);
    const int first_worker = found.first_item / share;
    const int workers = (found.first_item + found.items - 1) / share - first_worker + 1;
    // From one part to the next the worker or the span goes up, so their sum gives each part its own place.
    const int first_part = blockIdx.x * (gridDim.y + batch.span_count) + found.index + first_worker;
    Partial<DIM>* parts = partials + i64(first_part) * LIVE_ROWS;
    if (next == start) {
      prefetch(batch, work, share <= UNSPLIT_TILES ? share : 1);  // more slows a long stream down
      wait_for_inputs();
    }
    next += work.tiles();

    Partial<DIM>* by_warp = reinterpret_cast<Partial<DIM>*>(shared_memory);
    share_with_block(attend(batch, work), by_warp);
    const int slices = min(LIVE_ROWS, work.rows()) * SLICES;
    for (int i = threadIdx.x; i < slices; i += THREADS) {
      const int row = i / SLICES, column = i % SLICES * 8;
      const Partial<8> slice = merge<KEY_WARPS>(by_warp + row, KEY_WARPS, column);
      if (workers == 1) store_result(batch, work, result, row, column, slice);
      else store_partial(parts[(worker - first_worker) * LIVE_ROWS + row], column, slice);
    }
    if (workers == 1) {
      __syncthreads();
    } else if (arrives_last(arrivals + first_worker * gridDim.x + blockIdx.x, workers)) {
      for (int i = threadIdx.x; i < slices; i += THREADS) {
        const int row = i / SLICES, column = i % SLICES * 8;
        store_result(batch, work, result, row, column, merge<8>(parts + row, workers, column));
      }
    }
  }
  // One waiting worker keeps the kernels in order. The other idle ones make room for the next kernel at once.
  if (worker == 0) wait_for_inputs();
}
