// expert_vector.cu's products for packed weights. A block takes one strip for PAIRS pairs, whose results it adds up,
// and SPLIT warps share each pair's slabs. The grid is (strips, pairs / PAIRS).
// Definitions: INPUTS, PAIRS, SPLIT, BATCH (the slabs that a warp has in flight), FOLLOWS and those of the header.
#include "experts/packed_product.cuh"

constexpr int WARPS = PAIRS * SPLIT;
constexpr int SLABS = ceil_div(INPUTS, SLAB_COLUMNS);
constexpr int SLAB_CHUNKS = SLAB_COLUMNS / 8;  // of 16 bytes of a row

// Adds the products of the slabs first, first + SPLIT and so on. Their weights are on their way before
// wait_for_inputs(), which this calls. All eight columns of the right operand are the same row.
DEVICE void accumulate(float (&sums)[2][4], const char* slabs, int first, const half_t* x) {
  __shared__ uint4 inputs[WARPS][BATCH * SLAB_CHUNKS];
  const u32 staged = u32(__cvta_generic_to_shared(inputs[threadIdx.x / 32]));
  Slab held[BATCH];
  UNROLL for (int i = 0; i < BATCH; i++)
    if (first + i * SPLIT < SLABS) held[i] = Slab(slabs + (first + i * SPLIT) * SLAB_BYTES);
  wait_for_inputs();
  UNROLL for (int chunk = lane(); chunk < BATCH * SLAB_CHUNKS; chunk += 32) {
    const int input = (first + chunk / SLAB_CHUNKS * SPLIT) * SLAB_COLUMNS + chunk % SLAB_CHUNKS * 8;
    copy_chunk(staged + 16 * chunk, x + min(input, INPUTS - 8), input < INPUTS);
  }
  wait_for_all_copies();
  __syncwarp();
  UNROLL for (int i = 0; i < BATCH; i++) {
    if (first + i * SPLIT >= SLABS) break;
    UNROLL for (int step = 0; step < SLAB_STEPS; step += 2) {
      u32 row[4];
      load_matrices<false>(row, staged + 16 * (i * SLAB_CHUNKS + 2 * step + lane() / 8));
      UNROLL for (int j = 0; j < 2; j++) {
        u32 weights[4];
        held[i].widen(step + j, weights);
        mma(sums[j], weights, row + 2 * j);
      }
    }
  }
  __syncwarp();
}

// A launch that FOLLOWS one of these starts only after that has waited. So it may read the choices at once.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 32 / WARPS)
    packed_vector(Product product, const i64* choices, const float* mix_weights) {
  __shared__ float parts[WARPS][SLAB_ROWS];
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int strip = blockIdx.x;
  const int pair = blockIdx.y * PAIRS + warp / SPLIT;
  if (!FOLLOWS) wait_for_inputs();
  start_next_kernel();
  const int expert = group_of(__ldcg(choices + pair), product.experts);

  float result = 0.f;
  const int row = lane() / 4 + lane() % 2 * 8;
  if (expert < product.experts) {
    const Channel channel(product, expert, strip, row);
    const float share = mix_weights ? __ldcg(mix_weights + pair) : 1.f;
    float sums[2][4] = {};
#pragma unroll 1
    for (int first = warp % SPLIT; first < SLABS; first += BATCH * SPLIT)
      accumulate(sums, first_slab(product, expert, strip), first, product.row(pair));
    const float sum = (lane() % 2 ? sums[0][2] + sums[1][2] : sums[0][0] + sums[1][0]) * product.row_scale(pair);
    result = share * (warp % SPLIT ? sum * channel.scale : channel(sum));
  }
  if (lane() % 4 < 2) parts[warp][row] = result;
  wait_for_inputs();  // A warp without an expert has not waited yet.
  __syncthreads();

  const int column = strip * STRIP_RESULTS + threadIdx.x;
  if (threadIdx.x >= STRIP_RESULTS || column >= product.outputs) return;
  float gate = 0.f, up = 0.f;
  UNROLL for (int other = 0; other < WARPS; other++) {
    gate += parts[other][threadIdx.x];
    if (GATED) up += parts[other][threadIdx.x + 8];
  }
  product.result[i64(blockIdx.y) * product.outputs + column] = to_half(product.activate(gate, up));
}
