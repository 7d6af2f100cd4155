// out = x · weights for MXFP4 weights, which are widened in registers or in the cache.
#pragma once

#include "linear.h"

namespace jaxinfer {

// A panel is a run of tiles, each for 128 inputs: a line of words with the scales of its four
// blocks, then 16 lines with eight neighbouring inputs in each word. The first is always lowest.
struct Mxfp4 {
  static constexpr int kPack = 8, kBlock = 32, kTile = 128;
  static constexpr int kTileWords = (1 + kTile / kPack) * kPanel;

  // The E2M1 value in the low four bits of each word.
  static JAXINFER_INLINE Floats value(Words codes) {
#if defined(__AVX512F__)
    const Floats values = {0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_permutexvar_ps((__m512i)codes, values);
#elif defined(__AVX2__)
    // The shift that brings the sign brings the other three bits too, which the table cancels.
    const Words sizes = (Words)Floats{0, .5, 1, 1.5, 2, 3, 4, 6};
    const Words table = sizes ^ Words{0, 1, 2, 3, 4, 5, 6, 7} << 28;
    return (Floats)((Words)_mm256_permutevar8x32_epi32((__m256i)table, (__m256i)codes) ^ codes << 28);
#else
    // Under the exponent of 0.5, the first two sizes read as 0.5 and 0.75, not as 0 and 0.5.
    const Floats size = (Floats)(((codes & 7) << 22) + (126 << 23)), lowered = size + size - 1;
    return (Floats)((Words)(lowered < size ? lowered : size) | codes >> 3 << 31);
#endif
  }

  // Calls visit(input, v, weights) for the inputs in [first, end), in order, and for each of
  // kVectors vectors of a group's columns from `column` on.
  template <int kVectors, class Visit>
  static JAXINFER_INLINE void for_each(const Word* group, int64_t panel_words, int column,
                                       int64_t first, int64_t end, Visit visit) {
    for (int64_t input = first; input < end; input += kPack) {
      JAXINFER_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int own = column + v * kLanes;
        const Word* tile = group + own / kPanel * panel_words + own % kPanel + input / kTile * kTileWords;
        const Word* line = tile + (1 + input % kTile / kPack) * kPanel;
        __builtin_prefetch(line + kTileWords, 0, 3);
        const Words scales = load<Words>(tile) >> int(input % kTile / kBlock * 8);
        const Floats scale = (Floats)((scales & 255) << 23);
        const Words codes = load<Words>(line);
        JAXINFER_UNROLL
        for (int i = 0; i < kPack; ++i) visit(input + i, v, value(codes >> 4 * i) * scale);
      }
    }
  }
};

// Few rows: each weight is used as soon as it is widened.
template <int kRows>
void multiply_mxfp4_pass(const Linear& p, const Word* group, int64_t panel_words, const float* x,
                         float* out) {
  constexpr int kVectors = std::max(1, vectors_for(kRows) / 2);  // widening needs registers too
  for (int column = 0; column < kGroup; column += kVectors * kLanes) {
    Floats sums[kRows][kVectors] = {};
    const int64_t inputs = p.inputs;
    auto add = [&](int64_t input, int v, Floats weights) __attribute__((always_inline)) {
      JAXINFER_UNROLL
      for (int r = 0; r < kRows; ++r)
        sums[r][v] = multiply_add(splat(x[r * inputs + input]), weights, sums[r][v]);
    };
    Mxfp4::for_each<kVectors>(group, panel_words, column, 0, inputs, add);
    for_each_sum(sums, [&](Floats& sum, int r, int v) {
      store(out + r * p.outputs + column + v * kLanes, sum);
    });
  }
}

// Many rows: a part of the group is widened once for all of them. The sums are the same to the bit.
inline void multiply_mxfp4_widened(const Linear& p, const Word* group, int64_t panel_words,
                                   const float* x, float* out, int rows) {
  constexpr int kWidePanel = kBlockSteps * kPanel;
  thread_local Scratch scratch;
  Word* const wide = scratch.get<Word>(kGroup * kBlockSteps);
  for (int64_t k = 0; k < p.inputs; k += kBlockSteps) {
    const int64_t depth = std::min<int64_t>(kBlockSteps, p.inputs - k);
    for (int column = 0; column < kGroup; column += kPanel) {
      Word* const panel = wide + column / kPanel * kWidePanel;
      auto keep = [&](int64_t input, int v, Floats weights) __attribute__((always_inline)) {
        store(panel + (input - k) * kPanel + v * kLanes, weights);
      };
      Mxfp4::for_each<kPanel / kLanes>(group, panel_words, column, k, k + depth, keep);
    }
    multiply_floats(x + k, p.inputs, rows, wide, kWidePanel, depth, out, p.outputs, k > 0);
  }
}

// `p.inputs` is a multiple of kBlock.
inline void linear_mxfp4(const Linear& p, ThreadPool& pool) {
  const int64_t panel_words = divide_up(p.inputs, Mxfp4::kTile) * Mxfp4::kTileWords;
  const int64_t groups = p.outputs / kGroup;
  const RowBlocks blocks(p);
  pool.run(blocks.all.size() * groups, [&](int64_t task) {
    const RowBlocks::Block& block = blocks.all[task / groups];
    const int64_t group = task % groups;
    const Word* weights = p.weights + (block.matrix * groups + group) * 4 * panel_words;
    const float* x = p.x + block.top * p.inputs;
    float* out = p.out + block.top * p.outputs + group * kGroup;
    if (block.rows > kMaxRows)
      return multiply_mxfp4_widened(p, weights, panel_words, x, out, block.rows);
    for_row_passes(block.rows, [&](auto count, int, int) {
      multiply_mxfp4_pass<decltype(count)::value>(p, weights, panel_words, x, out);
    });
  });
  std::fill(p.out + blocks.rows * p.outputs, p.out + p.rows * p.outputs, 0.f);
}

}  // namespace jaxinfer
