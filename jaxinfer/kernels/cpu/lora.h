// y += (x · down) · up, with each row's own adapter. kernels/lora.py has the shapes of a table.
//
// A task is a few rows of one adapter in one part. Every row is summed in the same order in any task.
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
    for (int32_t row = 0; row < p_.rows; ++row)
      if (p_.adapters[row]) rows.push_back(row);
    std::sort(rows.begin(), rows.end(), [&](int32_t a, int32_t b) {
      return std::pair(p_.adapters[a], a) < std::pair(p_.adapters[b], b);
    });
    std::vector<Task> tasks;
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
  static constexpr int kPassRows = kRegisters / 8, kSums = 4;  // a pass has their product of sums

  struct Task {
    const int32_t* rows;
    int count, rank;
    int64_t column, width;
    const Stored *down, *up;
  };

  static JAXINFER_INLINE Floats widen(const float* from) { return load<Floats>(from); }
  static JAXINFER_INLINE Floats widen(const uint16_t* from) {
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
#if defined(__AVX512F__)
    return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)load<Halves>(from)) << 16);
#elif defined(__AVX2__)
    return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)load<Halves>(from)) << 16);
#else
    return (Floats)(__builtin_convertvector(load<Halves>(from), Words) << 16);
#endif
  }

  // The end of a row, followed by zeros.
  template <class T>
  static Floats widen_rest(const T* from, int64_t count) {
    T padded[kLanes] = {};
    std::copy_n(from, count, padded);
    return widen(padded);
  }

  void add(const Task& t) const { add_from<kPassRows>(t, 0); }

  template <int kRows>
  void add_from(const Task& t, int first) const {
    thread_local Scratch scratch;
    float* const low = scratch.get<float>(kPassRows * (t.rank + kSums));  // [rank, kRows]
    for (; first + kRows <= t.count; first += kRows) {
      for (int k = 0; k < t.rank; k += kSums) narrow<kRows>(t, t.rows + first, k, low);
      int64_t column = 0;
      for (; column + kSums * kLanes <= t.width; column += kSums * kLanes)
        spread<kRows, kSums>(t, t.rows + first, column, low);
      for (; column + kLanes <= t.width; column += kLanes)
        spread<kRows, 1>(t, t.rows + first, column, low);
      for (int r = 0; r < kRows && column < t.width; ++r)
        spread_rest(t, t.rows[first + r], column, low + r, kRows);
    }
    if constexpr (kRows > 1) add_from<kRows - 1>(t, first);
  }

  // The products of the rows with `down`, for kSums of the rank from `k` on.
  template <int kRows>
  void narrow(const Task& t, const int32_t* rows, int k, float* low) const {
    const Stored* down[kSums];
    for (int v = 0; v < kSums; ++v) down[v] = t.down + std::min(k + v, t.rank - 1) * p_.inputs;
    Floats sums[kRows][kSums] = {};
    int64_t i = 0;
    for (; i + kLanes <= p_.inputs; i += kLanes)
      for_each_sum(sums, [&](Floats& sum, int r, int v) {
        if (!r) __builtin_prefetch(down[v] + i + kSums * p_.inputs, 0, 2);
        sum = multiply_add(widen(p_.x + rows[r] * p_.inputs + i), widen(down[v] + i), sum);
      });
    for_each_sum(sums, [&](Floats& sum, int r, int v) {
      if (const int64_t rest = p_.inputs - i)
        sum = multiply_add(widen_rest(p_.x + rows[r] * p_.inputs + i, rest),
                           widen_rest(down[v] + i, rest), sum);
      low[(k + v) * kRows + r] = sum_of_lanes(sum);
    });
  }

  template <int kRows, int kVectors>
  void spread(const Task& t, const int32_t* rows, int64_t column, const float* low) const {
    Floats sums[kRows][kVectors] = {};
    for (int k = 0; k < t.rank; ++k)
      for_each_sum(sums, [&](Floats& sum, int r, int v) {
        const Stored* const up = t.up + k * p_.outputs + column + v * kLanes;
        if (!r) __builtin_prefetch(up + 2 * kSums * kLanes, 0, 2);
        sum = multiply_add(splat(low[k * kRows + r]), widen(up), sum);
      });
    for_each_sum(sums, [&](Floats& sum, int r, int v) {
      float* const y = p_.y + rows[r] * p_.outputs + t.column + column + v * kLanes;
      store(y, load<Floats>(y) + sum);
    });
  }

  void spread_rest(const Task& t, int32_t row, int64_t column, const float* low, int step) const {
    const int64_t rest = t.width - column;
    Floats sum = {};
    for (int k = 0; k < t.rank; ++k)
      sum = multiply_add(splat(low[k * step]), widen_rest(t.up + k * p_.outputs + column, rest), sum);
    for (int i = 0; i < rest; ++i) p_.y[row * p_.outputs + t.column + column + i] += sum[i];
  }

  const Lora<Stored> p_;
};

}  // namespace jaxinfer
