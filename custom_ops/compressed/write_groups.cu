// Stores the entries of the groups that end in this step. A thread moves 16 bytes.
#include "compressed/group_cache.cuh"

extern "C" __global__ void write_groups(uint4* cache, const uint4* entries, int entry_stride, const int* table,
                                        int table_stride, const int* slots, const int* positions, int tokens) {
  start_next_kernel();
  wait_for_inputs();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const int token = index / ENTRY_VECTORS;
  const int vector = index % ENTRY_VECTORS;
  if (token >= tokens || (positions[token] + 1) % GROUP_TOKENS) return;
  const u32 place = entry_place(table + i64(slots[token]) * table_stride, positions[token]);
  cache[place + vector] = entries[i64(token) * entry_stride + vector];
}
