// The recurrence of scan.py. Each row of a head's state evolves on its own, so a block keeps 32 rows that share their
// keys in registers, and walks a span token by token. Eight lanes share OWN_ROWS rows. Tokens come through shared
// memory in tiles.
// Definitions: GROUPS, HEADS, KEY_DIM, VALUE_DIM, KEY_DECAY (a decay for each value of the key), RATES (for each head:
// 0, 1 or KEY_DIM), OWN_ROWS, DELTA_RULE, NORMALIZE and those of state.cuh.
#include "recurrent/state.cuh"

constexpr int WARPS = 8 / OWN_ROWS, ROWS = 32, LANES = 8;
constexpr int GROUP_ROWS = HEADS / GROUPS * VALUE_DIM, GROUP_BLOCKS = (GROUP_ROWS + ROWS - 1) / ROWS;
constexpr int QUADS = (KEY_DIM + 31) / 32, WIDTH = 32 * QUADS;  // a lane holds 4 of every 32 values, padded with zeros
constexpr int TOKEN_BYTES = 4 * ((2 + KEY_DECAY) * WIDTH + 3 * ROWS);
constexpr int TILE = TOKEN_BYTES <= 1500 ? 32 : TOKEN_BYTES <= 3000 ? 16 : 8;  // within 48 KiB
constexpr bool PLAIN_DECAY = !KEY_DECAY && RATES <= 1;                        // one factor for a whole row

struct alignas(16) Quad {
  float at[4];
};

#define EACH_VALUE(quad, i) UNROLL for (int quad = 0; quad < QUADS; ++quad) UNROLL for (int i = 0; i < 4; ++i)
#define EACH_ROW(r) UNROLL for (int r = 0; r < OWN_ROWS; ++r)

// This lane's part of a vector of `size` values.
DEVICE void load(Quad (&to)[QUADS], const float* from, int size = WIDTH) {
  UNROLL for (int quad = 0; quad < QUADS; ++quad) {
    const int at = 32 * quad + 4 * (threadIdx.x % LANES);
    to[quad] = at < size ? *reinterpret_cast<const Quad*>(from + at) : Quad{};
  }
}

DEVICE void store(float* to, const Quad (&from)[QUADS], int size) {
  UNROLL for (int quad = 0; quad < QUADS; ++quad)
    if (const int at = 32 * quad + 4 * (threadIdx.x % LANES); at < size) *reinterpret_cast<Quad*>(to + at) = from[quad];
}

DEVICE float dot(const Quad (&a)[QUADS], const Quad (&b)[QUADS]) {
  float parts[4] = {};
  EACH_VALUE(quad, i) parts[i] += a[quad].at[i] * b[quad].at[i];
  float sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  UNROLL for (int offset = LANES / 2; offset; offset /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, offset);
  return sum;
}

// A warp's copy of one query or key, a value in 32 for each lane.
struct Strided {
  float at[QUADS];

  template <typename Scalar>
  DEVICE void read(const Scalar* from) {
    UNROLL for (int i = 0; i < QUADS; ++i) {
      const int index = 32 * i + threadIdx.x % 32;
      at[i] = index < KEY_DIM ? to_float(from[index]) : 0.f;
    }
  }

  DEVICE void stage(float* to, float scale) const {
    if (NORMALIZE) {
      float squares = 0.f;
      UNROLL for (int i = 0; i < QUADS; ++i) squares += at[i] * at[i];
      scale *= rsqrtf(warp_sum(squares) + 1e-6f);
    }
    UNROLL for (int i = 0; i < QUADS; ++i) to[32 * i + threadIdx.x % 32] = scale * at[i];
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, QUADS <= 4 && PLAIN_DECAY ? 3 : 1)
    scan(scalar_t* result, const scalar_t* query, int query_stride, const scalar_t* key, int key_stride,
         const scalar_t* value, int value_stride, const float* step, int step_stride, const float* decay,
         int decay_stride, const float* rate, const float* skip, float scale, STATE_PARAMETERS) {
  __shared__ alignas(16) float queries[TILE][WIDTH], keys[TILE][WIDTH], key_decays[KEY_DECAY ? TILE : 1][WIDTH];
  __shared__ float values[TILE][ROWS], steps[TILE][ROWS], decays[TILE][ROWS];  // results replace the values
  const Batch batch{STATE_ARGUMENTS};
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, mine = threadIdx.x / LANES * OWN_ROWS;
  const int group = blockIdx.x / GROUP_BLOCKS, last_row = (group + 1) * GROUP_ROWS - 1;
  const int first_row = group * GROUP_ROWS + blockIdx.x % GROUP_BLOCKS * ROWS;
  // A thread scans its rows, and moves another's tokens in and out. Rows past the group's last repeat it, unsaved.
  const auto row = [&](int r) { return min(first_row + mine + r, last_row); };
  const auto size = [&](int r) { return first_row + mine + r <= last_row ? KEY_DIM : 0; };
  const int moved = min(first_row + lane, last_row), moved_head = moved / VALUE_DIM;
  start_next_kernel();
  wait_for_inputs();
  const float head_rate = RATES == 1 ? rate[moved_head] : 1.f;
  float skips[OWN_ROWS];
  Quad rates[OWN_ROWS][QUADS];
  EACH_ROW(r) {
    skips[r] = skip ? skip[row(r) / VALUE_DIM] : 0.f;
    if (RATES > 1) load(rates[r], rate + row(r) / VALUE_DIM * KEY_DIM, KEY_DIM);
  }

  for (int index = blockIdx.y; index < batch.spans(); index += gridDim.y) {
    const Span span = batch.span(index);
    if (!span.length) continue;
    const int start = span.end - span.length;
    Quad state[OWN_ROWS][QUADS];
    EACH_ROW(r) load(state[r], batch.state(span.slot) + row(r) * KEY_DIM, start ? size(r) : 0);
    const auto save = [&](float* to) { EACH_ROW(r) store(to + row(r) * KEY_DIM, state[r], size(r)); };

    for (int position = start; position < span.end;) {
      const int count = min(min(TILE, span.end - position), TOKENS_PER_BLOCK - position % TOKENS_PER_BLOCK);
      const i64 first_token = span.row + position - start;

      // All of a warp's reads are issued before the first is used.
      Strided new_query[TILE / WARPS], new_key[TILE / WARPS], new_key_decay[TILE / WARPS];
      float new_value[TILE / WARPS], new_step[TILE / WARPS], new_decay[TILE / WARPS];
      if (warp < count) {
        UNROLL for (int i = 0; i < TILE / WARPS; ++i) {
          const i64 token = first_token + min(warp + i * WARPS, count - 1);
          new_query[i].read(query + token * query_stride + group * KEY_DIM);
          new_key[i].read(key + token * key_stride + group * KEY_DIM);
          if (KEY_DECAY) new_key_decay[i].read(decay + token * decay_stride + group * KEY_DIM);
          new_value[i] = to_float(value[token * value_stride + moved]);
          new_step[i] = step[token * step_stride + moved_head];
          new_decay[i] = KEY_DECAY ? 0.f : decay[token * decay_stride + moved_head];
        }
      }
      UNROLL for (int i = 0; i < TILE / WARPS; ++i) {
        const int t = warp + i * WARPS;
        if (t >= count) break;
        new_query[i].stage(queries[t], scale);
        new_key[i].stage(keys[t], 1.f);
        if (KEY_DECAY) {
          UNROLL for (int j = 0; j < QUADS; ++j) {
            const float exponent = new_key_decay[i].at[j] * head_rate;
            key_decays[t][32 * j + lane] = RATES > 1 ? exponent : __expf(exponent);
          }
        }
        values[t][lane] = new_value[i];
        steps[t][lane] = new_step[i];
        decays[t][lane] = PLAIN_DECAY ? __expf(new_decay[i] * head_rate) : new_decay[i];
      }
      __syncthreads();

#pragma unroll 2
      for (int t = 0; t < count; ++t) {
        Quad vector[QUADS];
        if (KEY_DECAY) load(vector, key_decays[t]);
        EACH_ROW(r) EACH_VALUE(quad, i) {
          // Unless each value has a rate of its own, the staging has taken the exponential.
          const float staged = KEY_DECAY ? vector[quad].at[i] : decays[t][mine + r];
          state[r][quad].at[i] *= RATES > 1 ? __expf(staged * rates[r][quad].at[i]) : staged;
        }
        load(vector, keys[t]);
        float row_values[OWN_ROWS];
        EACH_ROW(r) {
          row_values[r] = values[t][mine + r];
          const float change = steps[t][mine + r] * (row_values[r] - (DELTA_RULE ? dot(state[r], vector) : 0.f));
          EACH_VALUE(quad, i) state[r][quad].at[i] += change * vector[quad].at[i];
        }
        load(vector, queries[t]);
        EACH_ROW(r) row_values[r] = dot(state[r], vector) + skips[r] * row_values[r];
        // The shuffles have waited for the other lanes' reads.
        if (threadIdx.x % LANES == 0) EACH_ROW(r) values[t][mine + r] = row_values[r];
      }
      __syncthreads();

      // The thread that reads a result here is the one that stages the next value in its place.
      if (first_row + lane <= last_row)
        for (int t = warp; t < count; t += WARPS)
          result[(first_token + t) * (HEADS * VALUE_DIM) + moved] = to_scalar(values[t][lane]);
      position += count;
      if (float* const snapshot = batch.snapshot(span.slot, position)) save(snapshot);
    }
    save(batch.state(span.slot));
  }
}
