// The number formats of weights and KV pages.
#pragma once

#include <cmath>

#include "simd.h"

namespace jaxinfer {

// These read one narrow number for each lane. GCC's own conversions take several instructions.
template <class Byte>
JAXINFER_INLINE Floats widen_bytes(const void* at) {
#if defined(__AVX512F__)
  const __m128i bytes = load<__m128i>(at);
  return to_floats((Ints)(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes)));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_loadl_epi64(static_cast<const __m128i*>(at));
  return to_floats((Ints)(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes)));
#else
  Ints values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = static_cast<const Byte*>(at)[lane];
  return to_floats(values);
#endif
}

JAXINFER_INLINE Words widen_shorts(const void* at) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32(load<__m256i>(at));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(load<__m128i>(at));
#else
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Narrow>(at), Words);
#endif
}

JAXINFER_INLINE Floats widen_float16(const void* at) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(at));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(load<__m128i>(at));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(at));
#else
  const Words bits = widen_shorts(at), size = bits & 0x7fff;
  const Words normal = (size << 13) + (112 << 23), subnormal = (Words)(to_floats((Ints)size) * 0x1p-24f);
  return (Floats)((size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 255 << 23) | bits >> 15 << 31);
#endif
}

// A format says how the stored, right-hand matrix is packed, and how the left-hand one is prepared.
struct Float32 {
  using Stored = float;
  static constexpr int kPack = 1;      // values in a stored word
  static constexpr int kLeftWords = 1;  // prepared words for each stored word
  static constexpr int word_of(int column) { return column; }  // in a line of a panel
  static Stored narrow(float value) { return value; }
  static JAXINFER_INLINE Stored truncate(Word bits) { return load<float>(&bits); }
  // A row's scale, by which it is divided when prepared. `finish` multiplies a sum by it again.
  static float unit_of(const float*, int64_t) { return 1; }
  static JAXINFER_INLINE Floats finish(Floats sum, float) { return sum; }
  // `count` is a multiple of kPack.
  static JAXINFER_INLINE void prepare(const float* from, Word* to, int64_t count, float = 1) {
    std::memcpy(to, from, count * sizeof(float));
  }
  static JAXINFER_INLINE Words operand(const Word* at, int) { return load<Words>(at); }
  static JAXINFER_INLINE Floats step(Floats sum, const Word* left, Words right) {
    return multiply_add(splat(load<float>(left)), (Floats)right, sum);
  }
};

struct BFloat16 : Float32 {
  using Stored = uint16_t;
  static constexpr int kPack = 2;
  static Stored narrow(float value) {
    const Word bits = load<Word>(&value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static JAXINFER_INLINE Stored truncate(Word bits) { return bits >> 16; }
#if defined(__AVX512BF16__)
  static JAXINFER_INLINE void prepare(const float* from, Word* to, int64_t count, float = 1) {
    int64_t i = 0;
    for (; i + 32 <= count; i += 32)
      store(to + i / 2, _mm512_cvtne2ps_pbh(load<Floats>(from + i + 16), load<Floats>(from + i)));
    for (; i < count; i += 2) to[i / 2] = narrow(from[i]) | Word{narrow(from[i + 1])} << 16;
  }
  static JAXINFER_INLINE Floats step(Floats sum, const Word* left, Words right) {
    return _mm512_dpbf16_ps(sum, (__m512bh)right, (__m512bh)_mm512_set1_epi32(load<Word>(left)));
  }
#else
  static constexpr int kLeftWords = 2;
  static JAXINFER_INLINE Words operand(const Word* at, int half) {
    return half ? load<Words>(at) & 0xffff0000 : load<Words>(at) << 16;
  }
#endif
};

// For weights only. A line has the 16 columns of one input, and then those of the next.
struct Float16 : Float32 {
  static constexpr int kPack = 2, kLeftWords = 2;
  static constexpr int word_of(int column) { return column / 2; }
  static JAXINFER_INLINE Words operand(const Word* at, int half) {
    return (Words)widen_float16(at + half * kPanel / 2);
  }
};

// A word's bytes are inputs 0, 2, 1 and 3, so that each of its two halves holds two neighbours.
struct Int8 : Float32 {
  static constexpr int kPack = 4;
#if defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
  // Activations become int16: integer products are twice as quick as float32, and 8 bits would
  // lose a row to its outliers. The `Floats` of a sum hold int32 until `finish`.
  static constexpr int kLeftWords = 2;

  // The smallest scale at which values fit 16 bits and sums fit 32. A NaN makes it NaN.
  static float unit_of(const float* row, int64_t count) {
    Floats largest = {}, total = {};
    auto add = [&](Floats values) {
      const Floats size = (Floats)((Words)values & 0x7fffffff);
      largest = size > largest ? size : largest;
      total += size;
    };
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) add(load<Floats>(row + i));
    for (; i < count; ++i) add(Floats{row[i]});
    const float for_sums = sum_of_lanes(total) / (16e6f - count);
    const float for_values = reduce(largest, [](float a, float b) { return std::max(a, b); }) / 32e3f;
    return std::max(for_sums, std::max(for_values, 1e-30f));
  }
  static JAXINFER_INLINE void prepare(const float* from, Word* to, int64_t count, float unit) {
    const float inverse = 1 / unit;
    for (int64_t i = 0; i < count; ++i) {
      const float rounded = from[i] * inverse + 0x1.8p23f;  // the integer is in its low bits
      reinterpret_cast<uint16_t*>(to)[i] = load<Word>(&rounded);
    }
  }
  static JAXINFER_INLINE Words operand(const Word* at, int half) {
    return (Words)((Shorts)(half ? load<Words>(at) : load<Words>(at) << 8) >> 8);
  }
  static JAXINFER_INLINE Floats step(Floats sum, const Word* left, Words right) {
    const Words pair = load<Word>(left) + Words{};
#if defined(__AVX512VNNI__)
    return (Floats)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)right, (__m512i)pair);
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
    return (Floats)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)right, (__m256i)pair);
#else
    return (Floats)((Ints)sum + multiply_short_pairs((Shorts)right, (Shorts)pair));
#endif
  }
  static JAXINFER_INLINE Floats finish(Floats sum, float unit) {
    return to_floats((Ints)sum) * unit;
  }
#else
  static constexpr int kLeftWords = 4;
  static JAXINFER_INLINE Words operand(const Word* at, int input) {
    const int byte = input / 2 + input % 2 * 2;
    return (Words)to_floats((Ints)(load<Words>(at) << (24 - 8 * byte)) >> 24);
  }
#endif
};

// float8 E4M3, for KV pages. Values past its range saturate, and NaN stays NaN.
struct Float8 {
  static JAXINFER_INLINE uint8_t narrow(float value) {
    const float size = std::min(std::abs(value), 448.f), subnormal = size * 512 + 0x1.8p23f;
    const Word bits = load<Word>(&size), normal = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    const Word code = size < 0x1p-6f ? load<Word>(&subnormal) & 15 : normal - (120 << 3);
    return value != value ? 0x7f : code | (load<Word>(&value) >> 24 & 0x80);
  }
  // To the bits of a float32. Without branches, so that a loop over it is vectorised.
  static JAXINFER_INLINE Word widen(uint8_t byte) {
    const Word code = byte & 0x7f, normal = (code << 20) + (120 << 23);
    const float subnormal = int32_t(code) * 0x1p-9f;
    const Word is_subnormal = -Word(code < 8), is_nan = -Word(code == 0x7f);
    return (load<Word>(&subnormal) & is_subnormal) | (normal & ~is_subnormal) | is_nan |
           Word(byte & 0x80) << 24;
  }
};

}  // namespace jaxinfer
