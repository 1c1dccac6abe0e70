// packed_tiles.cu's product on Hopper, for tiles of 128 pairs by 16 strips. Each SM has one block, which takes tiles in
// turn. Its first warpgroup fills a ring of stages: it gathers the pairs' rows, and copies the slabs. Each warp of the
// other two widens two strips. While one warpgroup widens, the other has the tensor cores.
// Definitions: STAGES and those of the header.
#include "csrc/ring.cuh"
#include "csrc/wgmma_heights.cuh"
#include "experts/packed_product.cuh"

constexpr int ROWS = 128;
constexpr int STRIPS = 16;
constexpr int SLABS_START = ROWS * SLAB_COLUMNS * 2;                                   // within a stage
constexpr int STAGE_BYTES = ceil_div(SLABS_START + STRIPS * SLAB_BYTES, 1024) * 1024;  // as the swizzle is aligned

DEVICE Ring<STAGES, STAGE_BYTES> ring() { return {shared_base(), shared_base() + STAGES * STAGE_BYTES}; }

// Calls visit(tile, first strip, steps) for this block's share.
template <class Visit>
DEVICE void for_each_tile(const Product& product, const Tile* tiles, int most_tiles, Visit visit) {
  for_each_part(tiles, most_tiles, ceil_div(strip_count(product), STRIPS), [&](const Tile& tile, int part) {
    visit(tile, part * STRIPS, tile.expert < product.experts ? slab_count(product) : 0);
  });
}

DEVICE void produce(const Product& product, const int* order, const Tile* tiles, int most_tiles) {
  const int own_row = threadIdx.x / 8;
  const int own_chunk = threadIdx.x % 8;
  u32 use = 0;
  for_each_tile(product, tiles, most_tiles, [&](const Tile& tile, int first_strip, int steps) {
    const half_t* rows[ROWS / 16];
    UNROLL for (int i = 0; i < ROWS / 16; i++)
      rows[i] = product.row(order[tile.first + min(16 * i + own_row, tile.count - 1)]);
    const char* const slabs = first_slab(product, tile.expert, first_strip + own_row);
#pragma unroll 1
    for (int step = 0; step < steps; step++, use++)
      ring().fill(use, [&](u32 stage) {
        // Eight threads share a slab.
        const u32 target = stage + SLABS_START + own_row * SLAB_BYTES + 16 * own_chunk;
        const char* const source = slabs + step * SLAB_BYTES + 16 * own_chunk;
        UNROLL for (int byte = 0; byte < SLAB_BYTES; byte += 128)
          if (byte + 16 * own_chunk < SLAB_BYTES)
            copy_chunk(target + byte, reinterpret_cast<const half_t*>(source + byte), true);
        // Rows past the tile's end keep whatever they held. Their results are never stored.
        UNROLL for (int panel = 0; panel < 2; panel++) {
          const int chunk = 8 * panel + own_chunk;
          const int input = step * SLAB_COLUMNS + 8 * chunk;
          const u32 first_row = stage + swizzled<ROWS>(own_row, chunk);
          UNROLL for (int i = 0; i < ROWS / 16; i++)
            if (16 * i + own_row < tile.count)
              copy_chunk(first_row + i * 16 * 128, rows[i] + min(input, product.inputs - 8), input < product.inputs);
        }
      });
  });
  wait_for_all_copies();
}

// Multiplies and stores a tile of up to HEIGHT pairs.
template <int HEIGHT>
DEVICE void multiply(const Product& product, Tile tile, const int* pairs, int first_strip, int steps, u32& use) {
  const int own_strip = 2 * (threadIdx.x / 32 - 4);
  float sums[2][HEIGHT / 2] = {};
#pragma unroll 1
  for (int step = 0; step < steps; step++, use++) {
    const u32 stage = ring().acquire(use);
    fence_copies();
    const char* const own = shared_memory + (stage - shared_base()) + SLABS_START + own_strip * SLAB_BYTES;
    const Slab slabs[] = {Slab(own), Slab(own + SLAB_BYTES)};
    UNROLL for (int panel = 0; panel < 2; panel++) {
      u32 weights[8][4];
      UNROLL for (int i = 0; i < 8; i++) {
        slabs[i % 2].widen(4 * panel + i / 2, weights[i]);
        UNROLL for (int j = 0; j < 4; j++) asm volatile("" : "+r"(weights[i][j]));  // Finish them before the fence.
      }
      const u64 rows = describe(stage + panel * ROWS * 128, 16);
      pin(sums[0]);
      pin(sums[1]);
      wgmma_begin();
      UNROLL for (int i = 0; i < 8; i++) add_product<HEIGHT>(sums[i % 2], weights[i], rows + i / 2 * 2);
      wgmma_commit();
      wgmma_wait<0>(sums[0]);
      pin(sums[1]);
    }
    ring().release(use);
  }
  UNROLL for (int i = 0; i < 2; i++) store_strip(product, sums[i], tile, pairs, first_strip + own_strip + i);
}

// `order` and `tiles` come from sort_by_expert.
extern "C" __global__ void __launch_bounds__(384, 1)
    packed_tiles_wgmma(Product product, const int* order, const Tile* tiles, int most_tiles) {
  if (threadIdx.x == 0) {
    ring().init(128, 8);
    fence_copies();
  }
  __syncthreads();
  start_next_kernel();
  wait_for_inputs();
  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    produce(product, order, tiles, most_tiles);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    u32 use = 0;
    for_each_tile(product, tiles, most_tiles, [&](const Tile& tile, int first_strip, int steps) {
      // The shuffle tells the compiler that the branch is uniform.
      const bool is_short = __shfl_sync(ALL_LANES, tile.count, 0) <= ROWS / 2;
      if (is_short) multiply<ROWS / 2>(product, tile, order + tile.first, first_strip, steps, use);
      else multiply<ROWS>(product, tile, order + tile.first, first_strip, steps, use);
    });
  }
}
