// What the attention kernels share: a block's piece of work, and copying it from the paged cache.
//
// `Layer.defines` (layer.py) gives the definitions that describe a layer. A kernel's tiling adds KEYS (in one tile)
// and STAGES (tiles in shared memory).
//
// The query heads of one KV head are packed into the rows of one matrix, so that they read their keys together:
// row r of a span is its token r / GROUP and head r % GROUP of the group.
#pragma once
#include "attention/cache.cuh"
#include "attention/span.cuh"
#include "csrc/mma.cuh"

// One warp's registers cannot hold a latent head, or one that is wider than 256, so four share out its columns.
constexpr int COLUMN_WARPS = LATENT || KEY_DIM > 256 || VALUE_DIM > 256 ? 4 : 1;
constexpr int WARP_DIM = ceil_div(VALUE_DIM, 32 * COLUMN_WARPS) * 32;
constexpr int PADDED_DIM = COLUMN_WARPS * WARP_DIM;
// A tile in shared memory is made of panels of 64 columns. A latent cache's values are read from its keys' tile.
constexpr int KEY_PANELS = ceil_div(LATENT && PADDED_DIM > KEY_DIM ? PADDED_DIM : KEY_DIM, 64);
constexpr int VALUE_PANELS = ceil_div(PADDED_DIM, 64);
constexpr int KEY_TILE_BYTES = KEYS * KEY_PANELS * 128;
constexpr int VALUE_TILE_BYTES = KEYS * VALUE_PANELS * 128;

struct Batch {  // mirrored in attention_kernels.py
  const half_t* query;
  const cache_t *keys, *values;
  const int* table;
  const Span* spans;
  const void* sinks;
  const half_t* bias;  // [tokens, heads, BIAS_DISTANCES], if that is defined
  const int* positions;
  int span_count, table_stride, token_stride, head_stride;
  int window;  // longer than any sequence for full attention
  float scale, softcap;

  // How many keys the token at `position` may see, counting back from its own.
  DEVICE int reach(int position) const { return ::reach(position, window, CHUNK); }
  DEVICE int first_key(int position) const { return max(0, position - reach(position) + 1); }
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
  int first_tile = 0;             // the tiles are taken from this one on, and wrap around
  int first_partial = FINAL;      // the row of the partial results that the first row goes to
  const int* gathered = nullptr;  // if given, the span's tokens are these from `span.row` on
  const int* selected = nullptr;  // if given, the span's keys are those at these positions
#ifdef KEY_SOURCE
  KEY_SOURCE source;  // a kernel whose keys lie in several caches finds their rows and offsets itself
#endif

  DEVICE int rows() const { return span.count * GROUP - first_row; }
  DEVICE int tiles() const { return ceil_div(end - begin, KEYS); }
  // Rows past the span's end repeat its last row, and are never stored.
  DEVICE u32 packed(int row) const { return first_row + min(row, rows() - 1); }
  DEVICE int head(int row) const { return kv_head * GROUP + packed(row) % GROUP; }
  DEVICE int position(int row) const { return span.length - span.count + packed(row) / GROUP; }

  DEVICE int token(int row) const {
    const int index = span.row + packed(row) / GROUP;
    return gathered ? __ldcg(gathered + index) : index;
  }

  // The first key of the tile that is taken in this turn.
  DEVICE int key_in_turn(int turn) const {
    const int tile = first_tile + turn;
    return begin + (tile < tiles() ? tile : tile - tiles()) * KEYS;
  }

  DEVICE const half_t* query(const Batch& batch, int row) const {
    return batch.query + i64(token(row)) * batch.token_stride + i64(head(row)) * batch.head_stride;
  }

  DEVICE half_t* in_result(half_t* result, int row) const {
    return result + (i64(token(row)) * KV_HEADS * GROUP + head(row)) * VALUE_DIM;
  }

  // Keys past the end repeat the last one and are masked, so stale table entries and cache slots are never read.
  DEVICE u32 cache_row(const Batch& batch, int key) const {
#ifdef KEY_SOURCE
    return source.row(min(key, end - 1));
#else
    const u32 position = selected ? selected[min(key, end - 1)] : min(key, end - 1);
    if (!PAGED) return span.slot + position;
    const int* blocks = batch.table + i64(span.slot) * batch.table_stride;
    return __ldg(step<1>(blocks, position / TOKENS_PER_BLOCK)) * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK;
#endif
  }

  DEVICE const cache_t* in_cache(const cache_t* cache, u32 row) const {
#ifdef KEY_SOURCE
    return cache + source.offset(row);
#else
    return step<KV_HEADS * HEAD_STRIDE>(cache + kv_head * HEAD_STRIDE, row);
#endif
  }
};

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

// Eight neighbouring threads start copying a head of WIDTH into a row of a tile. `source` points at own_column().
template <int ROWS, int WIDTH, int PANELS>
DEVICE void copy_row(u32 tile, u32 row, const half_t* source) {
  UNROLL for (int panel = 0; panel < PANELS; panel++) {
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

  DEVICE CacheTile(const Batch& batch, const Work& work, int turn) {
    const int key = work.key_in_turn(turn) + threadIdx.x / 8;
    UNROLL for (int i = 0; i < COUNT; i++) rows[i] = work.cache_row(batch, key + i * STEP);
  }

  template <int WIDTH, int PANELS, class Half>
  DEVICE void copy(u32 target, const Work& work, const Half* cache) const {
    const u32 row = threadIdx.x / 8;
    UNROLL for (int i = 0; i < COUNT; i++) {
      const u32 skipped = i * STEP / 8 * 8;  // the swizzle repeats every 8 rows, which makes most offsets constants
      if (KEYS % STEP == 0 || row + i * STEP < KEYS) {
        const Half* source = work.in_cache(cache + own_column(), rows[i]);
        copy_row<KEYS, WIDTH, PANELS>(target + skipped * 128, row + i * STEP % 8, source);
      }
    }
  }
};
