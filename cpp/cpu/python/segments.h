// A dense batch with a mask or resets, as a plan of segments. The fast path's counterpart of sequence/segments.py.
#pragma once

#include "plan.h"

namespace pylstm {

struct Segments {
  std::unique_ptr<PackedPlan> plan;  // each segment is one of its sequences
  PackedPlan::Table offsets;         // the caller's sequence b has the segments [offsets[b], offsets[b + 1])
  std::vector<bool> reset_at_start;  // by sequence: its forward directions discard the initial state

  // `mask` and `reset` have one flag for each row of `dense_plan`, or are null.
  Segments(const Plan& dense_plan, const char* mask, const char* reset) {
    PackedPlan::Table lengths, starts, row_indices;
    row_indices.reserve(dense_plan.size);
    for (Index sequence = 0; sequence < dense_plan.count; ++sequence) {
      offsets.push_back(lengths.size()), reset_at_start.push_back(false);
      starts.push_back(row_indices.size()), lengths.push_back(0);
      bool is_reset_pending = false;  // a reset on a masked step applies to the next unmasked one
      for (Index step = 0; step < dense_plan.length; ++step) {
        const Index row = dense_plan.get_row(sequence, step, false);
        is_reset_pending |= reset && reset[row];
        if (mask && !mask[row]) continue;
        if (is_reset_pending && !lengths.back()) reset_at_start.back() = true;
        if (is_reset_pending && lengths.back()) starts.push_back(row_indices.size()), lengths.push_back(0);
        row_indices.push_back(row), ++lengths.back(), is_reset_pending = false;
      }
    }
    offsets.push_back(lengths.size());
    plan = std::make_unique<PackedPlan>(lengths, starts, std::move(row_indices), 1, dense_plan.size);
  }
};

}  // namespace pylstm
