// Divides the spans that latent attention's plan has left in two: those whose keys and values are expanded, in order
// for as long as `capacity` rows have room for them, and those that attend to the latent cache. A span has one block.
//
// An expanded span's slot becomes its first row, and its length leaves out the keys that none of its tokens sees.
// `sources` gets the cache's row for each expanded row. `row_count` gets the number of those, and `token_count`
// how many of the step's tokens it takes to include all that are not expanded.
#include "attention/plan.cuh"

extern "C" __global__ void split_prefills(Span* expanded, Span* absorbed, int* sources, int* row_count,
                                          int* token_count, const Span* prefills, const Plan* plan, const int* table,
                                          int table_stride, int tokens_per_block, int window, int capacity) {
  start_next_kernel();
  wait_for_inputs();
  const Span own = prefills[blockIdx.x];
  const auto seen = [&](Span span) { return min(span.length, span.count + window - 1); };
  int tokens = plan->token_end;
  int rows = 0, expanded_spans = 0, absorbed_spans = 0;
  int first_row = -1;  // of this block's span, if it is expanded
  int place = 0;       // of this block's span, among those of its kind
  for (int i = 0; i < gridDim.x && prefills[i].count; i++) {
    const Span span = prefills[i];
    const bool fits = seen(span) <= capacity - rows;
    if (i == blockIdx.x) {
      first_row = fits ? rows : -1;
      place = fits ? expanded_spans : absorbed_spans;
    }
    if (fits) {
      expanded_spans++;
      rows += seen(span);
    } else {
      absorbed_spans++;
      tokens = max(tokens, span.row + span.count);
    }
  }

  if (threadIdx.x == 0) {
    if (blockIdx.x == 0) *row_count = rows, *token_count = tokens;
    if (blockIdx.x >= expanded_spans) expanded[blockIdx.x] = {};
    if (blockIdx.x >= absorbed_spans) absorbed[blockIdx.x] = {};
    if (first_row >= 0) expanded[place] = {first_row, own.row, own.count, seen(own)};
    else if (own.count) absorbed[place] = own;
  }
  if (first_row < 0) return;
  const int* blocks = table + i64(own.slot) * table_stride;
#pragma unroll 8
  for (int i = threadIdx.x; i < seen(own); i += blockDim.x) {
    const u32 position = own.length - seen(own) + i;
    const int block = __ldg(blocks + position / tokens_per_block);
    sources[first_row + i] = block * tokens_per_block + position % tokens_per_block;
  }
}
