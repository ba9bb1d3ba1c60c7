// The threads that help a caller with a kernel.
//
// OpenMP waits for its whole team, so one busy program on the host costs every call a time slice.
// Here work is only offered: a helper that has not started by the end is not waited for.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

// Tells the processor that this thread spins. Each architecture's folder defines it.
void relax();

// Memory that a thread will soon read. It fetches that while it waits for others.
struct Errand {
  const char *next, *end;

  void step() {
    if (next >= end) return relax();
    for (int line = 0; line < 8; ++line, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

// The panels of the next product, which the threads will divide as `TaskQueue` does.
struct Forecast {
  const char* first;
  long panels, bytes_each;

  Errand of(long thread, long threads) const {
    constexpr long kMostBytes = 256 << 10;  // or they would leave L2 again
    auto start = [&](long t) { return first + panels * t / threads * bytes_each; };
    return {start(thread), start(thread) + std::min(start(thread + 1) - start(thread), kMostBytes)};
  }
};

class alignas(64) Helper {
 public:
  // False if it ran out of memory.
  using Run = bool (*)(const void* job, long thread);

  void offer(Run run, const void* job, Errand afterwards) {
    run_ = run, job_ = job, afterwards_ = afterwards;
    announce(kOffered);
  }

  // Takes the offer back, or else waits for its end. False if the helper ran out of memory.
  bool withdraw(Errand& meanwhile) {
    int state = kOffered;
    if (state_.compare_exchange_strong(state, kIdle)) return true;
    wait_while(kRunning, meanwhile);
    return enough_memory_;
  }

  void dismiss() { announce(kDismissed); }

  void serve(long thread) {
    Errand meanwhile{};
    for (int state; (state = wait_while(kIdle, meanwhile)) != kDismissed;) {
      if (!state_.compare_exchange_strong(state, kRunning)) continue;
      enough_memory_ = run_(job_, thread), meanwhile = afterwards_;
      announce(kIdle);
    }
  }

 private:
  // kSleeper joins kIdle while the helper sleeps, and kRunning while the caller does.
  enum { kIdle, kOffered, kRunning, kDismissed, kSleeper };
  // Python's pauses between a step's kernels are shorter than this, and a wake-up is slow.
  static constexpr std::chrono::microseconds kStayAwake{200};
  static constexpr int kSpinsPerYield = 256;

  void announce(int state) {
    if (state_.exchange(state) & kSleeper) state_.notify_all();
  }

  // Returns the state that follows.
  int wait_while(int state, Errand& meanwhile) {
    for (;;) {
      const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
      int seen = state;
      do {
        for (int spin = 0; spin < kSpinsPerYield; ++spin, meanwhile.step())
          if (((seen = state_.load()) & ~kSleeper) != state) return seen;
        std::this_thread::yield();  // the awaited thread may need this very core
      } while (std::chrono::steady_clock::now() < bedtime);
      if (state_.compare_exchange_strong(seen, state | kSleeper)) state_.wait(state | kSleeper);
    }
  }

  std::atomic<int> state_{kIdle};
  Run run_ = nullptr;
  const void* job_ = nullptr;
  Errand afterwards_{};
  bool enough_memory_ = true;
};

// Each calling thread has its own helpers, which end with it. A forked child works alone.
class Team {
 public:
  static Team& mine() {
    static thread_local Team team;
    return team;
  }

  ~Team() {
    for (auto& helper : helpers_) helper->dismiss();
  }

  Forecast forecast{};

  // Calls job(0) here and perhaps job(1) to job(threads - 1) elsewhere, so job(0) must be able to
  // do all of the work.
  template <class Job>
  void share(long threads, const Job& job) {
    const auto run = [](const void* shared, long thread) {
      try {
        (*(const Job*)shared)(thread);
        return true;
      } catch (const std::bad_alloc&) {
        return false;
      }
    };
    const long helpers = hire(threads - 1);
    for (long i = 0; i < helpers; ++i) helpers_[i]->offer(run, &job, forecast.of(i + 1, threads));
    bool enough_memory = run(&job, 0);
    Errand meanwhile = forecast.of(0, threads);
    for (long i = 0; i < helpers; ++i) enough_memory &= helpers_[i]->withdraw(meanwhile);
    if (!enough_memory) throw std::bad_alloc();
  }

 private:
  long hire(long wanted) {
    helpers_.reserve(wanted);
    try {
      for (long thread = helpers_.size() + 1; thread <= wanted; ++thread) {
        auto helper = std::make_shared<Helper>();
        std::thread([helper, thread] { helper->serve(thread); }).detach();
        helpers_.push_back(helper);
      }
    } catch (const std::system_error&) {
      return helpers_.size();  // at the host's limit of threads
    }
    return wanted;
  }

  std::vector<std::shared_ptr<Helper>> helpers_;
};
