// Counter-based randomness. A value depends on seed, step, global row and global column alone, so
// not on the layout; only exactly rounded operations are used, so not on the device either.
#pragma once

#include "common/dtype.h"

namespace shardemb {

SHARDEMB_INLINE uint64_t mix64(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

SHARDEMB_INLINE uint32_t mix32(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

SHARDEMB_INLINE uint64_t row_key(uint64_t seed, int64_t step, int64_t row) {
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15u;
  return mix64(mix64(seed + kGolden * static_cast<uint64_t>(step)) +
               kGolden * static_cast<uint64_t>(row));
}

// 32-bit arithmetic, which vectorises on every instruction set.
SHARDEMB_INLINE uint32_t random_bits(uint64_t key, uint32_t column) {
  return mix32(mix32(static_cast<uint32_t>(key) + column) ^ static_cast<uint32_t>(key >> 32));
}

// The logarithm of a positive, normal float, by the series of atanh.
SHARDEMB_INLINE float series_log(float x) {
  const int32_t bits = bit_cast<int32_t>(x);
  const int32_t exponent = (bits - 0x3f3504f3) >> 23;  // leaves a mantissa within sqrt(2) of 1
  const float mantissa = bit_cast<float>(bits - exponent * (1 << 23));
  const float s = (mantissa - 1) / (mantissa + 1), q = s * s;
  const float series = 1 + q * (1.f / 3 + q * (1.f / 5 + q * (1.f / 7 + q * (1.f / 9))));
  return static_cast<float>(exponent) * 0.69314718f + 2 * s * series;
}

// The sine of x in [-pi/2, pi/2].
SHARDEMB_INLINE float series_sin(float x) {
  const float q = x * x;
  const float tail = 1.f / 5040 - q * (1.f / 362880 - q * (1.f / 39916800));
  return x * (1 - q * (1.f / 6 - q * (1.f / 120 - q * tail)));
}

// A standard normal value, by Box and Muller's method.
SHARDEMB_INLINE float normal(uint64_t key, uint32_t column) {
  const auto first = static_cast<int32_t>(random_bits(key, column) >> 1);
  const auto second = static_cast<int32_t>(random_bits(key << 32 | key >> 32, column));
  const float uniform = (static_cast<float>(first) + 0.5f) * 0x1p-31f;
  const float angle = static_cast<float>(second) * (1.57079633f * 0x1p-31f);
  return sqrtf(-2 * series_log(uniform)) * series_sin(angle);
}

// One of the two values of the 16-bit type T around `value`, the nearer the likelier.
template <class T>
SHARDEMB_INLINE float round_stochastically(float value, uint32_t noise) {
  constexpr bool kHalf = std::is_same_v<T, Half>;
  constexpr uint32_t kDropped = kHalf ? 0x1fffu : 0xffffu;
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
  // Subnormal halves are spaced as the smallest normal ones are, so they are rounded there.
  const float lift = bit_cast<float>(kHalf && magnitude < (113u << 23) ? 113u << 23 : 0u);
  const uint32_t lifted = bit_cast<uint32_t>(bit_cast<float>(magnitude) + lift);
  const float rounded = bit_cast<float>((lifted + (noise & kDropped)) & ~kDropped) - lift;
  const uint32_t finite = bit_cast<uint32_t>(rounded) | (bits & 0x80000000u);
  return bit_cast<float>(magnitude < 0x7f800000u ? finite : bits);
}

}  // namespace shardemb
