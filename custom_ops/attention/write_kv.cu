// Copies each token's keys and values into the paged cache, one thread for 16 bytes of both.
//
// Definitions: KV_HEADS and TOKENS_PER_BLOCK. A key is KEY_CHUNKS long and a value VALUE_CHUNKS, and the cache's heads
// lie CACHE_CHUNKS apart. A chunk, which is also the unit of the strides, is 16 bytes, or 8 in an FP8 cache.
#include "attention/cache.cuh"

extern "C" __global__ void write_kv(const uint4* key, int key_token_stride, int key_head_stride, const uint4* value,
                                    int value_token_stride, int value_head_stride, cached_vector_t* keys,
                                    cached_vector_t* values, const int* table, int table_stride, const int* slots,
                                    const int* positions, int tokens) {
  constexpr int HEAD_CHUNKS = KEY_CHUNKS > VALUE_CHUNKS ? KEY_CHUNKS : VALUE_CHUNKS;
  constexpr int TOKEN_CHUNKS = KV_HEADS * HEAD_CHUNKS;
  start_next_kernel();
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x, token = index / TOKEN_CHUNKS;
  if (token >= tokens) return;  // never a block's first thread, so every block waits
  const i64 head = index % TOKEN_CHUNKS / HEAD_CHUNKS, chunk = index % HEAD_CHUNKS;
  const int position = positions[token];
  const i64 block = table[i64(slots[token]) * table_stride + position / TOKENS_PER_BLOCK];
  const i64 row = block * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK;
  const i64 target = (row * KV_HEADS + head) * CACHE_CHUNKS + chunk;
  wait_for_inputs();
  uint4 key_chunk = {};
  uint4 value_chunk = {};
  if (chunk < KEY_CHUNKS) key_chunk = key[token * key_token_stride + head * key_head_stride + chunk];
  if (chunk < VALUE_CHUNKS) value_chunk = value[token * value_token_stride + head * value_head_stride + chunk];
  if (chunk < KEY_CHUNKS) keys[target] = to_cache(key_chunk);
  if (chunk < VALUE_CHUNKS) values[target] = to_cache(value_chunk);
}
