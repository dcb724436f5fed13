// Running a lambda on the threads of a lease.
#pragma once

#include <algorithm>

#include "../processor.h"
#include "pool.h"

namespace pylstm {

// As ThreadLease::run, for work(thread).
template <class Work>
void run_on_threads(ThreadLease& lease, int threads, Work work) {
  lease.run(threads, [](void* opaque, int thread) { (*static_cast<Work*>(opaque))(thread); }, &work);
}

// Calls work(k) for each k in [0, count). Each thread starts on its own contiguous range, so that it touches the same
// memory in every call, and then steals from the other ranges.
template <class Work>
void parallel_for(ThreadLease& lease, Index count, Work work) {
  struct Part {
    alignas(kFalseSharingBytes) std::atomic<Index> claimed_count;
  } parts[kMaxThreads];
  const int threads = std::clamp<Index>(count, 1, lease.size());
  for (int k = 0; k < threads; ++k) parts[k].claimed_count.store(0, std::memory_order_relaxed);
  run_on_threads(lease, threads, [&](int thread) {
    for (int offset = 0; offset < threads; ++offset) {
      const int part = (thread + offset) % threads;
      const Index first = count * part / threads, end = count * (part + 1) / threads;
      for (Index k; (k = first + parts[part].claimed_count++) < end;) work(k);
    }
  });
}

}  // namespace pylstm
