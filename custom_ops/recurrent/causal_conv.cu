// The causal convolution, one thread for a channel. The first blocks take a span each: its first tokens, which read
// the state, and then every write of its state, so that no two threads meet there. The rest take TILE packed rows
// each, and compute those that lie deep enough in their span to need no state.
// Definitions: CHANNELS, TAPS, DILATION, SILU, THREADS, TILE, WIDE for float32 weights, and those of state.cuh.
#include "csrc/activation.cuh"
#include "csrc/widths.cuh"
#include "recurrent/state.cuh"

constexpr int HISTORY = (TAPS - 1) * DILATION;

extern "C" __global__ void __launch_bounds__(THREADS, HISTORY <= 3 ? 5 : 1)
    causal_conv(scalar_t* __restrict__ result, const scalar_t* x, int x_stride, int tokens,
                const wide_or_half_t* weight, const wide_or_half_t* bias, const int* slots, STATE_PARAMETERS) {
  __shared__ float history[HISTORY][THREADS];
  const Batch batch{STATE_ARGUMENTS};
  const int channel = blockIdx.x * THREADS + threadIdx.x;
  start_next_kernel();
  if (channel >= CHANNELS) return;  // never a block's first thread, so every block waits
  float taps[TAPS];
  for (int tap = 0; tap < TAPS; ++tap) taps[tap] = to_float(weight[channel * TAPS + tap]);
  const float base = bias ? to_float(bias[channel]) : 0.f;
  wait_for_inputs();

  const auto packed = [&](int row) { return to_float(x[i64(row) * x_stride + channel]); };
  const auto convolve = [&](int row, const float* window) {  // of the inputs up to this row's
    float sum = base;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) sum += taps[tap] * window[tap * DILATION];
    result[i64(row) * CHANNELS + channel] = to_scalar(activated(sum, SILU));
  };

  if (const int first = (int(blockIdx.y) - batch.spans()) * TILE; first >= 0) {
    float window[HISTORY + TILE];  // all reads are issued before the first is used
    int owners[HISTORY + TILE];
#pragma unroll
    for (int i = 0; i < HISTORY + TILE; ++i) {
      const int row = min(max(first - HISTORY + i, 0), tokens - 1);
      window[i] = packed(row), owners[i] = slots[row];
    }
#pragma unroll
    for (int i = 0; i < TILE; ++i)
      if (first + i >= HISTORY && first + i < tokens && owners[i] == owners[i + HISTORY])
        convolve(first + i, window + i);
    return;
  }

  const Span span = batch.span(blockIdx.y);
  const auto input = [&](int row) {
    return row < span.row ? history[row - span.row + HISTORY][threadIdx.x] : packed(row);
  };
  if (!span.length) return;
  const int start = span.end - span.length;
  float* const own = batch.state(span.slot);
  for (int age = 0; age < HISTORY; ++age) history[age][threadIdx.x] = start ? own[age * CHANNELS + channel] : 0.f;
  const auto save = [&](float* state, int position) {
    const int oldest = span.row + position - start - HISTORY;
    for (int age = 0; age < HISTORY; ++age) state[age * CHANNELS + channel] = input(oldest + age);
  };

  for (int row = span.row; row < span.row + min(span.length, HISTORY); ++row) {
    float window[HISTORY + 1];
#pragma unroll
    for (int age = 0; age <= HISTORY; ++age) window[age] = input(row - HISTORY + age);
    convolve(row, window);
  }
  save(own, span.end);
  for (int end = (start / TOKENS_PER_BLOCK + 1) * TOKENS_PER_BLOCK; end <= span.end; end += TOKENS_PER_BLOCK)
    if (float* const snapshot = batch.snapshot(span.slot, end)) save(snapshot, end);
}
