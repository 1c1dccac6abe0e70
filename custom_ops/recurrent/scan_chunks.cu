// Walks a span's chunks, as scan_chunks.cuh describes. Each warp keeps 16 rows of a head's state in its registers, and
// works on the transposes of U, V and the result, so that one product's sums are the next one's operand.
// The grid is (rows of all heads / 64, spans). Definitions: VALUE_DIM and those of scan_chunks.cuh.
#include "recurrent/scan_chunks.cuh"

// One stage of shared memory. The next chunk arrives in the other.
constexpr int QUERIES = 0, KEYS = KEY_BYTES, VALUES = 2 * KEY_BYTES, MATRICES = VALUES + PANEL_BYTES;
constexpr int FACTORS = MATRICES + TRIANGLES / 64 * PANEL_BYTES, KEYS_AT_END = FACTORS + CHUNK * sizeof(Factors);
constexpr int KEPT = KEYS_AT_END + KEY_BYTES;  // for the chunk's end, and then for a snapshot
constexpr int STAGE_BYTES = KEY_DECAY ? KEPT + 1024 : KEYS_AT_END;
constexpr int BLOCKS = CHUNK / 16;

#define EACH_PAIR(i, size) UNROLL for (int i = 0; i < (size); i += 2)

DEVICE u32 transposed(u32 matrix) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// sums += operand times the transpose of a lower triangle.
DEVICE void add_triangle(float (&sums)[CHUNK / 2], const u32 (&operand)[CHUNK / 4], u32 triangle) {
  UNROLL for (int s = 0; s < BLOCKS; s++) {
    UNROLL for (int t = s; t < BLOCKS; t++) multiply<false>(sums + 8 * t, operand + 4 * s, triangle + by_rows(t, s));
  }
}

// With KEY_DECAY, makes for a snapshot after `count` tokens what prepare_chunks.cu has made for the chunk's end.
// `key` and `decay` are at the chunk's first token and its head. Takes the whole block.
DEVICE void decay_until(char* keys, float* kept, const half_t* key, int key_stride, const float* decay,
                        int decay_stride, float rate, int count) {
  __syncthreads();
  if (const int d = threadIdx.x; d < KEY_DIM) {
    float later = 0.f;
    _Pragma("unroll 16") for (int s = CHUNK - 1; s >= 0; s--) {
      const float own = s < count ? to_float(key[s * key_stride + d]) : 0.f;
      reinterpret_cast<half_t*>(keys + swizzled<CHUNK>(s, d / 8))[d % 8] = to_half(own * __expf(later));
      later += s < count ? decay[s * decay_stride + d] * rate : 0.f;
    }
    kept[d] = __expf(later);
  }
  __syncthreads();
}

// Takes `state` from before a chunk to after its first `count` tokens. With KEY_DECAY, `keys` and `kept_by_key` are
// those for that point.
DEVICE void advance(float (&state)[KEY_DIM / 2], const float (&changes)[CHUNK / 2], const Factors* factors, u32 keys,
                    const float* kept_by_key, int count) {
  const float last = factors[count - 1].g, kept = __expf(last);
  const auto weighted = [&](int i) {
    const Factors own = factors[column_of(i)];  // read whether it counts or not, so that nothing branches
    return changes[i] * (__expf(column_of(i) < count ? last - own.g : -INF) * own.write);
  };
  u32 operand[CHUNK / 4];
  EACH_PAIR(i, CHUNK / 2) operand[i / 2] = pack(weighted(i), weighted(i + 1));
  UNROLL for (int i = 0; i < KEY_DIM / 2; i++) state[i] *= KEY_DECAY ? kept_by_key[column_of(i)] : kept;
  UNROLL for (int s = 0; s < BLOCKS; s++) {
    UNROLL for (int d = 0; d < KEY_STEPS; d++) multiply<true>(state + 8 * d, operand + 4 * s, keys + by_columns(s, d));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    scan_chunks(half_t* result, const half_t* triangles, const Factors* all_factors, const KeyDecay decayed,
                const half_t* query, int query_stride, const half_t* key, int key_stride, const half_t* value,
                int value_stride, const float* decay, int decay_stride, const float* rate, const float* skip,
                STATE_PARAMETERS) {
  const Batch batch{STATE_ARGUMENTS};
  const int warp = threadIdx.x / 32, block_row = blockIdx.x * 64, warp_row = block_row + 16 * warp;
  const int head = block_row / VALUE_DIM, group = head / (HEADS / GROUPS);
  start_next_kernel();
  wait_for_inputs();
  const float head_skip = skip ? skip[head] : 0.f;
  const auto pair_in = [&](float* state, int i) {
    return reinterpret_cast<float2*>(state + (warp_row + row_of(i)) * KEY_DIM + column_of(i));
  };
  const auto save = [&](float* to, const float (&state)[KEY_DIM / 2]) {
    EACH_PAIR(i, KEY_DIM / 2) *pair_in(to, i) = {state[i], state[i + 1]};
  };

  for (int index = blockIdx.y; index < prefill_count; index += gridDim.y) {
    const Span span = prefills[index];
    if (!span.length) break;
    const int start = span.end - span.length;
    i64 first_chunk = 0;
    for (int earlier = 0; KEY_DECAY && earlier < index; earlier++)
      first_chunk += ceil_div(prefills[earlier].length, CHUNK);
    const auto start_copy = [&](int done) {
      const u32 stage = shared_base() + done / CHUNK % 2 * STAGE_BYTES;
      const i64 first = span.row + done;
      const int count = span.length - done, own = min(int(threadIdx.x), count - 1);
      if (KEY_DECAY) {
        const half_t* const rows = decayed.rows + first * DECAYED_STRIDE + head * 3 * KEY_DIM;
        copy_tokens<KEY_DIM>(stage + QUERIES, rows, DECAYED_STRIDE, count);
        copy_tokens<KEY_DIM>(stage + KEYS, rows + KEY_DIM, DECAYED_STRIDE, count);
        copy_tokens<KEY_DIM>(stage + KEYS_AT_END, rows + 2 * KEY_DIM, DECAYED_STRIDE, count);
        const float* const kept = decayed.kept + ((first_chunk + done / CHUNK) * HEADS + head) * KEY_DIM;
        if (threadIdx.x < KEY_DIM / 4)
          copy_chunk(stage + KEPT + 16 * threadIdx.x, reinterpret_cast<const half_t*>(kept + 4 * threadIdx.x), true);
      } else {
        copy_tokens<KEY_DIM>(stage + QUERIES, query + first * query_stride + group * KEY_DIM, query_stride, count);
        copy_tokens<KEY_DIM>(stage + KEYS, key + first * key_stride + group * KEY_DIM, key_stride, count);
      }
      copy_tokens<64>(stage + VALUES, value + first * value_stride + block_row, value_stride, count);
      copy_tokens<TRIANGLES>(stage + MATRICES, triangles + (first * HEADS + head) * TRIANGLES, HEADS * TRIANGLES, count);
      if (threadIdx.x < CHUNK)
        copy_chunk(stage + FACTORS + threadIdx.x * sizeof(Factors),
                   reinterpret_cast<const half_t*>(all_factors + (first + own) * HEADS + head), threadIdx.x < count);
      commit_copies();
    };
    __syncthreads();  // the last span's stages have been read
    start_copy(0);
    float state[KEY_DIM / 2];
    EACH_PAIR(i, KEY_DIM / 2) {
      const float2 two = start ? *pair_in(batch.state(span.slot), i) : float2{};
      state[i] = two.x, state[i + 1] = two.y;
    }

    for (int done = 0; done < span.length; done += CHUNK) {
      const int count = min(CHUNK, span.length - done), offset = done / CHUNK % 2 * STAGE_BYTES;
      const u32 stage = shared_base() + offset;
      const Factors* const factors = reinterpret_cast<const Factors*>(shared_memory + offset + FACTORS);
      // Lane l looks for snapshots after l + 1 tokens, and after 32 more.
      const auto snapshot_after = [&](int tokens) {
        return tokens <= count ? batch.snapshot_row(span.slot, start + done + tokens) : 0;
      };
      const int snapshots[] = {snapshot_after(lane() + 1), snapshot_after(lane() + 33)};
      wait_for_copies<0>();
      __syncthreads();
      if (done + CHUNK < span.length) start_copy(done + CHUNK);

      float changes[CHUNK / 2] = {}, out[CHUNK / 2] = {};
      UNROLL for (int d = 0; d < KEY_STEPS; d++) {
        u32 rounded[4];
        EACH_PAIR(i, 8) rounded[i / 2] = pack(state[8 * d + i], state[8 * d + i + 1]);
        UNROLL for (int t = 0; t < BLOCKS; t++) {
          if (DELTA_RULE) multiply<false>(changes + 8 * t, rounded, stage + KEYS + by_rows(t, d));
          multiply<false>(out + 8 * t, rounded, stage + QUERIES + by_rows(t, d));
        }
      }
      UNROLL for (int t = 0; t < BLOCKS; t++) {
        u32 values[4];
        load_matrices<true>(values, stage + VALUES + by_rows(t, warp));
        UNROLL for (int i = 8 * t; i < 8 * t + 8; i++) {
          const float2 two = unpack(values[i % 8 / 2]);
          const float own = i % 2 ? two.y : two.x;
          changes[i] = DELTA_RULE ? own - factors[column_of(i)].read * changes[i] : own;
          out[i] = factors[column_of(i)].query * out[i] + head_skip * own;
        }
      }
      u32 operand[CHUNK / 4];
      if (DELTA_RULE) {
        EACH_PAIR(i, CHUNK / 2) operand[i / 2] = pack(changes[i], changes[i + 1]), changes[i] = changes[i + 1] = 0.f;
        add_triangle(changes, operand, stage + MATRICES + MIXING / 64 * PANEL_BYTES);
      }
      EACH_PAIR(i, CHUNK / 2) operand[i / 2] = pack(changes[i], changes[i + 1]);
      add_triangle(out, operand, stage + MATRICES + SCORES / 64 * PANEL_BYTES);
      half_t* const own_result = result + i64(span.row + done + lane() / 4) * (HEADS * VALUE_DIM) + warp_row;
      EACH_PAIR(i, CHUNK / 2) {
        const u32 two = transposed(pack(out[i], out[i + 1]));
        if (i / 4 * 8 + lane() / 4 < count)
          reinterpret_cast<u32*>(own_result + i / 4 * 8 * (HEADS * VALUE_DIM) + i / 2 % 2 * 8)[lane() % 4] = two;
      }

      float* const kept = reinterpret_cast<float*>(shared_memory + offset + KEPT);
      u64 wanted = __ballot_sync(ALL_LANES, snapshots[0]) | u64(__ballot_sync(ALL_LANES, snapshots[1])) << 32;
      for (; wanted; wanted &= wanted - 1) {
        const int tokens = __ffsll(wanted);
        float copy[KEY_DIM / 2];
        UNROLL for (int i = 0; i < KEY_DIM / 2; i++) copy[i] = state[i];
        if (const i64 first = span.row + done; KEY_DECAY)
          decay_until(shared_memory + offset + KEYS, kept + KEY_DIM, key + first * key_stride + head * KEY_DIM,
                      key_stride, decay + first * decay_stride + head * KEY_DIM, decay_stride, rate ? rate[head] : 1.f,
                      tokens);
        advance(copy, changes, factors, stage + KEYS, kept + KEY_DIM, tokens);
        save(batch.snapshot(span.slot, start + done + tokens), copy);
      }
      advance(state, changes, factors, stage + (KEY_DECAY ? KEYS_AT_END : KEYS), kept, count);
    }
    save(batch.state(span.slot), state);
  }
}
