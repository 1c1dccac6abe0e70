// out = activation(x @ weight.T + bias) on Hopper, for a weight in slabs. The tiles, the definitions and the results
// are those of linear/tiled_linear.cu, but the weights reach wgmma from registers, where each warp widens its strip.
//
// A block computes one tile. Each warp streams its slabs through a ring of its own, which fills before
// wait_for_inputs(). One more warp keeps a ring of x filled. The grid is (SPLIT, tiles).
//   SLAB_STAGES  the slabs in a warp's ring
//   BLOCKS       how many must have room on an SM
#include "linear/tiled_results.cuh"
#include "csrc/tma.cuh"
#include "csrc/wgmma_heights.cuh"
#include "quantized/slab.cuh"

constexpr int STRIPS = 4 * CONSUMERS;
constexpr int X_PANEL_BYTES = TOKENS * PANEL;
constexpr int STAGE_BYTES = 2 * X_PANEL_BYTES;  // This is 128 columns of x.
constexpr int MAX_STAGES = 16;
constexpr int BATCH = 4;  // So many steps are widened while as many are multiplied.

__shared__ u64 barriers[2][MAX_STAGES];

// A place in the ring of x.
struct Stage {
  int index = 0;
  int round = 0;

  DEVICE Barrier filled() const { return {u32(__cvta_generic_to_shared(&barriers[0][index]))}; }
  DEVICE Barrier drained() const { return {u32(__cvta_generic_to_shared(&barriers[1][index]))}; }
  DEVICE u32 tokens() const { return shared_base() + index * STAGE_BYTES; }

  DEVICE void advance(int stages) {
    if (++index < stages) return;
    index = 0;
    ++round;
  }
};

// This block's part of the columns. Here `linear.panels` counts the slabs of a strip.
DEVICE int first_slab(const Linear& linear, int block = blockIdx.x) { return linear.panels * block / SPLIT; }
DEVICE int own_slabs(const Linear& linear) { return first_slab(linear, blockIdx.x + 1) - first_slab(linear); }

DEVICE void produce(const Linear& linear, Tile tile, const TensorMap& x) {
  const int first = first_slab(linear);
  const int end = first + own_slabs(linear);
  wait_for_inputs();
  Stage stage;
  for (int slab = first; slab < end; ++slab, stage.advance(linear.stages)) {
    if (stage.round) stage.drained().wait(stage.round - 1);
    expect_bytes(stage.filled(), STAGE_BYTES);
    UNROLL for (int panel = 0; panel < 2; ++panel)
      copy_box(stage.tokens() + panel * X_PANEL_BYTES, x, tile.token, (2 * slab + panel) * PANEL, stage.filled());
  }
}

// A warp's slabs, which it copies itself.
struct Strip {
  const char* next;
  int left;
  const int ring;  // This counts bytes from the start of shared memory.
  int stage = 0;

  DEVICE Strip(const Linear& linear, Tile tile, int warp, const char* slabs)
      : left(own_slabs(linear)), ring(linear.stages * STAGE_BYTES + warp * SLAB_STAGES * SLAB_BYTES) {
    // Past the matrix's end, a warp repeats the last strip.
    constexpr int STRIP_OUTPUTS = SLAB_ROWS >> GATED;
    const int strip = min(tile.output / STRIP_OUTPUTS + warp, (linear.outputs - 1) / STRIP_OUTPUTS);
    next = slabs + (i64(strip) * linear.panels + first_slab(linear)) * SLAB_BYTES;
#pragma unroll 1
    for (int count = 0; count < SLAB_STAGES; ++count) refill();
  }

  DEVICE Slab take() {
    wait_for_copies<SLAB_STAGES - 1>();
    __syncwarp();
    return Slab(shared_memory + ring + stage);
  }

  // The place of the slab that was taken gets a later one.
  DEVICE void refill() {
    __syncwarp();
    if (left-- > 0) copy_slab(shared_base() + ring + stage, next);
    commit_copies();
    next += SLAB_BYTES;
    stage = stage == (SLAB_STAGES - 1) * SLAB_BYTES ? 0 : stage + SLAB_BYTES;
  }
};

DEVICE void multiply(const Linear& linear, Sums& sums, Strip& strip) {
  const int count = own_slabs(linear);
  Stage stage;
  Barrier last;
#pragma unroll 1
  for (int index = 0; index < count; ++index, stage.advance(linear.stages)) {
    const u64 tokens = describe(stage.tokens(), 16);
    const Slab slab = strip.take();
    UNROLL for (int first = 0; first < SLAB_STEPS; first += BATCH) {
      u32 weights[BATCH][4];
      UNROLL for (int i = 0; i < BATCH; ++i) slab.widen_reduced(first + i, weights[i]);
      UNROLL for (int i = 0; i < BATCH; ++i) pin(weights[i]);
      if (first == 0) stage.filled().wait(stage.round);
      pin(sums);
      wgmma_begin();
      UNROLL for (int step = first; step < first + BATCH; ++step)
        add_product<TOKENS>(sums, weights[step - first], tokens + step / 4 * (X_PANEL_BYTES / 16) + step % 4 * 2);
      wgmma_commit();
      if (first + BATCH == SLAB_STEPS) strip.refill();
      wgmma_wait<1>(sums);
      if (first == 0 && index && lane() == 0) last.arrive();
    }
    last = stage.drained();
  }
  wgmma_wait<0>(sums);
  UNROLL for (int i = 0; i < TOKENS / 2; ++i) sums[i] *= Slab::REDUCTION;
}

extern "C" __global__ void __launch_bounds__(THREADS + 32, BLOCKS)
#if SPLIT > 1
__cluster_dims__(SPLIT, 1, 1)
#endif
slab_tiles_wgmma(const __grid_constant__ TensorMap x, const char* slabs, const __grid_constant__ Linear linear,
                 half_t* out) {
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  start_next_kernel();
  if (threadIdx.x == THREADS) asm volatile("prefetch.tensormap [%0];" ::"l"(&x));
  if (const Stage own = {int(threadIdx.x)}; own.index < linear.stages) {
    own.filled().init(1);
    own.drained().init(STRIPS);
  }
  fence_copies();
  __syncthreads();

  const Tile tile = linear.tile(blockIdx.y);
  if (warp == STRIPS) {
    if (lane() == 0) produce(linear, tile, x);
    return;  // A cluster's barriers do not wait for a thread that has ended.
  }
  Strip strip(linear, tile, warp, slabs);
  const Results results(linear, tile, warp);
  wait_for_inputs();
  Sums sums = {};
  multiply(linear, sums, strip);
  results.store(sums, out);
}
