// What the attention kernels share: finding work, copying from the paged cache, and the online softmax.
//
// Definitions: BF16, HEAD_DIM, KV_HEADS, GROUP (query heads for each KV head), TOKENS_PER_BLOCK, SOFTCAP (0 or 1),
// CAUSAL (0 or 1), SINK_BYTES (of one sink, 0 without), KEYS (in one tile) and STAGES (tiles in shared memory).
//
// The query heads of one KV head are packed into the rows of one matrix, so that they read their keys together:
// row r of a span is its token r / GROUP and head r % GROUP of the group.
//
// LATENT is 0, or the width of a latent cache's keys and of the queries. A key's first HEAD_DIM columns are its value.
// EXPANDED is 0, or the width of the keys that were made from a latent cache, and of the queries. Each is followed by
// its value, and they are not paged: a span's slot is the row of its first key. FP8_CACHE: see cache.cuh.
#pragma once
#include "attention/cache.cuh"
#include "csrc/mma.cuh"
#include "attention/span.cuh"

constexpr int KEY_DIM = LATENT ? LATENT : EXPANDED ? EXPANDED : HEAD_DIM;
constexpr int HEAD_STRIDE = KEY_DIM + (EXPANDED ? HEAD_DIM : 0);  // in the cache
constexpr int COLUMN_WARPS = LATENT ? 4 : 1;  // one warp's registers cannot hold a latent head
constexpr int WARP_DIM = ceil_div(HEAD_DIM, 32 * COLUMN_WARPS) * 32, DIM = COLUMN_WARPS * WARP_DIM;  // padded
constexpr int PANELS = ceil_div(KEY_DIM > DIM ? KEY_DIM : DIM, 64);
constexpr int TILE_BYTES = KEYS * PANELS * 128;
constexpr float LOWEST = -1e30f;  // the top score of a row that has seen no key: -INF would give INF - INF

struct Batch {  // mirrored in attention_kernels.py
  const half_t* query;
  const cache_t *keys, *values;
  const int* table;
  const Span* spans;
  const void* sinks;
  int span_count, table_stride, token_stride, head_stride;
  int window;  // longer than any sequence for full attention
  float scale, softcap;
};

// base + index * STRIDE in one instruction, where the compiler would spend four or five.
template <int STRIDE, class T>
DEVICE const T* step(const T* base, u32 index) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(index), "n"(int(STRIDE * sizeof(T))));
  return base;
}

// A block's piece of work: the rows from `first_row` on, against the keys from `begin` up to `end`.
struct Work {
  Span span;
  int kv_head, first_row, begin, end;

  DEVICE int rows() const { return span.count * GROUP - first_row; }
  DEVICE int tiles() const { return ceil_div(end - begin, KEYS); }
  // Rows past the span's end repeat its last row, and are never stored.
  DEVICE u32 packed(int row) const { return first_row + min(row, rows() - 1); }
  DEVICE int head(int row) const { return kv_head * GROUP + packed(row) % GROUP; }
  DEVICE int token(int row) const { return span.row + packed(row) / GROUP; }
  DEVICE int position(int row) const { return span.length - span.count + packed(row) / GROUP; }
  DEVICE i64 result_offset(int row) const { return (i64(token(row)) * KV_HEADS * GROUP + head(row)) * HEAD_DIM; }

  DEVICE const half_t* query(const Batch& batch, int row) const {
    return batch.query + i64(token(row)) * batch.token_stride + i64(head(row)) * batch.head_stride;
  }

  // Keys past the end repeat the last one and are masked, so stale table entries and cache slots are never read.
  DEVICE u32 cache_row(const Batch& batch, int key) const {
    const u32 position = min(key, end - 1);
    if (EXPANDED) return span.slot + position;
    const int* blocks = batch.table + i64(span.slot) * batch.table_stride;
    return __ldg(step<1>(blocks, position / TOKENS_PER_BLOCK)) * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK;
  }

  DEVICE const cache_t* in_cache(const cache_t* cache, u32 row) const {
    return step<KV_HEADS * HEAD_STRIDE>(cache + kv_head * HEAD_STRIDE, row);
  }
};

struct Located {
  int index, first_item, items;  // `items` is 0 if there is no such item
};

// Lays the spans end to end, each `items_of(span)` long, and finds the one that holds `item`. Takes a whole warp.
template <class Items>
DEVICE Located locate(const Batch& batch, int item, Items items_of) {
  for (int base = 0, before = 0; base < batch.span_count; base += 32) {
    const int items = base + lane() < batch.span_count ? items_of(batch.spans[base + lane()]) : 0;
    int end = items;
    UNROLL for (int gap = 1; gap < 32; gap *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, end, gap);
      if (lane() >= gap) end += earlier;
    }
    end += before;
    if (const u32 beyond = __ballot_sync(ALL_LANES, end > item)) {
      const int owner = __ffs(beyond) - 1;
      return {base + owner, __shfl_sync(ALL_LANES, end - items, owner), __shfl_sync(ALL_LANES, items, owner)};
    }
    if (__all_sync(ALL_LANES, items == 0)) break;
    before = __shfl_sync(ALL_LANES, end, 31);
  }
  return {};
}

// This block's prefill work in `round`, if any is left. A span's last rows see the most keys, so they go first, and
// every other round deals in reverse, which evens out the blocks' totals.
template <int ROWS>
DEVICE bool deal_prefill(const Batch& batch, int round, Work& work) {
  const int turn = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const int item = turn / KV_HEADS;
  const Located found = locate(batch, item, [](Span span) { return ceil_div(span.count * GROUP, ROWS); });
  if (!found.items) return false;
  work = {batch.spans[found.index], turn % KV_HEADS, (found.first_item + found.items - 1 - item) * ROWS};
  work.begin = max(0, work.position(0) - batch.window + 1);
  work.end = CAUSAL ? work.position(ROWS - 1) + 1 : min(work.position(ROWS - 1) + batch.window, work.span.length);
  return true;
}

// copy_chunk. With READ_ONCE, L2 evicts these bytes before any that may be needed again. Only Hopper gets that hint:
// for sm_100, the assembler of CUDA 13.0 turns some hinted copies into illegal instructions.
DEVICE void copy_cached(u32 target, const void* source, bool real) {
#if READ_ONCE && __CUDA_ARCH__ == 900
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               :
               : "r"(target), "l"(source), "r"(real ? 16 : 0), "l"(policy)
               : "memory");
#else
  copy_chunk(target, static_cast<const half_t*>(source), real);
#endif
}

DEVICE u32 own_column() { return threadIdx.x % 8 * 8; }

// Eight neighbouring threads start copying one head into a row of a tile. `source` points at own_column().
template <int ROWS, int WIDTH = KEY_DIM, int ROW_PANELS = PANELS>
DEVICE void copy_row(u32 tile, u32 row, const half_t* source) {
  UNROLL for (int panel = 0; panel < ROW_PANELS; panel++) {
    const bool real = panel < WIDTH / 64 || panel * 64 + own_column() < WIDTH;
    const u32 target = tile + swizzled<ROWS>(row, threadIdx.x % 8) + panel * ROWS * 128;
    copy_cached(target, real ? source + panel * 64 : source - own_column(), real);
  }
}

// Where a tile's keys and values lie in the cache, spread over the block's first THREADS threads.
template <int THREADS>
struct CacheTile {
  static constexpr int STEP = THREADS / 8, COUNT = ceil_div(KEYS, STEP);
  u32 rows[COUNT];

  DEVICE CacheTile(const Batch& batch, const Work& work, int tile) {
    const int key = work.begin + tile * KEYS + threadIdx.x / 8;
    UNROLL for (int i = 0; i < COUNT; i++) rows[i] = work.cache_row(batch, key + i * STEP);
  }

  template <int WIDTH = KEY_DIM, int ROW_PANELS = PANELS, class Half>
  DEVICE void copy(u32 target, const Work& work, const Half* cache) const {
    const u32 row = threadIdx.x / 8;
    UNROLL for (int i = 0; i < COUNT; i++) {
      const u32 skipped = i * STEP / 8 * 8;  // the swizzle repeats every 8 rows, which makes most offsets constants
      if (KEYS % STEP == 0 || row + i * STEP < KEYS) {
        const Half* source = work.in_cache(cache + own_column(), rows[i]);
        copy_row<KEYS, WIDTH, ROW_PANELS>(target + skipped * 128, row + i * STEP % 8, source);
      }
    }
  }
};

// What a row's weighted values are multiplied by in the end. `top` is in powers of two.
DEVICE float normalizer(const Batch& batch, int head, float top, float sum) {
  if (SINK_BYTES) {
    const float sink = SINK_BYTES == 4 ? static_cast<const float*>(batch.sinks)[head]
                                       : to_float(static_cast<const half_t*>(batch.sinks)[head]);
    sum += fast_exp2(sink * LOG2E - top);
  }
  return __fdividef(1.f, sum);
}

// The online softmax of a warp's 16 rows, in the accumulator layout that mma and wgmma share: element i of a thread
// is in row lane / 4 + 8 * (i / 2 % 2) and column lane % 4 * 2 + i / 4 * 8 + i % 2.
template <int COLUMNS>
struct Softmax {
  float out[COLUMNS / 2] = {};
  float top[2] = {LOWEST, LOWEST}, sum[2] = {}, shrink[2];
  int first_row, length, position[2];

  DEVICE Softmax(const Work& work, int warp_row) : first_row(warp_row + lane() / 4), length(work.span.length) {
    UNROLL for (int r = 0; r < 2; r++) position[r] = work.position(row(r));
  }

  DEVICE int row(int r) const { return first_row + 8 * r; }

  // Turns the products with the keys from `key` on into weights. Call rescale() before adding their values to `out`.
  template <int N>
  DEVICE void weigh(const Batch& batch, float (&scores)[N], int key) {
    if (SOFTCAP) {  // tanh.approx is too coarse once it is multiplied by the cap
      const float inner = __fdividef(2 * LOG2E * batch.scale, batch.softcap);
      UNROLL for (int i = 0; i < N; i++) scores[i] = 1.f - __fdividef(2.f, fast_exp2(scores[i] * inner) + 1.f);
    }
    if (!CAUSAL) {
      UNROLL for (int i = 0; i < N; i++) {
        const int column = key + lane() % 4 * 2 + i / 4 * 8 + i % 2;
        if (column >= length || abs(position[i / 2 % 2] - column) >= batch.window) scores[i] = -INF;
      }
    } else if (__any_sync(ALL_LANES, key + 2 * N - 1 > position[0] || position[1] - key >= batch.window)) {
      UNROLL for (int i = 0; i < N; i++) {
        const u32 distance = position[i / 2 % 2] - key - lane() % 4 * 2 - (i / 4 * 8 + i % 2);
        if (distance >= batch.window) scores[i] = -INF;
      }
    }
    const float unit = (SOFTCAP ? batch.softcap : batch.scale) * LOG2E;
    UNROLL for (int r = 0; r < 2; r++) {
      float best = fmaxf(scores[2 * r], scores[2 * r + 1]);
      UNROLL for (int i = 4 + 2 * r; i < N; i += 4) best = fmaxf(best, fmaxf(scores[i], scores[i + 1]));
      UNROLL for (int bit = 1; bit < 4; bit *= 2) best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, bit));
      best = fmaxf(top[r], best * unit);
      shrink[r] = fast_exp2(top[r] - best);
      top[r] = best;
      sum[r] *= shrink[r];
    }
    UNROLL for (int i = 0; i < N; i++) {
      scores[i] = fast_exp2(scores[i] * unit - top[i / 2 % 2]);
      sum[i / 2 % 2] += scores[i];
    }
  }

  DEVICE void rescale() {
    if (__all_sync(ALL_LANES, shrink[0] == 1.f && shrink[1] == 1.f)) return;  // usual late in a long row
    UNROLL for (int i = 0; i < COLUMNS / 2; i++) out[i] *= shrink[i / 2 % 2];
  }

  DEVICE float row_sum(int r) const {
    const float pair = sum[r] + __shfl_xor_sync(ALL_LANES, sum[r], 1);
    return pair + __shfl_xor_sync(ALL_LANES, pair, 2);
  }

  DEVICE void store(const Batch& batch, const Work& work, half_t* result, int first_column = 0) const {
    UNROLL for (int r = 0; r < 2; r++) {
      const float factor = normalizer(batch, work.head(row(r)), top[r], row_sum(r));
      half_t* target = result + work.result_offset(row(r));
      UNROLL for (int base = 0; base < WARP_DIM; base += 32) {
        u32 pairs[4];
        UNROLL for (int i = 0; i < 4; i++) {
          const int at = base / 2 + 4 * i + 2 * r;
          pairs[i] = pack(out[at] * factor, out[at + 1] * factor);
        }
        // A 4 x 4 transpose among the row's four lanes gives each 16 bytes in one piece.
        UNROLL for (int bit = 1; bit < 4; bit *= 2) {
          const bool upper = lane() & bit;
          UNROLL for (int i = 0; i < 4; i++) {
            if (i & bit) continue;
            const u32 other = __shfl_xor_sync(ALL_LANES, upper ? pairs[i] : pairs[i + bit], bit);
            pairs[i] = upper ? other : pairs[i];
            pairs[i + bit] = upper ? pairs[i + bit] : other;
          }
        }
        const int column = first_column + base + lane() % 4 * 8;
        if (row(r) < work.rows() && column < HEAD_DIM)
          *reinterpret_cast<uint4*>(target + column) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }
};

// Accumulators, rounded, are the left operand of the next product as they lie: four words for each 16 keys.
template <int N>
DEVICE void round_weights(u32 (&weights)[N], const float (&scores)[2 * N]) {
  UNROLL for (int i = 0; i < N; i++) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
}
