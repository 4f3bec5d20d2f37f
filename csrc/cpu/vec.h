// A register of floats or doubles, with loads and stores of any table type and any part of it.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <array>

#include "common/dtype.h"

#define SHARDEMB_INLINE_LAMBDA __attribute__((always_inline))

namespace shardemb::SHARDEMB_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class S>
struct Vec {
  static constexpr int kLanes = kVectorBytes / sizeof(S);
  typedef S Native __attribute__((vector_size(kVectorBytes)));
  Native lanes;

  friend SHARDEMB_INLINE Vec operator+(Vec a, Vec b) { return {a.lanes + b.lanes}; }
  friend SHARDEMB_INLINE Vec operator-(Vec a, Vec b) { return {a.lanes - b.lanes}; }
  friend SHARDEMB_INLINE Vec operator*(Vec a, Vec b) { return {a.lanes * b.lanes}; }
  friend SHARDEMB_INLINE Vec operator/(Vec a, Vec b) { return {a.lanes / b.lanes}; }
  friend SHARDEMB_INLINE Vec operator+(Vec a, S b) { return {a.lanes + b}; }
  friend SHARDEMB_INLINE Vec operator*(Vec a, S b) { return {a.lanes * b}; }
  friend SHARDEMB_INLINE Vec operator/(Vec a, S b) { return {a.lanes / b}; }

  friend SHARDEMB_INLINE Vec root(Vec a) {
#if defined(__AVX512F__)
    if constexpr (sizeof(S) == 4) return {_mm512_sqrt_ps(a.lanes)};
#elif defined(__AVX2__)
    if constexpr (sizeof(S) == 4) return {_mm256_sqrt_ps(a.lanes)};
#endif
    for (int i = 0; i < kLanes; ++i) a.lanes[i] = std::sqrt(a.lanes[i]);
    return a;
  }

  friend SHARDEMB_INLINE Vec replace_zero(Vec a, S with) {
    return {a.lanes == 0 ? Native{} + with : a.lanes};
  }

  friend SHARDEMB_INLINE Vec limited(Vec a, S bound) {
    const Native high = Native{} + bound, below = a.lanes < high ? a.lanes : high;
    return {below > -high ? below : -high};
  }

  // Otherwise zeros.
  SHARDEMB_INLINE Vec kept_if(bool condition) const {
    typedef int32_t Bits __attribute__((vector_size(kVectorBytes)));
    return {bit_cast<Native>(bit_cast<Bits>(lanes) & -int32_t{condition})};
  }

  SHARDEMB_INLINE S total() const { return fold<kVectorBytes>(lanes); }

 private:
  template <int Bytes, class Part>
  SHARDEMB_INLINE static S fold(Part part) {
    if constexpr (Bytes == 2 * sizeof(S)) {
      return part[0] + part[1];
    } else {
      typedef S Halved __attribute__((vector_size(Bytes / 2)));
      Halved halves[2];
      memcpy(halves, &part, Bytes);
      return fold<Bytes / 2>(halves[0] + halves[1]);
    }
  }
};

#ifdef __AVX2__
typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));

// to_bfloat16 in each lane.
SHARDEMB_INLINE Words to_bfloat16_words(Vec<float> value) {
  const Words bits = bit_cast<Words>(value.lanes);
  return value.lanes != value.lanes ? Words{} + 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}
#endif

#if defined(__AVX512F__)
SHARDEMB_INLINE __mmask16 first_lanes(int count) { return (1u << count) - 1; }

// Hides from the compiler where a value came from, and costs no instruction. A masked move never
// touches the lanes that are masked off, so a row may end where memory ends. But GCC merges the
// move with a narrowing before it into a vextractf32x4 to memory, which does fault on those lanes.
template <class Register>
SHARDEMB_INLINE Register opaque(Register value) {
  asm("" : "+v"(value));
  return value;
}
#elif defined(__AVX2__)
SHARDEMB_INLINE __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// Reads `count` values and no more; the other lanes are 0.
template <class S, class T>
SHARDEMB_INLINE Vec<S> load(const T* from, int count = Vec<S>::kLanes) {
  constexpr int kLanes = Vec<S>::kLanes;
  [[maybe_unused]] constexpr bool kFloat = std::is_same_v<S, float>;
#if defined(__AVX512F__)
  if constexpr (kFloat && std::is_same_v<T, float>) {
    // Lanes that are masked off still wait for their cache line, which is another row's.
    if (count <= 4) return {_mm512_zextps128_ps512(_mm_maskz_loadu_ps(first_lanes(count), from))};
    if (count <= 8) {
      return {_mm512_zextps256_ps512(_mm256_maskz_loadu_ps(first_lanes(count), from))};
    }
    return {_mm512_maskz_loadu_ps(first_lanes(count), from)};
  } else if constexpr (kFloat && is_16_bit_float<T>) {
    const __m256i bits = _mm256_maskz_loadu_epi16(first_lanes(count), from);
    if constexpr (std::is_same_v<T, Half>) return {_mm512_cvtph_ps(bits)};
    return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16))};
  }
#elif defined(__AVX2__)
  if constexpr (kFloat && std::is_same_v<T, float>) {
    return {count == kLanes ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first_lanes(count))};
  } else if constexpr (kFloat && is_16_bit_float<T>) {
    if (count == kLanes) {
      const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
      if constexpr (std::is_same_v<T, Half>) return {_mm256_cvtph_ps(bits)};
      return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16))};
    }
  }
#endif
  std::array<S, kLanes> values{};
  if (count == kLanes) {
    for (int i = 0; i < kLanes; ++i) values[i] = convert<S>(from[i]);
  } else {
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) values[i] = convert<S>(from[i]);
    }
  }
  return bit_cast<Vec<S>>(values);
}

// Writes the first `count` lanes, rounded to the nearest.
template <class S, class T>
SHARDEMB_INLINE void store(T* to, Vec<S> value, int count = Vec<S>::kLanes) {
  constexpr int kLanes = Vec<S>::kLanes;
  [[maybe_unused]] constexpr bool kFloat = std::is_same_v<S, float>;
#if defined(__AVX512F__)
  if constexpr (kFloat && std::is_same_v<T, float>) {
    const __mmask16 mask = first_lanes(count);
    const __m512 all = value.lanes;
    if (count <= 4) return _mm_mask_storeu_ps(to, mask, opaque(_mm512_castps512_ps128(all)));
    if (count <= 8) return _mm256_mask_storeu_ps(to, mask, opaque(_mm512_castps512_ps256(all)));
    return _mm512_mask_storeu_ps(to, mask, all);
  } else if constexpr (kFloat && std::is_same_v<T, Half>) {
    const __m256i bits = _mm512_cvtps_ph(value.lanes, _MM_FROUND_TO_NEAREST_INT);
    return _mm256_mask_storeu_epi16(to, first_lanes(count), opaque(bits));
  } else if constexpr (kFloat && std::is_same_v<T, BFloat16>) {
    const __m256i bits = _mm512_cvtepi32_epi16(bit_cast<__m512i>(to_bfloat16_words(value)));
    return _mm256_mask_storeu_epi16(to, first_lanes(count), opaque(bits));
  }
#elif defined(__AVX2__)
  if constexpr (kFloat && std::is_same_v<T, float>) {
    if (count == kLanes) return _mm256_storeu_ps(to, value.lanes);
  } else if constexpr (kFloat && is_16_bit_float<T>) {
    if (count == kLanes) {
      const __m256i words = bit_cast<__m256i>(to_bfloat16_words(value));
      const __m128i bits =
          std::is_same_v<T, Half>
              ? _mm256_cvtps_ph(value.lanes, _MM_FROUND_TO_NEAREST_INT)
              : _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
      return _mm_storeu_si128(reinterpret_cast<__m128i*>(to), bits);
    }
  }
#endif
  const auto values = bit_cast<std::array<S, kLanes>>(value);
  if (count == kLanes) {
    for (int i = 0; i < kLanes; ++i) to[i] = convert<T>(values[i]);
  } else {
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) to[i] = convert<T>(values[i]);
    }
  }
}

// A call that writes this much sends whole lines past the caches, which spares reading them first.
constexpr int64_t kStreamedCallBytes = 16 << 20;

// `to` is aligned to a register. Other threads may read it only after finish_streaming.
template <class S>
SHARDEMB_INLINE void stream(void* to, Vec<S> value) {
#if defined(__AVX512F__)
  _mm512_stream_ps(static_cast<float*>(to), bit_cast<__m512>(value));
#elif defined(__AVX2__)
  _mm256_stream_ps(static_cast<float*>(to), bit_cast<__m256>(value));
#elif defined(__SSE2__)
  _mm_stream_ps(static_cast<float*>(to), bit_cast<__m128>(value));
#else
  memcpy(to, &value, kVectorBytes);
#endif
}

inline void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// Calls body(column, count) for each register's worth of a row. `Vectors` is how many there
// are, or 0 where that isn't known at compile time.
template <class S, int Vectors = 0, class Body>
SHARDEMB_INLINE void for_each_vector(int64_t width, const Body& body) {
  constexpr int kLanes = Vec<S>::kLanes;
  if constexpr (Vectors > 0) {
#pragma GCC unroll 8
    for (int v = 0; v + 1 < Vectors; ++v) body(v * kLanes, kLanes);
    return body((Vectors - 1) * kLanes, static_cast<int>(width) - (Vectors - 1) * kLanes);
  }
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) body(column, kLanes);
  if (column < width) body(column, static_cast<int>(width - column));
}

// Into the second-level cache, which can wait for several times as many lines as the first.
SHARDEMB_INLINE void prefetch_line(const void* line) { __builtin_prefetch(line, 0, 2); }

SHARDEMB_INLINE void prefetch(const void* from, int64_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(from);
  uintptr_t line = first & ~uintptr_t{63};
  do {
    prefetch_line(reinterpret_cast<const void*>(line));
    asm volatile("");  // GCC deletes a loop that does nothing but prefetch
  } while ((line += 64) < first + bytes);
}

// How many values the loads of a row reach over, counting the lanes that are masked off.
template <class T>
SHARDEMB_INLINE int64_t reach_of(int64_t width) {
  constexpr int64_t kLanes = Vec<Sum<T>>::kLanes;
  const int64_t tail = width & (kLanes - 1), unit = tail <= 4 ? 4 : tail <= 8 ? 8 : kLanes;
  return kLanes > 8 ? (width + unit - 1) & -unit : width;
}

// A row of `width` values that fills `Vectors` registers, as in for_each_vector.
template <int Vectors, class T>
SHARDEMB_INLINE void prefetch_values(const T* from, int64_t width) {
  if constexpr (Vectors == 0) return prefetch(from, reach_of<T>(width) * sizeof(T));
  constexpr int kLines = (Vectors * Vec<Sum<T>>::kLanes * sizeof(T) + 63) / 64;
#pragma GCC unroll 8
  for (int line = 0; line < kLines; ++line) prefetch_line(from + line * (64 / sizeof(T)));
  if (width * sizeof(T) % 64) prefetch_line(from + reach_of<T>(width) - 1);
}

// How many rows ahead to prefetch, so that about as many lines are in flight at any width.
SHARDEMB_INLINE int prefetch_distance(int64_t row_bytes) {
  return static_cast<int>(clamped<int64_t>(128 / ceil_div(row_bytes, 64), 2, 96));
}

}  // namespace shardemb::SHARDEMB_ISA
