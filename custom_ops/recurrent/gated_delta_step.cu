// One token of a whole layer of gated_delta.py: convolution, norms, gates, delta rule and gated norm.
// A block takes the heads of one group for one request, since they share the convolution of their query and key.
// Definitions: GROUPS, HEADS, KEY_DIM, VALUE_DIM, TAPS, THREADS and those of state.cuh.
#include "csrc/activation.cuh"
#include "csrc/mma.cuh"
#include "recurrent/state.cuh"

constexpr int GROUP_HEADS = HEADS / GROUPS, ROWS = GROUP_HEADS * VALUE_DIM;
constexpr int CHANNELS = 2 * GROUPS * KEY_DIM + HEADS * VALUE_DIM, OWN_CHANNELS = 2 * KEY_DIM + ROWS;
constexpr int LANES = 16, QUADS = KEY_DIM / (4 * LANES), AT_ONCE = THREADS / LANES;  // LANES share a row
constexpr int BATCH = 2;  // rows that a thread has in flight
static_assert(ROWS % (BATCH * AT_ONCE) == 0);

#define EACH_QUAD(q) UNROLL for (int q = 0; q < QUADS; q++)

DEVICE float dot(const float4 (&a)[QUADS], const float4 (&b)[QUADS]) {
  float sum = 0.f;
  EACH_QUAD(q) sum += a[q].x * b[q].x + a[q].y * b[q].y + a[q].z * b[q].z + a[q].w * b[q].w;
  UNROLL for (int offset = LANES / 2; offset; offset /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, offset);
  return sum;
}

DEVICE float4* quad(float* row, int q) { return reinterpret_cast<float4*>(row) + q * LANES + threadIdx.x % LANES; }

// The batch's states are the scan's. The convolution's lie `conv_offset` values from them.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    gated_delta_step(half_t* result, const half_t* x, int x_stride, const half_t* gates, int gate_stride,
                     const half_t* b, int b_stride, const half_t* a, int a_stride, const half_t* taps,
                     const float* decay_bias, const float* rate, const float* norm_weight, float eps, float scale,
                     int conv_offset, STATE_PARAMETERS) {
  __shared__ alignas(16) float mixed[OWN_CHANNELS];  // the query, the key and the values
  __shared__ float out[ROWS], steps[GROUP_HEADS], kept[GROUP_HEADS];
  const Batch batch{STATE_ARGUMENTS};
  const Span span = decodes[blockIdx.y];
  const int group = blockIdx.x, own_rows = group * ROWS * KEY_DIM;
  float* const state = batch.state(span.slot);
  start_next_kernel();
  wait_for_inputs();
  if (!span.length) return;
  const i64 token = span.row;
  float* const snapshot = batch.snapshot(span.slot, span.end);
  const bool continues = span.end > 1;

  if (threadIdx.x < GROUP_HEADS) {
    const int head = group * GROUP_HEADS + threadIdx.x;
    const float raw = to_float(a[token * a_stride + head]) + decay_bias[head];
    steps[threadIdx.x] = sigmoid(to_float(b[token * b_stride + head]));
    kept[threadIdx.x] = __expf(rate[head] * (raw > 20.f ? raw : log1pf(__expf(raw))));
  }
  for (int i = threadIdx.x; i < OWN_CHANNELS; i += THREADS) {
    const int channel = i < 2 * KEY_DIM ? (i / KEY_DIM * GROUPS + group) * KEY_DIM + i % KEY_DIM
                                        : 2 * (GROUPS - 1) * KEY_DIM + group * ROWS + i;
    const auto place = [&](int age) { return conv_offset + age * CHANNELS + channel; };
    float inputs[TAPS], sum = 0.f;
    UNROLL for (int age = 0; age < TAPS; age++) {
      inputs[age] = age == TAPS - 1 ? to_float(x[token * x_stride + channel]) : continues ? state[place(age)] : 0.f;
      sum += inputs[age] * to_float(taps[channel * TAPS + age]);
    }
    UNROLL for (int age = 0; age < TAPS - 1; age++) {
      state[place(age)] = inputs[age + 1];
      if (snapshot) snapshot[place(age)] = inputs[age + 1];
    }
    mixed[i] = sum * sigmoid(sum);
  }
  __syncthreads();

  float4 query[QUADS], key[QUADS];
  EACH_QUAD(q) query[q] = *quad(mixed, q), key[q] = *quad(mixed + KEY_DIM, q);
  const float query_norm = scale * rsqrtf(dot(query, query) + 1e-6f), key_norm = rsqrtf(dot(key, key) + 1e-6f);
#pragma unroll 1
  for (int done = 0; done < ROWS; done += BATCH * AT_ONCE) {
    const int first = done + threadIdx.x / LANES;
    float4 rows[BATCH][QUADS];
    const auto place = [&](int i) { return own_rows + (first + i * AT_ONCE) * KEY_DIM; };
    UNROLL for (int i = 0; i < BATCH; i++) EACH_QUAD(q) rows[i][q] = continues ? *quad(state + place(i), q) : float4{};
    UNROLL for (int i = 0; i < BATCH; i++) {
      const int row = first + i * AT_ONCE;
      const float by = kept[row / VALUE_DIM], known = by * key_norm * dot(rows[i], key);
      const float change = steps[row / VALUE_DIM] * (mixed[2 * KEY_DIM + row] - known) * key_norm;
      EACH_QUAD(q) {
        const float4 s = rows[i][q], k = key[q];
        rows[i][q] = {by * s.x + change * k.x, by * s.y + change * k.y, by * s.z + change * k.z, by * s.w + change * k.w};
        *quad(state + place(i), q) = rows[i][q];
        if (snapshot) *quad(snapshot + place(i), q) = rows[i][q];
      }
      const float value = query_norm * dot(rows[i], query);
      if (threadIdx.x % LANES == 0) out[row] = value;
    }
  }
  __syncthreads();

  for (int row = threadIdx.x; row < ROWS; row += THREADS) {
    const float gate = to_float(gates[token * gate_stride + group * ROWS + row]), weight = norm_weight[row % VALUE_DIM];
    const float* const head = out + row / VALUE_DIM * VALUE_DIM;
    float squares = 0.f;
    UNROLL for (int i = 0; i < VALUE_DIM; i += 32) squares += head[i + lane()] * head[i + lane()];
    const float normed = out[row] * rsqrtf(warp_sum(squares) / VALUE_DIM + eps) * weight;
    result[token * (HEADS * VALUE_DIM) + group * ROWS + row] = to_half(normed * gate * sigmoid(gate));
  }
}
