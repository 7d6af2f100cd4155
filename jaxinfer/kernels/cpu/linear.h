// out = x · weights, streaming packed weights once for each block of rows.
#pragma once

#include "formats.h"
#include "threads.h"

namespace jaxinfer {

struct Linear {
  const float* x;       // [rows, inputs]
  const Word* weights;  // [matrices, outputs / 16, steps, 16]; steps is inputs / kPack, rounded up
  float* out;           // [rows, outputs], with outputs a multiple of 64
  const int32_t* sizes;  // [matrices] the rows that each takes in turn; the rest are padding
  int64_t matrices, rows, inputs, outputs;
  const float* scales;  // [matrices, scaled], for int8; or null
  int64_t scaled;       // the outputs before their padding
};

constexpr int kGroup = 4 * kPanel;  // columns in one task
// A block of x and a group's weights stay in a level 2 cache of 512 KB while they are multiplied.
constexpr int kBlockRows = 96;
constexpr int kBlockSteps = 768;

// Each matrix's rows, cut into even blocks.
struct RowBlocks {
  struct Block {
    int64_t matrix, top, rows;
  };
  std::vector<Block> all;
  int64_t rows = 0;  // that are not padding

  explicit RowBlocks(const Linear& p) {
    for (int64_t matrix = 0; matrix < p.matrices; ++matrix)
      for (int64_t left = p.sizes[matrix]; left; left -= all.back().rows) {
        all.push_back({matrix, rows, divide_up(left, divide_up(left, kBlockRows))});
        rows += all.back().rows;
      }
  }
};

// One pass: a few rows times a group's columns, over `steps` of the sum. The last has `units`.
template <class Format, int kRows>
void multiply_pass(const Word* left, int64_t left_stride, const Word* group, int64_t panel_words,
                   int64_t steps, float* out, int64_t out_stride, bool resume,
                   const float* units, Lookahead ahead) {
  constexpr int kVectors = vectors_for(kRows), kWidth = kVectors * kLanes;
  ahead.stride /= kGroup / kWidth;
  ahead.lines = divide_up(ahead.stride, 64);
  for (int first = 0; first < kGroup; first += kWidth, ahead.next += steps * ahead.stride) {
    const Word* right[kVectors];
    for (int v = 0, column = first; v < kVectors; ++v, column += kLanes)
      right[v] = group + column / kPanel * panel_words + Format::word_of(column % kPanel);
    auto place = [&](int r, int v) { return out + r * out_stride + first + v * kLanes; };
    Floats sums[kRows][kVectors];
    for_each_sum(sums, [&](Floats& sum, int r, int v) {
      sum = resume ? load<Floats>(place(r, v)) : Floats{};
    });
    accumulate<Format>(sums, left, left_stride, right, kPanel, steps, ahead);
    for_each_sum(sums, [&](Floats& sum, int r, int v) {
      store(place(r, v), units ? Format::finish(sum, units[r]) : sum);
    });
  }
}

// For weights that were widened into `panels`.
inline void multiply_floats(const float* x, int64_t x_stride, int rows, const Word* panels,
                            int64_t panel_words, int64_t depth, float* out, int64_t out_stride,
                            bool resume) {
  for_row_passes(rows, [&](auto count, int first, int) {
    multiply_pass<Float32, decltype(count)::value>(
        reinterpret_cast<const Word*>(x + first * x_stride), x_stride, panels, panel_words, depth,
        out + first * out_stride, out_stride, resume, nullptr, {});
  });
}

template <class Format>
void linear(const Linear& p, ThreadPool& pool) {
  const int64_t steps = divide_up(p.inputs, Format::kPack), panel_words = steps * kPanel;
  // An odd number of cache lines, so that the rows of a pass fall in different cache sets.
  const int64_t left_stride = (divide_up(steps * Format::kLeftWords, 16) | 1) * 16;
  const RowBlocks blocks(p);
  const int64_t live_rows = blocks.rows;
  thread_local Scratch scratch, unit_scratch;
  float* const units = unit_scratch.get<float>(live_rows);
  Word* const left = scratch.get<Word>(live_rows * left_stride);

  for_each_row(pool, live_rows, p.inputs, [&](int64_t r) {
    const int64_t whole = p.inputs / Format::kPack * Format::kPack;
    const float* row = p.x + r * p.inputs;
    units[r] = Format::unit_of(row, p.inputs);
    Format::prepare(row, left + r * left_stride, whole, units[r]);
    if (whole == p.inputs) return;
    float last[Format::kPack] = {};
    std::copy(row + whole, row + p.inputs, last);
    Word* const end = left + r * left_stride + (steps - 1) * Format::kLeftWords;
    Format::prepare(last, end, Format::kPack, units[r]);
  });

  const int64_t groups = p.outputs / kGroup;
  pool.run(blocks.all.size() * groups, [&](int64_t task) {
    const RowBlocks::Block& block = blocks.all[task / groups];
    const int64_t group = task % groups, top = block.top, rows = block.rows;
    const Word* weights = p.weights + (block.matrix * groups + group) * 4 * panel_words;
    // The next group arrives from memory at an even pace while this one is multiplied.
    Lookahead ahead{reinterpret_cast<const char*>(weights + 4 * panel_words)};
    ahead.stride = group + 1 < groups ? divide_up(4 * 64, divide_up(rows, kMaxRows)) : 0;
    for (int64_t k = 0; k < steps; k += kBlockSteps) {
      const int64_t depth = std::min<int64_t>(kBlockSteps, steps - k);
      for_row_passes(rows, [&](auto count, int first, int) {
        multiply_pass<Format, decltype(count)::value>(
            left + (top + first) * left_stride + k * Format::kLeftWords, left_stride,
            weights + k * kPanel, panel_words, depth,
            p.out + (top + first) * p.outputs + group * kGroup, p.outputs, k > 0,
            k + depth == steps ? units + top + first : nullptr, ahead);
        ahead.next += depth * ahead.stride;
      });
    }
    if (!p.scales) return;
    const int64_t first = group * kGroup, count = std::min<int64_t>(kGroup, p.scaled - first);
    const float* __restrict scales = p.scales + block.matrix * p.scaled + first;
    for (int64_t r = top; r < top + rows; ++r)
      for (int64_t i = 0; i < count; ++i) p.out[r * p.outputs + first + i] *= scales[i];
  });
  std::fill(p.out + live_rows * p.outputs, p.out + p.rows * p.outputs, 0.f);
}

}  // namespace jaxinfer
