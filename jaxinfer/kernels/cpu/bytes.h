// Products of 8-bit integers: unsigned codes of weights, times inputs that are rounded in blocks.
#pragma once

#include <utility>

#include "simd.h"

namespace jaxinfer {

// 32 inputs of one row, as multiples of `scale` from -127 to 127.
struct RoundedBlock {
  static constexpr int kInputs = 32;
  Word values[kInputs / 4];
  float scale;
  float sums[3];  // of the rounded inputs: the first 16, the others, and all

  // A NaN or an infinity makes the sums NaN. With `kTame`, the scale is a little coarser, so that
  // the products of two steps with codes of up to 255 fit in sums of 16 bits.
  template <bool kTame>
  static JAXINFER_INLINE RoundedBlock of(const float* inputs) {
    const int32_t largest = largest_bits<kTame>(inputs);
    RoundedBlock block;
    block.scale = std::max(load<float>(&largest), 1e-30f) / 127;
    const auto [first, second] = round(inputs, 1 / block.scale, block.values);
    block.sums[0] = first * block.scale;
    block.sums[1] = second * block.scale;
    block.sums[2] = (first + second) * block.scale;
    return block;
  }

 private:
  // The bits of sizes sort as the sizes do, with NaN last. `round` returns the sum of each half.
#if defined(__AVX2__)
  template <bool kTame>
  static JAXINFER_INLINE int32_t largest_bits(const float* inputs) {
    // A sum of 16 bits takes two neighbours from each of two steps.
    auto by_sum = [](__m256 sizes) {
      sizes += _mm256_permute_ps(sizes, 0xb1);
      return sizes + _mm256_permute2f128_ps(sizes, sizes, 1);
    };
    __m256i largest = {};
    for (int i = 0; i < kInputs; i += 8) {
      const __m256 x = load<__m256>(inputs + i), rising = _mm256_max_ps(x, __m256{});
      // Rounding adds up to a half to each of the four, and they may come to 128 in all.
      const __m256 size = kTame ? _mm256_max_ps(by_sum(rising), by_sum(rising - x)) * (127.f / 126) : x;
      largest = _mm256_max_epi32(largest, (__m256i)size & _mm256_set1_epi32(0x7fffffff));
    }
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(largest), _mm256_extracti128_si256(largest, 1));
    four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(four, _mm_shuffle_epi32(four, 0xb1)));
  }

  static JAXINFER_INLINE std::pair<int, int> round(const float* inputs, float gain, Word* out) {
    auto shorts = [&](int i) {
      return _mm256_packs_epi32(_mm256_cvtps_epi32(load<__m256>(inputs + i) * gain),
                                _mm256_cvtps_epi32(load<__m256>(inputs + i + 8) * gain));
    };
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(shorts(0), shorts(16)), order);
    store(out, bytes);
    const __m256i raised = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), __m256i{});
    return {raised[0] + raised[1] - 16 * 128, raised[2] + raised[3] - 16 * 128};
  }
#else
  template <bool>
  static JAXINFER_INLINE int32_t largest_bits(const float* inputs) {
    int32_t largest = 0;
    for (int i = 0; i < kInputs; ++i)
      largest = std::max(largest, load<int32_t>(inputs + i) & 0x7fffffff);
    return largest;
  }

  static JAXINFER_INLINE std::pair<int, int> round(const float* inputs, float gain, Word* out) {
    int8_t rounded[kInputs];
    for (int i = 0; i < kInputs; ++i) {
      const float shifted = inputs[i] * gain + 0x1.8p23f;  // the integer is in its low bits
      rounded[i] = load<Word>(&shifted);
    }
    std::memcpy(out, rounded, kInputs);
    int16_t first = 0, second = 0;
    for (int i = 0; i < kInputs / 2; ++i) first += rounded[i], second += rounded[i + kInputs / 2];
    return {first, second};
  }
#endif
};

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__)) || \
    defined(__ARM_FEATURE_DOTPROD)

constexpr bool kHasByteProducts = true, kHasShortSums = false;
#if defined(__aarch64__)
constexpr bool kCodesAreSigned = true;  // so those of 8 bits must be lowered by 128
#else
constexpr bool kCodesAreSigned = false;
#endif

// For each lane, the sum of its four codes times four inputs, over the steps.
template <int kLargestCode, int kSteps>
JAXINFER_INLINE Ints byte_products(const Words (&codes)[kSteps], const Word* inputs) {
  Ints sum = {};
  JAXINFER_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const Words four = load<Word>(inputs + step) + Words{};
#if defined(__AVX512VNNI__)
    sum = (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes[step], (__m512i)four);
#elif defined(__AVXVNNI__)
    sum = (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes[step], (__m256i)four);
#else
    sum = vdotq_s32(sum, (int8x16_t)codes[step], (int8x16_t)four);
#endif
  }
  return sum;
}

#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))

constexpr bool kHasByteProducts = true, kHasShortSums = true, kCodesAreSigned = false;

// Sums of pairs have 16 bits, and stay in them for as many steps as the codes allow. Codes of
// 8 bits need tame inputs.
template <int kLargestCode, int kSteps>
JAXINFER_INLINE Ints byte_products(const Words (&codes)[kSteps], const Word* inputs) {
  constexpr int kRun = kLargestCode < 16 ? 8 : kLargestCode < 32 ? 4 : 2;
  Ints sum = {};
  Shorts run = {};
  JAXINFER_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const Words four = load<Word>(inputs + step) + Words{};
    run += multiply_byte_pairs(codes[step], four);
    if ((step + 1) % kRun && step + 1 < kSteps) continue;
    sum += multiply_short_pairs(run, 1 + Shorts{});
    run = Shorts{};
  }
  return sum;
}

#else

constexpr bool kHasByteProducts = false, kHasShortSums = false, kCodesAreSigned = false;

template <int kLargestCode, int kSteps>
Ints byte_products(const Words (&codes)[kSteps], const Word* inputs);

#endif

}  // namespace jaxinfer
