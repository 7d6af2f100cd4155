// One row's record of logprobs. It is `records` of executor/logprobs.py, with the same bits.
#pragma once

#include <cmath>

#include "rows.h"

namespace jaxinfer {

struct LogprobsRow {
  const float* logits;
  const float* listed;  // from which the alternatives come
  int32_t token;
  int64_t usable, modelled, alternatives;
  bool is_normalized;
};

using Alternative = std::pair<float, int32_t>;

// The best first, and of equal ones the lowest id. If too few are possible, the rest are -inf.
inline std::vector<Alternative> likeliest(const float* logits, int64_t size, int64_t count) {
  auto is_better = [](Alternative a, Alternative b) {
    return a.first > b.first || (a.first == b.first && a.second < b.second);
  };
  std::vector<Alternative> heap(count, {-INFINITY, 0});  // the worst on top
  constexpr int64_t kRun = 64;  // most runs have nothing better, which a vector loop finds out
  for (int64_t first = 0; first < size; first += kRun) {
    const int64_t end = std::min(first + kRun, size);
    const float worst = heap[0].first;
    int better = 0;
    for (int64_t id = first; id < end; ++id) better += logits[id] > worst;
    for (int32_t id = first; better && id < end; ++id)
      if (logits[id] > heap[0].first) {
        std::pop_heap(heap.begin(), heap.end(), is_better);
        heap.back() = {logits[id], id};
        std::push_heap(heap.begin(), heap.end(), is_better);
      }
  }
  std::sort_heap(heap.begin(), heap.end(), is_better);
  return heap;
}

inline float log_sum_of_exponentials(const float* logits, int64_t size) {
  const float largest = likeliest(logits, size, 1)[0].first;
  Ints lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  Floats sums = {};
  for_each_vector(size, [&](auto read, auto) {
    sums += lane < int32_t(size) ? exp_negative(read(logits) - largest) : Floats{};
    lane += kLanes;
  });
  return largest + std::log(sum_of_lanes(sums));
}

inline void write_record(const LogprobsRow& row, int32_t* record) {
  const float own = row.logits[row.token];
  const float normalizer = row.is_normalized ? log_sum_of_exponentials(row.logits, row.modelled) : 0;
  int32_t rank = 1;
  for (int64_t id = 0; id < row.usable; ++id) rank += row.logits[id] > own;
  store(record, own - normalizer);
  record[1] = rank;
  int32_t* place = record + 2;
  for (const auto& [logit, id] : likeliest(row.listed, row.usable, row.alternatives)) {
    store(place + row.alternatives, logit - normalizer);
    *place++ = id;
  }
}

}  // namespace jaxinfer
