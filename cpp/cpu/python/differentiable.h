// The forward and backward passes of one layer. Validates the arrays from Python, and converts them to jobs.
#pragma once

#include <array>

#include "../backward/backward.h"
#include "../backward/repack.h"
#include "group.h"

namespace pylstm {

// Stores only the shapes of the weights: each call passes their values.
class DifferentiableLayer : private Group {
 public:
  using Arrays = std::vector<std::array<py::object, kFieldCount>>;  // for each cell, an array or None for each field
  using BackwardStrategyFields =
      std::tuple<int, int, int, Index, Index, Index, double>;  // the fields of BackwardStrategy

  // `descriptions` are as for PackedCell, `column_orders` as for Repacker, and `get_candidates` as for Group.
  DifferentiableLayer(const std::string& isa, bool float64, const std::vector<py::object>& descriptions,
                      std::vector<std::vector<Index>> column_orders, py::function get_candidates, int threads);

  Index get_tape_size(const PackedPlan& plan) const;  // in elements

  // Implements pylstm.engines.base.DifferentiableLayer. Each direction writes a separate dx.
  void forward(const Arrays& weights, py::handle x, const PackedPlan& plan, py::handle state, py::handle y,
               py::handle tape);
  void backward(const Arrays& weights, py::handle x, const PackedPlan& plan, py::handle tape, py::handle dy,
                py::handle dstate, const std::vector<py::object>& dx, const Arrays& gradients,
                const BackwardStrategyFields& strategy) const;

 private:
  struct Tapes {
    std::vector<Index> step_offsets;
    std::vector<Tape> per_cell;
  };
  Tapes get_tapes(py::handle array, const PackedPlan& plan, bool writable) const;
  CellTensors get_tensors(const Arrays& arrays, int k, bool gradients) const;

  std::vector<std::vector<Index>> column_orders_;
  int thread_count_;
};

}  // namespace pylstm
