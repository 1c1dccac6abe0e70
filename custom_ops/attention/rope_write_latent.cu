// Normalises a token's latent, rotates its shared key and the ends of its query heads, and fills the latent cache.
// The grid is (tokens, groups of warps). The first warp takes the cache's row, and each other one a query head.
//   RANK, OWN, SHARED the widths of the latent, of a query's part that stays, and of what is rotated
//   INTERLEAVED       whether neighbours turn together, rather than the first half with the second
//   NORM              whether the latent passes through an RMSNorm first
#include "attention/cache.cuh"
#include "csrc/vector.cuh"
#include "csrc/widths.cuh"

constexpr int HALF = SHARED / 2, LATENT_VECTORS = (RANK + 255) / 256;

// Eight columns of the rotated `row`.
DEVICE uint4 turn(const half_t* row, const angle_t* cos, const angle_t* sin, int column) {
  const Vector x = load_vector(row + column), c = load_vector(cos + column), s = load_vector(sin + column);
  Vector turned;
  EACH(i) {
    const int at = column + i;
    const bool first = INTERLEAVED ? i % 2 == 0 : at < HALF;
    const float other = INTERLEAVED ? x.at[i ^ 1] : to_float(row[first ? at + HALF : at - HALF]);
    turned.at[i] = x.at[i] * c.at[i] + (first ? -other : other) * s.at[i];
  }
  return to_bits(turned);
}

extern "C" __global__ void rope_write_latent(
    half_t* out, const half_t* query, const half_t* latent, const half_t* shared_key, const angle_t* cos,
    const angle_t* sin, const norm_weight_t* weight, cache_t* cache, const int* table, const int* slots,
    const int* positions, int heads, int2 query_strides, int latent_stride, int key_stride, int table_stride,
    int tokens_per_block, float eps) {
  start_next_kernel();
  const i64 token = blockIdx.x;
  const int head = int(blockIdx.y * blockDim.x + threadIdx.x) / 32 - 1, own = threadIdx.x % 32 * 8;
  cos += token * SHARED, sin += token * SHARED;
  if (head >= 0) {
    wait_for_inputs();
    const half_t* from = query + token * query_strides.x + i64(head) * query_strides.y;
    uint4* to = reinterpret_cast<uint4*>(out + (token * heads + head) * (OWN + SHARED));
    if (head >= heads) return;
    uint4 bits;  // one store after both branches, so that their loads are in flight together
    for (int column = own; column < OWN + SHARED; column += 256) {
      if (column < OWN) bits = *reinterpret_cast<const uint4*>(from + column);
      else bits = turn(from + OWN, cos, sin, column - OWN);
      to[column / 8] = bits;
    }
    return;
  }

  const u32 position = positions[token];
  const i64 block = table[i64(slots[token]) * table_stride + position / tokens_per_block];
  cache_t* to = cache + (block * tokens_per_block + position % tokens_per_block) * (RANK + SHARED);
  Vector x[LATENT_VECTORS] = {}, weights[LATENT_VECTORS] = {};
  for (int v = 0; v < LATENT_VECTORS; v++)
    if (NORM && 256 * v + own < RANK) weights[v] = load_vector(weight + 256 * v + own);
  wait_for_inputs();

  for (int v = 0; v < LATENT_VECTORS; v++)
    if (256 * v + own < RANK) x[v] = load_vector(latent + token * latent_stride + 256 * v + own);
  for (int column = own; column < SHARED; column += 256)
    store_cached(to + RANK + column, turn(shared_key + token * key_stride, cos, sin, column));
  if (NORM) {
    float squares = 0.f;
    for (int v = 0; v < LATENT_VECTORS; v++) EACH(i) squares += x[v].at[i] * x[v].at[i];
    const float factor = rsqrtf(warp_sum(squares) / RANK + eps);
    for (int v = 0; v < LATENT_VECTORS; v++) EACH(i) x[v].at[i] *= factor * weights[v].at[i];
  }
  for (int v = 0; v < LATENT_VECTORS; v++)
    if (256 * v + own < RANK) store_cached(to + 256 * v + own, to_bits(x[v]));
}
