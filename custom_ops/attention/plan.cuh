// How a step's attention is divided among blocks. plan_attention.cu makes the plan, once for all layers of a pool.
//
// A task is some tokens' attention to a range of keys: a span's own, or that of several spans to a prefix they share.
// Its rows are cut into row tiles, and each of these costs its key tiles, plus a starting cost. The tasks of one kernel
// are laid end to end in a line, which is cut into equal shares, one for each worker. Every KV head has its own
// workers. A task that is cut leaves partial results, and so do those of a shared prefix. merge_attention adds them up.
#pragma once
#include "attention/span.cuh"

enum Line { SPLIT_LINE, WGMMA_LINE, LINES };  // the tasks of split_attention, and of prefill_attention_wgmma

constexpr int MOST_SPANS = 1024;  // these three are mirrored in plan_attention.py
constexpr int MOST_TOKENS = 2048;
constexpr int MOST_WORKERS = 512;
constexpr int NO_TASK = -1;

struct alignas(16) Task {
  Span span;            // of a shared prefix: all its tokens, as if they followed it
  int begin, tiles;     // its first key, and how many key tiles follow
  short is_shared;      // if so, `span.row` points into the plan's `gathered`
  short starting_cost;  // of one row tile
  int tile_rows;        // in one row tile
  int start;            // its place in the line
  int share;            // of the line, for one worker
  int line_length;
  int first_partial;    // or FINAL

  DEVICE int row_tile_cost() const { return starting_cost + tiles; }

  // The place in the line of a row tile's first key tile.
  DEVICE int place(int row_tile) const { return start + row_tile * row_tile_cost() + starting_cost; }

  // From one piece to the next either the row or the worker goes up, so no two pieces get the same rows.
  DEVICE int partial_row(int row, int worker) const { return first_partial + row + worker * tile_rows; }
};

// A token whose result is merged from partial ones.
struct alignas(16) MergedToken {
  int token;
  int own_task;
  int shared_task;   // or NO_TASK
  int shared_index;  // among that task's tokens
};

// In memory it is followed by the spans that it leaves to the prefill kernels.
struct alignas(16) Plan {
  int token_end;  // one past the last token that has a task
  int merged_count;
  int first_task[LINES][MOST_WORKERS];  // or NO_TASK
  int gathered[MOST_TOKENS];
  MergedToken merged[MOST_TOKENS];
  Task tasks[MOST_SPANS + MOST_SPANS / 2];  // a shared prefix has at least two spans
};
