// How a block finds its work: in its share of the plan, or by taking the row tiles of long spans in turn.
#pragma once
#include "attention/attention.cuh"
#include "attention/plan.cuh"

// One worker's share of a line, piece by piece. A row tile has ROWS rows.
template <int ROWS>
struct Share {
  int worker;
  int task_index;
  int next_place = 0;

  DEVICE Share(const Plan* plan, Line line, int worker, bool has_work = true)
      : worker(worker), task_index(has_work ? __ldcg(&plan->first_task[line][worker]) : NO_TASK) {}

  // Sets all of `work` but its KV head. `is_shared` tasks need their tokens gathered, which only GATHERS does.
  template <bool GATHERS>
  DEVICE bool next(const Plan* plan, Work& work) {
    if (task_index == NO_TASK) return false;
    const Task task = load_fresh(plan->tasks + task_index);
    const int stop = min(task.line_length, (worker + 1) * task.share);
    const int place = max(next_place, worker * task.share);
    const int row_tile = (place - task.start) / (STARTING_COST + task.tiles);
    const int first = max(0, place - task.place(row_tile));
    const int last = min(task.tiles, stop - task.place(row_tile));
    if (first >= last) return false;  // the share ends within a starting cost

    work.span = task.span;
    work.first_row = row_tile * ROWS;
    work.begin = task.begin + first * KEYS;
    work.end = min(task.span.length, task.begin + last * KEYS);
    // The row tiles of a task read the same keys. If every worker reads tile t in the turn t % share, they do so at
    // about the same time, and all but the first find it in L2.
    work.first_tile = last - first == task.share ? (task.share - first % task.share) % task.share : 0;
    work.first_partial = task.first_partial == FINAL ? FINAL : task.partial_row(work.first_row, worker);
    work.gathered = GATHERS && task.is_shared ? plan->gathered : nullptr;

    next_place = task.place(row_tile) + last;
    if (next_place >= stop) task_index = NO_TASK;
    else if (work.rows() <= ROWS) task_index++;
    return true;
  }
};

struct Located {
  int index, first_item, items;  // `items` is 0 if there is no such item
};

// Lays the spans end to end, each `items_of(span)` long, and finds the one that holds `item`. Takes a whole warp.
template <class Items>
DEVICE Located locate(const Batch& batch, int item, Items items_of) {
  for (int base = 0, before = 0; base < batch.span_count; base += 32) {
    const int items = base + lane() < batch.span_count ? items_of(load_fresh(batch.spans + base + lane())) : 0;
    int end = items;
    UNROLL for (int gap = 1; gap < 32; gap *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, end, gap);
      if (lane() >= gap) end += earlier;
    }
    end += before;
    if (const u32 beyond = __ballot_sync(ALL_LANES, end > item)) {
      const int owner = __ffs(beyond) - 1;
      return {base + owner, __shfl_sync(ALL_LANES, end - items, owner), __shfl_sync(ALL_LANES, items, owner)};
    }
    if (__all_sync(ALL_LANES, items == 0)) break;
    before = __shfl_sync(ALL_LANES, end, 31);
  }
  return {};
}

// This block's prefill work in `round`, if any is left. A span's last rows see the most keys, so they go first, and
// every other round deals in reverse, which evens out the blocks' totals.
template <int ROWS>
DEVICE bool deal_prefill(const Batch& batch, int round, Work& work) {
  const int turn = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const int item = turn / KV_HEADS;
  const Located found = locate(batch, item, [](Span span) { return ceil_div(span.count * GROUP, ROWS); });
  if (!found.items) return false;
  work = {load_fresh(batch.spans + found.index), turn % KV_HEADS, (found.first_item + found.items - 1 - item) * ROWS};
  work.begin = batch.first_key(work.position(0));
  work.end = CAUSAL ? work.position(ROWS - 1) + 1 : min(work.position(ROWS - 1) + batch.window, work.span.length);
  return true;
}
