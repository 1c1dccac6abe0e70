// out = activation(x @ weight.T + bias) on Hopper. With FP8, x and the weights are codes, and their product is
// multiplied by the scales of both, which BLOCK_SCALES says are those of block_scales.cuh. See tiled_linear.cuh for
// the tiles and the other definitions.
//
// A block works through its tiles one after the other. One more warp keeps a ring of panels filled: it starts on the
// weights before wait_for_inputs(), and on the next tile while the last one's results are stored.
// The grid is (SPLIT, workers).
#include "linear/tiled_results.cuh"
#include "linear/block_scales.cuh"
#include "csrc/tma.cuh"
#include "csrc/wgmma_heights.cuh"

constexpr int WEIGHT_BYTES = CHANNELS * PANEL, STAGE_BYTES = WEIGHT_BYTES + TOKENS * PANEL, MAX_STAGES = 16;

__shared__ u64 barriers[2][MAX_STAGES];

// A place in the ring.
struct Stage {
  int index = 0, round = 0;

  DEVICE Barrier filled() const { return {u32(__cvta_generic_to_shared(&barriers[0][index]))}; }
  DEVICE Barrier drained() const { return {u32(__cvta_generic_to_shared(&barriers[1][index]))}; }
  DEVICE u32 weights() const { return shared_base() + index * STAGE_BYTES; }
  DEVICE u32 tokens() const { return weights() + WEIGHT_BYTES; }

  DEVICE void advance(int stages) {
    if (++index == stages) index = 0, ++round;
  }
};

// This block's part of the columns.
DEVICE int first_panel(const Linear& linear, int block = blockIdx.x) { return linear.panels * block / SPLIT; }
DEVICE int own_panels(const Linear& linear) { return first_panel(linear, blockIdx.x + 1) - first_panel(linear); }

DEVICE void produce(const Linear& linear, const TensorMap& x, const TensorMap& weight) {
  const int first = first_panel(linear), panels = own_panels(linear);
  const u64 policy = linear.keeps_weights ? READ_AGAIN : READ_ONCE;
  Stage stage;
  for (int index = blockIdx.y, early = min(linear.stages, panels); index < linear.tiles(); index += gridDim.y) {
    const Tile tile = linear.tile(index);
    const auto copy_weights = [&](int panel, Stage to) {
      constexpr auto copy = GATED ? copy_interleaved : copy_box;
      expect_bytes(to.filled(), STAGE_BYTES);
      copy(to.weights(), weight, tile.output, (first + panel) * PANEL, to.filled(), policy);
    };
    for (int panel = 0; panel < early; ++panel) copy_weights(panel, {panel});
    wait_for_inputs();
    for (int panel = 0; panel < panels; ++panel, stage.advance(linear.stages)) {
      if (stage.round) stage.drained().wait(stage.round - 1);
      if (panel >= early) copy_weights(panel, stage);
      copy_box(stage.tokens(), x, tile.token, (first + panel) * PANEL, stage.filled());
    }
    early = 0;
  }
}

// A warpgroup starts to add a stage's product to `sums`.
DEVICE void start_product(Sums& sums, int warp, Stage stage) {
  const u64 a = describe(stage.weights() + warp / 4 * 64 * PANEL, 16);
  const u64 b = describe(stage.tokens(), 16);
  stage.filled().wait(stage.round);
  pin(sums);
  wgmma_begin();
  UNROLL for (int chunk = 0; chunk < PANEL / 16; chunk += 2) add_product<TOKENS>(sums, a + chunk, b + chunk);
  wgmma_commit();
}

// A warpgroup multiplies all panels of a tile.
DEVICE void multiply(const Linear& linear, Sums& sums, int warp, Stage& stage) {
  const int panels = own_panels(linear);
  Barrier last;
#pragma unroll 1
  for (int panel = 0; panel < panels; ++panel, stage.advance(linear.stages)) {
    start_product(sums, warp, stage);
    wgmma_wait<LAG>(sums);
    if (lane() == 0 && panel >= LAG) (LAG ? last : stage.drained()).arrive();
    last = stage.drained();
  }
  wgmma_wait<0>(sums);
  if (LAG && lane() == 0 && panels) last.arrive();
}

// The same with BLOCK_SCALES. It goes one panel past the last for each set of sums, to convert that to plain numbers.
DEVICE void multiply_blocks(const Linear& linear, Sums& sums, int warp, Stage& stage, BlockScales& scales, int tile) {
  const int panels = own_panels(linear);
  Sums odd_sums = {};
#pragma unroll 1
  for (int run = 0; run < panels + SETS; run += 32) {
    if (run) scales.start_run(tile, run);
    float2 factors[2] = {scales.conversion(run), scales.conversion(run + 1)};
#pragma unroll 1
    for (int panel = run; panel < min(run + 32, panels + SETS); panel += SETS) {
      rescale(sums, factors[0]);
      if (LAG) rescale(odd_sums, factors[1]);
      Stage first = stage;
      const auto add_panels = [&](int count) {
        UNROLL for (int set = 0; set < count; ++set, stage.advance(linear.stages))
          start_product(set ? odd_sums : sums, warp, stage);
        UNROLL for (int set = 0; set < SETS; ++set) factors[set] = scales.conversion(panel + SETS + set);
        wgmma_wait<0>(sums);
        if (LAG) pin(odd_sums);
        UNROLL for (int set = 0; set < count; ++set, first.advance(linear.stages))
          if (lane() == 0) first.drained().arrive();
      };
      if (panel + SETS <= panels) add_panels(SETS);
      else if (LAG && panel < panels) add_panels(1);
    }
  }
  if (LAG) UNROLL for (int i = 0; i < TOKENS / 2; ++i) sums[i] += odd_sums[i];
}

// With 128 registers, two warpgroups can start beside the norm before them. With 168 they just fit alone.
extern "C" __global__ void __maxnreg__(CONSUMERS == 2 && TOKENS <= 192 ? 128 : 168)
#if SPLIT > 1
__cluster_dims__(SPLIT, 1, 1)
#endif
tiled_linear(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
             const __grid_constant__ Linear linear, half_t* out) {
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  start_next_kernel();
  if (threadIdx.x == THREADS) asm volatile("prefetch.tensormap [%0]; prefetch.tensormap [%1];" ::"l"(&weight), "l"(&x));
  if (const Stage own = {int(threadIdx.x)}; own.index < linear.stages)
    own.filled().init(1), own.drained().init(4 * CONSUMERS);
  fence_copies();
  BlockScales scales = {linear, warp, first_panel(linear), own_panels(linear)};
  scales.fetch(blockIdx.y, 0);
  __syncthreads();

  if (warp == 4 * CONSUMERS) {
    if (lane() == 0) produce(linear, x, weight);
    return;  // the cluster's barriers do not wait for a thread that has ended
  }
  Stage stage;
  for (int index = blockIdx.y; index < linear.tiles(); index += gridDim.y) {
    const Results results(linear, linear.tile(index), warp);
    if (BLOCK_SCALES) scales.start_run(index, 0);
    wait_for_inputs();
    results.fetch_token_scales();
    Sums sums = {};
    if (BLOCK_SCALES) multiply_blocks(linear, sums, warp, stage, scales, index);
    else multiply(linear, sums, warp, stage);
    results.store(sums, out);
  }
}
