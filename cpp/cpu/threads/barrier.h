// Synchronizes a group of threads that run the same sequences.
//
// The work is a series of phases, each divided into slices. A thread runs its own slices and then waits for the rest,
// as at a barrier, but steals any unclaimed slice. So the caller never waits for a worker to wake, a worker may join or
// leave at any phase, and a single thread can complete all the work.
#pragma once

#include <atomic>

#include "../processor.h"
#include "spin_wait.h"

namespace pylstm {

// The last phase in which a slice was claimed, and in which it was completed. `owner_clock` is the CPU clock of the
// thread that claimed it.
struct SliceProgress {
  alignas(kFalseSharingBytes) std::atomic<Index> claimed_phase{0};
  std::atomic<clockid_t> owner_clock{CLOCK_MONOTONIC};
  std::atomic<Index> released_phase{0};  // its epilogue has returned. The next owner waits for this.
  alignas(kFalseSharingBytes) std::atomic<Index> completed_phase{0};
};

// One thread's handle on the barrier of a group of `slice_count` threads.
class WorkStealingBarrier {
  struct NoOp {
    void operator()(int) const {}
  };

 public:
  WorkStealingBarrier(SliceProgress* progress, int slice_count, int thread, int thread_count)
      : progress_(progress),
        slice_count_(slice_count),
        own_slice_(thread % slice_count),
        thread_(thread),
        thread_count_(thread_count) {
    if (slice_count > 1) clock_ = get_thread_clock();
  }

  int slice_count() const { return slice_count_; }
  int own_slice() const { return own_slice_; }

  // This worker's index exceeds get_thread_limit(), due to oversubscription. Its phases are no-ops, and it should
  // return.
  bool is_throttled() const { return throttled_; }

  // Returns when some thread has called work(slice) for each of `count` slices. That thread then calls epilogue(slice),
  // for work that no other slice depends on, which overlaps the wait at the barrier.
  template <class Work, class Epilogue = NoOp>
  void run_phase(int count, Work work, Epilogue epilogue = {}) {
    if (!run_own_slices(count, work, epilogue)) return;
    // Reading `claimed_phase` causes a cache miss in the owning thread, so steal only after kSpinsBeforeSteal spins, or
    // if the previous phase stole work.
    bool tried_stealing = false, stole_work = false;
    for (int slice = 0; slice < count; ++slice) {
      SliceProgress& progress = progress_[slice];
      SpinWait wait(progress.owner_clock);
      while (progress.completed_phase.load(std::memory_order_acquire) < phase_) {
        if (!tried_stealing && (stole_work_ || wait.spin_count() == kSpinsBeforeSteal)) {
          for (int k = 1; k <= count; ++k) stole_work |= try_run_slice((own_slice_ + k) % count, work, epilogue);
          tried_stealing = true;
        } else {
          wait.spin();
        }
      }
      wait.record_stall(thread_count_);
    }
    stole_work_ = stole_work;
  }

  // Prefetches the completion flags that `run_phase` is about to read.
  void prefetch(int count) const {
    for (int slice = 0; slice < count; ++slice) __builtin_prefetch(&progress_[slice].completed_phase);
  }

  // As `run_phase`, but only thread 0 waits for completion.
  template <class Work>
  void run_last_phase(int count, Work work) {
    thread_ ? void(run_own_slices(count, work, NoOp{})) : run_phase(count, work);
  }

 private:
  static constexpr Index kSpinsBeforeSteal = 120;

  // Returns whether there may be other slices to wait for.
  template <class Work, class Epilogue>
  bool run_own_slices(int count, Work& work, const Epilogue& epilogue) {
    if (slice_count_ == 1) {
      for (int slice = 0; slice < count; ++slice) work(slice), epilogue(slice);
      return false;
    }
    ++phase_;
    if ((throttled_ = throttled_ || thread_ >= get_thread_limit())) return false;
    for (int slice = own_slice_; slice < count; slice += slice_count_) try_run_slice(slice, work, epilogue);
    return true;
  }

  // Runs the slice and returns true, unless another thread has claimed it in this phase.
  template <class Work, class Epilogue>
  bool try_run_slice(int slice, Work& work, const Epilogue& epilogue) {
    SliceProgress& progress = progress_[slice];
    Index last_phase = progress.claimed_phase.load(std::memory_order_relaxed);
    if (last_phase >= phase_ || !progress.claimed_phase.compare_exchange_strong(last_phase, phase_)) return false;
    for (SpinWait wait(progress.owner_clock); progress.released_phase.load(std::memory_order_acquire) < last_phase;) {
      wait.spin();
    }
    progress.owner_clock.store(clock_, std::memory_order_relaxed);
    work(slice);
    progress.completed_phase.store(phase_, std::memory_order_release);
    epilogue(slice);
    progress.released_phase.store(phase_, std::memory_order_release);
    return true;
  }

  SliceProgress* progress_;
  int slice_count_, own_slice_, thread_, thread_count_;
  clockid_t clock_ = CLOCK_MONOTONIC;
  Index phase_ = 0;
  bool stole_work_ = false, throttled_ = false;
};

}  // namespace pylstm
