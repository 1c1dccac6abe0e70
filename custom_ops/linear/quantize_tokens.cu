// One block for each row. See quantize.cuh.
//   DISCARD  whether nothing reads x again, so that it may be left undefined
#include "linear/quantize.cuh"

// Drops the whole lines of a range from L2, which would otherwise write them to memory while attention reads from it.
DEVICE void discard(const half_t* begin, const half_t* end) {
  for (u64 line = (u64(begin) + 127) / 128 + threadIdx.x; line < u64(end) / 128; line += blockDim.x)
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(128 * line) : "memory");
}

extern "C" __global__ void __launch_bounds__(512) quantize_tokens(fp8_t* codes, float* scales, NormArguments args) {
  start_next_kernel();
  const Norm norm(args);
  wait_for_inputs();
  const i64 row = blockIdx.x;
  const float scale = quantize_row(norm, row, codes + row * args.width, args.total);
  if (threadIdx.x == 0) scales[row] = scale;
  const half_t* const x = args.x + row * args.x_stride;
  if (DISCARD) discard(x, x + args.width);  // the scale depends on every thread's loads, so all are done
}
