// The causal convolution and the linear recurrence of a ragged step. recurrence.py has the shapes.
// Tokens are taken one at a time, so the result is the same in any batch or chunking.
#pragma once

#include "simd.h"
#include "threads.h"

namespace jaxinfer {

// One sequence's tokens in this step, and its row of the state.
struct Run {
  int64_t first, count, row;
  bool resumes;  // if not, the row holds another sequence's state, and counts as zeros
};

inline std::vector<Run> runs_of(const int32_t* rows, const int32_t* counts, const int32_t* lengths,
                                int64_t sequences) {
  std::vector<Run> runs;
  for (int64_t i = 0, first = 0; i < sequences; first += counts[i++])
    if (counts[i]) runs.push_back({first, counts[i], rows[i], lengths[i] > counts[i]});
  return runs;
}

inline void clear_padding(float* out, const std::vector<Run>& runs, int64_t tokens, int64_t size) {
  const int64_t used = runs.empty() ? 0 : runs.back().first + runs.back().count;
  std::fill(out + used * size, out + tokens * size, 0.f);
}

struct Convolution {
  const float* x;     // [tokens, channels]
  const float* taps;  // [width, channels]
  const float* bias;  // [channels], or null
  float* tails;       // [rows, width - 1, channels] the latest inputs, oldest first
  float* out;         // [tokens, channels]
  int64_t tokens, channels, width;
};

inline void convolve(const Convolution& p, const std::vector<Run>& runs, ThreadPool& pool) {
  constexpr int64_t kChannelsInTask = 1024;
  const int64_t parts = divide_up(p.channels, kChannelsInTask), kept = p.width - 1;
  pool.run(runs.size() * parts, [&](int64_t task) {
    const Run& run = runs[task / parts];
    const int64_t start = task % parts * kChannelsInTask;
    const int64_t size = std::min(kChannelsInTask, p.channels - start);
    float* const tail = p.tails + run.row * kept * p.channels + start;
    for (int64_t i = 0; i < kept && !run.resumes; ++i) std::fill_n(tail + i * p.channels, size, 0.f);
    auto input = [&](int64_t t) -> const float* {
      return t < 0 ? tail + (kept + t) * p.channels : p.x + (run.first + t) * p.channels + start;
    };
    for (int64_t t = 0; t < run.count; ++t) {
      float* __restrict const out = p.out + (run.first + t) * p.channels + start;
      p.bias ? std::copy_n(p.bias + start, size, out) : std::fill_n(out, size, 0.f);
      for (int64_t i = 0; i < p.width; ++i) {
        const float *x = input(t - kept + i), *taps = p.taps + i * p.channels + start;
        for (int64_t c = 0; c < size; ++c) out[c] += x[c] * taps[c];
      }
    }
    for (int64_t i = 0; i < kept; ++i)  // oldest first, so no row is overwritten before it is read
      std::copy_n(input(run.count - kept + i), size, tail + i * p.channels);
  });
  clear_padding(p.out, runs, p.tokens, p.channels);
}

// A head's matrix is stored in strips of columns. Each is contiguous and independent of the others,
// and stays in the level 1 cache for all of a sequence's tokens.
constexpr int kStateStrip = 32, kStateVectors = kStateStrip / kLanes;

struct Scan {
  const float *queries, *keys;  // [tokens, groups, key_dim]
  const float* values;          // [tokens, heads, strips * kStateStrip]
  const float* decay;           // [tokens, heads]
  const float* beta;            // [tokens, heads] for the delta rule, or null
  float* matrices;              // [rows, heads, strips, key_dim, kStateStrip]
  float* out;                   // like values
  int64_t tokens, groups, heads, key_dim, strips;
};

// Advances one strip by one token. `next` is memory to ask for meanwhile.
JAXINFER_INLINE void advance_strip(float* strip, int64_t key_dim, const float* query,
                                   const float* key, const float* value, float decay,
                                   const float* beta, float* out, const float* next) {
  Floats written[kStateVectors], sums[kStateVectors] = {};
  for (int v = 0; v < kStateVectors; ++v) written[v] = load<Floats>(value + v * kLanes);
  if (beta) {
    Floats held[kStateVectors] = {};
    for (int64_t k = 0; k < key_dim; ++k) {
      __builtin_prefetch(next + k * kStateStrip, 1, 2);
      JAXINFER_UNROLL
      for (int v = 0; v < kStateVectors; ++v)
        held[v] =
            multiply_add(splat(key[k]), load<Floats>(strip + k * kStateStrip + v * kLanes), held[v]);
    }
    for (int v = 0; v < kStateVectors; ++v) written[v] = *beta * (written[v] - decay * held[v]);
  }
  for (int64_t k = 0; k < key_dim; ++k) {
    __builtin_prefetch(next + k * kStateStrip + kStateStrip / 2, 1, 2);
    const Floats own_key = splat(key[k]), own_query = splat(query[k]);
    JAXINFER_UNROLL
    for (int v = 0; v < kStateVectors; ++v) {
      float* const at = strip + k * kStateStrip + v * kLanes;
      const Floats updated = multiply_add(load<Floats>(at), splat(decay), own_key * written[v]);
      store(at, updated);
      sums[v] = multiply_add(own_query, updated, sums[v]);
    }
  }
  for (int v = 0; v < kStateVectors; ++v) store(out + v * kLanes, sums[v]);
}

inline void scan(const Scan& p, const std::vector<Run>& runs, ThreadPool& pool) {
  const int64_t strip_size = p.key_dim * kStateStrip, value_dim = p.strips * kStateStrip;
  pool.run(runs.size() * p.heads, [&](int64_t task) {
    const Run& run = runs[task / p.heads];
    const int64_t head = task % p.heads, group = head / (p.heads / p.groups);
    for (int64_t s = 0; s < p.strips; ++s) {
      float* const strip = p.matrices + ((run.row * p.heads + head) * p.strips + s) * strip_size;
      if (!run.resumes) std::fill_n(strip, strip_size, 0.f);
      for (int64_t t = run.first, end = t + run.count; t < end; ++t) {
        const int64_t own = t * p.heads + head, column = own * value_dim + s * kStateStrip;
        const int64_t shared = (t * p.groups + group) * p.key_dim;
        advance_strip(strip, p.key_dim, p.queries + shared, p.keys + shared, p.values + column,
                      p.decay[own], p.beta ? p.beta + own : nullptr, p.out + column,
                      t + 1 == end ? strip + strip_size : strip);
      }
    }
  });
  clear_padding(p.out, runs, p.tokens, p.heads * value_dim);
}

}  // namespace jaxinfer
