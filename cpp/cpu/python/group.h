// Packed cells that run in one call. Validates the arrays from Python, and converts them to jobs.
#pragma once

#include <memory>

#include "packed.h"
#include "plan.h"
#include "segments.h"
#include "strategy_cache.h"

namespace pylstm {

// The address of each cell's h, and of an LSTM's c. Each array has one row per sequence.
struct StatePointers {
  char* parts[kMaxStateParts][kMaxCells];
};

// A state from Python is (h, c) or h, where each part is one stacked array or a tuple with one array per cell.
class Group {
 public:
  // `cells` are in state order: a unidirectional stack, or pairs of a forward and a reverse cell. `get_candidates` is
  // passed to StrategyCache. The fast paths decline a call that exceeds `max_steps` or `max_rows`.
  Group(std::vector<std::shared_ptr<PackedCell>> cells, py::function get_candidates, Index max_steps, Index max_rows);

  // Implements pylstm.engines.base.Group.run_chunk.
  void run_chunk(py::handle x, const PackedPlan& plan, Index first_step, Index end_step, py::handle state, py::handle y,
                 py::handle cell_states);

  // Fast paths for a whole model on contiguous arrays. Each returns (y, state), or None to fall back to Python, which
  // converts or rejects the arguments. If `output` is false, y is None.
  py::object try_step(py::handle frame, py::handle state, py::handle out, py::handle slots);
  py::object try_call(py::handle x, py::handle state, py::handle lengths, py::handle offsets, bool time_major,
                      bool output, py::handle mask, py::handle reset);

  // Runs a complete plan on validated memory, from a thread that does not hold the GIL. x and y have `rows` rows, of
  // which only the plan's are written. y may be null. `in` may alias `out`, or be null for zeros. An empty sequence
  // keeps its state.
  void execute(const Plan& plan, Index rows, const char* x, char* y, const StatePointers* in, const StatePointers& out);

  const Job& job_template() const {
    return job_template_;
  }  // the fields that every job shares: the cells, the type and the counts
  Index get_output_width(Index Cell::* width) const;  // summed over the last layer's directions

 protected:
  // `rows` is x's shape without its last axis, and `batch` the state's batch axis, if it has one.
  py::object try_run_plan(py::handle x, const Shape& rows, const Shape& batch, const Plan& plan, py::handle state,
                          py::handle out, bool output, const Segments* segments = nullptr);
  py::object try_call_on_list(py::handle list, py::handle state, bool output);
  // A step that updates the distinct batch rows `slots` of `state`.
  py::object try_step_in_place(py::handle frame, py::handle state, py::handle slots);
  Job create_job(const Plan& plan) const;
  bool fits_one_chunk(const Plan& plan) const { return plan.max_length() <= max_steps_ && plan.size <= max_rows_; }
  bool find_state_pointers(py::handle value, int part, const Shape& batch, bool writable, char** pointers) const;
  bool find_state_pointers(py::handle state, const Shape& batch, bool writable, StatePointers& pointers) const;
  StatePointers require_state_pointers(const char* name, py::handle state, Index batch_size) const;
  bool has_overlap(const Job& job, const StatePointers* in, const StatePointers& out) const;
  py::object allocate_state_part(int part, const Shape& batch) const;
  void launch(Job& job, Index rows, const StatePointers* in, const StatePointers& out, bool holds_gil = true);
  void launch_segments(Job& job, Index rows, const Segments& segments, const StatePointers* in,
                       const StatePointers& out);

  std::vector<std::shared_ptr<PackedCell>> owners_;
  std::vector<const Cell*> cells_;
  Job job_template_{};
  Index real_bytes_, max_steps_, max_rows_;
  int state_part_count_;
  bool has_uniform_sizes_ = true, has_finite_r_ = true;
  StrategyCache strategies_;
};

}  // namespace pylstm
