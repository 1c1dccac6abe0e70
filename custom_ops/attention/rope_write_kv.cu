// Normalises and rotates a token's query and key heads, and stores its keys and values in the cache.
// The grid is (tokens, groups of heads), counting the query's heads, then the key's, then the value's.
//   HEAD_DIM, ROTARY  the size of a head, and how much of it is rotated
//   LANES             how many lanes share a head: a power of two with at least HEAD_DIM / 8
//   NORM              whether heads pass through an RMSNorm first
#include "attention/cache.cuh"
#include "csrc/vector.cuh"
#include "csrc/widths.cuh"

constexpr int HALF = ROTARY / 2;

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
DEVICE float neighbour(const Vector& x, int offset) {
  return __shfl_sync(ALL_LANES, x.at[offset & 7], threadIdx.x + (offset >> 3), LANES);
}

extern "C" __global__ void rope_write_kv(
    half_t* out, const half_t* query, const half_t* key, const half_t* value, const angle_t* cos, const angle_t* sin,
    const norm_weight_t* query_weight, const norm_weight_t* key_weight, cache_t* keys, cache_t* values,
    const int* table, const int* slots, const int* positions, int heads, int kv_heads, int2 query_strides,
    int2 key_strides, int2 value_strides, int table_stride, int tokens_per_block, i64 block_stride, float eps) {
  const i64 token = blockIdx.x;
  const int column = threadIdx.x % LANES * 8;
  int head = (blockIdx.y * blockDim.x + threadIdx.x) / LANES;
  const bool active = head < heads + 2 * kv_heads && column < HEAD_DIM;  // the others stay for the shuffles
  const bool is_query = head < heads, is_value = head >= heads + kv_heads;
  head -= is_query ? 0 : is_value ? heads + kv_heads : heads;
  const int2 strides = is_query ? query_strides : is_value ? value_strides : key_strides;
  const half_t* const from = (is_query ? query : is_value ? value : key) + token * strides.x + i64(head) * strides.y;

  start_next_kernel();
  void* to = out + token * heads * HEAD_DIM;
  if (!is_query) {
    const u32 position = positions[token];
    const int block = table[i64(slots[token]) * table_stride + position / tokens_per_block];
    to = (is_value ? values : keys) + block * block_stride + i64(position % tokens_per_block) * kv_heads * HEAD_DIM;
  }
  Vector weight = {};
  if (NORM && active) weight = load_vector((is_query ? query_weight : key_weight) + column);
  wait_for_inputs();

  uint4 bits = {};
  if (active) bits = *reinterpret_cast<const uint4*>(from + column);
  const Vector c = load_angles(cos + token * ROTARY, column), s = load_angles(sin + token * ROTARY, column);
  Vector x = to_vector(bits);
  if (NORM) {
    float squares = 0.f;
    EACH(i) squares += x.at[i] * x.at[i];
    for (int offset = LANES / 2; offset; offset /= 2) squares += __shfl_xor_sync(ALL_LANES, squares, offset);
    const float factor = rsqrtf(squares / HEAD_DIM + eps);
    EACH(i) x.at[i] *= factor * weight.at[i];
  }
  Vector rotated;
  EACH(i) {
    const float above = neighbour(x, i + HALF), below = neighbour(x, i - HALF);
    const float turned = x.at[i] * c.at[i] + (column + i < HALF ? -above : below) * s.at[i];
    rotated.at[i] = column + i < ROTARY ? turned : x.at[i];
  }
  if (!active) return;
  if (!is_value) bits = to_bits(rotated);
  if (FP8_CACHE && !is_query) store_cached(static_cast<cache_t*>(to) + head * HEAD_DIM + column, bits);
  else *reinterpret_cast<uint4*>(static_cast<half_t*>(to) + head * HEAD_DIM + column) = bits;
}
