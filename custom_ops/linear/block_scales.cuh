// The scales of block-scaled FP8 in tiled_linear.cu: one for every 8 channels and panel.
//
// Adding each panel's product to a second set of sums would halve a tall tile. So the sums stay in units of the last
// panel's scale, and are converted before the next is added. After the last panel, the unit is 1.
#pragma once
#include "csrc/fp8.cuh"
#include "csrc/wgmma.cuh"
#include "linear/tiled_linear.cuh"

// Sums cannot be converted while a product is being added to them. With LAG there are two sets, which take turns.
constexpr int SETS = 1 + LAG;

// A warp works out the conversions for a run of 32 panels at once, a lane for each panel.
struct BlockScales {
  // A scale that is zero, or this small beside another, is raised so that the sums cannot overflow.
  static constexpr float NEGLIGIBLE = 0x1p-40f;

  const float* rows[2];  // These are the scales of the warp's two halves of 8 channels, from its first panel on.
  const int panels;
  float next[2];  // These are the scales of the next run.
  float units[2] = {1.f, 1.f};
  float floors[2] = {1e-30f, 1e-30f};
  float factors[2];

  // Reads only weights, so it may run before wait_for_inputs().
  DEVICE BlockScales(const Linear& linear, Tile tile, int warp, int first, int panels) : panels(panels) {
    UNROLL for (int half = 0; half < 2; ++half) {
      rows[half] = linear.weight_scales + linear.channel(tile, warp, half) / 8 * linear.panels + first;
      next[half] = BLOCK_SCALES && lane() < panels ? rows[half][lane()] : 0.f;
    }
  }

  DEVICE void start_run(int first) {
    const int panel = first + lane();
    UNROLL for (int half = 0; half < 2; ++half) {
      const float scale = next[half];
      next[half] = panel + 32 < panels ? rows[half][panel + 32] : 0.f;
      floors[half] = fmaxf(floors[half], warp_peak(fabsf(scale)) * NEGLIGIBLE);
      const float unit = panel >= panels ? 1.f : fabsf(scale) < floors[half] ? floors[half] : scale;
      // The first lanes follow the last ones of the run before.
      const float earlier = __shfl_sync(ALL_LANES, lane() < 32 - SETS ? unit : units[half], (lane() + 32 - SETS) % 32);
      factors[half] = __fdividef(earlier, unit);
      units[half] = unit;
    }
  }

  // For a panel of the current run, the factors that take its set of sums into its units.
  DEVICE float2 conversion(int panel) const {
    return {__shfl_sync(ALL_LANES, factors[0], panel % 32), __shfl_sync(ALL_LANES, factors[1], panel % 32)};
  }
};

DEVICE void rescale(Sums& sums, float2 factors) {
  UNROLL for (int i = 0; i < TOKENS / 2; ++i) sums[i] *= i / 2 % 2 ? factors.y : factors.x;
  pin(sums);
}
