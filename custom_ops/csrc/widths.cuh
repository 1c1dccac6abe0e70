// What some models keep in float32: with WIDE a norm's weights, and with WIDE_ANGLES cos and sin.
#pragma once
#include "csrc/common.cuh"

#if WIDE
typedef float norm_weight_t;
#else
typedef half_t norm_weight_t;
#endif

#if WIDE_ANGLES
typedef float angle_t;
#else
typedef half_t angle_t;
#endif
