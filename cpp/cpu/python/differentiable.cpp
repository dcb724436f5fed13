#include "differentiable.h"

#include "../backward/training_memory.h"

namespace pylstm {
namespace {

std::vector<std::shared_ptr<PackedCell>> create_shape_only_cells(const std::string& isa, bool float64,
                                                                 const std::vector<py::object>& descriptions) {
  std::vector<std::shared_ptr<PackedCell>> cells;
  for (const py::object& item : descriptions) cells.push_back(std::make_shared<PackedCell>(isa, float64, item, false));
  return cells;
}

BackwardStrategy parse_backward_strategy(const DifferentiableLayer::BackwardStrategyFields& fields) {
  const BackwardStrategy strategy = std::apply([](auto... field) { return BackwardStrategy{field...}; }, fields);
  for (const int count : {strategy.thread_count, strategy.shard_count, strategy.slice_count}) {
    require_in_range("thread_count, shard_count or slice_count", count, 1, kMaxThreads);
  }
  require_in_range("max_sequences", strategy.max_sequences, 1, kMaxChunkRows);
  require_in_range("max_chunk_rows", strategy.max_chunk_rows, 1, kMaxChunkRows);
  return strategy;
}

}  // namespace

DifferentiableLayer::DifferentiableLayer(const std::string& isa, bool float64,
                                         const std::vector<py::object>& descriptions,
                                         std::vector<std::vector<Index>> column_orders, py::function get_candidates,
                                         int threads)
    : Group(create_shape_only_cells(isa, float64, descriptions), std::move(get_candidates), 0, 0),
      column_orders_(std::move(column_orders)),
      thread_count_(threads) {
  require(job_template_.layer_count == 1, "descriptions must form 1 layer, but form ", job_template_.layer_count);
  require(column_orders_.size() == cells_.size(), "column_orders has ", column_orders_.size(), " items for ",
          cells_.size(), " cells");
  require_in_range("threads", threads, 1, kMaxThreads);
  for (size_t k = 0; k < cells_.size(); ++k) {
    const Cell& cell = *cells_[k];
    require(cell.options.is_standard && cell.options.variant != kGruResetBefore, "descriptions[", k,
            "] has options for which gradients are not implemented");
    for (const Operand* operand : {&cell.W, &cell.R, &cell.second}) {
      require(!operand->is_quantized(), "descriptions[", k, "] is quantized, but gradients require floating point");
    }
    const Index rows = cell.W.gates * cell.hidden_size;
    require(static_cast<Index>(column_orders_[k].size()) == rows, "column_orders[", k, "] has length ",
            column_orders_[k].size(), ", expected ", rows);
    for (const Index row : column_orders_[k]) require_in_range("an index in column_orders", row, 0, rows - 1);
  }
}

Index DifferentiableLayer::get_tape_size(const PackedPlan& plan) const {
  require_in_range("the plan's total step count", plan.view.size, 1, (Index{1} << 32) - 1);
  Index bytes = 0;
  for (const Cell* cell : cells_) {
    bytes += Tape(*cell, plan.view, job_template_.kernels->vector_bytes, real_bytes_).size;
  }
  return bytes / real_bytes_;
}

DifferentiableLayer::Tapes DifferentiableLayer::get_tapes(py::handle array, const PackedPlan& packed,
                                                          bool writable) const {
  char* next = require_real_data("tape", job_template_.real, array, {get_tape_size(packed)}, writable);
  const Plan& plan = packed.view;
  Tapes tapes{{0}, {}};
  tapes.step_offsets.reserve(plan.max_length() + 1);
  for (Index step = 0, active_count = plan.count; step < plan.max_length(); ++step) {
    while (plan.get_length(active_count - 1) <= step) --active_count;
    tapes.step_offsets.push_back(tapes.step_offsets.back() + active_count);
  }
  for (const Cell* cell : cells_) {
    Tape& tape = tapes.per_cell.emplace_back(*cell, plan, job_template_.kernels->vector_bytes, real_bytes_);
    tape.records = std::exchange(next, next + tape.size), tape.step_offsets = tapes.step_offsets.data();
  }
  return tapes;
}

// Only a bias or a gradient may be None.
CellTensors DifferentiableLayer::get_tensors(const Arrays& arrays, int k, bool gradients) const {
  const char* name = gradients ? "gradients" : "weights";
  require(arrays.size() == cells_.size(), name, " has ", arrays.size(), " items for ", cells_.size(), " cells");
  const Cell& cell = *cells_[k];
  const Index rows = cell.W.gates * cell.hidden_size;
  const Shape shapes[kFieldCount] = {
      {rows, cell.input_size}, {rows, cell.output_size}, {rows}, {rows}, {cell.output_size, cell.hidden_size}};
  CellTensors tensors{};
  for (int field = 0; field < (cell.second.blocks ? kFieldCount : kProjection); ++field) {
    if (arrays[k][field].is_none() && (gradients || shapes[field].rank == 1)) continue;
    tensors.fields[field] = require_real_data(name, job_template_.real, arrays[k][field], shapes[field], gradients);
  }
  return tensors;
}

void DifferentiableLayer::forward(const Arrays& weights, py::handle x, const PackedPlan& plan, py::handle state,
                                  py::handle y, py::handle tape) {
  const Tapes tapes = get_tapes(tape, plan, true);
  const StatePointers state_pointers = require_state_pointers("state", state, plan.view.count);
  Cell cells[2];
  const Cell* const pointers[2] = {&cells[0], &cells[1]};
  Repacker repacker(*job_template_.kernels, job_template_.real);
  for (int k = 0; k < job_template_.direction_count; ++k) {
    cells[k] = *cells_[k], cells[k].has_finite_r = false;
    repacker.add(cells[k], get_tensors(weights, k, false), column_orders_[k].data());
    const Tape& cell_tape = tapes.per_cell[k];
    std::memmove(cell_tape.records + cell_tape.initial_h, state_pointers.parts[0][k],
                 plan.view.count * cells[k].output_size * real_bytes_);
  }
  Job job = create_job(plan.view);
  job.cells = pointers, job.tapes = tapes.per_cell.data();
  job.x = require_real_data("x", job.real, x, {plan.rows, cells[0].input_size});
  job.y = require_real_data("y", job.real, y, {plan.rows, get_output_width(&Cell::output_size)}, true);
  const TrainingMemory memory(repacker.bytes());
  run_without_gil([&] { repacker.pack(memory.data(), thread_count_); });
  launch(job, plan.rows, &state_pointers, state_pointers);
}

void DifferentiableLayer::backward(const Arrays& weights, py::handle x, const PackedPlan& plan, py::handle tape,
                                   py::handle dy, py::handle dstate, const std::vector<py::object>& dx,
                                   const Arrays& gradients, const BackwardStrategyFields& strategy) const {
  const Tapes tapes = get_tapes(tape, plan, false);
  const Shape x_shape{plan.rows, cells_[0]->input_size};
  const Index width = get_output_width(&Cell::output_size);
  const DataType real = job_template_.real;
  const StatePointers state_pointers = require_state_pointers("dstate", dstate, plan.view.count);
  require(dx.size() == cells_.size(), "dx has ", dx.size(), " items for ", cells_.size(), " cells");
  const char* x_data = require_real_data("x", real, x, x_shape);
  BackwardJob job{job_template_.kernels,
                  job_template_.real,
                  plan.view,
                  x_data,
                  job_template_.direction_count,
                  {},
                  parse_backward_strategy(strategy)};
  char* const dy_data = dy.is_none() ? nullptr : require_real_data("dy", real, dy, {plan.rows, width});
  for (int k = 0; k < job_template_.direction_count; ++k) {
    const CellTensors weight_tensors = get_tensors(weights, k, false),
                      gradient_tensors = get_tensors(gradients, k, true);
    BackwardCell& cell = job.cells[k];
    cell.cell = cells_[k], cell.tape = &tapes.per_cell[k];
    cell.W = {weight_tensors.fields[kW], gradient_tensors.fields[kW], gradient_tensors.fields[kBias]};
    cell.R = {weight_tensors.fields[kR], gradient_tensors.fields[kR], gradient_tensors.fields[kRecurrentBias]};
    cell.projection = {weight_tensors.fields[kProjection], gradient_tensors.fields[kProjection], nullptr};
    cell.dy = {dy_data ? dy_data + k * cells_[0]->output_size * real_bytes_ : nullptr, width * real_bytes_, nullptr};
    cell.dx = dx[k].is_none() ? nullptr : require_real_data("dx", real, dx[k], x_shape, true);
    for (int part = 0; part < state_part_count_; ++part) cell.dstate[part] = state_pointers.parts[part][k];
  }
  run_without_gil([&] { run_backward(job); });
}

}  // namespace pylstm
