// One block for each row. See quantize.cuh.
#include "quantize.cuh"

extern "C" __global__ void __launch_bounds__(512) quantize_tokens(fp8_t* codes, float* scales, NormArguments args) {
  start_next_kernel();
  const Norm norm(args);
  wait_for_inputs();
  const i64 row = blockIdx.x;
  const float scale = quantize_row(norm, row, codes + row * args.width, args.total);
  if (threadIdx.x == 0) scales[row] = scale;
}
