// Selects the fastest of a few strategies by timing the user's calls. Results are independent of the strategy.
#pragma once

#include <array>
#include <vector>

namespace pylstm {

// The best candidate, initially index 0, runs most calls. Periodically another gets a trial of a few consecutive calls,
// and replaces it if clearly faster. After a failed trial, a candidate's backoff is multiplied by four. All backoffs
// are reset when the best candidate's time drifts.
//
// Trials are limited by a budget: the time of kInitialBudget calls, plus kBudgetFraction of the best candidate's time.
// This class is not thread-safe.
class Autotuner {
 public:
  static constexpr double kInitialBudget = 6, kBudgetFraction = 0.02;

  explicit Autotuner(int candidate_count) : candidates_(candidate_count) {}

  int get_candidate_index() const { return current_index_; }
  // Records that the current candidate took `seconds` for `work` units, such as rows.
  void record_timing(double seconds, double work);

 private:
  // A sliding window of the time per unit of work.
  class Samples {
   public:
    void add(double value) { values_[count_++ % values_.size()] = value; }
    std::size_t count() const { return count_; }
    bool is_window_complete() const { return count_ % values_.size() == 0; }
    double get_low_quantile() const;

   private:
    std::array<double, 5> values_{};
    std::size_t count_ = 0;
  };
  struct Candidate {
    long next_trial = 0, backoff = 0;  // in samples
  };

  void update_best(double work);
  void evaluate_trial();
  void switch_to(int candidate);

  std::vector<Candidate> candidates_;
  int best_index_ = 0, current_index_ = 0;
  long sample_count_ = 0;
  double seconds_ = 0, work_ = 0;                        // of the incomplete sample
  double elapsed_ = 0, budget_ = 0;                      // seconds: since the last switch, and for trials
  double best_unit_time_ = 0, reference_unit_time_ = 0;  // per unit of work: recent, and at the last backoff reset
  Samples samples_;                                      // of the current candidate
};

}  // namespace pylstm
