// Caches the candidate strategies of a group of layers, per batch shape. Thread-safe, with or without the GIL.
#pragma once

#include <atomic>
#include <tuple>
#include <vector>

#include "../forward/job.h"
#include "../threads/autotuner.h"
#include "../threads/spin_wait.h"
#include "checks.h"

namespace pylstm {

constexpr Index kMaxChunkRows = 1 << 16;

// Selects among the candidates for one class of batch shapes.
class StrategyTuner {
 public:
  explicit StrategyTuner(std::vector<ParallelStrategy> strategies)
      : strategies_(std::move(strategies)), autotuner_(strategies_.size()) {}
  double serial_seconds() const { return strategies_[0].serial_seconds; }  // the estimated time on one thread

  // Calls run(strategy) once, and times it. `work` is the call's row count.
  template <class Run>
  void run(Index work, Run run) {
    if (strategies_.size() == 1 || busy_.exchange(true, std::memory_order_acquire)) {
      return run(strategies_[last_index_]);
    }
    const std::unique_ptr<std::atomic<bool>, void (*)(std::atomic<bool>*)> release(
        &busy_, [](std::atomic<bool>* busy) { busy->store(false, std::memory_order_release); });
    const int chosen = autotuner_.get_candidate_index();
    last_index_.store(chosen, std::memory_order_relaxed);
    const Nanoseconds start = read_monotonic_clock();
    run(strategies_[chosen]);
    autotuner_.record_timing(1e-9 * (read_monotonic_clock() - start), work);
  }

 private:
  const std::vector<ParallelStrategy> strategies_;
  Autotuner autotuner_;
  std::atomic<bool> busy_{false};  // calls that overlap a timed call neither wait for it nor are timed
  std::atomic<int> last_index_{0};
};

class StrategyCache {
 public:
  // `get_candidates(B, T, N)` returns the candidates, best estimate first, for B sequences of at most T steps, with N
  // steps in total.
  explicit StrategyCache(py::function get_candidates) : get_candidates_(std::move(get_candidates)) {}
  ~StrategyCache();

  // Acquires the GIL only on a cache miss.
  StrategyTuner& find(Index count, Index steps, Index size);

 private:
  using Key = std::tuple<Index, Index, Index>;
  struct Entry {
    Key key;
    StrategyTuner tuner;
    Entry* next;
  };
  std::vector<ParallelStrategy> request_candidates(const Key& key) const;

  static constexpr int kBuckets = 61;
  py::function get_candidates_;
  std::atomic<Entry*> buckets_[kBuckets] = {};  // insert-only lock-free lists, so fork cannot leave a lock held
};

}  // namespace pylstm
