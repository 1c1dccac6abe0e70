// Makes the plan of plan.cuh from the spans and the block table. It is one block, with a thread for each span.
//
// Later kernels read the plan before their wait_for_inputs(), as they read the batch's metadata. That is safe because
// this kernel writes only after its own wait, never calls start_next_kernel(), and ends in a fence (see common.cuh).
#include "attention/plan.cuh"

constexpr int THREADS = MOST_SPANS;
constexpr int SHORTEST_PREFIX = 256;  // a shorter one is read again sooner than it is merged
constexpr int PREFIX_UNIT = 128;      // a prefix ends on a multiple of this, so at the end of any kernel's key tile
constexpr int SHORTEST_PAST = 512;    // on fewer earlier keys, a medium span is not worth cutting
constexpr int MERGES_PER_TILE = 8;    // so many parts are merged in the time that one key tile takes
constexpr int NONE = -1;

static_assert(sizeof(Plan) == 4 * PLAN_INTEGERS);

struct Rules {  // mirrored in plan_attention.py
  int group, tokens_per_block, window, chunk;
  int short_tokens;   // a span up to this long always has a task, in the split line
  int medium_tokens;  // one up to this long has one if it has many keys, in `medium_line`
  int medium_line;
  int shares_prefixes;
  int tile_rows[LINES], tile_keys[LINES], workers[LINES];
};

struct Sums {
  int before, total;
};

// The sums of `value` over the earlier threads and over all. Every thread of the block must call it.
__noinline__ __device__ Sums scan(int value) {
  __shared__ int by_warp[THREADS / 32];
  const int lane = threadIdx.x % 32;
  int through = value;
  UNROLL for (int gap = 1; gap < 32; gap *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, through, gap);
    if (lane >= gap) through += earlier;
  }
  __syncthreads();  // the previous call has read its sums
  if (lane == 31) by_warp[threadIdx.x / 32] = through;
  __syncthreads();
  const int earlier_warps = __reduce_add_sync(ALL_LANES, lane < threadIdx.x / 32 ? by_warp[lane] : 0);
  return {earlier_warps + through - value, __reduce_add_sync(ALL_LANES, by_warp[lane])};
}

// Among the first `spans` threads, the first other one that has the same key, if any has. A key of NONE has no match.
// Every thread of the block must call it.
DEVICE int first_match(int key, int spans) {
  __shared__ int keys[THREADS];
  __syncthreads();
  keys[threadIdx.x] = key;
  __syncthreads();
  int found = NONE;
  if (key != NONE) {
#pragma unroll 8
    for (int other = spans - 1; other >= 0; other--)
      if (keys[other] == key && other != threadIdx.x) found = other;
  }
  return found;
}

// How many of their first `columns` blocks two rows of the table have in common. Takes a whole warp.
DEVICE int common_columns(const int* row, const int* other, int columns) {
  constexpr int AT_ONCE = 8;
  for (int base = 0; base < columns; base += 32 * AT_ONCE) {
    int difference = columns;
    UNROLL for (int i = AT_ONCE - 1; i >= 0; i--) {
      const int column = min(base + 32 * i + int(threadIdx.x % 32), columns - 1);
      if (row[column] != other[column]) difference = column;
    }
    difference = __reduce_min_sync(ALL_LANES, difference);
    if (difference < columns) return difference;
  }
  return columns;
}

// The spans that share a prefix are a group, which its first span leads.
struct Group {
  int leader = NONE;
  int prefix = 0;  // in tokens
  int tokens = 0;  // of all its spans
  int index = 0;   // of this span's first token among those
};

// Each span joins those that it shares the most with. To find them, the spans compare their blocks at depths that
// double, and only those that still had a match go on. Every thread of the block must call it.
DEVICE Group find_group(const Span& span, bool may_share, int spans, const int* table, int table_stride,
                        int tokens_per_block) {
  const int own = threadIdx.x;
  const int past = span.length - span.count;
  const auto blocks_of = [&](int slot) { return table + i64(slot) * table_stride; };
  int deepest_match = NONE;
  for (int level = 0; __syncthreads_or(may_share); level++) {
    const int depth = SHORTEST_PREFIX << level;
    const bool reaches = may_share && depth <= past;
    const int match = first_match(reaches ? blocks_of(span.slot)[(depth - 1) / tokens_per_block] : NONE, spans);
    may_share = match != NONE;
    if (may_share) deepest_match = level * THREADS + min(match, own);
  }
  if (!__syncthreads_or(deepest_match != NONE)) return {};
  const int match = first_match(deepest_match, spans);
  const int leader = match == NONE ? NONE : min(match, own);

  // One equal block says nothing certain of the others, so each span's are now compared with its leader's.
  __shared__ Span members[THREADS];
  __shared__ int leaders[THREADS];
  __shared__ int prefixes[THREADS];
  members[own] = span;
  leaders[own] = leader;
  prefixes[own] = past;
  __syncthreads();
  for (int member = own / 32; member < spans; member += THREADS / 32) {
    if (leaders[member] == NONE || leaders[member] == member) continue;
    const Span follower = members[member];
    const Span first = members[leaders[member]];
    const int most = min(follower.length - follower.count, first.length - first.count);
    const int most_columns = ceil_div(most, tokens_per_block);
    const int columns = common_columns(blocks_of(follower.slot), blocks_of(first.slot), most_columns);
    if (own % 32 == 0) atomicMin(prefixes + leaders[member], min(most, columns * tokens_per_block));
  }
  __syncthreads();
  if (leader == NONE || prefixes[leader] < SHORTEST_PREFIX) return {};

  Group group = {leader, prefixes[leader] / PREFIX_UNIT * PREFIX_UNIT};
#pragma unroll 8
  for (int other = 0; other < spans; other++) {
    const int tokens = leaders[other] == leader ? members[other].count : 0;
    group.tokens += tokens;
    if (other < own) group.index += tokens;
  }
  return group;
}

// A task on its way into the plan. One of no tokens stands for none.
struct Draft {
  Task task = {};
  int index = NO_TASK;

  DEVICE int rows(const Rules& rules) const { return task.span.count * rules.group; }

  DEVICE int cost(const Rules& rules, int line) const {
    return ceil_div(rows(rules), rules.tile_rows[line]) * task.row_tile_cost();
  }
};

// What the lines so far have taken of the plan's tasks, and of the partial results.
struct Taken {
  int tasks = 0;
  int partial_rows = 0;
};

// Lays out one line. Each thread brings a shared task and one of its own, or stand-ins. All threads must call it.
DEVICE void lay_out(Plan* plan, const Rules& rules, int line, Draft (&drafts)[2], bool in_group, Taken& taken) {
  __shared__ int longest;
  if (threadIdx.x == 0) longest = 0;
  // Starting a row tile takes about as long as one key tile. That matters only where some workers start many more
  // than others. Elsewhere, counting it would just round the shares up.
  const int own_tasks = __syncthreads_count(drafts[1].task.tiles);
  const bool starts_count = __syncthreads_or(in_group) || own_tasks > 4 * rules.workers[line];
  UNROLL for (int i = 0; i < 2; i++) drafts[i].task.starting_cost = starts_count;
  const int costs[2] = {drafts[0].cost(rules, line), drafts[1].cost(rules, line)};
  const Sums places = scan(costs[0] + costs[1]);
  const int warp_longest = __reduce_max_sync(ALL_LANES, max(drafts[0].task.tiles, drafts[1].task.tiles));
  if (threadIdx.x % 32 == 0) atomicMax(&longest, warp_longest);
  const Sums indices = scan((costs[0] > 0) + (costs[1] > 0));
  // Shorter shares finish sooner but leave more to merge. The square root minimises the sum.
  const int quickest = int(ceilf(sqrtf(float(longest) / MERGES_PER_TILE)));
  const int share = max(max(quickest, 1), ceil_div(places.total, rules.workers[line]));

  int partial_rows[2];
  UNROLL for (int i = 0; i < 2; i++) {
    Task& task = drafts[i].task;
    task.tile_rows = rules.tile_rows[line];
    task.start = places.before + i * costs[0];
    task.share = share;
    task.line_length = places.total;
    const bool is_cut = task.place(0) / share != (task.start + costs[i] - 1) / share;
    partial_rows[i] = in_group || is_cut ? drafts[i].rows(rules) : 0;
  }
  const Sums partials = scan(partial_rows[0] + partial_rows[1]);

  UNROLL for (int i = 0; i < 2; i++) {
    if (!costs[i]) continue;
    Task& task = drafts[i].task;
    task.first_partial = partial_rows[i] ? taken.partial_rows + partials.before + i * partial_rows[0] : FINAL;
    drafts[i].index = taken.tasks + indices.before + i * (costs[0] > 0);
    plan->tasks[drafts[i].index] = task;
    for (int worker = ceil_div(task.start, share); worker * share < task.start + costs[i]; worker++)
      plan->first_task[line][worker] = drafts[i].index;
  }
  if (threadIdx.x < rules.workers[line] && threadIdx.x * share >= places.total)
    plan->first_task[line][threadIdx.x] = NO_TASK;
  taken.tasks += indices.total;
  taken.partial_rows += partials.total + rules.workers[line] * rules.tile_rows[line];
}

// `rest` gets the spans that have no task, followed by zeros up to `rest_count`.
extern "C" __global__ void __launch_bounds__(THREADS)
    plan_attention(Plan* plan, Span* rest, int rest_count, const Span* decodes, int decode_count, const Span* prefills,
                   int prefill_count, const int* table, int table_stride, const Rules rules) {
  // The real spans of both tables, one after the other.
  const int own = threadIdx.x;
  int real_decodes = 0;
  for (int base = 0; base < decode_count; base += THREADS)
    real_decodes += __syncthreads_count(base + own < decode_count && decodes[base + own].count);
  const auto span_at = [&](int index) {
    if (index < real_decodes) return decodes[index];
    return index - real_decodes < prefill_count ? prefills[index - real_decodes] : Span{};
  };
  const Span span = span_at(own);
  const int spans = __syncthreads_count(span.count);

  const int past = span.length - span.count;
  const int first_key = max(0, past - reach(past, rules.window, rules.chunk) + 1);
  const bool is_short = own < real_decodes || span.count <= rules.short_tokens;
  const bool is_medium = !is_short && span.count <= rules.medium_tokens && past - first_key >= SHORTEST_PAST;
  const int wanted_tokens = is_short || is_medium ? span.count : 0;
  const bool is_planned = scan(wanted_tokens).before + wanted_tokens <= MOST_TOKENS && wanted_tokens;
  const int own_line = is_medium ? rules.medium_line : SPLIT_LINE;
  const bool may_share = rules.shares_prefixes && is_planned && own_line == SPLIT_LINE;
  const Group group = find_group(span, may_share, spans, table, table_stride, rules.tokens_per_block);
  const bool leads = group.leader == own;
  const int first_gathered = scan(leads ? group.tokens : 0).before;
  wait_for_inputs();

  __shared__ int2 led[THREADS];  // by its leader: a group's task, and its first token in `gathered`
  Taken taken;
  int own_task = NO_TASK;
  bool is_merged = false;
  UNROLL for (int line = 0; line < LINES; line++) {
    if (!rules.workers[line]) continue;
    Draft drafts[2];
    if (leads && line == SPLIT_LINE) {
      const Span everyone = {span.slot, first_gathered, group.tokens, group.prefix + group.tokens};
      drafts[0].task = {everyone, 0, group.prefix / rules.tile_keys[line], true};
    }
    if (is_planned && line == own_line) {
      const int begin = max(first_key, group.prefix);
      drafts[1].task = {span, begin, ceil_div(span.length - begin, rules.tile_keys[line])};
    }
    lay_out(plan, rules, line, drafts, group.leader != NONE, taken);
    if (drafts[0].index != NO_TASK) led[own] = {drafts[0].index, first_gathered};
    if (drafts[1].index != NO_TASK) {
      own_task = drafts[1].index;
      is_merged = drafts[1].task.first_partial != FINAL;
    }
  }

  const Sums merged = scan(is_merged ? span.count : 0);
  const int2 shared = group.leader == NONE ? int2{NO_TASK, 0} : led[group.leader];
  for (int i = 0; is_merged && i < span.count; i++) {
    plan->merged[merged.before + i] = {span.row + i, own_task, shared.x, group.index + i};
    if (group.leader != NONE) plan->gathered[shared.y + group.index + i] = span.row + i;
  }

  __shared__ int token_end;
  if (own == 0) token_end = 0;
  const bool is_left = span.count && !is_planned;
  const Sums left = scan(is_left);
  if (is_left) rest[left.before] = span;
  for (int i = left.total + own; i < rest_count; i += THREADS) rest[i] = span_at(THREADS + i - left.total);
  const int warp_end = __reduce_max_sync(ALL_LANES, is_planned ? span.row + span.count : 0);
  if (own % 32 == 0) atomicMax(&token_end, warp_end);
  __syncthreads();
  if (own == 0) {
    plan->token_end = token_end;
    plan->merged_count = merged.total;
  }
  __threadfence();
}
