// Products of 8-bit integers: unsigned codes of weights, times inputs that are rounded in blocks.
#pragma once

#include "simd.h"

namespace jaxinfer {

// 32 inputs of one row, as multiples of `scale` from -127 to 127.
struct RoundedBlock {
  static constexpr int kInputs = 32;
  Word values[kInputs / 4];
  float scale;
  float sums[3];  // of the rounded inputs: the first 16, the others, and all

  // A NaN or an infinity makes the sums NaN. The steps of each run of `kRun`, if that is not 0, can
  // meet codes of 255 in sums of 16 bits, for which the scale is a little coarser.
  template <int kRun>
  static JAXINFER_INLINE RoundedBlock of(const float* inputs) {
    constexpr int kVectors = kInputs / kLanes;
    Ints largest = {};  // the bits of sizes sort as the sizes do, with NaN last
    for (int v = 0; v < kVectors; ++v) {
      const Ints size = load<Ints>(inputs + v * kLanes) & 0x7fffffff;
      largest = size > largest ? size : largest;
    }
    int32_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits = std::max(bits, largest[lane]);
    if constexpr (kRun > 0) {
      // A sum takes two neighbours from each step. Rounding adds up to a half to each, so 128 in all.
      float rising[kInputs / 2], falling[kInputs / 2];
      for (int i = 0; i < kInputs / 2; ++i) {
        const float a = inputs[2 * i], b = inputs[2 * i + 1];
        rising[i] = (a > 0 ? a : 0) + (b > 0 ? b : 0);
        falling[i] = rising[i] - (a + b);
      }
      for (int i = 0; i < kInputs / 2; i += 2 * kRun)
        for (int pair = i; pair < i + 2; ++pair) {
          float up = 0, down = 0;
          for (int step = 0; step < kRun; ++step)
            up += rising[pair + 2 * step], down += falling[pair + 2 * step];
          const float size = std::max(up, down) * (127.f / (128 - kRun));
          bits = std::max(bits, load<int32_t>(&size));
        }
    }
    RoundedBlock block;
    block.scale = std::max(load<float>(&bits), 1e-30f) / 127;
    const float inverse = 1 / block.scale;
    int8_t rounded[kInputs];
    for (int i = 0; i < kInputs; ++i) {
      const float shifted = inputs[i] * inverse + 0x1.8p23f;  // the integer is in its low bits
      rounded[i] = load<Word>(&shifted);
    }
    std::memcpy(block.values, rounded, kInputs);
    int16_t first = 0, second = 0;
    for (int i = 0; i < kInputs / 2; ++i) first += rounded[i], second += rounded[i + kInputs / 2];
    block.sums[0] = first * block.scale;
    block.sums[1] = second * block.scale;
    block.sums[2] = (first + second) * block.scale;
    return block;
  }
};

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__)) || \
    defined(__ARM_FEATURE_DOTPROD)

constexpr bool kHasByteProducts = true;
constexpr int kRunOf8Bits = 0;  // sums have 32 bits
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

constexpr bool kHasByteProducts = true, kCodesAreSigned = false;
constexpr int kRunOf8Bits = 2;  // for which the inputs must be rounded

// Sums of pairs have 16 bits, and stay in them for as many steps as the codes allow.
template <int kLargestCode, int kSteps>
JAXINFER_INLINE Ints byte_products(const Words (&codes)[kSteps], const Word* inputs) {
  constexpr int kRun = kLargestCode < 16 ? 8 : kLargestCode < 32 ? 4 : kLargestCode < 64 ? 2 : kRunOf8Bits;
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

constexpr bool kHasByteProducts = false, kCodesAreSigned = false;
constexpr int kRunOf8Bits = 0;

template <int kLargestCode, int kSteps>
Ints byte_products(const Words (&codes)[kSteps], const Word* inputs);

#endif

}  // namespace jaxinfer
