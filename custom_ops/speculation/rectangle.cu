// The metadata of rectangle.py, one thread for a row.
// Other kernels read metadata before their wait_for_inputs(), so this one never lets the next start early.
#include "csrc/common.cuh"

extern "C" __global__ void rectangle(int* row_slots, int* positions, int4* spans, const int* slots, const int* starts,
                                     const int* counts, int sequences, int offset, int width, int padding_slot) {
  wait_for_inputs();
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= sequences * width) return;
  const int span = row / width;
  const int column = row % width;
  const int length = counts[span] < 0 ? 0 : min(max(counts[span] + 1 - offset, 0), width);
  const int start = starts[span] + offset;
  row_slots[row] = column < length ? slots[span] : padding_slot;
  positions[row] = column < length ? start + column : 0;
  if (column == 0) spans[span] = length ? int4{slots[span], row, length, start + length} : int4{};
  __threadfence();
}
