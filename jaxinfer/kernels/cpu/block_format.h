// Reading block-quantized weights. `BlockFormat` in the converter's spec says what they mean.
//
// A strip of 32 columns is one stream, in the order in which it is read. Before its first input, a
// super-block has a row of float32 scales and any of mins; a block has a row of scales, and any of
// zeros or mins. Codes come in units of 32 inputs, or of 16 if the blocks are that small. A unit is
// lines of one word for each column, and a byte of a word belongs to one of four neighbouring
// inputs, which are a step. With 8 bits, a line is a step. With fewer, the first lines hold the low
// nibbles of two steps each, and the others the high bits of all steps, the first step lowest.
//
// int8 weights are units of 8-bit codes and nothing else: their scales are applied to the sums.
#pragma once

#include "formats.h"

namespace jaxinfer {

constexpr int kStrip = 32, kStripVectors = kStrip / kLanes, kLineBytes = kStrip * sizeof(Word);

struct BlockFormat {
  enum Scale : int64_t { kInt8, kFloat16, kBFloat16, kFloat32 };
  enum Offset : int64_t { kMiddle, kZero, kMin };
  int64_t bits, block, super_block;  // a block of 0 is int8
  Scale scale;
  Offset offset;
  bool is_float;

  int64_t scale_bytes() const { return scale == kInt8 ? 1 : scale == kFloat32 ? 4 : 2; }
  int64_t strip_bytes(int64_t inputs) const {
    if (!block) return kStrip * divide_up(inputs, 32) * 32;
    const int64_t offset_bytes = offset == kMin ? scale_bytes() : offset == kZero;
    const int64_t super_bytes = super_block ? inputs / super_block * (offset == kMin ? 8 : 4) : 0;
    return kStrip * (inputs * bits / 8 + inputs / block * (scale_bytes() + offset_bytes) + super_bytes);
  }
};

// The codes of one unit, for the columns of one vector.
template <int kBits, int kUnitSteps, bool kFloat = false>
struct Codes {
  static constexpr bool kHasBlocks = true;
  static constexpr int kSteps = kUnitSteps, kInputs = 4 * kSteps;
  static constexpr int kBytes = kStrip * kInputs * kBits / 8;
  // An E2M1 value becomes twice itself plus 12, which is whole and not negative.
  static constexpr bool kIsFloat = kFloat;
  static constexpr int kLargest = kIsFloat ? 24 : (1 << kBits) - 1;
  static constexpr int kMiddle = (kLargest + 1) / 2;

  static JAXINFER_INLINE Words at(const char* unit, int vector, int step) {
    auto line = [&](int i) { return load<Words>(unit + i * kLineBytes + vector * sizeof(Words)); };
    if (kBits == 8) return line(step);
    const Words low = line(step / 2) >> step % 2 * 4 & 0x0f0f0f0f;
    if (kBits == 4) return kIsFloat ? doubled_e2m1(low) : low;
    constexpr int kHigh = kBits - 4;
    const Words bits = line(kSteps / 2 + step * kHigh / 8);
    const int shift = 4 - step * kHigh % 8;
    return low | (shift < 0 ? bits >> -shift : bits << shift) & ((1 << kHigh) - 1) * 0x10101010u;
  }

 private:
  static JAXINFER_INLINE Words doubled_e2m1(Words codes) {
    constexpr uint8_t kTable[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if defined(__AVX512BW__)
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(kTable)), (__m512i)codes);
#elif defined(__AVX2__) && !defined(__AVX512F__)
    const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(kTable));
    return (Words)_mm256_shuffle_epi8(table, (__m256i)codes);
#elif defined(__aarch64__)
    return (Words)vqtbl1q_u8(vld1q_u8(kTable), (uint8x16_t)codes);
#else
    uint8_t bytes[sizeof codes];
    store(bytes, codes);
    for (uint8_t& byte : bytes) byte = kTable[byte];
    return load<Words>(bytes);
#endif
  }
};

struct Int8Codes : Codes<8, 8> {
  static constexpr bool kHasBlocks = false;
};

// Calls visit(a Codes) with the format's. Units of 16 inputs never have 5 bits.
template <class Visit>
void with_codes(const BlockFormat& format, Visit visit) {
  const bool is_short = format.block == 16;
  if (!format.block) return visit(Int8Codes{});
  if (format.is_float) return is_short ? visit(Codes<4, 4, true>{}) : visit(Codes<4, 8, true>{});
  switch (format.bits) {
    case 4: return is_short ? visit(Codes<4, 4>{}) : visit(Codes<4, 8>{});
    case 5: return visit(Codes<5, 8>{});
    case 6: return is_short ? visit(Codes<6, 4>{}) : visit(Codes<6, 8>{});
    default: return is_short ? visit(Codes<8, 4>{}) : visit(Codes<8, 8>{});
  }
}

// Goes through a strip. In the current unit, a weight is scales * code - offsets.
template <class Codes>
class StripReader {
 public:
  Floats scales[kStripVectors], offsets[kStripVectors];

  StripReader() = default;
  StripReader(const BlockFormat& format, const char* strip) : format_(format), next_(strip) {
    for_each_vector([&](int v) { scales[v] = splat(1), offsets[v] = splat(Codes::kMiddle); });
  }

  // The codes of the next unit.
  JAXINFER_INLINE const char* advance() {
    if (Codes::kHasBlocks && !left_in_block_) begin_block();
    left_in_block_ -= Codes::kInputs;
    return take(Codes::kBytes);
  }

 private:
  JAXINFER_INLINE const char* take(int64_t bytes) { return (next_ += bytes) - bytes; }

  JAXINFER_INLINE void begin_block() {
    const bool has_mins = format_.offset == BlockFormat::kMin;
    if (format_.super_block && !left_in_super_block_) {
      left_in_super_block_ = format_.super_block;
      super_scales_ = take(kLineBytes);
      super_mins_ = take(has_mins * kLineBytes);
    }
    left_in_block_ = format_.block;
    left_in_super_block_ -= format_.block;
    read_factors(scales, super_scales_);
    if (Codes::kIsFloat) for_each_vector([&](int v) { scales[v] *= 0.5f; });
    if (has_mins) return read_factors(offsets, super_mins_);
    if (format_.offset == BlockFormat::kMiddle)
      return for_each_vector([&](int v) { offsets[v] = scales[v] * float(Codes::kMiddle); });
    const char* const zeros = take(kStrip);
    for_each_vector([&](int v) { offsets[v] = scales[v] * widen_bytes<uint8_t>(zeros + v * kLanes); });
  }

  JAXINFER_INLINE void read_factors(Floats (&to)[kStripVectors], const char* of_super_block) {
    auto read = [&](int bytes, auto widen) __attribute__((always_inline)) {
      const char* const row = take(bytes * kStrip);
      for_each_vector([&](int v) { to[v] = widen(row + v * kLanes * bytes); });
    };
    if (format_.scale == BlockFormat::kInt8)
      read(1, [](const char* at) { return widen_bytes<int8_t>(at); });
    else if (format_.scale == BlockFormat::kFloat16)
      read(2, [](const char* at) { return widen_float16(at); });
    else if (format_.scale == BlockFormat::kBFloat16)
      read(2, [](const char* at) { return (Floats)(widen_shorts(at) << 16); });
    else
      read(4, [](const char* at) { return load<Floats>(at); });
    if (format_.super_block)
      for_each_vector([&](int v) { to[v] *= load<Floats>(of_super_block + v * sizeof(Floats)); });
  }

  template <class Body>
  static JAXINFER_INLINE void for_each_vector(Body body) {
    JAXINFER_UNROLL
    for (int v = 0; v < kStripVectors; ++v) body(v);
  }

  BlockFormat format_;
  const char *next_, *super_scales_ = nullptr, *super_mins_ = nullptr;
  int64_t left_in_block_ = 0, left_in_super_block_ = 0;
};

}  // namespace jaxinfer
