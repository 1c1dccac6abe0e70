// A whole block computes total = residual + inner_norm(x) and then norm(total), for one row at a time.
//   VECTORS       how many Vectors of the row a thread holds
//   INNER, OUTER  whether each of the two norms is there
//   CENTER, BIAS  whether the outer one is a LayerNorm, and has a bias
#pragma once
#include "csrc/vector.cuh"
#include "csrc/widths.cuh"

struct NormArguments {  // norm.py has its twin
  const half_t *x, *residual;
  const norm_weight_t *inner_weight, *weight, *bias;
  half_t* total;
  i64 x_stride, residual_stride;
  int width;
  float eps;
};

DEVICE float block_sum(float value) { return block_reduce<warp_sum>(value); }

// Over the thread's Vectors that lie inside the row.
#define EACH_VECTOR(v, column) \
  UNROLL for (int v = 0, column = 8 * threadIdx.x; v < VECTORS; ++v, column += 8 * blockDim.x) \
    if (column < args.width)

struct Norm {
  const NormArguments args;
  Vector inner_weight[VECTORS], weight[VECTORS], bias[VECTORS];

  // Reads only weights, so it may run before wait_for_inputs().
  DEVICE Norm(const NormArguments& arguments) : args(arguments) {
    EACH_VECTOR(v, column) {
      if (INNER) inner_weight[v] = load_vector(args.inner_weight + column);
      if (OUTER) weight[v] = load_vector(args.weight + column);
      if (BIAS) bias[v] = load_vector(args.bias + column);
    }
  }

  DEVICE void scale(Vector (&x)[VECTORS], const Vector (&by)[VECTORS], bool center) const {
    if (center) {
      float sum = 0.f;
      EACH_VECTOR(v, column) EACH(i) sum += x[v].at[i];
      const float mean = __fdividef(block_sum(sum), args.width);
      EACH_VECTOR(v, column) EACH(i) x[v].at[i] -= mean;
    }
    float squares = 0.f;
    EACH_VECTOR(v, column) EACH(i) squares += x[v].at[i] * x[v].at[i];
    const float factor = rsqrtf(__fdividef(block_sum(squares), args.width) + args.eps);
    EACH_VECTOR(v, column) EACH(i) x[v].at[i] *= factor * by[v].at[i];
  }

  DEVICE void before_bias(Vector (&x)[VECTORS], i64 row, half_t* total) const {
    uint4 x_bits[VECTORS], residual_bits[VECTORS];  // unpacked later, so that all loads are in flight together
    EACH_VECTOR(v, column) {
      x_bits[v] = *reinterpret_cast<const uint4*>(args.x + row * args.x_stride + column);
      if (args.residual)
        residual_bits[v] = *reinterpret_cast<const uint4*>(args.residual + row * args.residual_stride + column);
    }
    EACH_VECTOR(v, column) x[v] = to_vector(x_bits[v]);
    if (INNER) scale(x, inner_weight, false);
    if (args.residual) EACH_VECTOR(v, column) {
      const Vector residual = to_vector(residual_bits[v]);
      EACH(i) x[v].at[i] += residual.at[i];
      x[v] = rounded(x[v]);
      if (total) store_vector(total + row * args.width + column, x[v]);
    }
    if (OUTER) scale(x, weight, CENTER);
  }

  // Either result is left out if its pointer is null.
  DEVICE void apply(i64 row, half_t* normed, half_t* total) const {
    Vector x[VECTORS];
    before_bias(x, row, total);
    if (normed) EACH_VECTOR(v, column) {
      if (BIAS) EACH(i) x[v].at[i] += bias[v].at[i];
      store_vector(normed + column, x[v]);
    }
  }
};
