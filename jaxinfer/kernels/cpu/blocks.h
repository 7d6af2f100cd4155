// out = x · weights for block-quantized and int8 weights. Sums are in the order of the inputs.
#pragma once

#include "block_format.h"
#include "bytes.h"
#include "linear.h"
#include "rows.h"

namespace jaxinfer {

constexpr int kMaxStrips = 4;

template <class Codes>
constexpr bool kIsLowered = kCodesAreSigned && Codes::kLargest > 127;

struct RoundedRows {
  const RoundedBlock* blocks;  // [blocks of inputs, stride]
  const float* sums;           // [rows] of all their blocks
  int64_t stride;

  RoundedRows from(int64_t row) const { return {blocks + row, sums + row, stride}; }
};

// A unit's codes stay in registers while every row meets them. `half` indexes a block's sums.
template <class Codes>
JAXINFER_INLINE void add_unit(const StripReader<Codes>& reader, const char* unit,
                              const RoundedBlock* blocks, int half, int rows,
                              Floats (*sums)[kStripVectors]) {
  constexpr int kSteps = Codes::kSteps, kVectors = kRegisters / 2 / kSteps < 2 ? 1 : 2;
  JAXINFER_UNROLL
  for (int first = 0; first < kStripVectors; first += kVectors) {
    Words codes[kVectors][kSteps];
    Floats scales[kVectors], shifts[kVectors];
    JAXINFER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      scales[v] = reader.scales[first + v];
      shifts[v] = -reader.offsets[first + v];
      if (kIsLowered<Codes>) shifts[v] += 128 * scales[v];
      JAXINFER_UNROLL
      for (int step = 0; step < kSteps; ++step)
        codes[v][step] = Codes::at(unit, first + v, step) ^ (kIsLowered<Codes> ? 0x80808080 : 0);
    }
    for (int r = 0; r < rows; ++r) {
      const RoundedBlock& block = blocks[r];
      Floats results[kVectors];
      JAXINFER_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Ints exact = byte_products<Codes::kLargest>(codes[v], block.values + half % 2 * 4);
        Floats sum = sums[r][first + v], scale = splat(block.scale);
        if (Codes::kHasBlocks) {
          sum = multiply_add(shifts[v], splat(block.sums[half]), sum);
          scale *= scales[v];
        }
        results[v] = multiply_add(to_floats(exact), scale, sum);
      }
      JAXINFER_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][first + v] = results[v];
    }
  }
}

// Neighbouring strips are read side by side, because a core gets more of the memory's bandwidth
// from several streams. There are at most kBlockRows rows in all of them together.
template <class Codes>
void multiply_rounded(const BlockFormat& format, const char* weights, int strips, int64_t inputs,
                      RoundedRows x, int rows, float* out, int64_t out_stride) {
  const int64_t strip_bytes = format.strip_bytes(inputs);
  Floats sums[kBlockRows][kStripVectors];
  std::memset(sums, 0, strips * rows * sizeof sums[0]);
  StripReader<Codes> readers[kMaxStrips];
  for (int s = 0; s < strips; ++s) readers[s] = {format, weights + s * strip_bytes};
  for (int64_t input = 0; input < inputs; input += Codes::kInputs) {
    const RoundedBlock* const blocks = x.blocks + input / RoundedBlock::kInputs * x.stride;
    const int half = Codes::kSteps == 8 ? 2 : input / 16 % 2;
    for (int s = 0; s < strips; ++s) {
      const char* const unit = readers[s].advance();
      const char* ahead = unit + kNearBytes;
      if (ahead >= weights + (s + 1) * strip_bytes) ahead += (strips - 1) * strip_bytes;
      JAXINFER_UNROLL
      for (int byte = 0; byte < Codes::kBytes + Codes::kHasBlocks * kLineBytes; byte += 64)
        __builtin_prefetch(ahead + byte, 0, 3);
      add_unit(readers[s], unit, blocks, half, rows, sums + s * rows);
    }
  }
  for (int i = 0; i < strips * rows; ++i) {
    const int strip = i / rows, r = i % rows;
    const float shift = Codes::kHasBlocks || kIsLowered<Codes> ? 0 : Codes::kMiddle * x.sums[r];
    for (int v = 0; v < kStripVectors; ++v)
      store(out + r * out_stride + strip * kStrip + v * kLanes, sums[i][v] - shift);
  }
}

// Calls visit(input, vector, weights) for the next `inputs`, with `input` counted from 0.
template <class Codes, class Visit>
JAXINFER_INLINE void widen_strip(StripReader<Codes>& reader, int64_t inputs, Visit visit) {
  for (int64_t input = 0; input < inputs; input += Codes::kInputs) {
    const char* const unit = reader.advance();
#pragma GCC unroll 1
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats scales = reader.scales[v], shifts = -reader.offsets[v];
#pragma GCC unroll 1  // which halves the time to compile this file
      for (int step = 0; step < Codes::kSteps; ++step) {
        const Words codes = Codes::at(unit, v, step);
        for (int byte = 0; byte < 4; ++byte)
          visit(input + 4 * step + byte, v,
                multiply_add(to_floats((Ints)(codes >> 8 * byte & 255)), scales, shifts));
      }
    }
  }
}

// With the inputs as they are: a part of two strips is widened once for all the rows.
template <class Codes>
void multiply_widened(const BlockFormat& format, const char* strips, int64_t inputs, const float* x,
                      int rows, float* out, int64_t out_stride) {
  constexpr int kDepth = 128, kWidePanel = kDepth * kPanel;
  alignas(64) Word wide[kGroup * kDepth];
  StripReader<Codes> readers[] = {{format, strips}, {format, strips + format.strip_bytes(inputs)}};
  for (int64_t k = 0; k < inputs; k += kDepth) {
    const int64_t depth = std::min<int64_t>(kDepth, inputs - k);
    for (int strip = 0; strip < kGroup / kStrip; ++strip)
      widen_strip(readers[strip], depth, [&](int64_t input, int v, Floats weights) {
        const int column = strip * kStrip + v * kLanes;
        store(wide + column / kPanel * kWidePanel + input * kPanel + column % kPanel, weights);
      });
    multiply_floats(x + k, inputs, rows, wide, kWidePanel, depth, out, out_stride, k > 0);
  }
}

template <bool kTame>
RoundedRows rounded_rows(const Linear& p, int64_t rows, ThreadPool& pool) {
  constexpr int kInputs = RoundedBlock::kInputs;
  thread_local Scratch scratch, sum_scratch;
  RoundedBlock* const blocks = scratch.get<RoundedBlock>(divide_up(p.inputs, kInputs) * rows);
  float* const sums = sum_scratch.get<float>(rows);
  for_each_row(pool, rows, p.inputs, [&](int64_t r) {
    double sum = 0;
    for (int64_t i = 0; i < p.inputs; i += kInputs) {
      const float* inputs = p.x + r * p.inputs + i;
      float last[kInputs];
      if (i + kInputs > p.inputs) {
        std::fill(std::copy_n(inputs, p.inputs - i, last), last + kInputs, 0.f);
        inputs = last;
      }
      sum += (blocks[i / kInputs * rows + r] = RoundedBlock::of<kTame>(inputs)).sums[2];
    }
    sums[r] = sum;
  });
  return {blocks, sums, rows};
}

// Of int8 weights.
struct ColumnScales {
  const float* values;  // [matrices, count]
  int64_t count;        // the outputs before their padding
};

// With `may_round`, inputs become 8-bit integers if this CPU multiplies those faster.
inline void linear_blocks(const Linear& p, const BlockFormat& format, bool may_round,
                          ThreadPool& pool, ColumnScales scales = {}) {
  const RowBlocks blocks(p);
  const bool rounds = kHasByteProducts && may_round;
  const auto round = format.bits == 8 ? rounded_rows<kHasShortSums> : rounded_rows<false>;
  const RoundedRows rounded = rounds ? round(p, blocks.rows, pool) : RoundedRows{};
  const int64_t strips = p.outputs / kStrip, strip_bytes = format.strip_bytes(p.inputs);
  int64_t tasks = p.outputs / kGroup;  // for each block of rows
  if (rounds) {
    int64_t rows = 1;
    for (const RowBlocks::Block& block : blocks.all) rows = std::max(rows, block.rows);
    const int64_t each = std::min<int64_t>(kMaxStrips, std::max<int64_t>(kMaxStrips * 4 / rows, 1));
    tasks = std::min(divide_up(strips, each * pool.threads()) * pool.threads(), strips);
  }
  pool.run(blocks.all.size() * tasks, [&](int64_t task) {
    const RowBlocks::Block& block = blocks.all[task / tasks];
    const int64_t strip = task % tasks * strips / tasks, end = (task % tasks + 1) * strips / tasks;
    const int64_t first = strip * kStrip, width = (end - strip) * kStrip;
    const char* const weights =
        reinterpret_cast<const char*>(p.weights) + (block.matrix * strips + strip) * strip_bytes;
    float* const out = p.out + block.top * p.outputs + first;
    with_codes(format, [&](auto codes) {
      using Codes = decltype(codes);
      if (!rounds)
        multiply_widened<Codes>(format, weights, p.inputs, p.x + block.top * p.inputs, block.rows,
                                out, p.outputs);
      else if constexpr (kHasByteProducts)
        multiply_rounded<Codes>(format, weights, end - strip, p.inputs, rounded.from(block.top),
                                block.rows, out, p.outputs);
    });
    const int64_t scaled = std::min(width, scales.count - first);
    if (scaled <= 0) return;
    const float* const own = scales.values + block.matrix * scales.count + first;
    for (float* row = out; row < out + block.rows * p.outputs; row += p.outputs)
      for_each_vector(scaled, [&](auto read, auto write) { write(row, read(row) * read(own)); });
  });
  std::fill(p.out + blocks.rows * p.outputs, p.out + p.rows * p.outputs, 0.f);
}

// out[i] is the column `indices[i]`, as an embedding is looked up.
inline void block_columns(const char* weights, const BlockFormat& format, int64_t inputs,
                          const int32_t* indices, int64_t count, float* out, ThreadPool& pool) {
  with_codes(format, [&](auto codes) {
    pool.run(count, [&](int64_t i) {
      const int vector = indices[i] % kStrip / kLanes, lane = indices[i] % kLanes;
      const char* const strip = weights + indices[i] / kStrip * format.strip_bytes(inputs);
      StripReader<decltype(codes)> reader(format, strip);
      widen_strip(reader, inputs, [&](int64_t input, int v, Floats values) {
        if (v == vector && input < inputs) out[i * inputs + input] = values[lane];
      });
    });
  });
}

}  // namespace jaxinfer
