// Prints the bytes a second that all threads can read, and their peak operations a second.
#include <cstdio>
#include <cstdlib>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "formats.h"
#include "threads.h"

using namespace jaxinfer;

template <class Work>
double best_seconds(Work work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 12; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
  }
  return best;
}

int main(int, char** arguments) {
  ThreadPool pool(*new Workers(std::atoi(arguments[1])), 0);
  volatile float sink;

  constexpr int64_t kBytes = 1 << 30, kPart = 8 << 20;
  char* memory = static_cast<char*>(std::aligned_alloc(kPart, kBytes));
#if defined(__linux__)
  madvise(memory, kBytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, kBytes);
  double reading = 1e9;
  for (int streams : {1, 2, 4, 8})  // CPUs differ in how many it takes to fill the bus
    reading = std::min(reading, best_seconds([&] {
      pool.run(kBytes / kPart, [&](int64_t part) {
        Words sum = {};
        for (int64_t at = 0; at < kPart / streams; at += 64)
          for (int stream = 0; stream < streams; ++stream)
            sum ^= load<Words>(memory + part * kPart + stream * (kPart / streams) + at);
        sink = sum[0];
      });
    }));

  constexpr int64_t kSteps = 10'000'000, kSums = 12;
  const double multiplying = best_seconds([&] {
    pool.run(pool.threads(), [&](int64_t) {
      const Words right = load<Words>(memory + 1) << 29;
      Floats sums[1][kSums];
      for_each_sum(sums, [](Floats& sum, int, int v) { sum = splat(v); });
      for (int64_t step = 0; step < kSteps; ++step)
        for_each_sum(sums, [&](Floats& sum, int, int) {
          sum = BFloat16::step(sum, reinterpret_cast<const Word*>(memory), right);
        });
      for_each_sum(sums, [&](Floats& sum, int, int) { sink = sum[0]; });
    });
  });
  const double operations = 2.0 * kLanes * BFloat16::kPack / BFloat16::kLeftWords * kSums * kSteps;
  std::printf("%g %g\n", kBytes / reading, operations * pool.threads() / multiplying);
}
