// A SequencePlan's tables: validated once, sorted, and copied to memory that Python cannot modify.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "../forward/job.h"
#include "checks.h"

namespace pylstm {

class PackedPlan {
 public:
  using Table = std::vector<Index>;

  PackedPlan(py::handle lengths, py::handle starts, py::handle row_indices, Index stride, Index rows);
  // Does not need the GIL. Throws if a sequence is out of bounds.
  PackedPlan(const Table& lengths, const Table& starts, std::optional<Table> row_indices, Index stride, Index rows);
  PackedPlan(const PackedPlan&) = delete;

  // For the fast paths. Each returns null unless `lengths` or `offsets` is a valid array or list of integers.
  static std::unique_ptr<PackedPlan> try_from_lengths(py::handle lengths, const Plan& dense_plan);
  static std::unique_ptr<PackedPlan> try_from_offsets(py::handle offsets, Index rows);

  Index rows;
  Plan view{};

 private:
  Table lengths_, starts_, order_, row_indices_;
};

}  // namespace pylstm
