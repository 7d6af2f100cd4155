// Vectors of the CPU's native width, and the one multiply loop that every kernel is built on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define JAXINFER_INLINE inline __attribute__((always_inline))
#define JAXINFER_UNROLL _Pragma("GCC unroll 16")

namespace jaxinfer {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

// Matrices are stored in panels of 16 columns on every CPU: one cache line for each step.
constexpr int kPanel = 16;
constexpr int kMaxRows = 6;

using Word = uint32_t;  // one float32, or two bfloat16 or four bytes that are neighbours in the sum
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = Word __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

template <class T>
JAXINFER_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
JAXINFER_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

JAXINFER_INLINE Floats splat(float value) { return value - Floats{}; }

JAXINFER_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Explicit, because a compiler's own choice would round differently from one batch size to the next.
JAXINFER_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// Each adds the products of two neighbours. Of the bytes, the first are unsigned.
#if defined(__AVX512BW__)
JAXINFER_INLINE Shorts multiply_byte_pairs(Words a, Words b) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
JAXINFER_INLINE Ints multiply_short_pairs(Shorts a, Shorts b) {
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
#elif defined(__AVX2__) && !defined(__AVX512F__)
JAXINFER_INLINE Shorts multiply_byte_pairs(Words a, Words b) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
JAXINFER_INLINE Ints multiply_short_pairs(Shorts a, Shorts b) {
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
#endif

// e^x for x <= 0, to about one unit in the last place. NaN stays NaN.
JAXINFER_INLINE Floats exp_negative(Floats x) {
  const Floats rounder = splat(0x1.8p23f);  // a sum with it keeps the integer in its low bits
  const Floats shifted = multiply_add(x, splat(1.44269504f), rounder);
  const Floats power = shifted - rounder;
  Floats rest = multiply_add(power, splat(-0.693359375f), x);  // ln 2, in two parts
  rest = multiply_add(power, splat(2.12194440e-4f), rest);
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = multiply_add(series, rest, splat(term));
  const Floats scale = (Floats)(((Words)shifted + 127) << 23);
  return x < -87.f ? Floats{} : series * scale;
}

JAXINFER_INLINE Floats tanh(Floats x) {
  const Floats decay = exp_negative(x < 0 ? 2 * x : -2 * x);
  const Floats size = (1 - decay) / (1 + decay);
  return x < 0 ? -size : size;
}

template <class Combine>
JAXINFER_INLINE float reduce(Floats values, Combine combine) {
  float lanes[kLanes];
  store(lanes, values);
  JAXINFER_UNROLL
  for (int width = kLanes / 2; width; width /= 2)
    for (int i = 0; i < width; ++i) lanes[i] = combine(lanes[i], lanes[i + width]);
  return lanes[0];
}

JAXINFER_INLINE float sum_of_lanes(Floats values) {
  return reduce(values, [](float a, float b) { return a + b; });
}

// The most vectors of columns whose sums fit in registers, within a group of four panels.
constexpr int vectors_for(int rows) {
  int vectors = std::min(8, 4 * kPanel / kLanes);
  while (rows * vectors > kRegisters * 3 / 4) vectors /= 2;
  return vectors;
}

// Memory to ask for while multiplying, which moves on by `stride` at each step.
struct Lookahead {
  const char* next = nullptr;
  int stride = 0;
  int64_t gap = 64;  // between the lines of one step
};

// sums[r][v] += left[r] · right[v]. Each sum is taken in order, so it is the same in any batch.
template <class Format, int kLinesAhead = 0, int kRows, int kVectors>
JAXINFER_INLINE void accumulate(Floats (&sums)[kRows][kVectors], const Word* left,
                                int64_t left_stride, const Word* const (&right)[kVectors],
                                int64_t right_stride, int64_t steps, Lookahead ahead = {}) {
  for (int64_t k = 0; k < steps; ++k, ahead.next += ahead.stride) {
    JAXINFER_UNROLL
    for (int line = 0; line < kLinesAhead; ++line)
      __builtin_prefetch(ahead.next + ahead.gap * line, 0, 3);
    JAXINFER_UNROLL
    for (int half = 0; half < Format::kLeftWords; ++half) {
      Words columns[kVectors];
      JAXINFER_UNROLL
      for (int v = 0; v < kVectors; ++v)
        columns[v] = Format::operand(right[v] + k * right_stride, half);
      JAXINFER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Word* value = left + r * left_stride + k * Format::kLeftWords + half;
        JAXINFER_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Format::step(sums[r][v], value, columns[v]);
      }
    }
  }
}

template <int kRows, int kVectors, class Visit>
JAXINFER_INLINE void for_each_sum(Floats (&sums)[kRows][kVectors], Visit visit) {
  JAXINFER_UNROLL
  for (int r = 0; r < kRows; ++r) {
    JAXINFER_UNROLL
    for (int v = 0; v < kVectors; ++v) visit(sums[r][v], r, v);
  }
}

// Cuts `rows` into even passes, and calls body(constant row count, first row, pass) for each.
template <class Body>
JAXINFER_INLINE void for_row_passes(int rows, Body body) {
  const int passes = divide_up(rows, kMaxRows);
  for (int pass = 0, first = 0; pass < passes; ++pass) {
    const int count = divide_up(rows - first, passes - pass);
    switch (count) {
      case 1: body(std::integral_constant<int, 1>{}, first, pass); break;
      case 2: body(std::integral_constant<int, 2>{}, first, pass); break;
      case 3: body(std::integral_constant<int, 3>{}, first, pass); break;
      case 4: body(std::integral_constant<int, 4>{}, first, pass); break;
      case 5: body(std::integral_constant<int, 5>{}, first, pass); break;
      default: body(std::integral_constant<int, 6>{}, first, pass);
    }
    first += count;
  }
}

// Aligned memory that only grows, so that a steady step allocates nothing.
class Scratch {
 public:
  template <class T>
  T* get(int64_t count) {
    const size_t lines = divide_up(count * sizeof(T), sizeof(Line));
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace jaxinfer
