// expert_linear.cu's product on Hopper, for tiles of 128 pairs by 256 rows of a weight. Each multiprocessor has one
// block, which takes tiles in turn. Its first warpgroup fills a ring of stages: it gathers the pairs' rows, and has the
// TMA bring the weights. The other two multiply 64 pairs each, and store while the next tile arrives.
// Definitions: those of expert_product.cuh.
#include "experts/expert_product.cuh"
#include "csrc/ring.cuh"
#include "csrc/tma.cuh"
#include "csrc/wgmma_heights.cuh"

constexpr int ROWS = 128, BOX = 128, DEPTH = 64, STAGES = 4;  // a stage has two boxes of weights
constexpr int RESULTS = 2 * BOX >> GATED;                     // if gated, one box is the gate's
constexpr int BOX_BYTES = BOX * DEPTH * 2, STAGE_BYTES = ROWS * DEPTH * 2 + 2 * BOX_BYTES;
constexpr int STAGING = STAGES * STAGE_BYTES, WARP_STAGING = 16 * BOX * 2, BARRIERS = STAGING + 8 * WARP_STAGING;
constexpr int SCALES = BARRIERS + 16 * STAGES;  // for each stage, the scales of its 32 blocks of eight rows

DEVICE Ring<STAGES, STAGE_BYTES> ring() { return {shared_base(), shared_base() + BARRIERS}; }

// Calls visit(tile, first column, steps) for this block's share.
template <class Visit>
DEVICE void for_each_tile(const Product& product, const Tile* tiles, int most_tiles, Visit visit) {
  for_each_part(tiles, most_tiles, ceil_div(product.outputs, RESULTS), [&](const Tile& tile, int part) {
    visit(tile, part * RESULTS, tile.expert < product.experts ? ceil_div(product.inputs, DEPTH) : 0);
  });
}

DEVICE void produce(const Product& product, const TensorMap& map, const int* order, const Tile* tiles, int most_tiles) {
  const int own_row = threadIdx.x / 8, own_chunk = threadIdx.x % 8;
  u32 use = 0;
  for_each_tile(product, tiles, most_tiles, [&](const Tile& tile, int first_column, int steps) {
    const half_t* sources[ROWS / 16];
    UNROLL for (int i = 0; i < ROWS / 16; i++)
      sources[i] = product.row(order[tile.first + min(16 * i + own_row, tile.count - 1)]);
    const int box = threadIdx.x / 32;
    const int channel = product.channel(tile.expert, first_column + (GATED ? 0 : box * BOX), GATED && box);
    const int scaled_column = first_column + 8 * (GATED ? lane() % 16 : lane());
    const float* const scales = product.block_scales(product.channel(tile.expert, scaled_column, GATED && lane() / 16));
#pragma unroll 1
    for (int step = 0; step < steps; step++, use++)
      ring().fill(use, [&](u32 stage) {
        if (SCALED_BLOCKS && box == 2) {
          const u32 target = shared_base() + SCALES + use % STAGES * 128 + 4 * lane();
          asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(scales + step) : "memory");
        }
        if (box < 2 && !lane()) {
          expect_bytes(ring().filled(use), BOX_BYTES);
          copy_box(stage + ROWS * 128 + box * BOX_BYTES, map, channel, step * DEPTH * 2, ring().filled(use));
        }
        const int input = step * DEPTH + own_chunk * 8;
        // Rows past the tile's end keep whatever they held. Their results are never stored.
        UNROLL for (int i = 0; i < ROWS / 16; i++)
          if (16 * i + own_row < tile.count)
            copy_chunk(stage + swizzled<ROWS>(own_row, own_chunk) + i * 16 * 128,
                       sources[i] + min(input, product.inputs - 8), input < product.inputs);
      });
  });
  wait_for_all_copies();
}

// Adds the products of a tile's stages to a warpgroup's `sums`.
DEVICE void multiply(float (&sums)[BOX], int group_row, int steps, u32& use) {
  for (int step = 0; step < steps; step++, use++) {
    const u32 stage = ring().acquire(use);
    fence_copies();
    const u64 rows = describe(stage + group_row * 128, 16), weights = describe(stage + ROWS * 128, 16);
    pin(sums);
    wgmma_begin();
    UNROLL for (int d = 0; d < DEPTH / 16; d++) add_product<2 * BOX>(sums, rows + 2 * d, weights + 2 * d);
    wgmma_commit();
    wgmma_wait<1>(sums);
    if (step) ring().release(use - 1);
  }
  wgmma_wait<0>(sums);
  if (steps) ring().release(use - 1);
}

// The same where each stage has scales of its own. There are registers for the products of one box at a time, and
// while one warpgroup scales those, the other has the tensor cores.
DEVICE void multiply_blocks(float (&sums)[BOX], int group_row, int steps, u32& use) {
  float part[BOX / 2] = {};
  for (int step = 0; step < steps; step++, use++) {
    const float* const scales = reinterpret_cast<const float*>(shared_memory + SCALES + use % STAGES * 128);
    const u32 stage = ring().acquire(use);
    fence_copies();
    const u64 rows = describe(stage + group_row * 128, 16);
    UNROLL for (int box = 0; box < 2; box++) {
      const u64 weights = describe(stage + ROWS * 128 + box * BOX_BYTES, 16);
      pin(part);
      wgmma_begin();
      UNROLL for (int d = 0; d < DEPTH / 16; d++)
        asm volatile("{.reg .pred add; setp.ne.b32 add, %66, 0;" PRODUCT(128) " {" SLOTS_64 "}, %64, %65, add, 1, 1;}"
                     : FLOATS_64(part)
                     : "l"(rows + 2 * d), "l"(weights + 2 * d), "r"(d));
      wgmma_commit();
      wgmma_wait<0>(part);
      UNROLL for (int i = 0; i < BOX / 2; i++) sums[box * BOX / 2 + i] += scales[16 * box + i / 4] * part[i];
    }
    __syncwarp();
    ring().release(use);
  }
}

DEVICE void consume(const Product& product, const int* order, const Tile* tiles, int most_tiles) {
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32 - 4, 0), group_row = warp / 4 * 64;  // known to be uniform
  const auto staged = [&](int row, int chunk) {
    return shared_memory + STAGING + warp * WARP_STAGING + swizzled<16>(row, chunk);
  };
  u32 use = 0;
  for_each_tile(product, tiles, most_tiles, [&](const Tile& tile, int first_column, int steps) {
    const int count = __shfl_sync(ALL_LANES, tile.count, 0);
    if (count <= group_row) {
      for (int step = 0; step < steps; step++, use++) {
        ring().acquire(use);
        __syncwarp();
        ring().release(use);
      }
      return;
    }
    const int own_pair = order[tile.first + min(16 * warp + lane() % 16, count - 1)];
    const float own_scale = product.row_scale(own_pair);
    float sums[BOX] = {};
    if constexpr (SCALED_BLOCKS) multiply_blocks(sums, group_row, steps, use);
    else multiply(sums, group_row, steps, use);

    // Through shared memory, so that each row leaves in pieces of 16 bytes.
    const float2 row_scales = {__shfl_sync(ALL_LANES, own_scale, lane() / 4),
                               __shfl_sync(ALL_LANES, own_scale, lane() / 4 + 8)};
    UNROLL for (int box = 0; box < RESULTS / BOX; box++) {
      const int box_column = first_column + box * BOX;
      UNROLL for (int chunk = 0; chunk < BOX / 8; chunk++) {
        const float* const own = sums + box * BOX / 2 + 4 * chunk;
        const int column = box_column + 8 * chunk + lane() % 4 * 2;
        const uint2 results = product.finish(own, own + GATED * BOX / 2, tile.expert, column, row_scales);
        reinterpret_cast<u32*>(staged(lane() / 4, chunk))[lane() % 4] = results.x;
        reinterpret_cast<u32*>(staged(lane() / 4 + 8, chunk))[lane() % 4] = results.y;
      }
      __syncwarp();
      UNROLL for (int i = 0; i < 8; i++) {
        const int row = 2 * i + lane() / 16, column = box_column + lane() % 16 * 8;
        const i64 pair = __shfl_sync(ALL_LANES, own_pair, row);
        const uint4 piece = *reinterpret_cast<const uint4*>(staged(row, lane() % 16));
        if (16 * warp + row < count && column < product.outputs)
          *reinterpret_cast<uint4*>(product.result + pair * product.outputs + column) = piece;
      }
      __syncwarp();
    }
  });
}

// `order` and `tiles` come from sort_by_expert. `map` describes the weights of all experts as one matrix.
extern "C" __global__ void __launch_bounds__(384, 1) expert_linear_wgmma(
    const __grid_constant__ TensorMap map, Product product, const int* order, const Tile* tiles, int most_tiles) {
  if (threadIdx.x == 0) ring().init(128 + 2, 8), fence_copies();
  __syncthreads();
  start_next_kernel();
  wait_for_inputs();
  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    produce(product, map, order, tiles, most_tiles);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume(product, order, tiles, most_tiles);
  }
}
