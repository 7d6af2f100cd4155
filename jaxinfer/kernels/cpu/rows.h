// Operations on one row. Its result does not depend on any other row, or on the thread that runs it.
#pragma once

#include <cmath>

#include "simd.h"

namespace jaxinfer {

// Calls body(read, write) for each vector of a row. Past the row's end, reads give zeros.
template <class Body>
JAXINFER_INLINE void for_each_vector(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes)
    body([&](const float* row) { return load<Floats>(row + i); },
         [&](float* row, Floats values) { store(row + i, values); });
  if (i == size) return;
  const size_t bytes = (size - i) * sizeof(float);
  auto read = [&](const float* row) {
    Floats values = {};
    std::memcpy(&values, row + i, bytes);
    return values;
  };
  body(read, [&](float* row, Floats values) { std::memcpy(row + i, &values, bytes); });
}

inline float sum_of_row(const float* x, int64_t size) {
  Floats sums = {};
  for_each_vector(size, [&](auto read, auto) { sums += read(x); });
  return sum_of_lanes(sums);
}

// Of `count` rows. One whose weight is 0 is not read.
inline void weighted_sum(const float* x, const float* weights, int64_t count, int64_t size,
                         float* out) {
  for_each_vector(size, [&](auto read, auto write) {
    Floats sums = {};
    for (int64_t i = 0; i < count; ++i)
      if (weights[i] != 0) sums = multiply_add(read(x + i * size), splat(weights[i]), sums);
    write(out, sums);
  });
}

// RMSNorm, or LayerNorm if it `centers`. `bias` may be null.
inline void normalize(const float* x, int64_t size, const float* scale, const float* bias, float eps,
                      bool centers, float* out) {
  if (centers) {
    const float mean = sum_of_row(x, size) / size;
    for_each_vector(size, [&](auto read, auto write) { write(out, read(x) - mean); });
    x = out;
  }
  Floats squares = {};
  for_each_vector(size, [&](auto read, auto) { squares = multiply_add(read(x), read(x), squares); });
  const float gain = 1 / std::sqrt(sum_of_lanes(squares) / size + eps);
  for_each_vector(size, [&](auto read, auto write) {
    const Floats scaled = read(x) * gain * read(scale);
    write(out, bias ? scaled + read(bias) : scaled);
  });
}

// x * sigmoid(a x + b x³), and times `up` unless that is null.
inline void activate(const float* x, const float* up, int64_t size, float a, float b, float* out) {
  for_each_vector(size, [&](auto read, auto write) {
    const Floats value = read(x), gate = value * multiply_add(value * b, value, splat(a));
    const Floats decay = exp_negative(gate < 0 ? gate : -gate);
    const Floats result = value * (gate < 0 ? decay : splat(1)) / (1 + decay);
    write(out, up ? result * read(up) : result);
  });
}

// Of one head. `turns` has `pairs` cosines, and then as many sines.
inline void rotate(const float* x, int64_t size, const float* turns, int64_t pairs, float* out) {
  for_each_vector(pairs, [&](auto read, auto write) {
    const Floats first = read(x), second = read(x + pairs);
    const Floats cos = read(turns), sin = read(turns + pairs);
    write(out, first * cos - second * sin);
    write(out + pairs, second * cos + first * sin);
  });
  std::copy(x + 2 * pairs, x + size, out + 2 * pairs);
}

}  // namespace jaxinfer
