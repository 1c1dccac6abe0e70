// The attention loop on mma.sync, for sm_80 and newer.
//
// Definitions: a block has WARPS warps, or as many teams of COLUMN_WARPS. Each takes 16 rows. Those that take the same
// rows share out every tile's keys.
#pragma once
#include "attention/softmax.cuh"

constexpr int THREADS = 32 * WARPS * COLUMN_WARPS;
// Of 16 columns each, which the column warps take in turn.
constexpr int QUERY_STEPS = COLUMN_WARPS > 1 ? KEY_PANELS : ceil_div(KEY_DIM, 32) * 2;
// The most keys whose scores a warp holds at once. A wide head leaves few registers for them.
constexpr int MOST_STEP_KEYS = COLUMN_WARPS > 1 || KEY_DIM > 128 || VALUE_DIM > 128 ? 32 : 64;

DEVICE int column_warp() { return threadIdx.x / 32 % COLUMN_WARPS; }
DEVICE int team() { return threadIdx.x / 32 / COLUMN_WARPS; }

#if FP8_CACHE
#include "attention/attention_tiles_fp8.cuh"
#else
#include "attention/attention_tiles.cuh"
#endif

// Gives all column warps the same totals of their scores, through the shared memory that follows the stages.
template <int N>
DEVICE void sum_over_columns(float (&scores)[N]) {
  float4* own = reinterpret_cast<float4*>(shared_memory + STAGES * STAGE_BYTES) + threadIdx.x;
  UNROLL for (int i = 0; i < N; i += 4) own[i / 4 * THREADS] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
  __syncthreads();
  UNROLL for (int i = 0; i < N; i += 4) {
    UNROLL for (int warp = 0; warp < COLUMN_WARPS; warp++) {
      const float4 loaded = own[i / 4 * THREADS + (warp - column_warp()) * 32];
      const float part[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
      UNROLL for (int j = 0; j < 4; j++) scores[i + j] = warp ? scores[i + j] + part[j] : part[j];
    }
  }
}

// Earlier kernels may still be writing the cache, but L2 is coherent, so it can be filled from there already.
DEVICE void prefetch(const Batch& batch, const Work& work, int tiles) {
  const int first = work.key_in_turn(0);
  const int end = min(work.end, first + tiles * KEYS);
  const auto fetch = [](const cache_t* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); };
  constexpr int LINE = 128 / sizeof(cache_t);
  for (int key = first + threadIdx.x; key < end; key += THREADS) {
    const u32 row = work.cache_row(batch, key);
    UNROLL for (int column = 0; column < KEY_DIM; column += LINE) fetch(work.in_cache(batch.keys, row) + column);
    if (!LATENT)
      UNROLL for (int column = 0; column < VALUE_DIM; column += LINE) fetch(work.in_cache(batch.values, row) + column);
  }
}

DEVICE u32 stage_of(int turn) { return shared_base() + turn % STAGES * STAGE_BYTES; }

// Starts copying the tile of this turn, if there is one, as a group of its own.
DEVICE void start_copy(const Batch& batch, const Work& work, int turn) {
  if (turn < work.tiles()) copy_stage(stage_of(turn), batch, work, CacheTile<THREADS>(batch, work, turn));
  commit_copies();
}

// Attends with 16 ROW_TEAMS rows. Takes the whole block, and leaves shared memory free.
template <int ROW_TEAMS>
DEVICE Softmax<WARP_DIM> attend(const Batch& batch, const Work& work) {
  constexpr int WARP_KEYS = KEYS / (WARPS / ROW_TEAMS);
  constexpr int STEP_KEYS = WARP_KEYS < MOST_STEP_KEYS ? WARP_KEYS : MOST_STEP_KEYS;
  const int tiles = work.tiles();
  const int first_row = team() % ROW_TEAMS * 16;
  const int first_key = team() / ROW_TEAMS * WARP_KEYS;
  // A warp with no rows only copies. Column warps cannot stay out, since they meet at the block's barrier.
  const bool computes = ROW_TEAMS == 1 || COLUMN_WARPS > 1 || first_row < work.rows();
  Softmax<WARP_DIM> softmax(work, first_row);
  u32 query[4 * QUERY_STEPS];
  const half_t* const query_rows[2] = {work.query(batch, softmax.row(0)), work.query(batch, softmax.row(1))};
  UNROLL for (int i = 0; i < 4 * QUERY_STEPS; i++) {
    const int chunk = (i / 4 * COLUMN_WARPS + column_warp()) * 2 + i / 2 % 2;
    query[i] = chunk * 8 < KEY_DIM ? query_pair(reinterpret_cast<const u32*>(query_rows[i % 2]), chunk) : 0;
  }
  _Pragma("unroll 1") for (int turn = 0; turn < STAGES; turn++) start_copy(batch, work, turn);
  prepare_query(query);

  for (int turn = 0; turn < tiles; turn++) {
    wait_for_copies<STAGES - 1>();
    _Pragma("unroll 1") for (int step = 0; step < WARP_KEYS; step += STEP_KEYS) {
      if (step == 0 || COLUMN_WARPS > 1) __syncthreads();
      if (!computes) break;
      const u32 keys = stage_of(turn) + (first_key + step) * KEY_PITCH;
      float scores[STEP_KEYS / 2] = {};
      add_scores(scores, query, keys);
      if (COLUMN_WARPS > 1) sum_over_columns(scores);
      softmax.weigh(batch, scores, work.key_in_turn(turn) + first_key + step);
      softmax.rescale();
      add_values(softmax.out, scores, keys);
    }
    __syncthreads();
    start_copy(batch, work, turn + STAGES);
  }
  order_columns(softmax.out);
  return softmax;
}

// Attends, and merges the results of the warps that shared out the keys, for the first `rows` of at most MOST_ROWS.
// `store(row, slice)` gets each merged slice. Shared memory is in use until the block's next barrier.
template <int ROW_TEAMS, int MOST_ROWS, class Store>
DEVICE void attend_and_merge(const Batch& batch, const Work& work, int rows, Store store) {
  constexpr int KEY_TEAMS = WARPS / ROW_TEAMS;
  PartialRow* const by_warp = reinterpret_cast<PartialRow*>(shared_memory);
  const auto own_row = [&](int row) { return by_warp + team() / ROW_TEAMS * MOST_ROWS + row; };
  attend<ROW_TEAMS>(batch, work).store_partials(rows, column_warp() * WARP_DIM, own_row);
  __syncthreads();
  for (int i = threadIdx.x; i < rows * SLICES; i += THREADS) {
    const int row = i / SLICES;
    Slice slice = {i % SLICES * 8};
    slice.merge<KEY_TEAMS>(KEY_TEAMS, [&](int warp) { return by_warp + warp * MOST_ROWS + row; });
    store(row, slice);
  }
}
