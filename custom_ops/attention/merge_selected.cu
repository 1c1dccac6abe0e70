// Merges the parts of sparse_attention. A thread takes eight columns of a head.
#include "attention/partials.cuh"

extern "C" __global__ void merge_selected(half_t* result, const PartialRow* partials, int tokens, int parts,
                                          const Batch batch) {
  constexpr int HEADS = KV_HEADS * GROUP;
  start_next_kernel();
  wait_for_inputs();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const int token = index / (HEADS * SLICES);
  const int head = index / SLICES % HEADS;
  if (token >= tokens) return;
  Slice slice = {index % SLICES * 8};
  slice.merge<8>(parts, [&](int part) {
    return planned_partial(partials, (token * parts + part) * GROUP + head % GROUP, head / GROUP);
  });
  slice.store_result(batch, head, result + (i64(token) * HEADS + head) * VALUE_DIM);
}
