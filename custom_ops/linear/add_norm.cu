// One block for each row. See norm.cuh.
#include "linear/norm.cuh"

extern "C" __global__ void __launch_bounds__(256) add_norm(half_t* normed, NormArguments args) {
  start_next_kernel();
  const Norm norm(args);
  wait_for_inputs();
  const i64 row = blockIdx.x;
  norm.apply(row, OUTER ? normed + row * args.width : nullptr, args.total);
}
