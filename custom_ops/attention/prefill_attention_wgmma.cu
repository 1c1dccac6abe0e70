// Attention for spans of several tokens on Hopper. A fixed grid takes the row tiles in turn.
//
// The first warpgroup copies queries, keys and values into shared memory. CONSUMERS more compute 64 rows each. They
// take turns on the tensor cores, and each one's softmax overlaps its own product with the previous tile's values.
// QUERY_STAGES is 2 where there is room to load the next rows' queries early.
#include "attention/attention.cuh"
#include "csrc/ring.cuh"

constexpr int ROWS = 64 * CONSUMERS;
constexpr int QUERY_BYTES = ROWS * PANELS * 128;
constexpr int VALUE_PANELS = ceil_div(DIM, 64), VALUE_BYTES = KEYS * VALUE_PANELS * 128;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : FP8_CACHE ? 88 : 72;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : FP8_CACHE ? 208 : 216;

struct Rings {
  Ring<QUERY_STAGES, QUERY_BYTES> queries;
  Ring<STAGES, TILE_BYTES> keys;
  Ring<STAGES, VALUE_BYTES> values;

  DEVICE Rings(u32 base) {
    const u32 tiles = base + QUERY_STAGES * QUERY_BYTES, barriers = tiles + STAGES * (TILE_BYTES + VALUE_BYTES);
    keys = {tiles, barriers};
    values = {tiles + STAGES * TILE_BYTES, barriers + 16 * STAGES};
    queries = {base, barriers + 32 * STAGES};
  }

  DEVICE void init(int threads, int warps) const {
    queries.init(threads, warps), keys.init(threads, warps), values.init(threads, warps);
  }
};

DEVICE void copy_queries(const Batch& batch, const Rings& rings, const Work& work, u32 round) {
  rings.queries.fill(round, [&](u32 target) {
    _Pragma("unroll 1") for (int row = threadIdx.x / 8; row < ROWS; row += 16)
      copy_row<ROWS>(target, row, work.query(batch, row) + own_column());
  });
}

#if FP8_CACHE
// A tile on its way through the producer's registers, where it is widened.
struct Passing {
  using Source = CacheTile<128>;
  uint2 bits[Source::COUNT][PANELS] = {};

  DEVICE void load_row(int i, const Work& work, const Source& source, const cache_t* cache) {
    const uint2* row = reinterpret_cast<const uint2*>(work.in_cache(cache + own_column(), source.rows[i]));
    UNROLL for (int panel = 0; panel < PANELS; panel++)
      if (panel < KEY_DIM / 64 || panel * 64 + own_column() < KEY_DIM) bits[i][panel] = __ldcg(row + 8 * panel);
  }

  // Stores the tile, and starts to load the next one into each register that comes free.
  DEVICE void exchange(u32 target, const Work& work, const Source& next, const cache_t* cache) {
    target += swizzled<KEYS>(threadIdx.x / 8, threadIdx.x % 8);
    UNROLL for (int i = 0; i < Source::COUNT; i++) {
      UNROLL for (int panel = 0; panel < PANELS; panel++) {
        const uint4 wide = from_cache(bits[i][panel]);
        asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(target + (panel * KEYS + i * Source::STEP) * 128),
                     "r"(wide.x), "r"(wide.y), "r"(wide.z), "r"(wide.w)
                     : "memory");
      }
      load_row(i, work, next, cache);
    }
  }
};

DEVICE void produce(const Batch& batch, const Rings& rings) {
  Work work;
  for (u32 round = 0, use = 0; deal_prefill<ROWS>(batch, round, work); round++) {
    Passing passing;
    CacheTile<128> source(batch, work, 0);
    if (use == 0) wait_for_inputs();
    UNROLL for (int i = 0; i < source.COUNT; i++) passing.load_row(i, work, source, batch.keys);
    if (QUERY_STAGES > 1) copy_queries(batch, rings, work, round);
    for (int tile = 0; tile < work.tiles(); tile++, use++) {
      rings.keys.fill_at_once(use, [&](u32 target) { passing.exchange(target, work, source, batch.values); });
      if (tile == 0 && QUERY_STAGES == 1) copy_queries(batch, rings, work, round);
      source = CacheTile<128>(batch, work, tile + 1);  // past the end, it repeats the last key
      rings.values.fill_at_once(use, [&](u32 target) { passing.exchange(target, work, source, batch.keys); });
    }
  }
}
#else
DEVICE void produce(const Batch& batch, const Rings& rings) {
  Work work;
  for (u32 round = 0, use = 0; deal_prefill<ROWS>(batch, round, work); round++) {
    for (int tile = 0; tile < work.tiles(); tile++, use++) {
      const CacheTile<128> source(batch, work, tile);
      if (use == 0) wait_for_inputs();  // the consumers touch no global memory before they get a tile
      rings.keys.fill(use, [&](u32 target) { source.copy(target, work, batch.keys); });
      if (tile == 0) copy_queries(batch, rings, work, round);
      rings.values.fill(use, [&](u32 target) { source.copy<HEAD_DIM, VALUE_PANELS>(target, work, batch.values); });
    }
  }
}
#endif

DEVICE void start_scores(float (&scores)[KEYS / 2], u32 queries, u32 keys) {
  const u64 a = describe(queries, 16), b = describe(keys, 16);
  wgmma_begin();
  UNROLL for (int d = 0; d < ceil_div(KEY_DIM, 32) * 2; d++)
    wgmma_transposed<KEYS>(scores, a + swizzled<ROWS>(0, 2 * d) / 16, b + swizzled<KEYS>(0, 2 * d) / 16, d > 0);
  wgmma_commit();
}

DEVICE void start_values(float (&out)[VALUE_PANELS * 32], const u32 (&weights)[KEYS / 4], u32 values) {
  constexpr int WIDTH = VALUE_PANELS % 2 ? 64 : 128;
  const u64 b = describe(values, KEYS * 128);
  pin(out);
  wgmma_begin();
  UNROLL for (int k = 0; k < KEYS / 16; k++) {
    UNROLL for (int column = 0; column < VALUE_PANELS * 64; column += WIDTH)
      wgmma<WIDTH>(out + column / 2, weights + 4 * k, b + swizzled<KEYS>(16 * k, column / 8) / 16);
  }
  wgmma_commit();
}

DEVICE void await_turn(int consumer) { asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory"); }

DEVICE void pass_turn(int consumer) {
  asm volatile("bar.arrive %0, 256;" ::"r"(1 + (consumer + 1) % CONSUMERS) : "memory");
}

DEVICE void consume(const Batch& batch, const Rings& rings, half_t* result) {
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32 - 4, 0), consumer = warp / 4;  // known to be uniform
  if (consumer == CONSUMERS - 1) pass_turn(consumer);
  Work work;
  for (u32 round = 0, use = 0; deal_prefill<ROWS>(batch, round, work); round++, use++) {
    Softmax<VALUE_PANELS * 64> softmax(work, 16 * warp);
    float scores[KEYS / 2];
    u32 weights[KEYS / 4];
    const u32 queries = rings.queries.acquire(round) + consumer * 64 * 128;
    const u32 first_keys = rings.keys.acquire(use);
    fence_copies();
    start_scores(scores, queries, first_keys);
    wgmma_wait<0>(scores);
    rings.keys.release(use);
    softmax.weigh(batch, scores, work.begin);
    round_weights(weights, scores);

    for (int key = work.begin + KEYS; key < work.end; key += KEYS, use++) {
      const u32 keys = rings.keys.acquire(use + 1), values = rings.values.acquire(use);
      fence_copies();
      await_turn(consumer);
      start_scores(scores, queries, keys);
      start_values(softmax.out, weights, values);
      pass_turn(consumer);
      wgmma_wait<1>(scores);
      rings.keys.release(use + 1);
      softmax.weigh(batch, scores, key);
      pin(scores);
      // This returns at once, but its branch stops the assembler from putting the wait below before the exponentials.
      // With narrow heads that order is better: the product is short, and the exponentials overlap the rounding.
      if (PANELS > 1) rings.values.acquire(use);
      wgmma_wait<0>(softmax.out);
      rings.values.release(use);
      round_weights(weights, scores);
      softmax.rescale();
    }
    rings.queries.release(round);
    const u32 last_values = rings.values.acquire(use);
    fence_copies();
    start_values(softmax.out, weights, last_values);
    wgmma_wait<0>(softmax.out);
    rings.values.release(use);
    softmax.store(batch, work, result);
  }
  if (consumer == 0) await_turn(consumer);  // leaves no barrier half complete
}

extern "C" __global__ void __launch_bounds__(128 + 128 * CONSUMERS, 1)
    prefill_attention_wgmma(half_t* result, const Batch batch) {
  start_next_kernel();
  const Rings rings(shared_base());
  if (threadIdx.x == 0) rings.init(128, 4 * CONSUMERS);
  __syncthreads();
  if (EXPANDED) wait_for_inputs();  // an earlier kernel makes these spans
  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    produce(batch, rings);
    wait_for_all_copies();
    // One waiting block keeps the kernels in order. The other idle ones make room for the next kernel at once.
    if (blockIdx.x == 0) wait_for_inputs();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    consume(batch, rings, result);
  }
}
