// out = activation(gate) * up, where a row of x is gate then up. The grid is (rows, pieces of a row).
#include "csrc/activation.cuh"
#include "csrc/vector.cuh"

extern "C" __global__ void gated_activation(half_t* out, const half_t* x, int x_stride, int width) {
  const i64 row = blockIdx.x;
  const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  start_next_kernel();
  wait_for_inputs();
  if (column >= width) return;
  const Vector gate = load_vector(x + row * x_stride + column);
  Vector up = load_vector(x + row * x_stride + width + column);
  EACH(i) up.at[i] *= activated(gate.at[i], ACTIVATION);
  store_vector(out + row * width + column, up);
}
