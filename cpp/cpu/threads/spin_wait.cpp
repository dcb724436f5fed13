#include "spin_wait.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <mutex>

#include "../processor.h"

namespace pylstm {
namespace {

constexpr Nanoseconds kMinStall = 200 * kMicrosecond;
// Stall time accumulates in a leaky bucket, which drains at a quarter of the elapsed time. One lost time slice is
// noise, and several indicate oversubscription.
constexpr Nanoseconds kStallThreshold = 8 * kMillisecond;
constexpr Nanoseconds kMinBackoff = 25 * kMillisecond, kMaxBackoff = 800 * kMillisecond;

struct alignas(kFalseSharingBytes) StallMonitor {
  std::atomic<int> limit{kMaxThreads};
  std::atomic<Nanoseconds> limited_until{0};
  alignas(kFalseSharingBytes) std::mutex mutex;  // guards the fields below
  Nanoseconds stall_time = 0, last_stall = 0, backoff = 0;
};

// Never destroyed, as workers may be running at exit. A forked child may inherit a locked mutex, and reconstructs it.
StallMonitor& monitor = *[] {
  pthread_atfork(nullptr, nullptr, [] { new (&monitor) StallMonitor; });
  return new StallMonitor;
}();

Nanoseconds read_clock(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec * 1000 * kMillisecond + time.tv_nsec;
}

}  // namespace

clockid_t get_thread_clock() {
  clockid_t clock = CLOCK_REALTIME;  // without per-thread clocks, no stall is detected
#ifdef __linux__
  pthread_getcpuclockid(pthread_self(), &clock);
#endif
  return clock;
}

void SpinWait::spin() {
  relax_cpu();
  if (++spin_count_ % 64) return;
  const Nanoseconds time = read_monotonic_clock();
  if (!start_) start_ = time;
  if (time - start_ < kSpinBeforeYield) return;
  if (!sample_time_) {
    sample_time_ = time, sampled_clock_ = owner_clock_.load(), sampled_cpu_time_ = read_clock(sampled_clock_);
  }
  sched_yield();
}

void SpinWait::update_stall_monitor(int threads) const {
  const Nanoseconds waited = read_monotonic_clock() - sample_time_;
  const Nanoseconds descheduled = waited < kMinStall ? 0 : waited - (read_clock(sampled_clock_) - sampled_cpu_time_);
  if (descheduled < kMinStall) return;
  const std::lock_guard<std::mutex> lock(monitor.mutex);
  const Nanoseconds time = read_monotonic_clock(), since_last_stall = time - monitor.last_stall;
  // Threads that waited together report the same stall, and it counts once.
  monitor.stall_time = std::max<Nanoseconds>(0, monitor.stall_time - since_last_stall / 4) +
                       std::min({descheduled, since_last_stall, kStallThreshold * 3 / 4});
  monitor.last_stall = time;
  if (monitor.stall_time < kStallThreshold) return;
  const bool is_repeated = time - monitor.limited_until < 2 * kMinBackoff + monitor.backoff;
  monitor.backoff = is_repeated ? std::clamp(2 * monitor.backoff, kMinBackoff, kMaxBackoff) : kMinBackoff;
  monitor.limited_until = time + monitor.backoff;
  monitor.limit = std::max(1, std::min(threads, get_thread_limit()) / 2);
  monitor.stall_time = 0;
}

int get_thread_limit() { return monitor.limit.load(std::memory_order_relaxed); }

void reset_expired_thread_limit(Nanoseconds time) {
  if (get_thread_limit() < kMaxThreads && time > monitor.limited_until) monitor.limit = kMaxThreads;
}

}  // namespace pylstm
