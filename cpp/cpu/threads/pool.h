// The thread pool. GNU OpenMP is not used by default because it hangs after fork, and is shared with torch.
#pragma once

#include <cstddef>

#include "spin_wait.h"

namespace pylstm {

// The threads of torch and of ONNX Runtime spin for milliseconds after each operation, and would compete with the
// workers for the cores. So a thread can run its jobs on those threads instead, through OpenMP or HostThreads.

// Resolves the OpenMP entry points through a library that is already loaded.
bool find_openmp(const char* library);
// Runs the calling thread's jobs on `threads` OpenMP threads, or on the pool's workers if `threads` is 0.
void borrow_openmp(int threads);

// During its lifetime, runs the calling thread's jobs through another library's parallel loop.
class HostThreads {
 public:
  // Calls work(data, part) once for each part, on any threads and in any order, and returns when all have returned.
  using ParallelFor = void (*)(void* host, int parts, void (*work)(void* data, size_t part), void* data);

  HostThreads(ParallelFor parallel_for, void* host);
  ~HostThreads();
  HostThreads(const HostThreads&) = delete;

  // As ThreadLease::run.
  void run(int threads, void (*work)(void* context, int thread), void* context) const;

 private:
  ParallelFor parallel_for_;
  void* host_;
  const HostThreads* outer_;
};

struct Worker;

// The caller and the idle workers that it could reserve. Any number of threads may each hold a lease.
class ThreadLease {
 public:
  // `seconds` is the estimated time on one thread.
  ThreadLease(int requested_threads, double seconds, bool has_barriers);
  ~ThreadLease();
  ThreadLease(const ThreadLease&) = delete;

  int size() const { return size_; }

  // Calls work(context, 0), and assigns 1 to threads - 1 to other threads. A late thread may be skipped, so thread 0
  // must be able to do all the work. Returns when no call is running. `work` must not throw.
  void run(int threads, void (*work)(void* context, int thread), void* context);

 private:
  Worker* workers_[kMaxThreads];
  int size_ = 1;
  enum Source { kNone, kWorkers, kOpenMp, kHost } source_ = kNone;
};

}  // namespace pylstm
