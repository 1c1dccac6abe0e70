// Attention for spans of several tokens on Hopper. A fixed grid takes the row tiles in turn.
//
// The first warpgroup copies queries, keys and values into shared memory. CONSUMERS more compute 64 rows each. They
// take turns on the tensor cores, and each one's softmax overlaps its own product with the previous tile's values.
// QUERY_STAGES is 2 where there is room to load the next rows' queries early.
#include "attention.cuh"
#include "wgmma.cuh"

constexpr int ROWS = 64 * CONSUMERS;
constexpr int QUERY_BYTES = ROWS * PANELS * 128;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 72 : 32, CONSUMER_REGISTERS = CONSUMERS == 2 ? 216 : 160;

// Buffers that the producer fills and the consumers drain in order. Both sides count their own uses.
template <int DEPTH, int BYTES>
struct Ring {
  u32 buffers, barriers;

  DEVICE u32 buffer(u32 use) const { return buffers + use % DEPTH * BYTES; }
  DEVICE Barrier filled(u32 use) const { return {barriers + use % DEPTH * 16}; }
  DEVICE Barrier drained(u32 use) const { return {barriers + use % DEPTH * 16 + 8}; }

  DEVICE void init() const {
    for (int i = 0; i < DEPTH; i++) filled(i).init(128), drained(i).init(4 * CONSUMERS);
  }

  template <class Copy>
  DEVICE void fill(u32 use, Copy copy) const {
    drained(use).wait(use / DEPTH - 1);
    copy(buffer(use));
    filled(use).arrive_after_copies();
  }

  DEVICE u32 acquire(u32 use) const {
    filled(use).wait(use / DEPTH);
    return buffer(use);
  }

  DEVICE void release(u32 use) const {
    if (lane() == 0) drained(use).arrive();
  }
};

struct Rings {
  Ring<QUERY_STAGES, QUERY_BYTES> queries;
  Ring<STAGES, TILE_BYTES> keys, values;

  DEVICE Rings(u32 base) {
    const u32 tiles = base + QUERY_STAGES * QUERY_BYTES, barriers = tiles + 2 * STAGES * TILE_BYTES;
    keys = {tiles, barriers};
    values = {tiles + STAGES * TILE_BYTES, barriers + 16 * STAGES};
    queries = {base, barriers + 32 * STAGES};
  }
};

DEVICE void produce(const Batch& batch, const Rings& rings) {
  Work work;
  for (u32 round = 0, use = 0; deal_prefill<ROWS>(batch, round, work); round++) {
    for (int tile = 0; tile < work.tiles(); tile++, use++) {
      const CacheTile<128> source(batch, work, tile);
      if (use == 0) wait_for_inputs();  // the consumers touch no global memory before they get a tile
      rings.keys.fill(use, [&](u32 target) { source.copy(target, work, batch.keys); });
      if (tile == 0)
        rings.queries.fill(round, [&](u32 target) {
          _Pragma("unroll 1") for (int row = threadIdx.x / 8; row < ROWS; row += 16)
            copy_row<ROWS>(target, row, work.query(batch, row) + own_column());
        });
      rings.values.fill(use, [&](u32 target) { source.copy(target, work, batch.values); });
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  // One waiting block keeps the kernels in order. The other idle ones make room for the next kernel at once.
  if (blockIdx.x == 0) wait_for_inputs();
}

DEVICE void start_scores(float (&scores)[KEYS / 2], u32 queries, u32 keys) {
  const u64 a = describe(queries, 16), b = describe(keys, 16);
  wgmma_begin();
  UNROLL for (int d = 0; d < DIM / 16; d++)
    wgmma_transposed<KEYS>(scores, a + swizzled<ROWS>(0, 2 * d) / 16, b + swizzled<KEYS>(0, 2 * d) / 16, d > 0);
  wgmma_commit();
}

DEVICE void start_values(float (&out)[PANELS * 32], const u32 (&weights)[KEYS / 4], u32 values) {
  constexpr int WIDTH = PANELS % 2 ? 64 : 128;
  const u64 b = describe(values, KEYS * 128);
  pin(out);
  wgmma_begin();
  UNROLL for (int k = 0; k < KEYS / 16; k++) {
    UNROLL for (int column = 0; column < PANELS * 64; column += WIDTH)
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
    Softmax<PANELS * 64> softmax(work, 16 * warp);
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
  if (threadIdx.x == 0) rings.queries.init(), rings.keys.init(), rings.values.init();
  __syncthreads();
  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    produce(batch, rings);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    consume(batch, rings, result);
  }
}
