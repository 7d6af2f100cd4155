// out = x · weights, streaming packed weights once for each block of rows.
#pragma once

#include "amx.h"
#include "formats.h"
#include "threads.h"

namespace jaxinfer {

struct Linear {
  const float* x;       // [rows, inputs]
  const Word* weights;  // [matrices, outputs / 16, steps, 16]; steps is inputs / kPack, rounded up
  float* out;           // [rows, outputs], with outputs a multiple of 64
  const int32_t* sizes;  // [matrices] the rows that each takes in turn; the rest are padding
  int64_t matrices, rows, inputs, outputs;
};

constexpr int kGroup = 4 * kPanel;  // columns in one task
// A block of x and a group's weights stay in a level 2 cache of 512 KB while they are multiplied.
constexpr int kBlockRows = 96;
constexpr int kBlockSteps = 768;
constexpr int kNearBytes = 2048;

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

// One pass: a few rows times a group's columns, over `steps` of the sum. With nothing `ahead`, it
// asks for what comes next in its own panels.
template <class Format, int kRows>
void multiply_pass(const Word* left, int64_t left_stride, const Word* group, int64_t panel_words,
                   int64_t steps, float* out, int64_t out_stride, bool resume, Lookahead ahead) {
  constexpr int kVectors = vectors_for(kRows), kWidth = kVectors * kLanes;
  ahead.stride /= kGroup / kWidth;
  for (int first = 0; first < kGroup; first += kWidth, ahead.next += steps * ahead.stride) {
    const Word* right[kVectors];
    for (int v = 0, column = first; v < kVectors; ++v, column += kLanes)
      right[v] = group + column / kPanel * panel_words + Format::word_of(column % kPanel);
    auto place = [&](int r, int v) { return out + r * out_stride + first + v * kLanes; };
    Floats sums[kRows][kVectors];
    for_each_sum(sums, [&](Floats& sum, int r, int v) {
      sum = resume ? load<Floats>(place(r, v)) : Floats{};
    });
    const Lookahead own{reinterpret_cast<const char*>(right[0]) + kNearBytes, 64, 4 * panel_words};
    if (ahead.next && ahead.stride <= 64)
      accumulate<Format, 1>(sums, left, left_stride, right, kPanel, steps, ahead);
    else
      accumulate<Format, divide_up(kWidth, kPanel)>(sums, left, left_stride, right, kPanel, steps,
                                                    ahead.next ? ahead : own);
    for_each_sum(sums, [&](Floats& sum, int r, int v) { store(place(r, v), sum); });
  }
}

// For weights that were widened into `panels`.
inline void multiply_floats(const float* x, int64_t x_stride, int rows, const Word* panels,
                            int64_t panel_words, int64_t depth, float* out, int64_t out_stride,
                            bool resume) {
  for_row_passes(rows, [&](auto count, int first, int) {
    multiply_pass<Float32, decltype(count)::value>(
        reinterpret_cast<const Word*>(x + first * x_stride), x_stride, panels, panel_words, depth,
        out + first * out_stride, out_stride, resume, {});
  });
}

template <class Format>
void linear(const Linear& p, ThreadPool& pool) {
  const int64_t steps = divide_up(p.inputs, Format::kPack), panel_words = steps * kPanel;
  // An odd number of cache lines, so that the rows of a pass fall in different cache sets.
  const int64_t left_stride = (divide_up(steps * Format::kLeftWords, 16) | 1) * 16;
  const RowBlocks blocks(p);
  const int64_t live_rows = blocks.rows;
  thread_local Scratch scratch;
  Word* const left = scratch.get<Word>(live_rows * left_stride);

  for_each_row(pool, live_rows, p.inputs, [&](int64_t r) {
    const int64_t whole = p.inputs / Format::kPack * Format::kPack;
    const float* row = p.x + r * p.inputs;
    Format::prepare(row, left + r * left_stride, whole);
    if (whole == p.inputs) return;
    float last[Format::kPack] = {};
    std::copy(row + whole, row + p.inputs, last);
    Word* const end = left + r * left_stride + (steps - 1) * Format::kLeftWords;
    Format::prepare(last, end, Format::kPack);
  });

  const int64_t groups = p.outputs / kGroup;
  pool.run(blocks.all.size() * groups, [&](int64_t task) {
    const RowBlocks::Block& block = blocks.all[task / groups];
    const int64_t group = task % groups, top = block.top, rows = block.rows;
    const Word* weights = p.weights + (block.matrix * groups + group) * 4 * panel_words;
    // The next group arrives from memory at an even pace while this one is multiplied.
    // In a single pass over long panels, it would leave the cache before its turn.
    Lookahead ahead{reinterpret_cast<const char*>(weights + 4 * panel_words)};
    ahead.stride = group + 1 < groups ? divide_up(4 * 64, divide_up(rows, kMaxRows)) : 0;
    if (rows <= kMaxRows) ahead = {};
    const Word* const own_rows = left + top * left_stride;
    float* const out = p.out + top * p.outputs + group * kGroup;
    int64_t k = 0;
#if JAXINFER_AMX
    if (std::is_same_v<Format, BFloat16> && steps >= amx::kTileSteps && amx::is_allowed()) {
      k = steps - steps % amx::kTileSteps;
      amx::multiply_group(own_rows, left_stride, rows, weights, panel_words, k, out, p.outputs);
    }
#endif
    for (; k < steps; k += kBlockSteps) {
      const int64_t depth = std::min<int64_t>(kBlockSteps, steps - k);
      for_row_passes(rows, [&](auto count, int first, int) {
        multiply_pass<Format, decltype(count)::value>(
            own_rows + first * left_stride + k * Format::kLeftWords, left_stride,
            weights + k * kPanel, panel_words, depth, out + first * p.outputs, p.outputs, k > 0,
            ahead);
        ahead.next += depth * ahead.stride;
      });
    }
  });
  std::fill(p.out + live_rows * p.outputs, p.out + p.rows * p.outputs, 0.f);
}

}  // namespace jaxinfer
