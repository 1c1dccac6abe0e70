// The attention loop on mma.sync, for sm_80 and newer.
//
// Definitions: a block has ROW_WARPS x KEY_WARPS warps. Each takes 16 rows and its share of every tile's keys.
#pragma once
#include "attention.cuh"

constexpr int THREADS = 32 * ROW_WARPS * KEY_WARPS;
constexpr int ROWS = 16 * ROW_WARPS;
constexpr int WARP_KEYS = KEYS / KEY_WARPS;

DEVICE int key_warp() { return threadIdx.x / 32 / ROW_WARPS; }

// c[16 x 8] += a[16 x 16] b[16 x 8]
DEVICE void mma(float* c, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF_PTX "." HALF_PTX
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// c[16 x 16] += a[16 x 16] b[16 x 16], each lane giving the address of one 16-byte row of b's four quarters.
template <bool TRANSPOSE>
DEVICE void multiply(float* c, const u32* a, u32 address) {
  u32 b[4];
#define LOAD_MATRICES(HOW)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])                          \
               : "r"(address)                                                            \
               : "memory")
  if (TRANSPOSE) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
  mma(c, a, b);
  mma(c + 4, a, b + 2);
}

// Takes the whole block, and leaves shared memory free.
DEVICE Softmax<DIM> attend(const Batch& batch, const Work& work) {
  const int tiles = work.tiles();
  const auto stage_of = [](int tile) { return shared_base() + tile % STAGES * 2 * TILE_BYTES; };
  const auto start_copy = [&](int tile) {
    if (tile < tiles) {
      const CacheTile<THREADS> source(batch, work, tile);
      source.copy(stage_of(tile), work, batch.keys);
      source.copy(stage_of(tile) + TILE_BYTES, work, batch.values);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  Softmax<DIM> softmax(work, threadIdx.x / 32 % ROW_WARPS * 16);
  u32 query[DIM / 4];
  UNROLL for (int i = 0; i < DIM / 4; i++) {
    const u32* row = reinterpret_cast<const u32*>(work.query(batch, softmax.row(i % 2)));
    query[i] = i / 2 * 8 < HEAD_DIM ? row[i / 2 * 4 + lane() % 4] : 0;
  }
  _Pragma("unroll 1") for (int tile = 0; tile < STAGES; tile++) start_copy(tile);

  const int first_key = key_warp() * WARP_KEYS;
  for (int tile = 0; tile < tiles; tile++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    __syncthreads();
    const u32 keys = stage_of(tile) + first_key * 128, values = keys + TILE_BYTES;

    float scores[WARP_KEYS / 2] = {};
    UNROLL for (int d = 0; d < DIM / 16; d++) {
      const u32 address = keys + swizzled<KEYS>(lane() / 16 * 8 + lane() % 8, d % 4 * 2 + lane() / 8 % 2);
      UNROLL for (int k = 0; k < WARP_KEYS / 16; k++)
        multiply<false>(scores + 8 * k, query + 4 * d, address + swizzled<KEYS>(16 * k, d / 4 * 8));
    }
    softmax.weigh(batch, scores, work.begin + tile * KEYS + first_key);
    softmax.rescale();
    u32 weights[WARP_KEYS / 4];
    round_weights(weights, scores);
    UNROLL for (int k = 0; k < WARP_KEYS / 16; k++) {
      UNROLL for (int d = 0; d < DIM / 16; d++) {
        const u32 address = values + swizzled<KEYS>(lane() % 16, d % 4 * 2 + lane() / 16);
        multiply<true>(softmax.out + 8 * d, weights + 4 * k, address + swizzled<KEYS>(16 * k, d / 4 * 8));
      }
    }
    __syncthreads();
    start_copy(tile + STAGES);
  }
  return softmax;
}
