// From a token's sums for rows r and r + 8 of a strip to its results: two outputs, or a gate times its partner.
#pragma once
#include "csrc/activation.cuh"

struct Ending {  // kernels.py has its twin.
  half_t* out;
  const float* row_scales;
  const half_t* bias;
  int outputs;  // This counts the columns of `out`. A gated weight has twice as many rows.
  int activation;
  int gated;

  DEVICE int strip_outputs() const { return gated ? 8 : 16; }
  DEVICE int strips() const { return ceil_div(outputs, strip_outputs()); }
};

struct PairResults {
  const Ending& ending;
  const int output;
  const bool writes;
  float factors[2];
  half_t biases[2];

  // Reads only weights, so it may run before wait_for_inputs().
  DEVICE PairResults(const Ending& ending, int strip, int row, bool wanted)
      : ending(ending), output(strip * ending.strip_outputs() + row), writes(wanted && output < ending.outputs) {
    const int channels[2] = {output, ending.gated ? output + ending.outputs : min(output + 8, ending.outputs - 1)};
    UNROLL for (int half = 0; half < 2; ++half) {
      factors[half] = ROW_SCALES && writes ? ending.row_scales[channels[half]] : 1.f;
      biases[half] = ending.bias && writes ? ending.bias[channels[half]] : 0;
    }
  }

  DEVICE void store(i64 token, float2 sums) const {
    const float upper = activated(sums.x * factors[0] + to_float(biases[0]), ending.activation);
    const float lower = sums.y * factors[1] + to_float(biases[1]);
    half_t* const result = ending.out + token * ending.outputs + output;
    result[0] = to_half(ending.gated ? upper * lower : upper);
    if (!ending.gated && output + 8 < ending.outputs) result[8] = to_half(activated(lower, ending.activation));
  }
};
