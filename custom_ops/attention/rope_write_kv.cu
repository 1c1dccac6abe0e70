// Normalises and rotates a token's query and key heads, and stores its keys and values in the cache.
// The grid is (tokens, groups of heads), counting the query's heads, then the key's, then the value's.
//   HEAD_DIM, ROTARY  the size of a query or a key, and how much of it is rotated
//   VALUE_DIM         the size of a value
//   LANES, VECTORS    so many lanes share a head, and each holds so many vectors of it. Both are powers of two
//   NORM              whether queries and keys pass through an RMSNorm first
//   VALUE_NORM        whether values pass through one, which has no weight
//   INTERLEAVED       whether a value is paired with its neighbour, and not with the one half of ROTARY away
//   SCALED            whether each token has a scale for its rotated queries
#include "attention/cache.cuh"
#include "csrc/vector.cuh"
#include "csrc/widths.cuh"

constexpr int HALF = ROTARY / 2;
constexpr int LANE_COLUMNS = 8 * VECTORS;

#define EACH_VECTOR(v) UNROLL for (int v = 0; v < VECTORS; v++)

struct Cache {  // mirrored in rope_write_kv.py
  cache_t *keys, *values;
  const int *table, *slots, *positions;
  int table_stride, tokens_per_block, head_stride;
};

DEVICE Vector load_angles(const angle_t* row, int column) {
  Vector angles = {};
  if (ROTARY % 8) {
    EACH(i) if (column + i < ROTARY) angles.at[i] = to_float(row[column + i]);
  } else if (column < ROTARY) {
    angles = load_vector(row + column);
  }
  return angles;
}

// The value that lies `offset` columns from the lane's first, in the same head.
DEVICE float neighbour(const Vector (&x)[VECTORS], int offset) {
  const int within_lane = offset & (LANE_COLUMNS - 1);
  const int lanes_away = (offset - within_lane) / LANE_COLUMNS;
  return __shfl_sync(ALL_LANES, x[within_lane / 8].at[within_lane % 8], threadIdx.x + lanes_away, LANES);
}

// What the sine multiplies for the lane's value number `own`, which lies in `column` of its head.
DEVICE float partner(const Vector (&x)[VECTORS], int own, int column) {
  if (INTERLEAVED) return (own % 2 ? 1.f : -1.f) * x[own / 8].at[own % 8 ^ 1];
  const float above = neighbour(x, own + HALF);
  const float below = neighbour(x, own - HALF);
  return column < HALF ? -above : below;
}

// What an RMSNorm multiplies a head of `size` values by.
DEVICE float norm_factor(const Vector (&x)[VECTORS], int size, float eps) {
  float squares = 0.f;
  EACH_VECTOR(v) EACH(i) squares += x[v].at[i] * x[v].at[i];
  for (int offset = LANES / 2; offset; offset /= 2) squares += __shfl_xor_sync(ALL_LANES, squares, offset);
  return rsqrtf(squares / size + eps);
}

// With no `kv_heads`, only the queries are read, and the cache is not touched.
extern "C" __global__ void rope_write_kv(half_t* out, const half_t* query, const half_t* key, const half_t* value,
                                         const angle_t* cos, const angle_t* sin, const half_t* scales,
                                         const norm_weight_t* query_weight, const norm_weight_t* key_weight,
                                         const Cache cache, int heads, int kv_heads, int2 query_strides,
                                         int2 key_strides, int2 value_strides, float eps) {
  const i64 token = blockIdx.x;
  const int first_column = threadIdx.x % LANES * LANE_COLUMNS;
  int head = (blockIdx.y * blockDim.x + threadIdx.x) / LANES;
  const bool is_query = head < heads;
  const bool is_value = head >= heads + kv_heads;
  // The lanes past the last head have no columns, but stay for the shuffles.
  const int size = !is_value ? HEAD_DIM : head < heads + 2 * kv_heads ? VALUE_DIM : 0;
  head -= is_query ? 0 : is_value ? heads + kv_heads : heads;
  const int2 strides = is_query ? query_strides : is_value ? value_strides : key_strides;
  const half_t* const from = (is_query ? query : is_value ? value : key) + token * strides.x + i64(head) * strides.y;

  start_next_kernel();
  void* to = out + (token * heads + head) * HEAD_DIM;
  if (!is_query && size) {
    const u32 position = cache.positions[token];
    const i64 block = cache.table[i64(cache.slots[token]) * cache.table_stride + position / cache.tokens_per_block];
    const i64 row = block * cache.tokens_per_block + position % cache.tokens_per_block;
    to = (is_value ? cache.values : cache.keys) + (row * kv_heads + head) * cache.head_stride;
  }
  Vector weight[VECTORS] = {};
  EACH_VECTOR(v) {
    const int column = first_column + 8 * v;
    if (NORM && !is_value && column < size) weight[v] = load_vector((is_query ? query_weight : key_weight) + column);
  }
  wait_for_inputs();

  Vector x[VECTORS] = {};
  Vector cosines[VECTORS];
  Vector sines[VECTORS];
  EACH_VECTOR(v) {
    const int column = first_column + 8 * v;
    if (column < size) x[v] = load_vector(from + column);
    cosines[v] = load_angles(cos + token * ROTARY, column);
    sines[v] = load_angles(sin + token * ROTARY, column);
  }
  const float scale = SCALED && is_query ? to_float(scales[token]) : 1.f;
  if (NORM || VALUE_NORM) {
    const float factor = norm_factor(x, is_value ? VALUE_DIM : HEAD_DIM, eps);
    EACH_VECTOR(v) EACH(i) {
      if (NORM && !is_value) x[v].at[i] *= factor * weight[v].at[i];
      if (VALUE_NORM && is_value) x[v].at[i] *= factor;
    }
  }
  EACH_VECTOR(v) {
    const int column = first_column + 8 * v;
    Vector result = x[v];
    EACH(i) {
      const float other = partner(x, 8 * v + i, column + i);
      if (!is_value && column + i < ROTARY) result.at[i] = x[v].at[i] * cosines[v].at[i] + other * sines[v].at[i];
      if (SCALED) result.at[i] *= scale;
    }
    if (column < size) {
      if (FP8_CACHE && !is_query) store_cached(static_cast<cache_t*>(to) + column, to_bits(result));
      else store_vector(static_cast<half_t*>(to) + column, result);
    }
  }
}
