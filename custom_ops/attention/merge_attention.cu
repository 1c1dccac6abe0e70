// Merges the partial results that a plan's tasks have left (plan.cuh). A thread takes eight columns of a head.
//
// Definitions: a block has MERGERS threads.
#include "attention/partials.cuh"
#include "attention/plan.cuh"

constexpr int TOKEN_SLICES = KV_HEADS * GROUP * SLICES;

// The partial results of one row of a task.
struct Parts {
  int first_row = 0;
  int stride = 0;
  int count = 0;

  Parts() = default;

  DEVICE Parts(const Task& task, int row) {
    const int place = task.place(row / task.tile_rows);
    const int first_worker = place / task.share;
    first_row = task.partial_row(row, first_worker);
    stride = task.tile_rows;
    count = (place + task.tiles - 1) / task.share - first_worker + 1;
  }

  DEVICE int row(int part) const { return first_row + part * stride; }
};

extern "C" __global__ void __launch_bounds__(MERGERS)
    merge_attention(half_t* result, const PartialRow* partials, const Plan* plan, const Batch batch) {
  start_next_kernel();
  const int slices = __ldcg(&plan->merged_count) * TOKEN_SLICES;
  for (int i = blockIdx.x * MERGERS + threadIdx.x; i < slices; i += gridDim.x * MERGERS) {
    const MergedToken merged = load_fresh(plan->merged + i / TOKEN_SLICES);
    const int head = i % TOKEN_SLICES / SLICES;
    const Task own_task = load_fresh(plan->tasks + merged.own_task);
    const Parts own(own_task, (merged.token - own_task.span.row) * GROUP + head % GROUP);
    Parts shared;
    if (merged.shared_task != NO_TASK)
      shared = Parts(load_fresh(plan->tasks + merged.shared_task), merged.shared_index * GROUP + head % GROUP);
    wait_for_inputs();

    Slice slice = {i % SLICES * 8};
    slice.merge<8>(own.count + shared.count, [&](int part) {
      const int row = part < own.count ? own.row(part) : shared.row(part - own.count);
      return planned_partial(partials, row, head / GROUP);
    });
    slice.store_result(batch, head, result + (i64(merged.token) * KV_HEADS * GROUP + head) * VALUE_DIM);
  }
  // One waiting block keeps the kernels in order. The other idle ones make room for the next kernel at once.
  if (blockIdx.x == 0) wait_for_inputs();
}
