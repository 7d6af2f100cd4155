// The number formats of weights and KV pages.
#pragma once

#include <cmath>

#include "simd.h"

namespace jaxinfer {

// These read one narrow number for each lane. GCC's own conversions take several instructions.
template <class Byte>
JAXINFER_INLINE Floats widen_bytes(const void* at) {
  constexpr bool kSigned = std::is_signed_v<Byte>;
#if defined(__AVX512F__)
  const __m128i bytes = load<__m128i>(at);
  return to_floats((Ints)(kSigned ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes)));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_loadl_epi64(static_cast<const __m128i*>(at));
  return to_floats((Ints)(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes)));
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
  const Words normal = (size << 13) + (112 << 23), special = normal | 255 << 23;
  const Words subnormal = (Words)(to_floats((Ints)size) * 0x1p-24f), sign = bits >> 15 << 31;
  return (Floats)((size < 0x400 ? subnormal : size < 0x7c00 ? normal : special) | sign);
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
  // `count` is a multiple of kPack.
  static JAXINFER_INLINE void prepare(const float* from, Word* to, int64_t count) {
    std::memcpy(to, from, count * sizeof(float));
  }
  static JAXINFER_INLINE Words operand(const Word* at, int) { return load<Words>(at); }
  static JAXINFER_INLINE Floats step(Floats sum, const Word* left, Words right) {
#if defined(__FMA__) && !defined(__AVX512F__)
    // In place and in order. With only 16 registers, GCC's own choices spill the sums.
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(splat(load<float>(left))), "x"(right));
    return sum;
#else
    return multiply_add(splat(load<float>(left)), (Floats)right, sum);
#endif
  }
};

struct BFloat16 : Float32 {
  using Stored = uint16_t;
  static constexpr int kPack = 2;
  static Stored narrow(float value) {
    const Word bits = load<Word>(&value);
    const Word is_nan = -Word((bits & 0x7fffffff) > 0x7f800000);  // a mask, so that loops vectorise
    return (0x7fc0 & is_nan) | ((bits + 0x7fff + (bits >> 16 & 1)) >> 16 & ~is_nan);
  }
  static JAXINFER_INLINE Stored truncate(Word bits) { return bits >> 16; }
#if defined(__AVX512BF16__)
  static JAXINFER_INLINE void prepare(const float* from, Word* to, int64_t count) {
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
