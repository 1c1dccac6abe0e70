// attention_tiles.cuh for an FP8 cache, which stays FP8 in shared memory and is widened in registers.
// The products are in float16 whatever the model's type, since widening to bfloat16 takes four times the instructions.
//
// ldmatrix moves 16-bit units, so a lane gets other columns than mma expects. The queries are read in the keys' order,
// and the result is put back in order once, at the end.
#pragma once

static_assert(KEY_DIM % 16 == 0 && (LATENT || VALUE_DIM % 16 == 0));

// A row is a key and then, unless the cache is latent, its value. An odd number of chunks spreads rows over the banks.
constexpr int KEY_CHUNKS = QUERY_STEPS * COLUMN_WARPS;
constexpr int ROW_CHUNKS = KEY_CHUNKS + (LATENT ? 0 : PADDED_DIM / 16);
constexpr int KEY_PITCH = 16 * (ROW_CHUNKS + 1);
constexpr int STAGE_BYTES = KEYS * KEY_PITCH;
constexpr bool IS_PADDED = 16 * ROW_CHUNKS != KEY_DIM + (LATENT ? 0 : VALUE_DIM);

DEVICE void copy_stage(u32 stage, const Batch& batch, const Work& work, const CacheTile<THREADS>& source) {
  UNROLL for (int i = 0; i < source.COUNT; i++) {
    const int row = threadIdx.x / 8 + i * source.STEP;
    UNROLL for (int first = 0; first < ROW_CHUNKS; first += 8) {
      const int chunk = first + threadIdx.x % 8;
      const bool is_key = chunk < KEY_CHUNKS;
      const int column = 16 * (is_key ? chunk : chunk - KEY_CHUNKS);
      const bool real = !IS_PADDED || column < (is_key ? KEY_DIM : VALUE_DIM);
      const cache_t* part = (is_key ? batch.keys : batch.values) + (real ? column : 0);
      if ((KEYS % source.STEP == 0 || row < KEYS) && chunk < ROW_CHUNKS)
        copy_cached(stage + row * KEY_PITCH + 16 * chunk, work.in_cache(part, source.rows[i]), real);
    }
  }
}

DEVICE u32 pack_float16(float low, float high) {
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE void mma_float16(float* c, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE u32 query_pair(const u32* row, int chunk) { return row[chunk / 2 * 8 + lane() % 4 * 2 + chunk % 2]; }

DEVICE void prepare_query(u32 (&query)[4 * QUERY_STEPS]) {
  UNROLL for (int i = 0; i < 4 * QUERY_STEPS; i++)
    if (BF16) query[i] = pack_float16(unpack(query[i]).x, unpack(query[i]).y);
}

template <int N>
DEVICE void add_scores(float (&scores)[N], const u32 (&query)[4 * QUERY_STEPS], u32 keys) {
  constexpr int STEP_KEYS = 2 * N;
  static_assert(STEP_KEYS % 32 == 0);
  const u32 address = keys + lane() * KEY_PITCH + 16 * column_warp();
  UNROLL for (int d = 0; d < QUERY_STEPS; d++) {
    UNROLL for (int k = 0; k < STEP_KEYS; k += 32) {
      u32 bytes[4];  // four columns of one key in each eight
      load_matrices<false>(bytes, address + k * KEY_PITCH + 16 * COLUMN_WARPS * d);
      UNROLL for (int i = 0; i < 4; i++) {
        const uint2 pairs = to_float16(bytes[i]);
        mma_float16(scores + k / 2 + 4 * i, query + 4 * d, pairs.x, pairs.y);
      }
    }
  }
}

// Of every 16 columns, the even ones add up in the first four accumulators and the odd ones in the next four.
template <int N>
DEVICE void add_values(float (&out)[WARP_DIM / 2], const float (&scores)[N], u32 keys) {
  constexpr int STEP_KEYS = 2 * N;
  u32 weights[STEP_KEYS / 4];
  UNROLL for (int i = 0; i < STEP_KEYS / 4; i++) weights[i] = pack_float16(scores[2 * i], scores[2 * i + 1]);
  const u32 address = keys + lane() * KEY_PITCH + (LATENT ? 0 : 16 * KEY_CHUNKS) + column_warp() * WARP_DIM;
  UNROLL for (int k = 0; k < STEP_KEYS; k += 32) {
    UNROLL for (int d = 0; d < WARP_DIM / 16; d++) {
      u32 bytes[4];  // two columns of two keys in each eight
      load_matrices<true>(bytes, address + k * KEY_PITCH + 16 * d);
      UNROLL for (int i = 0; i < 4; i += 2) {
        const uint2 even = to_float16(__byte_perm(bytes[i], bytes[i + 1], 0x6420));
        const uint2 odd = to_float16(__byte_perm(bytes[i], bytes[i + 1], 0x7531));
        mma_float16(out + 8 * d, weights + k / 4 + 2 * i, even.x, even.y);
        mma_float16(out + 8 * d + 4, weights + k / 4 + 2 * i, odd.x, odd.y);
      }
    }
  }
}

// Lane c of a row's four holds columns 4 c to 4 c + 3 of every 16, and needs the pairs at 2 c and 2 c + 8.
DEVICE void order_columns(float (&out)[WARP_DIM / 2]) {
  const bool upper = lane() & 2, odd = lane() & 1;
  const int source = lane() % 4 / 2 + 2 * odd;
  UNROLL for (int i = 0; i < WARP_DIM / 2; i += 8) {
    UNROLL for (int at = i; at < i + 4; at += 2) {
      float pairs[2][2];
      UNROLL for (int j = 0; j < 2; j++) {
        const float first = out[at + 4 * j], second = out[at + 4 * j + 1];
        const float a = __shfl_sync(ALL_LANES, upper ? second : first, source, 4);
        const float b = __shfl_sync(ALL_LANES, upper ? first : second, source ^ 2, 4);
        pairs[0][j] = odd ? b : a, pairs[1][j] = odd ? a : b;
      }
      UNROLL for (int j = 0; j < 4; j++) out[at + j / 2 * 4 + j % 2] = pairs[j / 2][j % 2];
    }
  }
}
