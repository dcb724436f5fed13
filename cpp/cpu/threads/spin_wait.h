// Spin waits, and detection of oversubscribed cores.
#pragma once

#include <time.h>

#include <atomic>
#include <chrono>

#include "../kernels.h"

namespace pylstm {

constexpr int kMaxThreads = 256;

using Nanoseconds = std::int64_t;
constexpr Nanoseconds kMicrosecond = 1000, kMillisecond = 1000 * kMicrosecond;
constexpr Nanoseconds kSpinBeforeYield = 20 * kMicrosecond;

inline Nanoseconds read_monotonic_clock() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The calling thread's CPU clock, which other threads can read.
clockid_t get_thread_clock();

// Spins, and then yields the core, while waiting for the thread whose CPU clock is in `owner_clock`.
class SpinWait {
 public:
  explicit SpinWait(const std::atomic<clockid_t>& owner_clock) : owner_clock_(owner_clock) {}
  Index spin_count() const { return spin_count_; }
  void spin();

  // Records how long the other thread, one of `threads`, was descheduled during the wait. After repeated stalls,
  // get_thread_limit() is halved for a backoff period.
  void record_stall(int threads) const {
    if (sample_time_) update_stall_monitor(threads);
  }

 private:
  void update_stall_monitor(int threads) const;

  const std::atomic<clockid_t>& owner_clock_;
  clockid_t sampled_clock_ = CLOCK_MONOTONIC;
  Index spin_count_ = 0;
  Nanoseconds start_ = 0, sample_time_ = 0, sampled_cpu_time_ = 0;
};

// The current maximum thread count for a job with barriers. reset_expired_thread_limit() restores it to kMaxThreads.
int get_thread_limit();
void reset_expired_thread_limit(Nanoseconds time);

}  // namespace pylstm
