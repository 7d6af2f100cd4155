// A pool for the hundreds of short parallel loops in a step. XLA's own pool sleeps between tasks,
// and waking it takes longer than a small layer does.
//
// No cache line is written by every thread: a worker waits at its own mailbox, and counts through
// its own part of a loop.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace jaxinfer {

using Clock = std::chrono::steady_clock;

inline void relax(int spins) {
  if (spins % 64 == 0) std::this_thread::yield();  // the server's threads need the cores too
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// One thread's run of neighbouring tasks. A loop's parts are an array, and the first is its caller's.
struct alignas(64) Part {
  std::atomic<int64_t> next;
  int64_t end;
  void (*call)(const void* task, int64_t index);
  const void* task;
  int place, parts;
  std::atomic<bool> is_left;  // its worker will not touch the loop again

  // Its own tasks, then those that remain in the next `others` parts.
  void work(int others) {
    for (int offset = 0; offset <= std::min(others, parts - 1); ++offset) {
      Part& part = (this - place)[(place + offset) % parts];
      while (part.next.load(std::memory_order_relaxed) < part.end) {
        const int64_t index = part.next.fetch_add(1, std::memory_order_relaxed);
        if (index < part.end) call(task, index);
      }
    }
  }
};

// Its thread lives as long as the process, and so must it.
class alignas(64) Worker {
 public:
  Worker() { std::thread([this] { serve(); }).detach(); }

  // False if another caller's offer is there.
  bool offer(Part* part) {
    Part* none = nullptr;
    if (!mailbox_.compare_exchange_strong(none, part)) return false;
    if (is_asleep_) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_one();
    }
    return true;
  }

  // Takes the offer back or, if it was accepted, waits for the worker to leave the loop.
  void release(Part* part) {
    Part* offered = part;
    if (part->is_left || mailbox_.compare_exchange_strong(offered, nullptr)) return;
    for (int spins = 1; !part->is_left; ++spins) relax(spins);
  }

 private:
  static constexpr auto kSpinTime = std::chrono::microseconds(500);
  static constexpr int kNeighbours = 3;  // if each helped all, the traffic would grow as a square

  void serve() {
    for (;;) {
      await_offer();
      if (Part* part = mailbox_.exchange(nullptr)) {
        part->work(kNeighbours);
        part->is_left.store(true, std::memory_order_release);
      }
    }
  }

  void await_offer() {
    const auto deadline = Clock::now() + kSpinTime;
    for (int spins = 1; !mailbox_; ++spins) {
      relax(spins);
      if (spins % 64 || Clock::now() < deadline) continue;
      // It wakes even for an offer that is gone by then, since the next will follow at once.
      std::unique_lock<std::mutex> lock(sleep_);
      is_asleep_ = true;
      if (!mailbox_) wake_.wait(lock);
      is_asleep_ = false;
      return;
    }
  }

  std::atomic<Part*> mailbox_{nullptr};
  std::atomic<bool> is_asleep_{false};
  std::mutex sleep_;
  std::condition_variable wake_;
};

// The process's threads. CPU devices that are busy at the same time get equal shares of them.
class Workers {
 public:
  struct Share {
    Worker* first;
    int threads;  // with the device's own
  };

  // `threads` counts one caller. A device is busy until it has run no loop for `idle_time`.
  explicit Workers(int threads, Clock::duration idle_time = std::chrono::milliseconds(500))
      : threads_(threads), idle_time_(idle_time), workers_(new Worker[threads - 1]) {}

  Share share_of(int device) {
    const Clock::time_point now = Clock::now();
    const int own = device % kMaxDevices;
    // Written seldom, so that the others' reads stay in their caches.
    if (busy_until_[own].load() < now + idle_time_ / 2) busy_until_[own] = now + idle_time_;
    int before = 0, others = 0;
    for (int other = 0; other < kMaxDevices; ++other) {
      const bool is_busy = other != own && busy_until_[other].load() > now;
      others += is_busy;
      before += is_busy && other < own;
    }
    const int threads = std::max(threads_ / (others + 1), 1);
    return {workers_ + before * (threads - 1), threads};
  }

 private:
  static constexpr int kMaxDevices = 32;

  const int threads_;
  const Clock::duration idle_time_;
  Worker* const workers_;
  std::array<std::atomic<Clock::time_point>, kMaxDevices> busy_until_{};
};

// A device's share of the workers, for one kernel.
class ThreadPool {
 public:
  ThreadPool(Workers& workers, int device) : share_(workers.share_of(device)) {}

  int threads() const { return share_.threads; }

  // Calls task(i) for each i below `count`. The caller takes whatever the workers have not, so one
  // that has lost its core delays only the task that it holds.
  template <class Task>
  void run(int64_t count, const Task& task) {
    const int size = std::min<int64_t>(count, threads());
    if (size < 2) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    thread_local std::vector<Part> parts;
    if (int(parts.size()) < size) parts = std::vector<Part>(size);
    for (int i = 0; i < size; ++i) {
      Part& part = parts[i];
      part.next.store(count * i / size, std::memory_order_relaxed);
      part.end = count * (i + 1) / size;
      part.call = [](const void* erased, int64_t at) { (*static_cast<const Task*>(erased))(at); };
      part.task = &task;
      part.place = i;
      part.parts = size;
      part.is_left.store(false, std::memory_order_relaxed);
    }
    for (int i = 1; i < size; ++i)
      if (!share_.first[i - 1].offer(&parts[i])) parts[i].is_left = true;
    parts[0].work(size);
    for (int i = 1; i < size; ++i) share_.first[i - 1].release(&parts[i]);
  }

 private:
  const Workers::Share share_;
};

// Calls body(row) for rows of `width` elements, in tasks that are worth handing to a thread.
template <class Body>
void for_each_row(ThreadPool& pool, int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kTaskElements = 8192;
  const int64_t each = (kTaskElements + width - 1) / width;
  pool.run((rows + each - 1) / each, [&](int64_t task) {
    for (int64_t row = task * each; row < std::min(rows, (task + 1) * each); ++row) body(row);
  });
}

}  // namespace jaxinfer
