// out = activation(x @ weight.T + bias) for the batches of a decode step, on Hopper. With FP8, x and the weights are
// codes, and their product is multiplied by the scales of both.
//
// The weights are wgmma's left operand, 64 channels for each of CONSUMERS warpgroups, so that the other can be as few
// as `height` rows of x. That is a multiple of HEIGHT_STEP, over TOKENS / 2 and at most TOKENS.
// If GATED, one warpgroup has the gate's channels and the other the same ones of the up projection.
// One more warp keeps a ring of panels filled, and starts on the weights of `early` of them before wait_for_inputs().
// Where a layer has too few channels to occupy the GPU, the SPLIT blocks of a cluster take a part of the columns
// each, and add up their sums through each other's shared memory.
// LAG is 1 if a warpgroup starts on a panel before it has finished the last.
// The grid is (SPLIT, tiles of tokens, tiles of outputs).
#include "activation.cuh"
#include "mma.cuh"
#include "tma.cuh"
#include "wgmma_heights.cuh"

constexpr int CHANNELS = 64 * CONSUMERS, OUTPUTS = CHANNELS >> GATED, PANEL = 128, MAX_STAGES = 16;
constexpr int WEIGHT_BYTES = CHANNELS * PANEL, HEIGHT_STEP = TOKENS > 128 ? 32 : 16;
constexpr int PITCH = CHANNELS + 4;  // of the sums, [height, CHANNELS], which take the ring's place at the end

__shared__ u64 barriers[2][MAX_STAGES];
DEVICE Barrier filled(int stage) { return {u32(__cvta_generic_to_shared(&barriers[0][stage]))}; }
DEVICE Barrier drained(int stage) { return {u32(__cvta_generic_to_shared(&barriers[1][stage]))}; }

// A warpgroup multiplies all of its panels, and leaves the sums in shared memory.
template <int HEIGHT = TOKENS>
DEVICE void multiply(int height, int warp, int steps, int stages) {
  if constexpr (HEIGHT - HEIGHT_STEP > TOKENS / 2)
    if (height < HEIGHT) return multiply<HEIGHT - HEIGHT_STEP>(height, warp, steps, stages);
  float sums[HEIGHT / 2] = {};
#pragma unroll 1
  for (int step = 0, stage = 0, round = 0; step < steps; ++step) {
    const u32 tile = shared_base() + stage * (WEIGHT_BYTES + HEIGHT * PANEL);
    const u64 a = describe(tile + warp / 4 * 64 * PANEL, 16), b = describe(tile + WEIGHT_BYTES, 16);
    filled(stage).wait(round);
    pin(sums);
    wgmma_begin();
    UNROLL for (int chunk = 0; chunk < PANEL / 16; chunk += 2) add_product<HEIGHT>(sums, a + chunk, b + chunk);
    wgmma_commit();
    wgmma_wait<LAG>(sums);
    if (lane() == 0 && step >= LAG) drained(LAG ? (stage ? stage : stages) - 1 : stage).arrive();
    if (++stage == stages) stage = 0, ++round;
  }
  wgmma_wait<0>(sums);
  asm volatile("bar.sync 1, %0;" ::"n"(128 * CONSUMERS) : "memory");  // no warp still reads the ring
  float* const mine = reinterpret_cast<float*>(shared_memory) + lane() % 4 * 2 * PITCH + warp * 16 + lane() / 4;
  UNROLL for (int i = 0; i < HEIGHT / 2; ++i) mine[(i / 4 * 8 + i % 2) * PITCH + i / 2 % 2 * 8] = sums[i];
}

// Only waits. The usual barrier would also publish this thread's writes to the whole GPU, which takes 0.5 us.
DEVICE void meet_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

DEVICE void share_sums() {
  if (SPLIT == 1) return __syncthreads();
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  meet_cluster();
}

// Four neighbouring channels, which one thread finishes.
struct Channels {
  float4 scales = {};
  uint2 bias = {};

  // Their results for a token, from the sums at `address` in each block of the cluster.
  DEVICE float4 finish(u32 address, float token_scale) const {
    float4 sum = {};
    UNROLL for (int block = 0; block < SPLIT; ++block) {
      u32 theirs = address;
      if (SPLIT > 1) asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(theirs) : "r"(block));
      float4 part;
      asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
                   : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w) : "r"(theirs));
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    const auto scaled = [&](float value, float scale) { return FP8 ? value * token_scale * scale : value; };
    const float2 low = unpack(bias.x), high = unpack(bias.y);
    return {scaled(sum.x, scales.x) + low.x, scaled(sum.y, scales.y) + low.y,
            scaled(sum.z, scales.z) + high.x, scaled(sum.w, scales.w) + high.y};
  }
};

extern "C" __global__ void __launch_bounds__(128 * CONSUMERS + 32)
#if SPLIT > 1
__cluster_dims__(SPLIT, 1, 1)
#endif
tiled_linear(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, half_t* out,
             const half_t* bias, const float* x_scales, const float* weight_scales, int rows, int outputs, int panels,
             int height, int stages, int early) {
  __shared__ float token_scales[TOKENS];
  const int first_token = blockIdx.y * height, tokens = min(height, rows - first_token);
  const int first_output = blockIdx.z * OUTPUTS;
  const int first_step = panels * blockIdx.x / SPLIT, steps = panels * (blockIdx.x + 1) / SPLIT - first_step;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const bool consumes = warp < 4 * CONSUMERS;

  start_next_kernel();
  if (threadIdx.x < stages) filled(threadIdx.x).init(1), drained(threadIdx.x).init(4 * CONSUMERS);
  fence_copies();
  __syncthreads();

  const int own_output = 4 * threadIdx.x % OUTPUTS, output = first_output + own_output;
  const bool writes = consumes && output < outputs;
  Channels own[1 + GATED];
  if (writes) UNROLL for (int half = 0; half <= GATED; ++half) {
    if (FP8) own[half].scales = *reinterpret_cast<const float4*>(weight_scales + half * outputs + output);
    if (bias) own[half].bias = *reinterpret_cast<const uint2*>(bias + half * outputs + output);
  }

  if (consumes) {
    wait_for_inputs();
#pragma unroll 1
    for (int i = threadIdx.x; FP8 && i < tokens; i += 128 * CONSUMERS) token_scales[i] = x_scales[first_token + i];
    multiply(height, warp, steps, stages);
  } else if (lane() == 0) {
    const int stage_bytes = WEIGHT_BYTES + height * PANEL;
    const auto copy_weights = [&](int step, int stage) {
      expect_bytes(filled(stage), stage_bytes);
      UNROLL for (int i = 0; i < CONSUMERS; ++i)
        copy_box(shared_base() + stage * stage_bytes + i * 64 * PANEL, weight,
                 first_output + i * (GATED ? outputs : 64), (first_step + step) * PANEL, filled(stage), READ_ONCE);
    };
    asm volatile("prefetch.tensormap [%0];" ::"l"(&x));
    for (int step = 0; step < min(steps, early); ++step) copy_weights(step, step);
    wait_for_inputs();
    for (int step = 0, stage = 0, round = 0; step < steps; ++step) {
      if (round) drained(stage).wait(round - 1);
      if (step >= early) copy_weights(step, stage);
      const u32 tile = shared_base() + stage * stage_bytes;
      copy_box(tile + WEIGHT_BYTES, x, first_token, (first_step + step) * PANEL, filled(stage));
      if (++stage == stages) stage = 0, ++round;
    }
  }
  __syncwarp();
  share_sums();
  constexpr int AT_ONCE = 8 << GATED;  // tokens
  if (writes) {
#pragma unroll 4
    for (int token = AT_ONCE * blockIdx.x + 4 * threadIdx.x / OUTPUTS; token < tokens; token += AT_ONCE * SPLIT) {
      const u32 address = shared_base() + 4 * (token * PITCH + own_output);
      const float scale = FP8 ? token_scales[token] : 1.f;
      const float4 gate = own[0].finish(address, scale);
      const float4 up = GATED ? own[GATED].finish(address + 4 * OUTPUTS, scale) : float4{1.f, 1.f, 1.f, 1.f};
      *reinterpret_cast<uint2*>(out + i64(first_token + token) * outputs + output) = {
          pack(activated(gate.x, ACTIVATION) * up.x, activated(gate.y, ACTIVATION) * up.y),
          pack(activated(gate.z, ACTIVATION) * up.z, activated(gate.w, ACTIVATION) * up.w)};
    }
  }
  if (SPLIT > 1) meet_cluster();  // the others are still reading this block's sums
}
