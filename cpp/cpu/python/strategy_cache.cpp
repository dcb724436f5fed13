#include "strategy_cache.h"

#include <pybind11/stl.h>

namespace pylstm {
namespace {

// Keeps the `bits` most significant bits, so that calls of similar shapes share one tuner.
Index round_to_bits(Index n, int bits) {
  const int dropped = std::max(0, 64 - __builtin_clzll(n | 1) - bits);
  return n >> dropped << dropped;
}

using StrategyFields = std::tuple<int, int, int, Index, Index, Index, double>;

ParallelStrategy parse_strategy(const StrategyFields& fields) {
  const auto [thread_count, slice_count, schedule, max_sequences, max_chunk_rows, threshold_bytes, seconds] = fields;
  require_in_range("thread_count", thread_count, 1, kMaxThreads);
  require_in_range("slice_count", slice_count, 1, thread_count);
  require_in_range("schedule", schedule, 0, kScheduleCount - 1);
  require_in_range("max_sequences", max_sequences, 1, kMaxChunkRows);
  require_in_range("max_chunk_rows", max_chunk_rows, 1, kMaxChunkRows);
  require_in_range("prefetch_threshold_bytes", threshold_bytes, 0, Index{1} << 40);
  return {thread_count,    slice_count, static_cast<Schedule>(schedule), max_sequences, max_chunk_rows,
          threshold_bytes, seconds};
}

}  // namespace

StrategyCache::~StrategyCache() {
  for (Entry* entry : buckets_) {
    while (entry) delete std::exchange(entry, entry->next);
  }
}

StrategyTuner& StrategyCache::find(Index count, Index steps, Index size) {
  const bool is_dense = size / count == steps;
  count = round_to_bits(count, 3), steps = round_to_bits(steps, 2);
  const Key key{count, steps, is_dense ? count * steps : std::max(round_to_bits(size, 2), steps)};
  std::atomic<Entry*>& bucket = buckets_[(count + 7 * steps + std::get<2>(key)) % kBuckets];
  for (Entry* entry = bucket.load(std::memory_order_acquire); entry; entry = entry->next) {
    if (entry->key == key) return entry->tuner;
  }
  Entry* const entry = new Entry{key, StrategyTuner(request_candidates(key)), bucket};
  while (!bucket.compare_exchange_weak(entry->next, entry)) continue;
  return entry->tuner;
}

std::vector<ParallelStrategy> StrategyCache::request_candidates(const Key& key) const {
  struct GilGuard {
    const PyGILState_STATE state = call_python_api(PyGILState_Ensure);
    ~GilGuard() { PyGILState_Release(state); }
  } const gil;
  const py::object arguments = py::cast(key);
  const py::object candidates =
      call_python_for_object([&] { return PyObject_CallObject(get_candidates_.ptr(), arguments.ptr()); });
  std::vector<ParallelStrategy> strategies;
  for (const StrategyFields& fields : candidates.cast<std::vector<StrategyFields>>()) {
    strategies.push_back(parse_strategy(fields));
  }
  require(!strategies.empty(), "get_candidates returned no strategy");
  return strategies;
}

}  // namespace pylstm
