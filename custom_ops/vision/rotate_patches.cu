// Rope for a vision tower's queries and keys, in float32. A block has one patch.
// A thread has two neighbouring columns and their partners, since half of a head is seldom a multiple of eight.
#include "csrc/common.cuh"

// The factors of two columns in a head's first half, and of their partners in its second.
struct Factors {
  float2 low, high;
};

DEVICE Factors load_factors(const float* column, int half_dim) {
  return {*reinterpret_cast<const float2*>(column), *reinterpret_cast<const float2*>(column + half_dim)};
}

DEVICE void rotate(half_t* target, const half_t* source, const Factors& cos, const Factors& sin, int half_dim) {
  const float2 low = unpack(*reinterpret_cast<const u32*>(source));
  const float2 high = unpack(*reinterpret_cast<const u32*>(source + half_dim));
  *reinterpret_cast<u32*>(target) =
      pack(low.x * cos.low.x - high.x * sin.low.x, low.y * cos.low.y - high.y * sin.low.y);
  *reinterpret_cast<u32*>(target + half_dim) =
      pack(high.x * cos.high.x + low.x * sin.high.x, high.y * cos.high.y + low.y * sin.high.y);
}

// The strides are from one patch to the next. The results are contiguous.
extern "C" __global__ void rotate_patches(half_t* query_out, half_t* key_out, const half_t* query, const half_t* key,
                                          const float* cos, const float* sin, int query_stride, int key_stride,
                                          int heads, int head_dim) {
  const i64 patch = blockIdx.x;
  const int half_dim = head_dim / 2;
  const int pairs = half_dim / 2;
  wait_for_inputs();
  for (int item = threadIdx.x; item < heads * pairs; item += blockDim.x) {
    const int column = 2 * (item % pairs);
    const int in_patch = item / pairs * head_dim + column;
    const i64 in_result = patch * heads * head_dim + in_patch;
    const Factors cosines = load_factors(cos + patch * head_dim + column, half_dim);
    const Factors sines = load_factors(sin + patch * head_dim + column, half_dim);
    rotate(query_out + in_result, query + patch * query_stride + in_patch, cosines, sines, half_dim);
    rotate(key_out + in_result, key + patch * key_stride + in_patch, cosines, sines, half_dim);
  }
}
