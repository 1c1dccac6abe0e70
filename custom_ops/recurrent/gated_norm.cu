// An RMSNorm of each head, times the SiLU of a gate, in place. A thread takes eight values, and the grid is
// (tokens, pieces of a row). Definitions: BF16 and VALUE_DIM, a power of two from 8 to 256.
#include "csrc/activation.cuh"
#include "csrc/vector.cuh"

extern "C" __global__ void gated_norm(half_t* x, int width, const half_t* gates, int gate_stride, const float* weight,
                                      float eps) {
  const i64 token = blockIdx.x;
  const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  start_next_kernel();
  wait_for_inputs();
  Vector own = {}, gate = {};
  if (column < width) own = load_vector(x + token * width + column), gate = load_vector(gates + token * gate_stride + column);
  const Vector by = load_vector(weight + column % VALUE_DIM);
  float squares = 0.f;
  EACH(i) squares += own.at[i] * own.at[i];
  for (int offset = VALUE_DIM / 16; offset; offset /= 2) squares += __shfl_xor_sync(ALL_LANES, squares, offset);
  const float factor = rsqrtf(squares / VALUE_DIM + eps);
  EACH(i) own.at[i] *= factor * by.at[i] * gate.at[i] * sigmoid(gate.at[i]);
  if (column < width) store_vector(x + token * width + column, own);
}
