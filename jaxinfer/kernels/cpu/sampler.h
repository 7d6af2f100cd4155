// Drawing one row's token. It is `draw_looping` of executor/sampler.py, with the same noise.
#pragma once

#include <array>
#include <cmath>
#include <functional>
#include <limits>

#include "simd.h"

namespace jaxinfer {

// As FIELDS in sampler.py.
struct DrawSettings {
  int32_t source, position, top_k;
  uint32_t seed_high, seed_low, choice;
  float temperature, top_p, min_p;
};

// JAX's Threefry-2x32 generator.
class RandomKey {
 public:
  RandomKey(uint32_t first, uint32_t second) : words_{first, second} {}

  RandomKey fold_in(uint32_t data) const {
    constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    const uint32_t keys[] = {words_[0], words_[1], words_[0] ^ words_[1] ^ 0x1bd11bda};
    uint32_t a = keys[0], b = data + keys[1];
    for (int round = 1; round <= 20; ++round) {
      const int bits = kRotations[(round - 1) % 8], injection = round / 4;
      a += b;
      b = (b << bits | b >> (32 - bits)) ^ a;
      if (round % 4 == 0) a += keys[injection % 3], b += keys[(injection + 1) % 3] + injection;
    }
    return {a, b};
  }

  // An element of `jax.random.gumbel`.
  float gumbel(uint32_t index) const {
    const RandomKey bits = fold_in(index);
    const float uniform = ((bits.words_[0] ^ bits.words_[1]) >> 9) * 0x1p-23f;
    return -std::log(-std::log(std::max(uniform, std::numeric_limits<float>::min())));
  }

 private:
  uint32_t words_[2];
};

class Draw {
 public:
  // Only the first `usable` logits count, and their row is whole blocks.
  Draw(const float* logits, int64_t usable)
      : blocks_(divide_up(usable, kBlock)), logits_(logits), whole_(usable / kBlock) {
    last_.fill(-INFINITY);
    std::copy(logits + whole_ * kBlock, logits + usable, last_.begin());
    thread_local Scratch scratch;
    weights_ = scratch.get<float>(blocks_ * (kBlock + 2));
    maxima_ = weights_ + blocks_ * kBlock;
    masses_ = maxima_ + blocks_;
    for (int64_t block = 0; block < blocks_; ++block) {
      Floats largest = splat(-INFINITY);
      for (int i = 0; i < kBlock; i += kLanes) {
        const Floats values = load<Floats>(logits_of(block) + i);
        largest = values > largest ? values : largest;
      }
      maxima_[block] = reduce(largest, [](float a, float b) { return std::max(a, b); });
    }
  }

  int32_t greedy() const {
    const int64_t block = std::max_element(maxima_, maxima_ + blocks_) - maxima_;
    const float* const own = logits_of(block);
    return block * kBlock + (std::max_element(own, own + kBlock) - own);
  }

  // If the tokens likelier than a draw reach top_p, it draws again among those.
  int32_t random(const DrawSettings& settings) {
    weigh(settings);
    const float nucleus = settings.top_p * keep_above(0);
    const RandomKey seed(settings.seed_high, settings.seed_low);
    for (uint32_t attempt = 0;; ++attempt) {
      const RandomKey key = seed.fold_in(settings.choice << 16 | attempt).fold_in(settings.position);
      const int64_t block = pick(masses_, blocks_, key, kBlock);
      if (block < 0) return 0;  // the logits are not finite, which the engine reports
      const int64_t token = block * kBlock + pick(weights_ + block * kBlock, kBlock, key, 0);
      if (settings.top_p >= 1) return token;
      const float likelier = keep_above(weights_[token]);
      if (likelier < nucleus || likelier == 0) return token;
    }
  }

 private:
  static constexpr int kBlock = 128;

  const float* logits_of(int64_t block) const {
    return block < whole_ ? logits_ + block * kBlock : last_.data();
  }

  // The k-th largest logit. It is no less than the k-th largest of the blocks' maxima.
  float top_k_floor(int64_t k) const {
    thread_local std::vector<float> values;
    auto kth = [&] {
      if (int64_t(values.size()) < k) return -INFINITY;
      std::nth_element(values.begin(), values.begin() + k - 1, values.end(), std::greater<>());
      return values[k - 1];
    };
    values.assign(maxima_, maxima_ + blocks_);
    const float bound = kth();
    values.clear();
    for (int64_t block = 0; block < blocks_; ++block)
      for (int i = 0; maxima_[block] >= bound && i < kBlock; ++i)
        if (logits_of(block)[i] >= bound) values.push_back(logits_of(block)[i]);
    return kth();
  }

  // A weight is a token's probability over the best one's, or 0 if top_k or min_p drops it. A block
  // with no mass is never read again.
  void weigh(const DrawSettings& settings) {
    const float largest = *std::max_element(maxima_, maxima_ + blocks_);
    const float floor = settings.top_k ? top_k_floor(settings.top_k) : -INFINITY;
    for (int64_t block = 0; block < blocks_; ++block) {
      masses_[block] = maxima_[block] >= floor;
      for (int i = 0; masses_[block] && i < kBlock; i += kLanes) {
        const Floats logits = load<Floats>(logits_of(block) + i);
        const Floats weights = exp_negative((logits - largest) / settings.temperature);
        const Ints is_kept = (logits >= floor) & (weights >= settings.min_p);
        store(weights_ + block * kBlock + i, is_kept ? weights : Floats{});
      }
    }
  }

  // Drops the other weights, and returns the sum of these.
  float keep_above(float floor) {
    double total = 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      if (!masses_[block]) continue;
      Floats sums = {};
      for (float* at = weights_ + block * kBlock; at < weights_ + (block + 1) * kBlock; at += kLanes) {
        const Floats kept = load<Floats>(at) > floor ? load<Floats>(at) : Floats{};
        store(at, kept);
        sums += kept;
      }
      total += masses_[block] = sum_of_lanes(sums);
    }
    return total;
  }

  // An index with a chance in proportion to its weight, or -1 if all are 0.
  static int64_t pick(const float* weights, int64_t count, RandomKey key, uint32_t first_noise) {
    int64_t best = -1;
    float best_score = -INFINITY;
    for (int64_t i = 0; i < count; ++i) {
      if (!(weights[i] > 0)) continue;
      const float score = std::log(weights[i]) + key.gumbel(first_noise + i);
      if (score > best_score) best = i, best_score = score;
    }
    return best;
  }

  const int64_t blocks_;
  const float* const logits_;
  const int64_t whole_;
  std::array<float, kBlock> last_;  // a block that is not whole, with its padding
  float *weights_, *maxima_, *masses_;
};

}  // namespace jaxinfer
