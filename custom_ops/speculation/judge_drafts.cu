// One column of a round, as judge_drafts.py describes it, with a thread for each sequence.
#include "csrc/common.cuh"

DEVICE float luck(int start, int slot) {
  u32 bits = u32(start) * 4096 + slot + 1;
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 16) * 0x45d9f3b;
  return ((bits ^ bits >> 16) >> 8) * 0x1p-24f;
}

extern "C" __global__ void judge_drafts(int* going_on, int* gained, int* accepted, const int* samples,
                                        const int* live_slots, const int* tokens, const int* starts, const int* counts,
                                        int sequences, int columns, int column, int padding_slot, int no_token,
                                        float rate) {
  wait_for_inputs();
  const int own = blockIdx.x * blockDim.x + threadIdx.x;
  if (own >= sequences) return;
  const int slot = live_slots[own];
  const bool is_live = slot != padding_slot;
  const int draft = tokens[own * columns + min(column + 1, columns - 1)];
  const bool matches = rate < 0 ? samples[own] == draft : luck(starts[own], slot) < rate;
  const bool stands = is_live && column < counts[own] && matches;
  gained[own * columns + column] = !is_live ? no_token : stands ? draft : samples[own];
  if (is_live || column == 0) accepted[own] = is_live ? column : -1;
  going_on[own] = stands ? slot : padding_slot;
}
