#include "group.h"

#include "../threads/pool.h"

namespace pylstm {
namespace {

// A shorter job keeps the GIL, since reacquiring it can take milliseconds.
constexpr double kShortJobSeconds = 3e-6;

// The sequence count, maximum length and total step count within [first_step, end_step).
std::tuple<Index, Index, Index> get_batch_shape(const Job& job) {
  const Plan& plan = job.plan;
  const Index steps = std::min(job.end_step, plan.max_length()) - job.first_step;
  if (!plan.lengths) return {plan.count, steps, plan.count * steps};
  Index count = 0, size = 0;
  for (; count < plan.count && plan.lengths[count] > job.first_step; ++count) {
    size += std::min(plan.lengths[count], job.end_step) - job.first_step;
  }
  return {count, steps, size};
}

}  // namespace

Group::Group(std::vector<std::shared_ptr<PackedCell>> cells, py::function get_candidates, Index max_steps,
             Index max_rows)
    : owners_(std::move(cells)), max_steps_(max_steps), max_rows_(max_rows), strategies_(std::move(get_candidates)) {
  require_in_range("len(cells)", owners_.size(), 1, kMaxCells);
  for (const auto& owner : owners_) {
    require(owner && owner->kernels == owners_[0]->kernels && owner->real == owners_[0]->real, "cells[", cells_.size(),
            "] must be a Cell with the instruction set and dtype of cells[0]");
    const Cell& cell = owner->cell;
    cells_.push_back(&cell);
    require(cell.state_part_count() == cells_[0]->state_part_count(), "cells[", cells_.size() - 1,
            "] has a different number of state parts from cells[0]");
    has_uniform_sizes_ =
        has_uniform_sizes_ && cell.hidden_size == cells_[0]->hidden_size && cell.output_size == cells_[0]->output_size;
    has_finite_r_ = has_finite_r_ && cell.has_finite_r;
  }
  const int count = cells_.size(), direction_count = count > 1 && !cells_[0]->reverse && cells_[1]->reverse ? 2 : 1;
  require(count % direction_count == 0, "bidirectional layers need an even len(cells), but it is ", count);
  Index input_size = cells_[0]->input_size, output_size = 0;
  for (int k = 0; k < count; ++k) {
    require(cells_[k]->input_size == input_size, "cells[", k, "] has input size ", cells_[k]->input_size, ", expected ",
            input_size);
    require(cells_[k]->reverse == cells_[k % direction_count]->reverse, "cells[", k,
            "] must have the direction of cells[", k % direction_count, "]");
    output_size += cells_[k]->output_size;
    if (k % direction_count == direction_count - 1) input_size = std::exchange(output_size, 0);
  }
  job_template_.kernels = owners_[0]->kernels, job_template_.real = owners_[0]->real,
  job_template_.cells = cells_.data();
  job_template_.direction_count = direction_count, job_template_.layer_count = count / direction_count;
  real_bytes_ = get_byte_size(job_template_.real), state_part_count_ = cells_[0]->state_part_count();
}

Index Group::get_output_width(Index Cell::* width) const {
  return cells_.back()->*width + (job_template_.direction_count == 2 ? cells_[cells_.size() - 2]->*width : 0);
}

// `value` is a tuple with one array per cell or, if their sizes are equal, one stacked array.
bool Group::find_state_pointers(py::handle value, int part, const Shape& batch, bool writable, char** pointers) const {
  const Index count = cells_.size();
  if (value && PyTuple_CheckExact(value.ptr())) {
    if (PyTuple_GET_SIZE(value.ptr()) != count) return false;
    for (Index k = 0; k < count; ++k) {
      const Shape shape = batch.append(cells_[k]->get_part_size(part));
      pointers[k] = get_real_data(job_template_.real, PyTuple_GET_ITEM(value.ptr(), k), shape, writable);
      if (!pointers[k]) return false;
    }
    return true;
  }
  const Index B = batch.rank ? batch.extents[0] : 1, size = cells_[0]->get_part_size(part);
  char* data =
      get_real_data(job_template_.real, value, batch.rank ? Shape{count, B, size} : Shape{count, size}, writable);
  if (!has_uniform_sizes_ || !data) return false;
  for (Index k = 0; k < count; ++k) pointers[k] = data + k * B * size * real_bytes_;
  return true;
}

bool Group::find_state_pointers(py::handle state, const Shape& batch, bool writable, StatePointers& pointers) const {
  if (state_part_count_ == 1) return find_state_pointers(state, 0, batch, writable, pointers.parts[0]);
  const auto [h, c] = unpack_pair(state);
  return find_state_pointers(h, 0, batch, writable, pointers.parts[0]) &&
         find_state_pointers(c, 1, batch, writable, pointers.parts[1]);
}

StatePointers Group::require_state_pointers(const char* name, py::handle state, Index batch_size) const {
  StatePointers pointers;
  require(find_state_pointers(state, {batch_size}, true, pointers), name, " must be ",
          state_part_count_ > 1 ? "(h, c)" : "h", " in writable, contiguous arrays for ", cells_.size(), " cells and ",
          batch_size, " sequences");
  return pointers;
}

Job Group::create_job(const Plan& plan) const {
  Job job = job_template_;
  job.plan = plan, job.end_step = plan.max_length();
  return job;
}

void Group::launch(Job& job, Index rows, const StatePointers* in, const StatePointers& out, bool holds_gil) {
  State states[kMaxCells];
  for (size_t k = 0; k < cells_.size(); ++k) {
    for (int part = 0; part < state_part_count_; ++part) {
      states[k].in[part] = in ? in->parts[part][k] : nullptr, states[k].out[part] = out.parts[part][k];
    }
  }
  job.states = states;
  const auto [count, steps, size] = get_batch_shape(job);
  if (count < 1 || steps < 1) return;
  StrategyTuner& tuner = strategies_.find(count, steps, size);
  const auto work = [&, size = size] {
    tuner.run(size, [&](const ParallelStrategy& strategy) { job.strategy = strategy, run_forward(job, rows); });
  };
  if (holds_gil && tuner.serial_seconds() >= kShortJobSeconds) return run_without_gil(work);
  work();
}

void Group::run_chunk(py::handle x, const PackedPlan& plan, Index first_step, Index end_step, py::handle state,
                      py::handle y, py::handle cell_states) {
  require_in_range("first_step", first_step, 0, end_step);
  require(cell_states.is_none() || (job_template_.layer_count == 1 && state_part_count_ > 1),
          "cell_states must be None unless the group is a single LSTM layer");
  require(job_template_.direction_count == 1 || job_template_.layer_count == 1 ||
              (!first_step && end_step >= plan.view.max_length()),
          "stacked bidirectional layers must run all ", plan.view.max_length(), " steps at once, not [", first_step,
          ", ", end_step, ")");
  const auto get_result_data = [&](const char* name, py::handle array, Index Cell::* width) -> char* {
    if (array.is_none()) return nullptr;
    return require_real_data(name, job_template_.real, array, {plan.rows, get_output_width(width)}, true);
  };
  Job job = create_job(plan.view);
  job.first_step = first_step, job.end_step = end_step;
  job.x = require_real_data("x", job.real, x, {plan.rows, cells_[0]->input_size});
  job.y = get_result_data("y", y, &Cell::output_size);
  job.cell_states = get_result_data("cell_states", cell_states, &Cell::hidden_size);
  const StatePointers pointers = require_state_pointers("state", state, plan.view.count);
  launch(job, plan.rows, &pointers, pointers);
}

void Group::execute(const Plan& plan, Index rows, const char* x, char* y, const StatePointers* in,
                    const StatePointers& out) {
  // The kernel does not write an empty sequence's state, and treats null as zeros only if R is finite.
  const bool in_place = plan.count && (!plan.get_length(plan.count - 1) || (!in && !has_finite_r_));
  for (int part = 0; in_place && part < state_part_count_; ++part) {
    for (size_t k = 0; k < cells_.size(); ++k) {
      const Index bytes = plan.count * cells_[k]->get_part_size(part) * real_bytes_;
      in ? std::memmove(out.parts[part][k], in->parts[part][k], bytes) : std::memset(out.parts[part][k], 0, bytes);
    }
  }
  Job job = create_job(plan);
  job.x = x, job.y = y;
  launch(job, rows, in_place ? &out : in, out, false);
}

}  // namespace pylstm
