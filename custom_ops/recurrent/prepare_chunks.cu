// What scan_chunks.cuh needs of one chunk and one head, apart from the state. The grid is (chunks, heads).
// Definitions: NORMALIZE and those of scan_chunks.cuh.
#include "recurrent/key_decay.cuh"

constexpr int PITCH = CHUNK + 4;  // keeps a warp's transposed stores in different banks

// The first row and the length of a chunk, counting through all spans. Spans of padding come last.
DEVICE int2 find_chunk(const Span* spans, int span_count, int chunk) {
  for (int index = 0; index < span_count; index++) {
    const Span span = spans[index];
    if (!span.length) break;
    if (chunk * CHUNK < span.length) return {span.row + chunk * CHUNK, min(CHUNK, span.length - chunk * CHUNK)};
    chunk -= ceil_div(span.length, CHUNK);
  }
  return {0, 0};
}

// A warp's 16 rows of `tile` times all keys. What their norm multiplies the rows by goes to `norms`.
DEVICE void times_keys(float (&sums)[CHUNK / 2], float* norms, u32 tile, u32 keys) {
  const int warp = threadIdx.x / 32;
  float squares[2] = {};
  UNROLL for (int d = 0; d < KEY_STEPS; d++) {
    u32 rows[4];
    load_matrices<false>(rows, tile + by_columns(warp, d));
    UNROLL for (int i = 0; i < 4; i++) {
      const float2 two = unpack(rows[i]);
      squares[i % 2] += two.x * two.x + two.y * two.y;
    }
    UNROLL for (int j = 0; j < CHUNK / 16; j++) multiply<false>(sums + 8 * j, rows, keys + by_rows(j, d));
  }
  UNROLL for (int i = 0; i < 2; i++) {
    for (int offset = 1; offset < 4; offset *= 2) squares[i] += __shfl_xor_sync(ALL_LANES, squares[i], offset);
    if (lane() % 4 == 0) norms[16 * warp + row_of(2 * i)] = NORMALIZE ? rsqrtf(squares[i] + 1e-6f) : 1.f;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, KEY_DECAY ? 3 : 4)
    prepare_chunks(half_t* triangles, Factors* factors, const KeyDecay decayed, const half_t* query, int query_stride,
                   const half_t* key, int key_stride, const float* step, int step_stride, const float* decay,
                   int decay_stride, const float* rate, float scale, const Span* spans, int span_count) {
  __shared__ float g[CHUNK], steps[CHUNK], query_norms[CHUNK], key_norms[CHUNK];
  const u32 queries = shared_base(), keys = queries + KEY_BYTES;
  const int head = blockIdx.y, group = head / (HEADS / GROUPS), warp = threadIdx.x / 32;
  start_next_kernel();
  const int2 chunk = find_chunk(spans, span_count, blockIdx.x);
  const i64 first = chunk.x;
  const int count = chunk.y;
  wait_for_inputs();
  if (!count) return;

  copy_tokens<KEY_DIM>(queries, query + first * query_stride + group * KEY_DIM, query_stride, count);
  copy_tokens<KEY_DIM>(keys, key + first * key_stride + group * KEY_DIM, key_stride, count);
  commit_copies();
  const float head_rate = rate ? rate[head] : 1.f;
  if (KEY_DECAY) {
    float* const kept = decayed.kept + (i64(blockIdx.x) * HEADS + head) * KEY_DIM;
    sum_decays(kept, decay + first * decay_stride + head * KEY_DIM, decay_stride, head_rate, count);
  }
  if (warp == 0) {
    float before = 0.f;
    UNROLL for (int t = lane(), half = 0; half < 2; t += 32, half++) {
      float sum = t < count && !KEY_DECAY ? decay[(first + t) * decay_stride + head] * head_rate : 0.f;
      steps[t] = t < count ? step[(first + t) * step_stride + head] : 0.f;
      for (int offset = 1; offset < 32; offset *= 2)
        if (const float earlier = __shfl_up_sync(ALL_LANES, sum, offset); lane() >= offset) sum += earlier;
      g[t] = before + sum;
      before = __shfl_sync(ALL_LANES, sum, 31);
    }
  }
  wait_for_copies<0>();
  __syncthreads();
  float scores[CHUNK / 2] = {}, overlaps[CHUNK / 2] = {};
  times_keys(scores, query_norms, queries, keys);
  times_keys(overlaps, key_norms, keys, keys);
  if (KEY_DECAY) {
    store_decayed(decayed.rows + first * DECAYED_STRIDE + head * 3 * KEY_DIM, count);
    decay_products(scores, overlaps, queries, keys);
  }
  __syncthreads();

  const auto row = [&](int t) { return triangles + ((first + t) * HEADS + head) * TRIANGLES; };
  const auto write = [&](int s) { return key_norms[s] * (DELTA_RULE ? 1.f : steps[s]); };
  const auto lower = reinterpret_cast<float (*)[PITCH]>(shared_memory);  // [s][t], in place of the queries and keys
  UNROLL for (int i = 0; i < CHUNK / 2; i++) {
    const int t = 16 * warp + row_of(i), s = column_of(i);
    const float kept = s <= t ? __expf(g[t] - g[s]) * write(s) : 0.f;
    scores[i] *= kept * query_norms[t] * scale;
    if (DELTA_RULE) lower[s][t] = overlaps[i] * kept * key_norms[t] * steps[t];
    if (i % 2 && t < count) *reinterpret_cast<u32*>(row(t) + SCORES + s - 1) = pack(scores[i - 1], scores[i]);
  }
  const int own = threadIdx.x;
  if (own < count) {
    const float kept = __expf(g[own]);
    factors[(first + own) * HEADS + head] = {kept * key_norms[own], kept * query_norms[own] * scale, g[own], write(own)};
  }
  if (!DELTA_RULE) return;
  __syncthreads();
  if (own >= CHUNK) return;

  // MIXING solves (1 + lower) X = diag(steps). Each thread finds one column by substitution.
  float column[CHUNK];
  UNROLL for (int t = 0; t < CHUNK; t++) column[t] = t == own ? steps[own] : 0.f;
  UNROLL for (int s = 0; s < CHUNK; s++) {
    if (s < count) row(s)[MIXING + own] = to_half(column[s]);
    UNROLL for (int quad = (s + 1) / 4 * 4; quad < CHUNK; quad += 4) {
      const float4 four = *reinterpret_cast<const float4*>(&lower[s][quad]);
      const float at[] = {four.x, four.y, four.z, four.w};
      UNROLL for (int i = 0; i < 4; i++)
        if (quad + i > s) column[quad + i] -= at[i] * column[s];
    }
  }
}
