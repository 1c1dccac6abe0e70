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
    const int row_tile = (place - task.start) / task.row_tile_cost();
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
  Span span;
  int first_item, items;  // `items` is 0 if there is no such item
};

// Lays the spans end to end, each `items_of(span)` long, and finds the one that holds `item`. Takes a whole warp.
// Once the thread HAS_WAITED for its inputs, the spans may come from L1.
template <bool HAS_WAITED, class Items>
DEVICE Located locate(const Batch& batch, int item, Items items_of) {
  for (int base = 0, before = 0; base < batch.span_count; base += 32) {
    const Span* own = batch.spans + base + lane();
    const Span span = base + lane() >= batch.span_count ? Span{} : HAS_WAITED ? *own : load_fresh(own);
    const int items = items_of(span);
    int end = items;
    UNROLL for (int gap = 1; gap < 32; gap *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, end, gap);
      if (lane() >= gap) end += earlier;
    }
    end += before;
    if (const u32 beyond = __ballot_sync(ALL_LANES, end > item)) {
      const auto owners = [&](int value) { return __shfl_sync(ALL_LANES, value, __ffs(beyond) - 1); };
      const Span found = {owners(span.slot), owners(span.row), owners(span.count), owners(span.length)};
      return {found, owners(end - items), owners(items)};
    }
    if (__all_sync(ALL_LANES, items == 0)) break;
    before = __shfl_sync(ALL_LANES, end, 31);
  }
  return {};
}

// This block's prefill work in `round`, if any is left. A span's last rows see the most keys, so they go first, and
// every other round deals in reverse, which evens out the blocks' totals. A span's KV heads go in sets whose keys and
// values stay in L2 while all their row tiles read them.
template <int ROWS, bool HAS_WAITED>
DEVICE bool deal_prefill(const Batch& batch, int round, Work& work) {
  constexpr int KEYS_IN_L2 = (32 << 20) / (sizeof(cache_t) * (KEY_DIM + VALUE_DIM));
  const int turn = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const auto items_of = [](Span span) { return ceil_div(span.count * GROUP, ROWS) * KV_HEADS; };
  const Located found = locate<HAS_WAITED>(batch, turn, items_of);
  if (!found.items) return false;
  const u32 row_tiles = found.items / KV_HEADS;
  const u32 item = turn - found.first_item;
  u32 kv_head = item % KV_HEADS;
  u32 later_tiles = item / KV_HEADS;
  if (const u32 keys = min(found.span.length, batch.window); keys > KEYS_IN_L2 / KV_HEADS) {
    const u32 full_set = max(1u, KEYS_IN_L2 / keys);
    const u32 first_head = item / (row_tiles * full_set) * full_set;
    const u32 heads = min(full_set, KV_HEADS - first_head);
    kv_head = first_head + (item - first_head * row_tiles) % heads;
    later_tiles = (item - first_head * row_tiles) / heads;
  }
  work = {found.span, int(kv_head), int(row_tiles - 1 - later_tiles) * ROWS};
  work.begin = batch.first_key(work.position(0));
  work.end = CAUSAL ? work.position(ROWS - 1) + 1 : min(work.position(ROWS - 1) + batch.window, work.span.length);
  if (SEES_SPAN) work.end = work.span.length;
  return true;
}
