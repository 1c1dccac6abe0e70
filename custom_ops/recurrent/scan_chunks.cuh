// The recurrence of scan.py on tensor cores, CHUNK tokens at a time.
//
// Let g be the running sum of a chunk's log decays, S the state before it, and Q and K have any norm applied. Then
//   U = MIXING (V - exp(g) K S^T) are the changes that its tokens make to the state. Without the delta rule U = V,
//   result = exp(g) Q S^T + SCORES U, and
//   the state after token t is exp(g[t]) S + the sum over s <= t of exp(g[t] - g[s]) outer(U[s], K[s]).
// The triangles MIXING and SCORES do not depend on S, so prepare_chunks.cu computes them for all chunks at once, and
// scan_chunks.cu walks each span. Norms, steps and the scale go into these and the Factors: Q and K are never rounded.
//
// With KEY_DECAY each value of the key has its own g. The decays then go into copies of Q and K, and not the Factors.
// Definitions: GROUPS, HEADS, KEY_DIM, KEY_DECAY, DELTA_RULE and those of state.cuh.
#pragma once
#include "csrc/mma.cuh"
#include "recurrent/state.cuh"

constexpr int CHUNK = 64, THREADS = 128, KEY_STEPS = KEY_DIM / 16;
constexpr int SCORES = 0, MIXING = CHUNK, TRIANGLES = (1 + DELTA_RULE) * CHUNK;  // each token has a row for each head
constexpr int PANEL_BYTES = CHUNK * 128, KEY_BYTES = KEY_DIM / 64 * PANEL_BYTES;

struct alignas(16) Factors {  // of a token and a head
  float read;                 // exp(g) times the key's norm
  float query;                // exp(g) times the query's
  float g, write;             // the key's norm, and without the delta rule its step
};

struct KeyDecay {  // what prepare_chunks.cu hands on with KEY_DECAY
  half_t* rows;    // [tokens, HEADS, 3, KEY_DIM]: exp(g) Q, exp(g) K, and K decayed to the end of its chunk
  float* kept;     // [chunks, HEADS, KEY_DIM]: exp(g) at the end of a chunk
};

constexpr int DECAYED_STRIDE = HEADS * 3 * KEY_DIM;

// Starts copying WIDTH values of each token of a chunk, and zeros from token `count` on.
template <int WIDTH>
DEVICE void copy_tokens(u32 target, const half_t* first, int stride, int count) {
  const int own_row = threadIdx.x / 8, own_chunk = threadIdx.x % 8;
  UNROLL for (int row = 0; row < CHUNK; row += THREADS / 8) {
    const half_t* const source = first + min(row + own_row, count - 1) * stride + 8 * own_chunk;
    UNROLL for (int panel = 0; panel < WIDTH / 64; panel++)
      copy_chunk(target + swizzled<CHUNK>(own_row, own_chunk) + row * 128 + panel * PANEL_BYTES, source + 64 * panel,
                 row + own_row < count);
  }
}

// A lane's address for load_matrices, in the 16 x 16 block (row, column) of a tile. Its quarters come by row or column.
DEVICE u32 by_rows(int row, int column) {
  return swizzled<CHUNK>(lane() / 16 * 8 + lane() % 8, 2 * column + lane() / 8 % 2) + row * 16 * 128;
}

DEVICE u32 by_columns(int row, int column) {
  return swizzled<CHUNK>(lane() % 16, 2 * column + lane() / 16) + row * 16 * 128;
}

// Where a lane's i-th sum lies in a warp's 16 rows.
DEVICE int row_of(int i) { return i / 2 % 2 * 8 + lane() / 4; }
DEVICE int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
