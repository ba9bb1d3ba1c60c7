// Work sharing among threads, and their scratch memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "team.h"

constexpr long ceil_div(long a, long b) { return (a + b - 1) / b; }
constexpr long round_up(long a, long b) { return ceil_div(a, b) * b; }

// Each thread walks its own run of tasks forwards, which keeps its prefetching useful, and then
// takes from the far end of the others' runs. A preempted thread holds up one task at most.
class TaskQueue {
 public:
  TaskQueue(long tasks, long threads) : runs_(threads) {
    for (long t = 0; t < threads; ++t)
      runs_[t].bounds.store({int32_t(tasks * t / threads), int32_t(tasks * (t + 1) / threads)},
                            std::memory_order_relaxed);
  }

  template <class Work>
  void drain(long thread, Work&& work) {
    for (size_t i = 0; i < runs_.size(); ++i) {
      auto& bounds = runs_[(thread + i) % runs_.size()].bounds;
      for (Bounds seen = bounds.load(); seen.begin < seen.end; seen = bounds.load()) {
        Bounds rest = seen;
        const long task = i == 0 ? rest.begin++ : --rest.end;
        if (bounds.compare_exchange_weak(seen, rest)) work(task);
      }
    }
  }

 private:
  struct alignas(8) Bounds {
    int32_t begin, end;
  };
  struct alignas(64) Run {
    std::atomic<Bounds> bounds;
  };
  std::vector<Run> runs_;
};

// Every thread runs its own copy of `work`, which may therefore remember what it has prepared.
template <class Work>
void parallel_for(long tasks, long threads, Work work) {
  if (tasks <= 1 || threads <= 1) {
    for (long task = 0; task < tasks; ++task) work(task);
    return;
  }
  threads = std::min(threads, tasks);
  TaskQueue queue(tasks, threads);
  Team::mine().share(threads, [&](long thread) { queue.drain(thread, Work(work)); });
}

// Aligned memory that only grows, so that steady calls allocate nothing.
template <class T>
class Scratch {
 public:
  T* get(long count) {
    const size_t lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines > lines_.size()) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};
