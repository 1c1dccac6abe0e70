// The causal convolution, one thread for a channel. The first blocks take a span each: its first tokens, which read
// the state, and then every write of its state, so that no two threads meet there. The rest take TILE packed rows
// each, and compute those that lie deep enough in their span to need no state.
// Definitions: CHANNELS, TAPS, DILATION, SILU, THREADS, TILE and those of state.cuh.
#include "activation.cuh"
#include "state.cuh"

constexpr int HISTORY = (TAPS - 1) * DILATION;

extern "C" __global__ void __launch_bounds__(THREADS)
    causal_conv(scalar_t* __restrict__ result, const scalar_t* x, int x_stride, int tokens, const scalar_t* weight,
                const scalar_t* bias, const int* slots, STATE_PARAMETERS) {
  __shared__ float history[HISTORY][THREADS];
  const Batch batch{STATE_ARGUMENTS};
  const int channel = blockIdx.x * THREADS + threadIdx.x;
  start_next_kernel();
  if (channel >= CHANNELS) return;  // never a block's first thread, so every block waits
  float taps[TAPS];
  for (int tap = 0; tap < TAPS; ++tap) taps[tap] = to_float(weight[channel * TAPS + tap]);
  const float base = bias ? to_float(bias[channel]) : 0.f;
  wait_for_inputs();

  const int tile = int(blockIdx.y) - batch.spans();
  const Span span = tile < 0 ? batch.span(blockIdx.y) : Span{};
  const auto input = [&](int row) {
    return row < span.row ? history[row - span.row + HISTORY][threadIdx.x] : to_float(x[i64(row) * x_stride + channel]);
  };
  const auto convolve = [&](int row) {
    float sum = base;
    for (int tap = 0; tap < TAPS; ++tap) sum += taps[tap] * input(row - HISTORY + tap * DILATION);
    result[i64(row) * CHANNELS + channel] = to_scalar(activated(sum, SILU));
  };

  if (tile >= 0) {
    for (int row = max(tile * TILE, HISTORY); row < min(tile * TILE + TILE, tokens); ++row)
      if (slots[row - HISTORY] == slots[row]) convolve(row);
    return;
  }

  if (!span.length) return;
  const int start = span.end - span.length;
  float* const own = batch.state(span.slot);
  for (int age = 0; age < HISTORY; ++age) history[age][threadIdx.x] = start ? own[age * CHANNELS + channel] : 0.f;
  const auto save = [&](float* state, int position) {
    const int oldest = span.row + position - start - HISTORY;
    for (int age = 0; age < HISTORY; ++age) state[age * CHANNELS + channel] = input(oldest + age);
  };

  for (int index = 0; index < min(span.length, HISTORY); ++index) convolve(span.row + index);
  save(own, span.end);
  for (int end = (start / TOKENS_PER_BLOCK + 1) * TOKENS_PER_BLOCK; end <= span.end; end += TOKENS_PER_BLOCK)
    if (float* const snapshot = batch.snapshot(span.slot, end)) save(snapshot, end);
}
