#include "pool.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "../processor.h"

namespace pylstm {

namespace {

constexpr Nanoseconds kIdleSpin = 120 * kMicrosecond;  // long enough to cover the Python between two calls
// A shorter job ends before a sleeping worker would wake. So it wakes workers only in a burst, when the previous job
// ended less than kIdleSpin ago.
constexpr double kMinWakeSeconds = 60e-6;
// A longer job with no barriers ignores get_thread_limit(), since a lost time slice is a small fraction of it.
constexpr double kLongSeconds = 40e-3;

}  // namespace

struct alignas(kFalseSharingBytes) Worker {
  enum State { kIdle, kAssigned, kWorking };

  std::atomic<State> state{kIdle};
  std::atomic<bool> asleep{false};
  void (*work)(void*, int) = nullptr;
  void* context = nullptr;
  int thread = 0;
  alignas(kFalseSharingBytes) std::atomic<bool> reserved{true};
  std::atomic<clockid_t> clock{CLOCK_MONOTONIC};
  std::mutex mutex;
  std::condition_variable wake;

  void assign_work() {
    state = kAssigned;
    if (!asleep) return;
    {
      const std::lock_guard<std::mutex> lock(mutex);
    }
    wake.notify_one();
  }

  [[noreturn]] void run_loop() {
    const FloatModeGuard float_modes;
    clock = get_thread_clock();
    for (;;) {
      Nanoseconds start = read_monotonic_clock();
      for (int spin_count = 1; state.load(std::memory_order_relaxed) != kAssigned; ++spin_count) {
        relax_cpu();
        if (spin_count % 64) continue;
        const Nanoseconds idle = read_monotonic_clock() - start;
        if (idle > kIdleSpin) {
          sleep(), start = read_monotonic_clock(), spin_count = 0;
        } else if (idle > kSpinBeforeYield && spin_count % 256 == 0) {
          sched_yield();
        }
      }
      State expected = kAssigned;
      if (!state.compare_exchange_strong(expected, kWorking)) continue;
      work(context, thread);
      state.store(kIdle, std::memory_order_release);
    }
  }

  // Returns on any wake-up, even if the work was withdrawn, so that the next call of a burst finds this worker
  // spinning.
  void sleep() {
    std::unique_lock<std::mutex> lock(mutex);
    asleep = true;
    if (state != kAssigned) wake.wait(lock);
    asleep = false;
  }
};

namespace {

// Never destroyed, as workers may be running at exit.
struct Pool {
  Worker* workers[kMaxThreads] = {};
  std::atomic<int> started{0}, callers{0};
  std::atomic<Nanoseconds> last_job_end{0};
  std::mutex mutex;  // for starting workers

  // A new, reserved worker, or null if there are `max_workers` already or thread creation fails.
  Worker* start_worker(int max_workers) {
    const std::lock_guard<std::mutex> lock(mutex);
    if (started >= max_workers) return nullptr;
    sigset_t all_signals, previous_mask;  // only Python's threads may receive signals
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
    Worker* worker = nullptr;
    try {
      worker = new Worker;
      std::thread([worker] { worker->run_loop(); }).detach();
      workers[started] = worker;
      ++started;
    } catch (const std::exception&) {
      delete worker;
      worker = nullptr;
    }
    pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
    return worker;
  }
};

struct OpenMp {
  std::atomic<void (*)(void (*)(void*), void*, unsigned threads, unsigned flags)> parallel{nullptr};
  std::atomic<int (*)()> thread_number{nullptr};
  bool forked = false;
} openmp;
thread_local int borrowed_threads = 0;
thread_local const HostThreads* host_threads = nullptr;

// A forked child has no workers, and may inherit a locked mutex, so it reconstructs the pool in place.
Pool* const pool = [] {
  pthread_atfork(nullptr, nullptr, [] { new (pool) Pool, openmp.forked = true; });
  return new Pool;
}();

}  // namespace

bool find_openmp(const char* library) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  void* parallel = handle ? dlsym(handle, "GOMP_parallel") : nullptr;
  void* thread_number = handle ? dlsym(handle, "omp_get_thread_num") : nullptr;
  if (!parallel || !thread_number) return false;
  openmp.thread_number = reinterpret_cast<decltype(openmp.thread_number.load())>(thread_number);
  openmp.parallel = reinterpret_cast<decltype(openmp.parallel.load())>(parallel);
  return true;
}

void borrow_openmp(int threads) { borrowed_threads = std::clamp(threads, 0, kMaxThreads); }

HostThreads::HostThreads(ParallelFor parallel_for, void* host)
    : parallel_for_(parallel_for), host_(host), outer_(std::exchange(host_threads, this)) {}

HostThreads::~HostThreads() { host_threads = outer_; }

void HostThreads::run(int threads, void (*work)(void*, int), void* context) const {
  // The host orders these threads' memory too, but ThreadSanitizer sees only the accesses to `finished`.
  struct Call {
    void (*work)(void*, int);
    void* context;
    std::atomic<int> finished;  // after thread 0 returns, a part that has not started has no work left
  } call{work, context, {}};
  call.finished.store(0, std::memory_order_release);
  const auto run_part = [](void* opaque, size_t thread) {
    Call& call = *static_cast<Call*>(opaque);
    if (!call.finished.load(std::memory_order_acquire)) {
      const FloatModeGuard float_modes;
      call.work(call.context, thread);
    }
    call.finished.fetch_add(!thread, std::memory_order_release);
  };
  parallel_for_(host_, threads, run_part, &call);
  (void)call.finished.load(std::memory_order_acquire);
}

ThreadLease::ThreadLease(int requested_threads, double seconds, bool has_barriers) {
  if (requested_threads < 2) return;
  const Nanoseconds time = read_monotonic_clock();
  reset_expired_thread_limit(time);
  if (host_threads) {
    source_ = kHost, size_ = std::min(requested_threads, get_thread_limit());
    return;
  }
  if (borrowed_threads && openmp.parallel && !openmp.forked) {
    source_ = kOpenMp, size_ = std::min({requested_threads, borrowed_threads, get_thread_limit()});
    return;
  }
  const bool skip_wakeup = seconds < kMinWakeSeconds && time - pool->last_job_end > kIdleSpin;
  source_ = kWorkers;
  const int other_callers = pool->callers++;  // each occupies one core
  requested_threads = std::min(
      {requested_threads - other_callers, has_barriers || seconds < kLongSeconds ? get_thread_limit() : kMaxThreads});
  for (int k = 0, started = pool->started; k < started && size_ < requested_threads; ++k) {
    Worker* worker = pool->workers[k];
    if (!(skip_wakeup && worker->asleep) && !worker->reserved.exchange(true)) workers_[size_++] = worker;
  }
  while (!skip_wakeup && size_ < requested_threads && (workers_[size_] = pool->start_worker(requested_threads - 1))) {
    ++size_;
  }
}

ThreadLease::~ThreadLease() {
  if (source_ != kWorkers) return;
  for (int k = 1; k < size_; ++k) workers_[k]->reserved.store(false, std::memory_order_release);
  --pool->callers;
  pool->last_job_end.store(read_monotonic_clock(), std::memory_order_relaxed);
}

void ThreadLease::run(int threads, void (*work)(void*, int), void* context) {
  if (threads == 1) return work(context, 0);
  if (source_ == kHost) return host_threads->run(threads, work, context);
  if (source_ == kOpenMp) {  // use all threads, since OpenMP terminates those that a smaller region omits
    auto run_part = [&] {
      const FloatModeGuard float_modes;
      if (const int thread = openmp.thread_number.load()(); thread < threads) work(context, thread);
    };
    return openmp.parallel.load()([](void* call) { (*static_cast<decltype(run_part)*>(call))(); }, &run_part,
                                  borrowed_threads, 0);
  }
  for (int k = 1; k < threads; ++k) {
    workers_[k]->work = work, workers_[k]->context = context, workers_[k]->thread = k;
    workers_[k]->assign_work();
  }
  work(context, 0);
  for (int k = 1; k < threads; ++k) {
    std::atomic<Worker::State>& state = workers_[k]->state;
    Worker::State expected = Worker::kAssigned;
    if (state == expected && state.compare_exchange_strong(expected, Worker::kIdle)) continue;
    SpinWait wait(workers_[k]->clock);
    while (state.load(std::memory_order_acquire) != Worker::kIdle) wait.spin();
    wait.record_stall(threads);
  }
}

}  // namespace pylstm
