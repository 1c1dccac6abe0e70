// The projections of latent attention. A head's weight is [OWN + VALUE, RANK]: the rows of its own key, then those of
// its value. Every key also has SHARED columns that all HEADS have in common. JOB says which projection this is:
//   ABSORB   queries [OWN | SHARED] to queries of the latent cache [RANK | SHARED]
//   PROJECT  weighted sums of latents [RANK] to results [VALUE]
//   EXPAND   the cache's rows `sources`, each [RANK | SHARED], to every head's key and value [OWN | SHARED | VALUE]
#include "attention/cache.cuh"
#include "attention/head_linear.cuh"

enum { ABSORB, PROJECT, EXPAND };

constexpr int INPUTS = JOB == ABSORB ? OWN : RANK;
constexpr int OUTPUTS = JOB == ABSORB ? RANK : JOB == PROJECT ? VALUE : OWN + VALUE;
constexpr int TAIL = JOB == PROJECT ? 0 : SHARED;
constexpr int SEAM = JOB == EXPAND ? OWN : OUTPUTS;  // where the tail goes

struct Row {
  const cache_t* from;  // only EXPAND is ever compiled with FP8_CACHE
  half_t* to;

  DEVICE uint4 load(int input) const { return from_cache(*reinterpret_cast<const cached_vector_t*>(from + input)); }
  DEVICE void put(int column, uint4 chunk) const { __stcg(reinterpret_cast<uint4*>(to + column), chunk); }
  DEVICE void store(int output, uint4 chunk) const { put(output + (output < SEAM ? 0 : TAIL), chunk); }
  DEVICE void store_tail(int column, uint4 chunk) const { put(SEAM + column, chunk); }
};

// `count`, if given, says how many of the `rows` are needed.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    latent_linear(half_t* out, const cache_t* x, const half_t* weight, const int* sources, const int* count, int rows,
                  int row_stride, int head_stride) {
  using Linear = HeadLinear<INPUTS, OUTPUTS>;
  start_next_kernel();
  const i64 head = blockIdx.y;
  weight += (head * (OWN + VALUE) + (JOB == PROJECT ? OWN : 0)) * RANK;
  if constexpr (JOB == ABSORB) Linear::hold_transposed(weight);
  else Linear::hold(weight);
  wait_for_inputs();
  Linear::apply<TAIL>(count ? *count : rows, [&](i64 row) {
    const i64 source = JOB == EXPAND ? sources[row] : row;
    return Row{x + source * row_stride + head * head_stride, out + (row * HEADS + head) * (OUTPUTS + TAIL)};
  });
}
