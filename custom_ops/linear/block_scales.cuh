// The scales of block-scaled FP8 in tiled_linear.cu: one for every 8 channels and panel.
//
// A second set of sums would halve a tile. So the sums stay in units of the current panel's scale, and are converted
// before each panel is added.
#pragma once
#include "linear/tiled_linear.cuh"

struct BlockScales {
  // A scale that is zero, or this small beside an earlier one, is raised so that the sums cannot overflow.
  static constexpr float NEGLIGIBLE = 0x1p-40f;

  const float* rows[2];  // These are the scales of the warp's two runs of 8 channels, from its first panel on.
  const int panels;
  float current[2], next[2];  // Each lane holds the scale of one of 32 panels.
  float units[2] = {};
  float floors[2] = {1e-30f, 1e-30f};

  // Reads only weights, so it may run before wait_for_inputs().
  DEVICE BlockScales(const Linear& linear, Tile tile, int warp, int first, int panels) : panels(panels) {
    UNROLL for (int half = 0; half < 2; ++half) {
      rows[half] = linear.weight_scales + linear.channel(tile, warp, half) / 8 * linear.panels + first;
      next[half] = BLOCK_SCALES && lane() < panels ? rows[half][lane()] : 0.f;
    }
  }

  // The factors that take the sums into the units of `panel`, or after the last into plain numbers.
  DEVICE float2 advance(int panel) {
    float factors[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      if (panel % 32 == 0) {
        current[half] = next[half];
        if (panel + 32 + lane() < panels) next[half] = rows[half][panel + 32 + lane()];
      }
      const float scale = __shfl_sync(ALL_LANES, current[half], panel % 32);
      const float unit = panel == panels ? 1.f : fabsf(scale) < floors[half] ? floors[half] : scale;
      factors[half] = __fdividef(units[half], unit);
      floors[half] = fmaxf(floors[half], fabsf(unit) * NEGLIGIBLE);
      units[half] = unit;
    }
    return {factors[0], factors[1]};
  }
};

DEVICE void rescale(Sums& sums, float2 factors) {
  UNROLL for (int i = 0; i < TOKENS / 2; ++i) sums[i] *= i / 2 % 2 ? factors.y : factors.x;
}
