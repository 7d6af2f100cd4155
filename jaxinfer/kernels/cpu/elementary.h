// Functions of each element. XLA's are polynomials, in which its compiler fuses other products into
// the sums for each shape, so their last bit would depend on the bucket.
#pragma once

#include <cmath>
#include <string_view>

#include "rows.h"

namespace jaxinfer {

JAXINFER_INLINE Floats exponential(Floats x) {
  const Floats decay = exp_negative(x < 0 ? x : -x);
  return x > 0 ? 1 / decay : decay;
}

JAXINFER_INLINE Floats sigmoid(Floats x) {
  const Floats decay = exp_negative(x < 0 ? x : -x);
  return (x < 0 ? decay : splat(1)) / (1 + decay);
}

// With erfc as a series in t times a Gaussian (Abramowitz and Stegun, 7.1.26), within 1.5e-7.
JAXINFER_INLINE Floats gelu(Floats x) {
  const Floats size = (x < 0 ? -x : x) * 0.70710678f, t = 1 / (1 + size * 0.3275911f);
  Floats series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = multiply_add(series, t, splat(term));
  const Floats tail = 0.5f * series * t * exp_negative(-size * size);
  return x * (x < 0 ? tail : 1 - tail);
}

// These meet only a few values for each token.
inline float logarithm(float x) { return std::log(x); }
inline float log_of_one_plus(float x) { return std::log1p(x); }
inline float inverse_root(float x) { return 1 / std::sqrt(x); }
inline float softplus(float x) { return (x > 0 ? x : 0) + std::log1p(std::exp(-std::fabs(x))); }

template <Floats (*kFunction)(Floats)>
void by_vector(const float* x, int64_t size, float* out) {
  for_each_vector(size, [&](auto read, auto write) { write(out, kFunction(read(x))); });
}

template <float (*kFunction)(float)>
void by_element(const float* x, int64_t size, float* out) {
  for (int64_t i = 0; i < size; ++i) out[i] = kFunction(x[i]);
}

using Elementwise = void (*)(const float* x, int64_t size, float* out);

// Null if there is none of that name.
inline Elementwise elementwise(std::string_view name) {
  if (name == "exp") return by_vector<exponential>;
  if (name == "sigmoid") return by_vector<sigmoid>;
  if (name == "tanh") return by_vector<tanh>;
  if (name == "gelu") return by_vector<gelu>;
  if (name == "log") return by_element<logarithm>;
  if (name == "log1p") return by_element<log_of_one_plus>;
  if (name == "rsqrt") return by_element<inverse_root>;
  if (name == "softplus") return by_element<softplus>;
  return nullptr;
}

}  // namespace jaxinfer
