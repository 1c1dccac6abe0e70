// Selects each token's best candidates by their scores, and lists their tokens' positions in order.
// The grid is (tokens x BLOCKS, a token's lists).
//
// A radix select finds the lowest score that is kept, digit by digit from the top. Of the candidates that tie with it,
// the earliest are kept.
//
// Definitions: THREADS in a block, and BLOCKS that share a long list of scores, as a cluster.
#include "csrc/cluster.cuh"
#include "indexer/selection.cuh"

constexpr int DIGIT_BITS = 11;
constexpr int BINS = 1 << DIGIT_BITS;
constexpr int THREAD_BINS = BINS / THREADS;
constexpr int RUN = 4;  // neighbouring scores that a lane loads at once
constexpr int DIGITS = ceil_div(32, DIGIT_BITS);
constexpr int MOST_FOR_ONE = 12288;  // candidates. For so few, the blocks would take longer to meet than they save

// The blocks that share a token's scores: the whole cluster, or only its first.
struct Cluster {
  int size, own;

  // Adds to an integer in the shared memory of each block from `first` on. sync_row() shows them the sums.
  DEVICE void add(int* total, int value, int first = 0) const {
    for (int block = first; value && block < size; block++) atomicAdd(in_block(total, block), value);
  }
};

// What a cluster's blocks add to each other.
struct Totals {
  int counts[DIGITS][BINS];
  int earlier_better, earlier_ties;
};

__shared__ Totals totals;

// The sum of `value` over the warp's lanes up to this one.
DEVICE int warp_sums(int value) {
  UNROLL for (int gap = 1; gap < 32; gap *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, value, gap);
    if (threadIdx.x % 32 >= gap) value += earlier;
  }
  return value;
}

// The sum over the block's earlier warps of a value that each one's last lane has. All threads must call it.
DEVICE int sum_of_earlier_warps(int value) {
  __shared__ int by_warp[THREADS / 32];
  const int lane = threadIdx.x % 32;
  __syncthreads();  // the previous call has read its values
  if (lane == 31) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_add_sync(ALL_LANES, lane < threadIdx.x / 32 ? by_warp[lane] : 0);
}

// A token's scores, of which each warp reads one stretch.
struct Scores {
  const float* row;
  int begin, end;  // of this warp's stretch

  DEVICE Scores(const float* row, int count, const Cluster& cluster) : row(row) {
    const int stretch = ceil_div(count, cluster.size * THREADS * RUN) * 32 * RUN;
    begin = (cluster.own * THREADS + threadIdx.x) / 32 * stretch;
    end = min(count, begin + stretch);
  }

  // Calls `visit(first, ranks, real)` in the whole warp, for each lane's run of candidates from `first` on. A lower
  // rank is a higher score, and only the first `real` of them belong to candidates.
  template <class Visit>
  DEVICE void scan(Visit visit) const {
    constexpr int AT_ONCE = 4;
    for (int base = begin; base < end; base += AT_ONCE * 32 * RUN) {
      const auto first_of = [&](int i) { return base + (32 * i + int(threadIdx.x % 32)) * RUN; };
      uint4 bits[AT_ONCE] = {};
      UNROLL for (int i = 0; i < AT_ONCE; i++)
        if (first_of(i) < end) bits[i] = *reinterpret_cast<const uint4*>(row + first_of(i));
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        if (base + 32 * i * RUN >= end) break;
        const u32 ranks[RUN] = {rank(bits[i].x), rank(bits[i].y), rank(bits[i].z), rank(bits[i].w)};
        visit(first_of(i), ranks, end - first_of(i));
      }
    }
  }

  DEVICE static u32 rank(u32 bits) { return bits >> 31 ? bits : bits ^ 0x7fffffff; }
};

// The last rank that is kept, and how many of the candidates that have it.
struct Cutoff {
  u32 rank;
  int ties;
};

DEVICE Cutoff find_cutoff(const Scores& scores, const Cluster& cluster) {
  __shared__ int counts[BINS];
  __shared__ Cutoff found;
  Cutoff cutoff = {0, KEPT};  // so far only its upper digits
  UNROLL for (int unknown = 32; unknown > 0; unknown -= DIGIT_BITS) {
    const int shift = max(0, unknown - DIGIT_BITS);
    const u32 known = unknown == 32 ? 0 : ~0u << unknown % 32;
    UNROLL for (int i = 0; i < THREAD_BINS; i++) counts[threadIdx.x * THREAD_BINS + i] = 0;
    __syncthreads();
    scores.scan([&](int, const u32(&ranks)[RUN], int real) {
      UNROLL for (int i = 0; i < RUN; i++)
        if (i < real && (ranks[i] & known) == cutoff.rank) atomicAdd(counts + ((ranks[i] & ~known) >> shift), 1);
    });
    __syncthreads();
    int* in_bin = counts + threadIdx.x * THREAD_BINS;
    if (cluster.size > 1) {
      int* const in_all_blocks = totals.counts[(32 - unknown) / DIGIT_BITS] + threadIdx.x * THREAD_BINS;
      UNROLL for (int i = 0; i < THREAD_BINS; i++) cluster.add(in_all_blocks + i, in_bin[i]);
      sync_row();
      in_bin = in_all_blocks;
    }

    int own = 0;
    UNROLL for (int i = 0; i < THREAD_BINS; i++) own += in_bin[i];
    const int through = warp_sums(own);
    int better = sum_of_earlier_warps(through) + through - own;
    UNROLL for (int i = 0; i < THREAD_BINS; i++) {
      const u32 bin = threadIdx.x * THREAD_BINS + i;
      if (better < cutoff.ties && cutoff.ties <= better + in_bin[i])
        found = {cutoff.rank | bin << shift, cutoff.ties - better};
      better += in_bin[i];
    }
    __syncthreads();
    cutoff = found;
  }
  return cutoff;
}

DEVICE void list_the_best(int* list, const Scores& scores, const Cluster& cluster) {
  const Cutoff cutoff = find_cutoff(scores, cluster);
  int own_better = 0;
  int own_ties = 0;
  scores.scan([&](int, const u32(&ranks)[RUN], int real) {
    UNROLL for (int i = 0; i < RUN; i++) {
      own_better += i < real && ranks[i] < cutoff.rank;
      own_ties += i < real && ranks[i] == cutoff.rank;
    }
  });
  // How many of each kind come before the warp's next run.
  const int warp_better = __reduce_add_sync(ALL_LANES, own_better);
  const int warp_ties = __reduce_add_sync(ALL_LANES, own_ties);
  int better = sum_of_earlier_warps(warp_better);
  int ties = sum_of_earlier_warps(warp_ties);
  if (cluster.size > 1) {
    if (threadIdx.x == THREADS - 1) {
      cluster.add(&totals.earlier_better, better + warp_better, cluster.own + 1);
      cluster.add(&totals.earlier_ties, ties + warp_ties, cluster.own + 1);
    }
    sync_row();
    better += totals.earlier_better;
    ties += totals.earlier_ties;
  }
  scores.scan([&](int first, const u32(&ranks)[RUN], int real) {
    int both = 0;  // the two counts in one integer, so that one scan sums them
    UNROLL for (int i = 0; i < RUN; i++)
      if (i < real) both += (ranks[i] < cutoff.rank) + ((ranks[i] == cutoff.rank) << 16);
    const int through = warp_sums(both);
    int better_before = better + (through - both) % (1 << 16);
    int ties_before = ties + (through - both >> 16);
    UNROLL for (int i = 0; i < RUN; i++) {
      if (i >= real || ranks[i] > cutoff.rank) continue;
      const bool is_tie = ranks[i] == cutoff.rank;
      const int place = better_before + min(ties_before, cutoff.ties);
      if (!is_tie || ties_before < cutoff.ties)
        for (int j = 0; j < GROUP_SIZE; j++) list[place * GROUP_SIZE + j] = (first + i) * GROUP_SIZE + j;
      ties_before += is_tie;
      better_before += !is_tie;
    }
    const int total = __shfl_sync(ALL_LANES, through, 31);
    better += total % (1 << 16);
    ties += total >> 16;
  });
}

// selected: [tokens, lists, WIDTH]. scores: [tokens, lists, score_stride], a multiple of RUN.
extern "C" __global__ void CLUSTER __launch_bounds__(THREADS)
    top_keys(int* selected, const float* scores, int score_stride, const int* positions) {
  start_next_kernel();
  const int token = blockIdx.x / BLOCKS;
  const i64 row = i64(token) * gridDim.y + blockIdx.y;
  const int position = positions[token];
  const int candidates = candidates_of(position);
  const Cluster cluster = {candidates > MOST_FOR_ONE ? BLOCKS : 1, int(blockIdx.x % BLOCKS)};
  if (cluster.own >= cluster.size) return;
  if (cluster.size > 1) {
    for (int i = threadIdx.x; i < sizeof(Totals) / sizeof(int); i += THREADS) reinterpret_cast<int*>(&totals)[i] = 0;
    sync_row();
  }
  int* list = selected + row * WIDTH;
  wait_for_inputs();
  // What is left of the list after the best is the tail, or else all tokens, followed by -1.
  const int listed = candidates > KEPT ? KEPT * GROUP_SIZE : 0;
  const int first_unlisted = candidates > KEPT ? candidates * GROUP_SIZE : 0;
  for (int i = listed + cluster.own * THREADS + threadIdx.x; i < WIDTH; i += cluster.size * THREADS) {
    const int key = first_unlisted + i - listed;
    list[i] = key <= position ? key : -1;
  }
  if (listed) list_the_best(list, Scores(scores + row * score_stride, candidates, cluster), cluster);
}
