// A slab is 16 rows by 128 columns of a quantised matrix, which one warp widens into the left operands of eight
// steps of mma.sync (m16n8k16) or wgmma. slabs.py lays it out:
//   codes        vectors of 16 bytes, as [vector][lane]. A lane's words are its operands, step after step
//   scales       as [lane / 4][group][the thread's two rows]
//   zero points  likewise, a byte each
//
//   CODE        what the codes are, numbered below
//   GROUP       how many columns share a scale: 8 to 128
//   SCALE       what the scales are, numbered below
//   ZEROS       whether there are zero points
//   ROW_SCALES  whether the kernel must multiply each row's sums by a further scale
//   SMALL_SCALES
//               whether the scales are powers of two up to 1, which can take in the codes' missing bias
//   SHRUNK_SCALES
//               whether the scales are e4m3 and count for 1 / 128 of their value, so that they can do the same
#pragma once
#include "csrc/mma.cuh"

enum { INT4_CODES, INT8_CODES, E2M1_CODES, E4M3_CODES };
enum { NO_SCALES = -1, E8M0_SCALES, E4M3_SCALES, BF16_SCALES, FP16_SCALES, FP32_SCALES };

#if SCALE == 4
typedef u32 scale_t;
#elif SCALE >= 2
typedef unsigned short scale_t;
#else
typedef unsigned char scale_t;
#endif

constexpr int SLAB_ROWS = 16;
constexpr int SLAB_COLUMNS = 128;
constexpr int SLAB_STEPS = SLAB_COLUMNS / 16;
constexpr int SLAB_GROUPS = SLAB_COLUMNS / GROUP;
constexpr int CODE_BITS = CODE == INT4_CODES || CODE == E2M1_CODES ? 4 : 8;
constexpr int SLAB_CODE_BYTES = SLAB_ROWS * SLAB_COLUMNS * CODE_BITS / 8;
constexpr int SLAB_SCALE_BYTES = SCALE == NO_SCALES ? 0 : SLAB_ROWS * SLAB_GROUPS * sizeof(scale_t);
constexpr int SLAB_BYTES = SLAB_CODE_BYTES + SLAB_SCALE_BYTES + ZEROS * SLAB_ROWS * SLAB_GROUPS;

// A warp starts copying a slab to shared memory.
DEVICE void copy_slab(u32 to, const char* from) {
  UNROLL for (int first = 0; first < SLAB_BYTES; first += 512)
    if (const int byte = first + 16 * lane(); first + 512 <= SLAB_BYTES || byte < SLAB_BYTES)
      copy_chunk(to + byte, reinterpret_cast<const half_t*>(from + byte), true);
}

// The same 16 bits in both halves of a register.
__device__ constexpr u32 twice(u32 bits) { return bits * 0x10001u; }

// The low or the high half of a pair, in both halves.
DEVICE u32 spread_half(u32 pair, int half) { return __byte_perm(pair, 0, half ? 0x3232 : 0x1010); }

// a * b + c on pairs. Before Hopper, this is bfloat16's only arithmetic.
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn." HALF_PTX "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

DEVICE u32 multiply_pairs(u32 a, u32 b) { return fma_pairs(a, b, twice(0x8000)); }
DEVICE u32 add_pairs(u32 a, u32 b) { return fma_pairs(a, twice(BF16 ? 0x3f80 : 0x3c00), b); }

// (bits & mask) | others, in one instruction, which the compiler does not make of two constants.
DEVICE u32 mask_into(u32 bits, u32 mask, u32 others) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
  return result;
}

DEVICE u32 shift_left(u32 bits, int places) { return places >= 0 ? bits << places : bits >> -places; }

DEVICE float scale_to_float(u32 bits) {
  if (SCALE == E8M0_SCALES) return __uint_as_float(bits << 23);
  if (SCALE == E4M3_SCALES) return __uint_as_float(bits << 20) * 0x1p120f;
  if (SCALE == BF16_SCALES) return __uint_as_float(bits << 16);
  if (SCALE == FP32_SCALES) return __uint_as_float(bits);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half_t(bits)));
  return value;
}

// A thread's values for both of its rows in each group, which it loads at once.
template <class Value>
struct alignas(2 * SLAB_GROUPS * sizeof(Value) < 16 ? 2 * SLAB_GROUPS * sizeof(Value) : 16) ByGroup {
  Value at[SLAB_GROUPS][2];
};

// A thread's share of a slab, in registers.
struct Slab {
  u32 words[2 * CODE_BITS];
  ByGroup<scale_t> scales;
  ByGroup<unsigned char> zeros;

  Slab() = default;

  // `slab` may be in shared or global memory.
  DEVICE explicit Slab(const char* slab) {
    UNROLL for (int vector = 0; vector < CODE_BITS / 2; ++vector) {
      const uint4 bits = reinterpret_cast<const uint4*>(slab)[32 * vector + lane()];
      words[4 * vector] = bits.x;
      words[4 * vector + 1] = bits.y;
      words[4 * vector + 2] = bits.z;
      words[4 * vector + 3] = bits.w;
    }
    const char* const rest = slab + SLAB_CODE_BYTES;
    if (SCALE != NO_SCALES) scales = reinterpret_cast<const ByGroup<scale_t>*>(rest)[lane() / 4];
    if (ZEROS) zeros = reinterpret_cast<const ByGroup<unsigned char>*>(rest + SLAB_SCALE_BYTES)[lane() / 4];
  }

  // The operand for the 16 columns of `step`, which must be known at compile time.
  // Unless it is `with_scales`, the caller multiplies each group's sums by `scale`.
  DEVICE void widen(int step, u32 (&a)[4], bool with_scales = true) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int row = i % 2;
      const int group = (16 * step + 8 * (i / 2)) / GROUP;
      // The register's two codes lie at this bit of each half of the word.
      const u32 word = CODE_BITS == 4 ? words[step] : words[2 * step + i / 2];
      const int bit = CODE_BITS == 4 ? 4 * i : 8 * row;
      if (CODE == INT4_CODES || CODE == INT8_CODES) a[i] = integers(word, bit, ZEROS ? zeros.at[group][row] : MIDDLE);
      else a[i] = floats(CODE == E2M1_CODES ? spread_e2m1(word, i) : spread_e4m3(word, bit));
      if (SHRUNK_SCALES) a[i] = multiply_pairs(a[i], spread_half(shrunk_scales(group), row));
      else if (SCALE != NO_SCALES && with_scales) a[i] = scaled(a[i], scales.at[group][row]);
    }
  }

  // The same operand divided by REDUCTION, which the caller makes up for in its sums.
  //
  // Either nibble of a byte is a tiny bfloat16 as it lies: the code times 2 ** -133 or 2 ** -129. The zero point of 8
  // times a scale is exact. So one fma does all, and only its result is rounded.
  DEVICE void widen_reduced(int step, u32 (&a)[4]) const {
    if (REDUCTION == 1.f) return widen(step, a);
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32 both_rows = reinterpret_cast<const u32*>(scales.at)[(16 * step + 8 * half) / GROUP];
      const u32 factors = multiply_pairs(both_rows, (127 + 133 - 32) << 7 | (127 + 129 - 32) << 23);
      const u32 offsets = multiply_pairs(both_rows, twice(0x8000 | (127 + 3 - 32) << 7));
      UNROLL for (int row = 0; row < 2; ++row) {
        const u32 codes = words[step] >> 8 * half & twice(0xf << 4 * row);
        a[2 * half + row] = fma_pairs(codes, spread_half(factors, row), spread_half(offsets, row));
      }
    }
  }

  static constexpr float REDUCTION = BF16 && CODE == INT4_CODES && SCALE == BF16_SCALES && !ZEROS ? 0x1p32f : 1.f;

  // With few tokens, it takes fewer instructions to scale the sums of a group than its weights.
  static constexpr bool SCALES_SUMS = SCALE != NO_SCALES && GROUP >= 32 && CODE != E2M1_CODES;

  DEVICE float scale(int group, int row) const {
    return scale_to_float(scales.at[group][row]) * (LENDS ? 256.f : 1.f);
  }

 private:
  static constexpr u32 MIDDLE = 1 << (CODE_BITS - 1);
  // FP8's scales are too small for float16, so there the codes lend them a power of two.
  static constexpr bool LENDS = CODE == E4M3_CODES && SCALE != NO_SCALES && !BF16;
  static constexpr int MISSING_BIAS = (BF16 ? 127 : 15) - (CODE == E2M1_CODES ? 1 : 7);
  static constexpr bool SCALE_CORRECTS = SMALL_SCALES && BF16;

  // The codes less their zero point, exactly. A code in the low bits of 128 or 1024 adds itself to that number.
  DEVICE static u32 integers(u32 word, int bit, u32 zero) {
    // float16 has room for a byte's high nibble where it lies, which saves a shift: (1024 + 16 code) / 16 - 64.
    if (!BF16 && bit % 8) {
      const u32 sixteenfold = mask_into(word >> (bit - 4), twice(0xf0), twice(0x6400));
      return fma_pairs(sixteenfold, twice(0x2c00), twice(0xd400 + 16 * zero));
    }
    const u32 codes = word >> bit;
    constexpr u32 BASE = twice(BF16 ? 0x4300 : 0x6400);
    constexpr u32 MINUS_BASE = BASE | twice(0x8000);
    if (CODE_BITS == 4 || !BF16)
      return add_pairs(mask_into(codes, twice(2 * MIDDLE - 1), BASE), MINUS_BASE + twice(zero));
    // bfloat16 has room for seven bits. The eighth chooses between subtracting 128 and 256.
    const u32 centered = add_pairs(mask_into(codes, twice(0x7f), BASE), mask_into(~codes, twice(0x80), MINUS_BASE));
    const float offset = 128.f - zero;
    return ZEROS ? add_pairs(centered, pack(offset, offset)) : centered;
  }

  // A code's sign, exponent and mantissa go where the wider type has its own. slabs.py has put the bits of three
  // e2m1 codes just as far apart as bfloat16 wants them, and those of the fourth in the gaps.
  DEVICE static u32 spread_e2m1(u32 word, int index) {
    constexpr int FURTHER = BF16 ? 0 : 3;
    if (index == 3) {
      const u32 signs = word << 1 & twice(0x8000);
      const u32 mantissas = mask_into(shift_left(word, FURTHER - 7), twice(0x40 << FURTHER), signs);
      return mask_into(shift_left(word, FURTHER - 3), twice(0x180 << FURTHER), mantissas);
    }
    const u32 moved = word << 3 * index;
    return BF16 ? moved & twice(0x81c0) : mask_into(moved << FURTHER, twice(0x1c0 << FURTHER), moved & twice(0x8000));
  }

  DEVICE static u32 spread_e4m3(u32 word, int bit) {
    constexpr int LOWEST = BF16 ? 4 : 7;
    const u32 signs = shift_left(word, 8 - bit) & twice(0x8000);
    return mask_into(shift_left(word, LOWEST - bit), twice(0x7f << LOWEST), signs);
  }

  // A power of two corrects the bias of the exponents.
  DEVICE static u32 floats(u32 spread) {
    constexpr u32 CORRECTION = twice(BF16 ? (127 + MISSING_BIAS) << 7 : (15 + MISSING_BIAS) << 10);
    return LENDS || SCALE_CORRECTS || SHRUNK_SCALES ? spread : multiply_pairs(spread, CORRECTION);
  }

  // Those of both rows, times 1 / 128 and the codes' missing bias. No bfloat16 is large enough to do that at once.
  DEVICE u32 shrunk_scales(int group) const {
    const u32 bytes = reinterpret_cast<const unsigned short*>(scales.at)[group];
    const u32 spread = __byte_perm(bytes, 0, 0x4140) << (BF16 ? 4 : 7);
    if (!BF16) return multiply_pairs(spread, twice((15 + 15) << 10));
    return multiply_pairs(multiply_pairs(spread, twice((127 + 120) << 7)), twice((127 + 119) << 7));
  }

  DEVICE static u32 scaled(u32 values, u32 scale_bits) {
    if (SCALE_CORRECTS) return multiply_pairs(values, scale_bits * twice(1 << 7) + twice(MISSING_BIAS << 7));
    if (SCALE == (BF16 ? BF16_SCALES : FP16_SCALES) && !LENDS) return multiply_pairs(values, twice(scale_bits));
    const float scale = scale_to_float(scale_bits) * (LENDS ? 256.f : 1.f);
    const u32 high = pack(scale, scale);
    if (SCALE == E8M0_SCALES || SCALE == E4M3_SCALES) return multiply_pairs(values, high);
    // The scale has more bits than the operands do. It goes in as a sum of two, so that only the product is rounded.
    const float rest = scale - unpack(high).x;
    return fma_pairs(values, high, multiply_pairs(values, pack(rest, rest)));
  }
};
