// Samples one token for each row of logits; sample.py has the method and the reference.
// BLOCKS blocks of THREADS threads share a row, as a cluster. They read it several times, mostly from L2, and after
// each pass every thread learns the pass's result. No float is added atomically, so results repeat exactly.
// The logits are FP16, BF16 or FP32.
#include "csrc/cluster.cuh"

constexpr int FAILED = -1;
constexpr int IN_PROMPT = 1, STOPS = 2, BIASED = 4, GENERATED = 8;
constexpr int WARPS = THREADS / 32;
constexpr int GROUP = 8;      // neighbouring tokens that a thread loads at once
constexpr int IN_FLIGHT = 4;  // groups that it loads before it uses the first
constexpr int DIGITS = 4, BINS = 256;
constexpr float LOWEST = -3.402823466e38f;

struct alignas(16) Settings {
  u64 seed;
  int top_k, marked, stops_from;
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
};

#if FP32
typedef u32 logit_t;
DEVICE float widen(u32 bits) { return __uint_as_float(bits); }
#else
typedef half_t logit_t;
DEVICE float widen(half_t bits) { return to_float(bits); }
#endif

// GROUP neighbouring values, packed as they are in memory.
template <typename T>
struct alignas(16) Group {
  static constexpr int PER_WORD = 4 / sizeof(T);
  u32 words[GROUP / PER_WORD];

  DEVICE T operator[](int i) const { return words[i / PER_WORD] >> i % PER_WORD * 16; }
};

// ---- Working together across a row's blocks

__shared__ u64 warp_results[2][BLOCKS * WARPS];  // two, so that a reduction needs only one barrier
__shared__ u32 block_counts[DIGITS][BINS], row_counts[DIGITS][BINS];

template <typename Combine>
DEVICE u64 reduce_warp(u64 value, Combine combine) {
  for (int offset = 16; offset; offset /= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, offset));
  return value;
}

// Floats as unsigned integers of the same order, and back. Adding 0 makes the two zeros one.
DEVICE u32 to_key(float value) {
  const u32 bits = __float_as_uint(value + 0.f);
  return bits ^ (int(bits) >> 31 | 0x80000000u);
}
DEVICE float from_key(u32 key) { return __uint_as_float(key ^ (int(~key) >> 31 | 0x80000000u)); }

struct Best {
  float value = -INF;
  int token = 0;

  DEVICE void offer(float other, int its_token) {
    if (other > value) value = other, token = its_token;
  }
};

// Few tokens have a mark, so this is kept out of the loops' code.
__device__ __noinline__ float adjust(float score, int mark, const float* bias, const Settings* settings, int position) {
  const int count = mark / GENERATED;
  if (mark & BIASED) score += *bias;
  if (mark & IN_PROMPT || count)
    score = score < 0 ? score * settings->repetition_penalty : score / settings->repetition_penalty;
  if (count) score -= __fmul_rn(count, settings->frequency_penalty) + settings->presence_penalty;
  return mark & STOPS && position < settings->stops_from ? score - INF : score;
}

struct Row {
  const logit_t* logits;
  const int* marks;  // null if they do not count
  const float* biases;
  const Settings* settings;
  int vocab, position;
  float own_max = INF;  // of this thread's tokens
  int reductions = 0;

  DEVICE bool is_whole_group(int first) const { return first + GROUP <= vocab && u64(logits) % 16 == 0; }

  // Calls visit(score, token) for this thread's tokens in order, but may leave out scores below `floor`.
  // Which tokens a thread has does not depend on the row's alignment, so neither does the order of a sum.
  template <typename Visit>
  DEVICE void scan(float floor, Visit visit) const {
    if (own_max < floor) return;
    constexpr int STRIDE = BLOCKS * THREADS * GROUP;
    for (int first = (blockIdx.x % BLOCKS * THREADS + threadIdx.x) * GROUP; first < vocab;) {
      Group<logit_t> queue[IN_FLIGHT] = {};
#pragma unroll
      for (int g = 0; g < IN_FLIGHT; ++g)
        if (is_whole_group(first + g * STRIDE)) queue[g] = *(const Group<logit_t>*)(logits + first + g * STRIDE);
#pragma unroll 1  // shifting the queue costs less than four times the code, to compile and to fetch
      for (int g = 0; g < IN_FLIGHT && first < vocab; ++g, first += STRIDE) {
        scan_group(queue[0], first, floor, visit);
#pragma unroll
        for (int i = 1; i < IN_FLIGHT; ++i) queue[i - 1] = queue[i];
      }
    }
  }

  template <typename Visit>
  DEVICE void scan_group(Group<logit_t> group, int first, float floor, Visit visit) const {
    float scores[GROUP], largest = -INF;
#pragma unroll
    for (int i = 0; i < GROUP; ++i) scores[i] = widen(group[i]);
    if (!is_whole_group(first)) {
#pragma unroll
      for (int i = 0; i < GROUP; ++i) scores[i] = first + i < vocab ? widen(logits[first + i]) : -INF;
    }
    if (marks) {
      const Group<int> mark = *(const Group<int>*)(marks + first);
#pragma unroll
      for (int i = 0; i < GROUP; ++i)
        if (mark[i]) scores[i] = adjust(scores[i], mark[i], biases + first + i, settings, position);
    }
#pragma unroll
    for (int i = 0; i < GROUP; ++i) largest = fmaxf(largest, scores[i]);
    if (largest < floor) return;
#pragma unroll
    for (int i = 0; i < GROUP; ++i) visit(scores[i], first + i);
  }

  // Combines one value from each of the row's threads. 0 must be neutral.
  template <typename Combine>
  DEVICE u64 reduce(u64 value, Combine combine) {
    u64* results = warp_results[reductions++ % 2];
    const int lane = threadIdx.x % 32;
    value = reduce_warp(value, combine);
    if (lane < BLOCKS) *in_block(results + blockIdx.x % BLOCKS * WARPS + threadIdx.x / 32, lane) = value;
    sync_row();
    value = 0;
    for (int i = lane; i < BLOCKS * WARPS; i += 32) value = combine(value, results[i]);
    return reduce_warp(value, combine);
  }

  // The lowest token wins a tie.
  DEVICE Best best(Best own) {
    const u64 all = reduce(u64(to_key(own.value)) << 32 | u32(~own.token), [](u64 a, u64 b) { return max(a, b); });
    return {from_key(all >> 32), int(~all)};
  }

  DEVICE float2 sum(float2 own) {
    const auto join = [](float x, float y) { return u64(__float_as_uint(y)) << 32 | __float_as_uint(x); };
    const auto x = [](u64 pair) { return __uint_as_float(u32(pair)); };
    const auto y = [](u64 pair) { return __uint_as_float(pair >> 32); };
    const u64 all = reduce(join(own.x, own.y), [&](u64 a, u64 b) { return join(x(a) + x(b), y(a) + y(b)); });
    return {x(all), y(all)};
  }

  DEVICE float score_of(int token) const {
    const float score = widen(logits[token]);
    return marks ? adjust(score, marks[token], biases + token, settings, position) : score;
  }
};

// ---- top_k

// A floor that keeps the k largest scores and their ties. Each pass counts one more byte of the scores' keys.
DEVICE float top_k_floor(const Row& row, int k) {
  constexpr int PER_LANE = BINS / 32;
  const int lane = threadIdx.x % 32;
  u32 prefix = 0;
  float floor = LOWEST;
#pragma unroll 1
  for (int digit = 0, shift = 24; digit < DIGITS; ++digit, shift -= 8) {
    row.scan(floor, [&](float score, int) {
      const u32 bin = (to_key(score) ^ prefix) >> shift;
      if (bin < BINS) atomicAdd(&block_counts[digit][bin], 1);
    });
    __syncthreads();
    for (int i = threadIdx.x; i < BLOCKS * BINS; i += THREADS)
      if (const u32 count = block_counts[digit][i % BINS])
        atomicAdd(in_block(&row_counts[digit][i % BINS], i / BINS), count);
    sync_row();

    // Every warp finds the bin for itself, counting down from the top: first the lane, then within it.
    const u32* counts = row_counts[digit];
    int through = 0;
    for (int i = 0; i < PER_LANE; ++i) through += counts[BINS - 1 - lane * PER_LANE - i];
    for (int offset = 1; offset < 32; offset *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, through, offset);
      if (lane >= offset) through += before;
    }
    const int lanes_above = __popc(__ballot_sync(ALL_LANES, through < k));
    if (lanes_above == 32) return LOWEST;
    if (lanes_above) k -= __shfl_sync(ALL_LANES, through, lanes_above - 1);
    int bin = BINS - 1 - lanes_above * PER_LANE;
    while (counts[bin] < k) k -= counts[bin--];
    prefix |= u32(bin) << shift;
    floor = fmaxf(from_key(prefix), LOWEST);
    if (counts[bin] == k) break;  // the whole bin is kept
  }
  return floor;
}

// ---- Drawing

DEVICE float fast_log2(float value) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE u64 mix(u64 bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// In units of log 2.
DEVICE float gumbel_noise(u64 key, int token) {
  u32 bits = (token ^ u32(key)) * 0x9e3779b1;
  bits = ((bits ^ bits >> 16) + u32(key >> 32)) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  const float u = (float(bits ^ bits >> 16) + 0.5f) * 0x1.fffffep-33f;
  // -log(1 - u). Winners mostly have a tiny u, of which 1 - u keeps too few bits: those take the series.
  const float series = u * (1.f + u * (1.f / 2 + u * (1.f / 3)));
  const float direct = fast_log2(1.f - u) * (-1.f / LOG2E);
  return -fast_log2(u < 1.f / 32 ? series : direct);
}

DEVICE int draw(Row& row, const Settings& settings, float top) {
  const float kept_from = 0 < settings.top_k && settings.top_k < row.vocab ? top_k_floor(row, settings.top_k) : LOWEST;
  const float scale = LOG2E / settings.temperature;
  const u64 key = mix(mix(settings.seed) + row.position);
  // Gumbel noise is between -3 and 23, so even without min_p a token 27 below the top can never win.
  float floor = fmaxf(kept_from, top + fmaxf(logf(settings.min_p), -27.f) * settings.temperature);
  while (true) {
    Best own;
    row.scan(floor, [&](float score, int token) {
      const float noisy = (score - top) * scale + gumbel_noise(key, token);
      own.offer(score >= floor ? noisy : -INF, token);
    });
    const int token = row.best(own).token;
    if (settings.top_p == 1) return token;

    const float drawn = row.score_of(token);
    float2 mass = {0, 0};  // of the tokens above the drawn one, and of all
    if (drawn < top) {
      row.scan(kept_from, [&](float score, int) {
        const float weight = fast_exp2((score - top) * scale);
        if (score > drawn) mass.x += weight;
        if (score >= kept_from) mass.y += weight;
      });
    }
    mass = row.sum(mass);  // also keeps the token's mark from changing before every thread has read it
    if (drawn == top || mass.x < settings.top_p * mass.y) return token;
    floor = nextafterf(drawn, INF);  // outside the nucleus, and so is every token that is no likelier
  }
}

extern "C" __global__ void CLUSTER __launch_bounds__(THREADS, 1024 / THREADS)
    sample(int* tokens, const logit_t* logits, int logits_stride, int vocab, const int* slots, const int* positions,
           const Settings* settings, int* marks, const float* biases, int marks_stride, int* last_tokens) {
  if (threadIdx.x < BINS)
    for (int digit = 0; digit < DIGITS; ++digit) block_counts[digit][threadIdx.x] = row_counts[digit][threadIdx.x] = 0;
  announce_start();
  wait_for_inputs();

  const int index = blockIdx.x / BLOCKS, slot = slots[index];
  marks += i64(slot) * marks_stride;
  biases += i64(slot) * marks_stride;
  const Settings own_settings = settings[slot];
  logits += i64(index) * logits_stride;
  Row row = {logits, own_settings.marked ? marks : nullptr, biases, settings + slot, vocab, positions[index]};

  Best own;
  row.scan(-INF, [&](float score, int token) { own.offer(fminf(score, INF), token); });  // fminf makes NaN infinite
  row.own_max = own.value;
  wait_for_all_to_start();
  const Best top = row.best(own);
  int token = FAILED;
  if (fabsf(top.value) < INF) token = own_settings.temperature == 0 ? top.token : draw(row, own_settings, top.value);

  if (blockIdx.x % BLOCKS == 0 && threadIdx.x == 0) {
    tokens[index] = token;
    last_tokens[slot] = max(token, 0);
    if (row.marks && token != FAILED) marks[token] += GENERATED;
  }
}
