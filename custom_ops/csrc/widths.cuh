// What some models keep in float32: with WIDE a kernel's weights or values, and with WIDE_ANGLES cos and sin.
#pragma once
#include "csrc/common.cuh"

#if WIDE
typedef float wide_or_half_t;
#else
typedef half_t wide_or_half_t;
#endif

typedef wide_or_half_t norm_weight_t;

#if WIDE_ANGLES
typedef float angle_t;
#else
typedef half_t angle_t;
#endif
