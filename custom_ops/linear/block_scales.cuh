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

  const Linear& linear;
  const int warp, first, panels;  // The block has so many panels, from this one on.
  float2 next;                    // These are the next run's scales, for the warp's two halves of 8 channels.
  float units[2], floors[2], factors[2];

  // All of this reads only weights, so it may run before wait_for_inputs(). A load waits behind every copy that was
  // started before it, so each run is asked for well ahead, and the first one before any copy.
  DEVICE void fetch(int tile, int run) {
    if (!BLOCK_SCALES || tile >= linear.tiles()) return;
    const float* const column = linear.weight_scales + max(first + min(run + lane(), panels - 1), 0);
    const Tile place = linear.tile(tile);
    next.x = column[linear.channel(place, warp, 0) / 8 * linear.panels];
    next.y = column[linear.channel(place, warp, 1) / 8 * linear.panels];
  }

  DEVICE void start_run(int tile, int run) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float scale = half ? next.y : next.x;
      floors[half] = fmaxf(run ? floors[half] : 1e-30f, warp_peak(fabsf(scale)) * NEGLIGIBLE);
      const float unit = run + lane() >= panels ? 1.f : fabsf(scale) < floors[half] ? floors[half] : scale;
      // The first lanes follow the last ones of the run before.
      const float offered = lane() < 32 - SETS ? unit : run ? units[half] : 1.f;
      factors[half] = __fdividef(__shfl_sync(ALL_LANES, offered, (lane() + 32 - SETS) % 32), unit);
      units[half] = unit;
    }
    const bool is_last = run + 32 >= panels;
    if (run < max(panels, 1)) fetch(is_last ? tile + gridDim.y : tile, is_last ? 0 : run + 32);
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
