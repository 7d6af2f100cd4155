// y += (x · down) · up, with each row's own adapter. kernels/lora.py has the shapes of a table.
//
// A task is a few rows of one adapter in one part. A row is summed in the same order in any task.
#pragma once

#include "formats.h"
#include "threads.h"

namespace jaxinfer {

template <class Stored>  // float, or the bits of a bfloat16
struct Lora {
  const float* x;           // [rows, inputs]
  float* y;                 // [rows, outputs]
  const Stored *down, *up;  // these three are of one product in the table
  const int32_t* ranks;
  const int32_t* adapters;  // [rows]
  const int64_t* widths;    // [parts]
  int64_t rows, inputs, outputs, parts, max_rank;
};

template <class Stored>
class LoraKernel {
 public:
  explicit LoraKernel(const Lora<Stored>& problem) : p_(problem) {}

  void run(ThreadPool& pool) const {
    std::vector<int32_t> rows;
    rows.reserve(p_.rows);
    for (int32_t row = 0; row < p_.rows; ++row)
      if (p_.adapters[row]) rows.push_back(row);
    std::sort(rows.begin(), rows.end(), [&](int32_t a, int32_t b) {
      return std::pair(p_.adapters[a], a) < std::pair(p_.adapters[b], b);
    });
    std::vector<Task> tasks;
    tasks.reserve(rows.size() * p_.parts);
    for (size_t first = 0, end = 0; first < rows.size(); first = end) {
      const int32_t adapter = p_.adapters[rows[first]];
      while (end < std::min(rows.size(), first + kTaskRows) && p_.adapters[rows[end]] == adapter)
        ++end;
      for (int64_t part = 0, column = 0; part < p_.parts; column += p_.widths[part++]) {
        const int64_t slot = adapter - 1, own = slot * p_.parts + part;
        if (p_.ranks[own])
          tasks.push_back({&rows[first], int(end - first), p_.ranks[own], column, p_.widths[part],
                           p_.down + own * p_.max_rank * p_.inputs,
                           p_.up + slot * p_.max_rank * p_.outputs + column});
      }
    }
    pool.run(tasks.size(), [&](int64_t i) { add(tasks[i]); });
  }

 private:
  static constexpr size_t kTaskRows = 16;
  static constexpr int kPassRows = kRegisters / 8, kStreams = 4;
  static constexpr int64_t kLine = 64 / sizeof(Stored), kAhead = 16 * kLine;

  struct Task {
    const int32_t* rows;
    int count, rank;
    int64_t column, width;
    const Stored *down, *up;
  };

  static JAXINFER_INLINE Floats widen(const float* from) { return load<Floats>(from); }
  static JAXINFER_INLINE Floats widen(const uint16_t* from) {
    return (Floats)(widen_shorts(from) << 16);
  }

  // The end of a row, followed by zeros.
  template <class T>
  static Floats widen_rest(const T* from, int64_t count) {
    T padded[kLanes] = {};
    std::copy_n(from, count, padded);
    return widen(padded);
  }

  void add(const Task& t) const {
    for (int64_t i = 0; i < kAhead; i += kLine)
      for (int s = 0; s < kStreams; ++s) {
        __builtin_prefetch(t.down + row_of(t, s, 0) * p_.inputs + i, 0, 2);
        __builtin_prefetch(t.up + row_of(t, s, 0) * p_.outputs + i, 0, 2);
      }
    add_from<kPassRows>(t, 0);
  }

  // A core gets more bandwidth from several streams, so each turn reads a row of each quarter.
  static int turns(const Task& t) { return divide_up(t.rank, kStreams); }
  static int row_of(const Task& t, int stream, int turn) {
    return std::min(stream * turns(t) + turn, t.rank - 1);
  }

  template <int kRows>
  void add_from(const Task& t, int first) const {
    thread_local Scratch scratch;
    using Low = float[kRows][kStreams];
    Low* const low = scratch.get<Low>(turns(t));
    for (; first + kRows <= t.count; first += kRows) {
      for (int turn = 0; turn < turns(t); ++turn) narrow(t, t.rows + first, turn, low[turn]);
      for (int turn = 0; turn < turns(t); ++turn) spread(t, t.rows + first, turn, low[turn]);
    }
    if constexpr (kRows > 1) add_from<kRows - 1>(t, first);
  }

  // low = x · down, for one turn's rows of down.
  template <int kRows>
  void narrow(const Task& t, const int32_t* rows, int turn, float (&low)[kRows][kStreams]) const {
    const Stored* down[kStreams];
    const float* x[kRows];
    for (int s = 0; s < kStreams; ++s) down[s] = t.down + row_of(t, s, turn) * p_.inputs;
    for (int r = 0; r < kRows; ++r) x[r] = p_.x + rows[r] * p_.inputs;
    Floats sums[kRows][kStreams] = {};
    int64_t i = 0;
    for (; i + kLanes <= p_.inputs; i += kLanes)
      for_each_sum(sums, [&](Floats& sum, int r, int s) {
        if (!r) __builtin_prefetch(down[s] + i + kAhead, 0, 3);
        sum = multiply_add(widen(x[r] + i), widen(down[s] + i), sum);
      });
    for_each_sum(sums, [&](Floats& sum, int r, int s) {
      if (const int64_t rest = p_.inputs - i)
        sum = multiply_add(widen_rest(x[r] + i, rest), widen_rest(down[s] + i, rest), sum);
      low[r][s] = s * turns(t) + turn < t.rank ? sum_of_lanes(sum) : 0;
    });
  }

  // y += low · up, for the same rows of up.
  template <int kRows>
  void spread(const Task& t, const int32_t* rows, int turn,
              const float (&low)[kRows][kStreams]) const {
    const Stored* up[kStreams];
    float* y[kRows];
    Floats factors[kRows][kStreams];
    for (int s = 0; s < kStreams; ++s) up[s] = t.up + row_of(t, s, turn) * p_.outputs;
    for (int r = 0; r < kRows; ++r) y[r] = p_.y + rows[r] * p_.outputs + t.column;
    for_each_sum(factors, [&](Floats& factor, int r, int s) { factor = splat(low[r][s]); });
    const int64_t width = t.width, to_next_row = p_.outputs - width;
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) {
      Floats weights[kStreams];
      JAXINFER_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        __builtin_prefetch(up[s] + i + kAhead + (i + kAhead < width ? 0 : to_next_row), 0, 3);
        weights[s] = widen(up[s] + i);
      }
      JAXINFER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Floats sum = load<Floats>(y[r] + i);
        for (int s = 0; s < kStreams; ++s) sum = multiply_add(factors[r][s], weights[s], sum);
        store(y[r] + i, sum);
      }
    }
    for (int r = 0; r < kRows && i < width; ++r) {
      Floats sum = widen_rest(y[r] + i, width - i);
      for (int s = 0; s < kStreams; ++s)
        sum = multiply_add(splat(low[r][s]), widen_rest(up[s] + i, width - i), sum);
      std::memcpy(y[r] + i, &sum, (width - i) * sizeof(float));
    }
  }

  const Lora<Stored> p_;
};

}  // namespace jaxinfer
