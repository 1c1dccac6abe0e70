// Attention for long spans on Hopper. A block first takes its share of the plan's medium spans, if there is a plan,
// and then the row tiles of the other spans in turn.
//
// The first warpgroup copies queries, keys and values into shared memory. CONSUMERS more compute 64 rows each. They
// take turns on the tensor cores, and each one's softmax overlaps its own product with the previous tile's values.
// QUERY_STAGES is 2 where there is room to load the next rows' queries early. BOX_KEYS is how many keys lie together in
// the cache for TMA to copy at once, or 0 if it cannot.
#include "attention/attention_wgmma.cuh"
#include "attention/deal.cuh"
#include "csrc/ring.cuh"
#include "csrc/tma.cuh"

constexpr int ROWS = SHARES_ROWS ? 64 : 64 * CONSUMERS;
constexpr int LAG = 8;  // of the softmax. Weights of up to 256 still fit in float16
constexpr int QUERY_BYTES = ROWS * KEY_PANELS * 128;
// The producer needs registers for a tile's addresses, and to widen FP8. The consumers get all that are left.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : FP8_CACHE ? 88 : 56;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : (504 - PRODUCER_REGISTERS) / 2;

struct Rings {
  Ring<QUERY_STAGES, QUERY_BYTES> queries;
  Ring<STAGES, KEY_TILE_BYTES> keys;
  Ring<STAGES, VALUE_TILE_BYTES> values;

  DEVICE Rings(u32 base) {
    const u32 tiles = base + QUERY_STAGES * QUERY_BYTES;
    const u32 barriers = tiles + STAGES * (KEY_TILE_BYTES + VALUE_TILE_BYTES);
    keys = {tiles, barriers};
    values = {tiles + STAGES * KEY_TILE_BYTES, barriers + 16 * STAGES};
    queries = {base, barriers + 32 * STAGES};
  }

  DEVICE void init(int threads, int warps) const {
    queries.init(threads, warps);
    keys.init(threads, warps);
    values.init(threads, warps);
  }
};

struct CacheMaps {
  const TensorMap &keys, &values;
};

// Gives the producer and the consumers the same pieces of work, in the same order.
struct Dealer {
  const Plan* plan;
  Share<ROWS> share;
  int round = 0;

  DEVICE Dealer(const Plan* plan, int workers)
      : plan(plan), share(plan, WGMMA_LINE, blockIdx.x / KV_HEADS, blockIdx.x / KV_HEADS < workers) {}

  template <bool HAS_WAITED>
  DEVICE bool next(const Batch& batch, Work& work) {
    work.kv_head = blockIdx.x % KV_HEADS;
    return (round == 0 && share.next<false>(plan, work)) || deal_prefill<ROWS, HAS_WAITED>(batch, round++, work);
  }
};

DEVICE void copy_queries(const Batch& batch, const Rings& rings, const Work& work, u32 piece) {
  rings.queries.fill(piece, [&](u32 target) {
    _Pragma("unroll 1") for (int row = threadIdx.x / 8; row < ROWS; row += 16)
      copy_row<ROWS, KEY_DIM, KEY_PANELS>(target, row, work.query(batch, row) + own_column());
  });
}

#if FP8_CACHE
// A tile on its way through the producer's registers, where it is widened.
struct Passing {
  using Source = CacheTile<128>;
  static constexpr int PANELS = KEY_PANELS > VALUE_PANELS ? KEY_PANELS : VALUE_PANELS;
  uint2 bits[Source::COUNT][PANELS];

  template <int WIDTH>
  DEVICE void load_row(int i, const Work& work, const Source& source, const cache_t* cache) {
    const uint2* row = reinterpret_cast<const uint2*>(work.in_cache(cache + own_column(), source.rows[i]));
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
      const bool real = panel < WIDTH / 64 || panel * 64 + own_column() < WIDTH;
      bits[i][panel] = real ? __ldcg(row + 8 * panel) : uint2{};
    }
  }

  // Stores the tile's panels, and starts to load the next one, of NEXT_WIDTH, into each register that comes free.
  template <int STORED_PANELS, int NEXT_WIDTH>
  DEVICE void exchange(u32 target, const Work& work, const Source& next, const cache_t* cache) {
    target += swizzled<KEYS>(threadIdx.x / 8, threadIdx.x % 8);
    UNROLL for (int i = 0; i < Source::COUNT; i++) {
      UNROLL for (int panel = 0; panel < STORED_PANELS; panel++) {
        const uint4 wide = from_cache(bits[i][panel]);
        asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(target + (panel * KEYS + i * Source::STEP) * 128),
                     "r"(wide.x), "r"(wide.y), "r"(wide.z), "r"(wide.w)
                     : "memory");
      }
      load_row<NEXT_WIDTH>(i, work, next, cache);
    }
  }
};

DEVICE void produce(const Batch& batch, const CacheMaps& maps, const Rings& rings, Dealer dealer) {
  Work work;
  for (u32 piece = 0, use = 0; dealer.next<false>(batch, work); piece++) {
    Passing passing;
    CacheTile<128> source(batch, work, 0);
    if (use == 0) wait_for_inputs();
    UNROLL for (int i = 0; i < source.COUNT; i++) passing.load_row<KEY_DIM>(i, work, source, batch.keys);
    if (QUERY_STAGES > 1) copy_queries(batch, rings, work, piece);
    for (int turn = 0; turn < work.tiles(); turn++, use++) {
      rings.keys.fill_at_once(
          use, [&](u32 target) { passing.exchange<KEY_PANELS, VALUE_DIM>(target, work, source, batch.values); });
      if (turn == 0 && QUERY_STAGES == 1) copy_queries(batch, rings, work, piece);
      source = CacheTile<128>(batch, work, turn + 1);  // after the last turn, this is the first tile again
      rings.values.fill_at_once(
          use, [&](u32 target) { passing.exchange<VALUE_PANELS, KEY_DIM>(target, work, source, batch.keys); });
    }
  }
}
#else
constexpr int BOX_ROWS = BOX_KEYS ? BOX_KEYS : KEYS;
constexpr int BOXES = KEYS / BOX_ROWS;  // in one panel of a tile

// Starts copying a tile by TMA. Thread i copies box i % BOXES of panel i / BOXES, which starts at `row` of the cache.
template <int PANELS, class Ring>
DEVICE void fill_with_boxes(const Ring& ring, u32 use, const TensorMap& map, int kv_head, u32 row) {
  static_assert(PANELS * BOXES <= 128);
  const int panel = threadIdx.x / BOXES;
  ring.drained(use).wait(use / STAGES - 1);
  if (panel >= PANELS) return ring.filled(use).arrive();
  expect_bytes(ring.filled(use), BOX_ROWS * 128);
  const int byte = kv_head * HEAD_STRIDE * sizeof(cache_t) + panel * 128;
  copy_box(ring.buffer(use) + threadIdx.x * BOX_ROWS * 128, map, row, byte, ring.filled(use));
}

DEVICE void produce(const Batch& batch, const CacheMaps& maps, const Rings& rings, Dealer dealer) {
  Work work;
  for (u32 piece = 0, use = 0; dealer.next<false>(batch, work); piece++) {
    for (int turn = 0; turn < work.tiles(); turn++, use++) {
      const int key = work.key_in_turn(turn);
      // A box that reached past the last key would bring stale values, and even a weight of zero does not cancel NaN.
      if (BOX_KEYS && key + KEYS <= work.end && (!PAGED || key % BOX_ROWS == 0)) {
        const u32 row = work.cache_row(batch, key + threadIdx.x % BOXES * BOX_ROWS);
        if (use == 0) wait_for_inputs();
        fill_with_boxes<KEY_PANELS>(rings.keys, use, maps.keys, work.kv_head, row);
        if (turn == 0) copy_queries(batch, rings, work, piece);
        fill_with_boxes<VALUE_PANELS>(rings.values, use, maps.values, work.kv_head, row);
        continue;
      }
      const CacheTile<128> source(batch, work, turn);
      if (use == 0) wait_for_inputs();
      rings.keys.fill(use, [&](u32 target) { source.copy<KEY_DIM, KEY_PANELS>(target, work, batch.keys); });
      if (turn == 0) copy_queries(batch, rings, work, piece);
      rings.values.fill(use, [&](u32 target) { source.copy<VALUE_DIM, VALUE_PANELS>(target, work, batch.values); });
    }
  }
}
#endif

DEVICE void await_turn(int consumer) { asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory"); }

DEVICE void pass_turn(int consumer) {
  asm volatile("bar.arrive %0, 256;" ::"r"(1 + (consumer + 1) % CONSUMERS) : "memory");
}

DEVICE void consume(const Batch& batch, const Rings& rings, Dealer dealer, half_t* result, PartialRow* partials) {
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32 - 4, 0);  // the shuffle shows that it is uniform
  const int consumer = warp / 4;
  const int first_row = 16 * (SHARES_ROWS ? warp % 4 : warp);
  const int first_panel = SHARES_ROWS ? consumer * OWN_PANELS : 0;
  const auto own_values = [&](u32 use) { return rings.values.acquire(use) + first_panel * KEYS * 128; };
  if (consumer == CONSUMERS - 1) pass_turn(consumer);
  wait_for_inputs();
  Work work;
  for (u32 piece = 0, use = 0; dealer.next<true>(batch, work); piece++, use++) {
    Softmax<OWN_PANELS * 64, LAG> softmax(work, first_row);
    float scores[KEYS / 2];
    u32 weights[KEYS / 4];
    const u32 queries = rings.queries.acquire(piece) + first_row / 64 * 64 * 128;
    const u32 first_keys = rings.keys.acquire(use);
    fence_copies();
    start_scores<ROWS>(scores, queries, first_keys);
    wgmma_wait<0>(scores);
    rings.keys.release(use);
    softmax.weigh(batch, scores, work.key_in_turn(0));
    round_weights(weights, scores);

    for (int turn = 1; turn < work.tiles(); turn++, use++) {
      const u32 keys = rings.keys.acquire(use + 1);
      const u32 values = own_values(use);
      fence_copies();
      await_turn(consumer);
      start_scores<ROWS>(scores, queries, keys);
      start_values(softmax.out, weights, values);
      pass_turn(consumer);
      wgmma_wait<1>(scores);
      rings.keys.release(use + 1);
      softmax.weigh(batch, scores, work.key_in_turn(turn));
      pin(scores);
      // This returns at once, but its branch stops the assembler from putting the wait below before the exponentials.
      // With narrow heads that order is better: the product is short, and the exponentials overlap the rounding.
      if (KEY_PANELS > 1) rings.values.acquire(use);
      wgmma_wait<0>(softmax.out);
      rings.values.release(use);
      round_weights(weights, scores);
      softmax.rescale();
    }
    rings.queries.release(piece);
    const u32 last_values = own_values(use);
    fence_copies();
    start_values(softmax.out, weights, last_values);
    wgmma_wait<0>(softmax.out);
    rings.values.release(use);
    softmax.store(batch, work, result, partials, first_panel * 64);
  }
  if (consumer == 0) await_turn(consumer);  // leaves no barrier half complete
}

// The first `workers` blocks of each KV head have a share of the plan.
extern "C" __global__ void __launch_bounds__(128 + 128 * CONSUMERS, 1)
    prefill_attention_wgmma(half_t* result, PartialRow* partials, const Plan* plan, int workers, const Batch batch,
                            const __grid_constant__ TensorMap key_map, const __grid_constant__ TensorMap value_map) {
  start_next_kernel();
  const Rings rings(shared_base());
  if (threadIdx.x == 0) rings.init(128, 4 * CONSUMERS);
  __syncthreads();
  if (!PAGED) wait_for_inputs();  // split_prefills makes the spans of keys that are not paged
  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    produce(batch, {key_map, value_map}, rings, Dealer(plan, workers));
    wait_for_all_copies();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    consume(batch, rings, Dealer(plan, workers), result, partials);
  }
}
