// The search of continue_suffix.py, one block for a sequence. Definitions: LONGEST_MATCH.
#include "csrc/common.cuh"

extern "C" __global__ void continue_suffix(int* drafts, const int* history, int stride, const int* slots,
                                           const int* ends, int count) {
  __shared__ u64 best;  // The length is in the high word and the place in the low one, so the largest is the best.
  if (threadIdx.x == 0) best = 0;
  wait_for_inputs();
  __syncthreads();
  const int* const tokens = history + i64(slots[blockIdx.x]) * stride;
  const int end = ends[blockIdx.x];

  u64 own = 0;
  for (int place = threadIdx.x; place < end; place += blockDim.x) {
    int length = 0;
    while (length < LONGEST_MATCH && length <= place && tokens[place - length] == tokens[end - length]) ++length;
    if (length) own = max(own, u64(length) << 32 | place);
  }
  if (own) atomicMax(&best, own);
  __syncthreads();

  const int match = best ? int(u32(best)) : end - 1;
  for (int draft = threadIdx.x; draft < count; draft += blockDim.x)
    drafts[blockIdx.x * count + draft] = tokens[match + 1 + draft % (end - match)];
}
