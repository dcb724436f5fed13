#include "autotuner.h"

#include <algorithm>
#include <utility>

namespace pylstm {
namespace {

// After a switch, workers must wake and the weights must move to other caches. So calls that start within
// kWarmupSeconds are discarded, unless they are longer than kLongSeconds.
constexpr double kWarmupSeconds = 250e-6, kLongSeconds = 20e-3;
constexpr double kSampleSeconds = 40e-6;  // shorter calls are summed into one sample
constexpr std::size_t kMinSamples = 3;    // of the best candidate before a trial, and of a trial before it succeeds
constexpr double kWinRatio = 0.97;        // relative to the best candidate's time
constexpr double kEarlyStopRatio = 1.3;   // a trial this much slower ends after its first sample
constexpr double kDriftRatio = 1.25;
constexpr long kMinBackoff = 16, kMaxBackoff = 1 << 14;

}  // namespace

// A low quantile, since interference from other processes only adds time.
double Autotuner::Samples::get_low_quantile() const {
  auto sorted = values_;
  const std::size_t size = std::min(count_, sorted.size()), index = (size - 1) / 3;
  std::nth_element(sorted.begin(), sorted.begin() + index, sorted.begin() + size);
  return sorted[index];
}

void Autotuner::record_timing(double seconds, double work) {
  // A trial is charged its excess time, and at least 10% of its time, so that near ties do not cause constant
  // switching.
  budget_ += current_index_ == best_index_ ? kBudgetFraction * seconds
                                           : -std::max(seconds - best_unit_time_ * work, seconds / 10);
  if (std::exchange(elapsed_, elapsed_ + seconds) < kWarmupSeconds && seconds < kLongSeconds) return;
  seconds_ += seconds, work_ += work;
  if (seconds_ < kSampleSeconds) return;
  samples_.add(std::exchange(seconds_, 0) / std::exchange(work_, 0)), ++sample_count_;
  current_index_ == best_index_ ? update_best(work) : evaluate_trial();
}

void Autotuner::update_best(double work) {
  if (samples_.count() != kMinSamples && !samples_.is_window_complete()) return;
  const double previous_unit_time = std::exchange(best_unit_time_, samples_.get_low_quantile());
  const double max_budget = kInitialBudget * std::max(best_unit_time_ * work, kWarmupSeconds);
  budget_ = previous_unit_time ? std::min(budget_, max_budget) : max_budget;
  // A drift must appear in two consecutive windows. Until then, the best time is no valid baseline for a trial.
  const auto has_drifted = [&](double unit_time) {
    return unit_time > kDriftRatio * reference_unit_time_ || kDriftRatio * unit_time < reference_unit_time_;
  };
  if (has_drifted(best_unit_time_)) {
    if (previous_unit_time && !has_drifted(previous_unit_time)) return;
    std::fill(candidates_.begin(), candidates_.end(), Candidate{});
    reference_unit_time_ = best_unit_time_;
  }
  candidates_[best_index_] = {sample_count_ + kMaxBackoff, 0};
  const auto earliest = std::min_element(candidates_.begin(), candidates_.end(),
                                         [](auto& a, auto& b) { return a.next_trial < b.next_trial; });
  if (budget_ > 0 && earliest->next_trial <= sample_count_) switch_to(earliest - candidates_.begin());
}

void Autotuner::evaluate_trial() {
  const double unit_time = samples_.get_low_quantile();
  if (samples_.count() < kMinSamples && unit_time < kEarlyStopRatio * best_unit_time_) return;
  const bool is_faster = unit_time < kWinRatio * best_unit_time_;
  Candidate& slower = candidates_[is_faster ? best_index_ : current_index_];
  slower.backoff = std::clamp(4 * slower.backoff, kMinBackoff, kMaxBackoff),
  slower.next_trial = sample_count_ + slower.backoff;
  if (is_faster) {
    best_index_ = current_index_, best_unit_time_ = reference_unit_time_ = unit_time;
  } else {
    switch_to(best_index_);
  }
}

void Autotuner::switch_to(int candidate) { current_index_ = candidate, samples_ = {}, elapsed_ = 0; }

}  // namespace pylstm
