// The thread pool, for ThreadSanitizer. Tasks write plain memory, so any missing order is a race.
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <random>

#include "threads.h"

using namespace jaxinfer;

namespace {

void expect(bool holds, const char* what) {
  if (holds) return;
  std::printf("%s\n", what);
  std::exit(1);
}

void on_each_thread(int count, const std::function<void(int)>& work) {
  std::vector<std::thread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back(work, i);
  for (std::thread& thread : threads) thread.join();
}

// Two callers have one device, devices come and go, and the workers fall asleep in between.
void check_every_task_runs_once(int threads) {
  Workers& workers = *new Workers(threads, std::chrono::milliseconds(1));
  on_each_thread(3, [&](int caller) {
    std::mt19937 generator(caller);
    for (int loop = 0; loop < 1500; ++loop) {
      std::vector<int> runs(generator() % 40);
      ThreadPool(workers, caller % 2).run(runs.size(), [&](int64_t i) {
        ++runs[i];
        if (i % 7 == 0) std::this_thread::yield();
      });
      expect(runs == std::vector<int>(runs.size(), 1), "a task did not run exactly once");
      if (generator() % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
    }
  });
}

// No task ends until all have begun, so this hangs unless each device has workers of its own.
void check_devices_run_side_by_side() {
  Workers& workers = *new Workers(6, std::chrono::hours(1));
  expect(ThreadPool(workers, 3).threads() == 6, "a lone device lacks some threads");
  expect(ThreadPool(workers, 1).threads() == 3, "two devices do not have half each");
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  std::atomic<int> begun{0};
  on_each_thread(2, [&](int caller) {
    ThreadPool(workers, 1 + 2 * caller).run(3, [&](int64_t) {
      for (++begun; begun < 6;) std::this_thread::yield();
    });
  });
}

void check_an_idle_device_gives_its_share_back() {
  Workers& workers = *new Workers(4, std::chrono::milliseconds(1));
  workers.share_of(0);
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
  expect(ThreadPool(workers, 1).threads() == 4, "an idle device keeps its share");
}

}  // namespace

int main() {
  for (int threads : {1, 2, 5, 16}) check_every_task_runs_once(threads);
  check_devices_run_side_by_side();
  check_an_idle_device_gives_its_share_back();
}
