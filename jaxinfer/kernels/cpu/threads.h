// A pool for the hundreds of short parallel loops in a step. XLA's own pool sleeps between tasks,
// and waking it takes longer than a small layer does.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>

namespace jaxinfer {

class ThreadPool {
 public:
  // `threads` counts the caller. The workers live as long as the process, and so must the pool.
  explicit ThreadPool(int threads) : threads_(threads), shares_(new Share[threads]) {
    for (int self = 1; self < threads; ++self) std::thread([this, self] { serve(self); }).detach();
  }

  int threads() const { return threads_; }

  // Calls task(i) for each i below `count`. A thread works through its own run of neighbours and
  // then takes from the others', so one that has lost its core delays only the task that it holds.
  template <class Task>
  void run(int64_t count, const Task& task) {
    std::unique_lock<std::mutex> turn(turn_, std::defer_lock);
    if (count < 2 || threads_ < 2 || !turn.try_lock()) {  // several CPU devices share the pool
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    for (int i = 0; i < threads_; ++i) {
      shares_[i].next.store(count * i / threads_, std::memory_order_relaxed);
      shares_[i].end = count * (i + 1) / threads_;
    }
    task_ = &task;
    call_ = [](const void* erased, int64_t i) { (*static_cast<const Task*>(erased))(i); };
    open_ = ++loops_;
    if (sleepers_) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    work(0);
    open_ = 0;
    for (int spins = 1; inside_; ++spins) relax(spins);
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  using Clock = std::chrono::steady_clock;
  static constexpr auto kSpinTime = std::chrono::microseconds(500);

  static void relax(int spins) {
    if (spins % 64 == 0) std::this_thread::yield();  // the server's threads need the cores too
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void work(int self) {
    for (int offset = 0; offset < threads_; ++offset) {
      Share& share = shares_[(self + offset) % threads_];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t i = share.next.fetch_add(1, std::memory_order_relaxed);
        if (i < share.end) call_(task_, i);
      }
    }
  }

  void serve(int self) {
    for (uint64_t done = 0;;) {
      const uint64_t loop = await_loop(done);
      // Register, then check again: either the caller waits for us, or we see its loop has ended.
      ++inside_;
      if (open_ == loop) work(self);
      --inside_;
      done = loop;
    }
  }

  uint64_t await_loop(uint64_t done) {
    auto deadline = Clock::now() + kSpinTime;
    for (int spins = 1;; ++spins) {
      if (const uint64_t loop = open_; loop > done) return loop;
      relax(spins);
      if (spins % 64 || Clock::now() < deadline) continue;
      const uint64_t seen = loops_;
      std::unique_lock<std::mutex> lock(sleep_);
      ++sleepers_;
      wake_.wait(lock, [&] { return loops_ != seen || open_ > done; });
      --sleepers_;
      deadline = Clock::now() + kSpinTime;
    }
  }

  const int threads_;
  std::unique_ptr<Share[]> shares_;
  std::mutex turn_, sleep_;
  std::condition_variable wake_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  std::atomic<uint64_t> loops_{0};
  std::atomic<int> sleepers_{0};
  alignas(64) std::atomic<uint64_t> open_{0};  // the number of the loop that is running, or 0
  alignas(64) std::atomic<int> inside_{0};
};

}  // namespace jaxinfer
