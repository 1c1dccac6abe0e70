// out = (x @ weight.T) * scales * weight_scales + bias on FP8 codes, for the batches of a decode step on Hopper.
//
// The weights are wgmma's left operand, 64 output channels for each of CONSUMERS warpgroups, so that the other can be
// as few as TOKENS rows of x. One more warp keeps a ring of tiles filled, and starts on the weights before
// wait_for_inputs(). A layer has too few channels to occupy every multiprocessor, so the SPLIT blocks of a cluster
// take a part of the columns each, and add up their sums through each other's shared memory.
// The grid is (SPLIT, tiles of tokens, tiles of channels).
#include "mma.cuh"
#include "wgmma.cuh"

constexpr int CHANNELS = 64 * CONSUMERS, DEPTH = 128, MAX_STAGES = 16;
constexpr int WEIGHT_BYTES = CHANNELS * DEPTH, STAGE_BYTES = WEIGHT_BYTES + TOKENS * DEPTH;
constexpr int PITCH = CHANNELS + 4;  // of the sums, [TOKENS, CHANNELS], which take the ring's place at the end

struct __align__(64) TensorMap {
  char opaque[128];
};

DEVICE void expect_bytes(Barrier barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier.address), "r"(bytes) : "memory");
}

// What lies outside the matrix arrives as zeros.
DEVICE void copy_tile(u32 to, const TensorMap& from, int row, int column, Barrier done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(to), "l"(&from), "r"(column), "r"(row), "r"(done.address) : "memory");
}

#define SLOTS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SLOTS_16 SLOTS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_FP8(N, SLOTS, OPERANDS, ...)                                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" SLOTS "}, " OPERANDS ", 1, 1, 1;" \
               : __VA_ARGS__ : "l"(a), "l"(b))

// c[64 x TOKENS] += a[64 x 32] b[TOKENS x 32]^T
DEVICE void multiply_codes(float* c, u64 a, u64 b) {
  if constexpr (TOKENS == 16) WGMMA_FP8(16, SLOTS_8, "%8, %9", FLOATS_4(c, 0), FLOATS_4(c, 4));
  else if constexpr (TOKENS == 32) WGMMA_FP8(32, SLOTS_16, "%16, %17", FLOATS_16(c, 0));
  else if constexpr (TOKENS == 64) WGMMA_FP8(64, SLOTS_32, "%32, %33", FLOATS_32(c));
  else UNROLL for (int done = 0; done < TOKENS; done += 128, c += 64, b += 128 * DEPTH / 16)
    WGMMA_FP8(128, SLOTS_64, "%64, %65", FLOATS_64(c));
}

DEVICE void sync_cluster() {
  if (SPLIT == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

DEVICE float4 load_from_block(int block, u32 address) {
  if (SPLIT > 1) asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(address));
  return v;
}

extern "C" __global__ void __launch_bounds__(128 * CONSUMERS + 32)
#if SPLIT > 1
__cluster_dims__(SPLIT, 1, 1)
#endif
fp8_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, half_t* out,
           const float* scales, const float* weight_scales, const half_t* bias, int rows, int outputs, int width,
           int stages) {
  __shared__ u64 barriers[2][MAX_STAGES];
  __shared__ float token_scales[TOKENS];
  const auto filled = [&](int stage) { return Barrier{u32(__cvta_generic_to_shared(&barriers[0][stage]))}; };
  const auto drained = [&](int stage) { return Barrier{u32(__cvta_generic_to_shared(&barriers[1][stage]))}; };
  const int first_token = blockIdx.y * TOKENS, first_channel = blockIdx.z * CHANNELS;
  const int tokens = min(TOKENS, rows - first_token), all_steps = ceil_div(width, DEPTH);
  const int first_step = all_steps * blockIdx.x / SPLIT, steps = all_steps * (blockIdx.x + 1) / SPLIT - first_step;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const bool consumes = warp < 4 * CONSUMERS;

  start_next_kernel();
  if (threadIdx.x < stages) filled(threadIdx.x).init(1), drained(threadIdx.x).init(4 * CONSUMERS);
  fence_copies();
  __syncthreads();

  // At the end a consumer thread writes four channels of every eighth token.
  const int own_channel = 4 * threadIdx.x % CHANNELS, channel = first_channel + own_channel;
  const bool writes = consumes && channel < outputs;
  const float4 factors = writes ? *reinterpret_cast<const float4*>(weight_scales + channel) : float4{};
  const uint2 offsets = writes && bias ? *reinterpret_cast<const uint2*>(bias + channel) : uint2{};
  float sums[TOKENS / 2] = {};

  if (consumes) {
    wait_for_inputs();
#pragma unroll 1
    for (int i = threadIdx.x; i < tokens; i += 128 * CONSUMERS) token_scales[i] = scales[first_token + i];
    for (int step = 0, stage = 0, round = 0; step < steps; ++step) {
      const u32 tile = shared_base() + stage * STAGE_BYTES;
      const u64 a = describe(tile + warp / 4 * 64 * DEPTH, 16), b = describe(tile + WEIGHT_BYTES, 16);
      filled(stage).wait(round);
      pin(sums);
      wgmma_begin();
      UNROLL for (int k = 0; k < DEPTH / 16; k += 2) multiply_codes(sums, a + k, b + k);
      wgmma_commit();
      wgmma_wait<0>(sums);
      if (lane() == 0) drained(stage).arrive();
      if (++stage == stages) stage = 0, ++round;
    }
  } else if (lane() == 0) {
    const auto copy_weights = [&](int step, int stage) {
      expect_bytes(filled(stage), STAGE_BYTES);
      copy_tile(shared_base() + stage * STAGE_BYTES, weight, first_channel, (first_step + step) * DEPTH, filled(stage));
    };
    asm volatile("prefetch.tensormap [%0];" ::"l"(&x));
    for (int step = 0; step < min(steps, stages); ++step) copy_weights(step, step);
    wait_for_inputs();
    for (int step = 0, stage = 0, round = 0; step < steps; ++step) {
      if (round) drained(stage).wait(round - 1), copy_weights(step, stage);
      const u32 tile = shared_base() + stage * STAGE_BYTES + WEIGHT_BYTES;
      copy_tile(tile, x, first_token, (first_step + step) * DEPTH, filled(stage));
      if (++stage == stages) stage = 0, ++round;
    }
  }
  __syncwarp();
  __syncthreads();

  if (consumes) {
    float* const mine = reinterpret_cast<float*>(shared_memory) + lane() % 4 * 2 * PITCH + warp * 16 + lane() / 4;
    UNROLL for (int i = 0; i < TOKENS / 2; ++i) mine[(i / 4 * 8 + i % 2) * PITCH + i / 2 % 2 * 8] = sums[i];
  }
  sync_cluster();
  if (writes) {
    const float2 low = unpack(offsets.x), high = unpack(offsets.y);
#pragma unroll 4
    for (int token = 8 * blockIdx.x + 4 * threadIdx.x / CHANNELS; token < tokens; token += 8 * SPLIT) {
      float4 sum = {};
      UNROLL for (int block = 0; block < SPLIT; ++block) {
        const float4 part = load_from_block(block, shared_base() + 4 * (token * PITCH + own_channel));
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      const float scale = token_scales[token];
      *reinterpret_cast<uint2*>(out + i64(first_token + token) * outputs + channel) = {
          pack(sum.x * scale * factors.x + low.x, sum.y * scale * factors.y + low.y),
          pack(sum.z * scale * factors.z + high.x, sum.w * scale * factors.w + high.y)};
    }
  }
  if (SPLIT > 1) sync_cluster();  // the others are still reading this block's sums
}
