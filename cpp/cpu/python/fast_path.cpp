// Complete calls on contiguous arrays, which bypass Python's validation and the driver.
#include <pybind11/stl.h>

#include "group.h"

namespace pylstm {

py::object Group::allocate_state_part(int part, const Shape& batch) const {
  const Index count = cells_.size(), size = cells_[0]->get_part_size(part);
  if (has_uniform_sizes_) {
    return allocate_array(job_template_.real, batch.rank ? Shape{count, batch.extents[0], size} : Shape{count, size});
  }
  py::tuple arrays(count);
  for (Index k = 0; k < count; ++k) {
    arrays[k] = allocate_array(job_template_.real, batch.append(cells_[k]->get_part_size(part)));
  }
  return std::move(arrays);
}

py::object Group::try_step(py::handle frame, py::handle state, py::handle out, py::handle slots) {
  if (!slots.is_none()) return out.is_none() ? try_step_in_place(frame, state, slots) : py::none();
  const Shape rows = get_leading_shape(job_template_.real, frame);
  if (rows.rank < 0 || rows.rank > 1) return py::none();
  return try_run_plan(frame, rows, rows, Plan::create_dense(rows.size(), 1, false), state, out, true);
}

py::object Group::try_call(py::handle x, py::handle state, py::handle lengths, py::handle offsets, bool time_major,
                           bool output, py::handle mask, py::handle reset) {
  const bool has_flags = !mask.is_none() || !reset.is_none();
  if (PyList_CheckExact(x.ptr())) {
    return has_flags || !lengths.is_none() || !offsets.is_none() ? py::none() : try_call_on_list(x, state, output);
  }
  const Shape rows = get_leading_shape(job_template_.real, x);
  const bool batched = rows.rank == 2;
  if (rows.rank < 1 || rows.rank > 2 || !rows.size()) return py::none();
  const Plan dense_plan = batched ? Plan::create_dense(rows.extents[time_major], rows.extents[!time_major], time_major)
                                  : Plan::create_dense(1, rows.size(), false);
  const Shape batch = batched ? Shape{dense_plan.count} : Shape{};
  if (has_flags) {
    const char *mask_data = get_array_data<bool>(mask, rows), *reset_data = get_array_data<bool>(reset, rows);
    if (mask.is_none() != !mask_data || reset.is_none() != !reset_data) return py::none();
    if (!lengths.is_none() || !offsets.is_none() || !fits_one_chunk(dense_plan)) return py::none();
    const Segments segments(dense_plan, mask_data, reset_data);
    return try_run_plan(x, rows, batch, segments.plan->view, state, py::none(), output,
                        reset_data ? &segments : nullptr);
  }
  if (!offsets.is_none()) {
    const auto plan = batched || !lengths.is_none() ? nullptr : PackedPlan::try_from_offsets(offsets, rows.size());
    return plan ? try_run_plan(x, rows, {plan->view.count}, plan->view, state, py::none(), output) : py::none();
  }
  if (lengths.is_none()) return try_run_plan(x, rows, batch, dense_plan, state, py::none(), output);
  const auto plan = PackedPlan::try_from_lengths(lengths, dense_plan);
  return plan ? try_run_plan(x, rows, batch, plan->view, state, py::none(), output) : py::none();
}

// Concatenates the sequences, and returns y as a list of views.
py::object Group::try_call_on_list(py::handle list, py::handle state, bool output) {
  const py::tuple sequences(py::reinterpret_borrow<py::object>(list));  // a copy, which no other thread can change
  PackedPlan::Table lengths, starts;
  Index rows = 0;
  for (const py::handle sequence : sequences) {
    const Shape shape = get_leading_shape(job_template_.real, sequence);
    if (shape.rank != 1 || !shape.size() || shape.size() > max_rows_ - rows) return py::none();
    starts.push_back(rows), lengths.push_back(shape.size()), rows += shape.size();
  }
  const Index input_size = cells_[0]->input_size, row_bytes = input_size * real_bytes_, count = lengths.size();
  if (!count || *std::max_element(lengths.begin(), lengths.end()) > max_steps_) return py::none();
  const py::object x = allocate_array(job_template_.real, {rows, input_size});
  char* x_data = get_real_data(job_template_.real, x, {rows, input_size}, true);
  for (Index k = 0; k < count; ++k) {
    const char* data = get_real_data(job_template_.real, sequences[k], {lengths[k], input_size});
    if (!data) return py::none();
    std::memcpy(x_data + starts[k] * row_bytes, data, lengths[k] * row_bytes);
  }
  const PackedPlan plan(lengths, starts, std::nullopt, 1, rows);
  const py::object result = try_run_plan(x, {rows}, {count}, plan.view, state, py::none(), output);
  if (result.is_none() || !output) return result;
  const auto [y, final_state] = unpack_pair(result);
  py::list views(count);
  for (Index k = 0; k < count; ++k) views[k] = y[py::slice(starts[k], starts[k] + lengths[k], 1)];
  return py::make_tuple(views, final_state);
}

// The batch size of a batched state, from its first array, or 0.
static Index get_batch_size(DataType real, py::handle state) {
  for (int depth = 0; depth < 2 && PyTuple_CheckExact(state.ptr()) && PyTuple_GET_SIZE(state.ptr()); ++depth) {
    state = PyTuple_GET_ITEM(state.ptr(), 0);
  }
  const Shape shape = get_leading_shape(real, state);
  return shape.rank > 0 ? shape.extents[shape.rank - 1] : 0;
}

py::object Group::try_step_in_place(py::handle frame, py::handle state, py::handle slots) {
  if (!PyList_CheckExact(slots.ptr())) return py::none();
  const Index capacity = get_batch_size(job_template_.real, state);
  std::vector<Index> order;
  order.reserve(PyList_GET_SIZE(slots.ptr()));
  for (const py::handle slot : py::reinterpret_borrow<py::list>(slots)) {
    if (!PyLong_CheckExact(slot.ptr())) return py::none();
    order.push_back(slot.cast<Index>());
    require(order.back() >= 0 && order.back() < capacity, "slot index ", order.back(), " is out of range [0, ",
            capacity, ")");
  }
  const Index B = order.size(), width = get_output_width(&Cell::output_size);
  Plan plan = Plan::create_dense(B, 1, false);
  plan.order = order.data();
  if (!B || !fits_one_chunk(plan)) return py::none();
  Job job = create_job(plan);
  py::object y = allocate_array(job_template_.real, {B, width});
  job.x = get_real_data(job_template_.real, frame, {B, cells_[0]->input_size});
  job.y = get_real_data(job_template_.real, y, {B, width}, true);
  StatePointers pointers;
  if (!job.x || !find_state_pointers(state, {capacity}, true, pointers)) return py::none();
  launch(job, B, &pointers, pointers);
  return py::make_tuple(y, state);
}

// Each segment starts from zeros, except that a sequence's state enters the one that a cell processes first.
void Group::launch_segments(Job& job, Index rows, const Segments& segments, const StatePointers* in,
                            const StatePointers& out) {
  const auto for_each_array = [&](auto visit) {
    for (size_t k = 0; k < cells_.size(); ++k) {
      for (int part = 0; part < state_part_count_; ++part) visit(k, part, cells_[k]->get_part_size(part) * real_bytes_);
    }
  };
  const auto get_end_segment = [&](Index sequence, bool last) { return segments.offsets[sequence + last] - last; };
  const Index batch_size = segments.reset_at_start.size();
  Index total_bytes = 0;
  for_each_array([&](size_t, int, Index row_bytes) { total_bytes += job.plan.count * row_bytes; });
  std::vector<char> buffer(total_bytes);
  StatePointers states;
  char* next = buffer.data();
  for_each_array([&](size_t k, int part, Index row_bytes) {
    char* array = states.parts[part][k] = std::exchange(next, next + job.plan.count * row_bytes);
    for (Index b = 0; in && b < batch_size; ++b) {
      if (segments.reset_at_start[b] && !cells_[k]->reverse) continue;
      const Index segment = get_end_segment(b, cells_[k]->reverse);
      std::memcpy(array + segment * row_bytes, in->parts[part][k] + b * row_bytes, row_bytes);
    }
  });
  launch(job, rows, &states, states);
  for_each_array([&](size_t k, int part, Index row_bytes) {
    for (Index b = 0; b < batch_size; ++b) {
      const Index segment = get_end_segment(b, !cells_[k]->reverse);
      std::memcpy(out.parts[part][k] + b * row_bytes, states.parts[part][k] + segment * row_bytes, row_bytes);
    }
  });
}

py::object Group::try_run_plan(py::handle x, const Shape& rows, const Shape& batch, const Plan& plan, py::handle state,
                               py::handle out, bool output, const Segments* segments) {
  if (!fits_one_chunk(plan) || !plan.count || !plan.get_length(plan.count - 1) || (state.is_none() && !has_finite_r_)) {
    return py::none();
  }
  Job job = create_job(plan);

  const Shape y_shape = rows.append(get_output_width(&Cell::output_size));
  py::object result = py::reinterpret_borrow<py::object>(out);
  if (out.is_none()) {
    py::object state_arrays = allocate_state_part(0, batch);
    if (state_part_count_ > 1) state_arrays = py::make_tuple(state_arrays, allocate_state_part(1, batch));
    result = py::make_tuple(output ? allocate_array(job_template_.real, y_shape, plan.size < rows.size()) : py::none(),
                            state_arrays);
  }
  const auto [y, next_state] = unpack_pair(result);
  StatePointers initial_state, final_state;
  const StatePointers* in = state.is_none() ? nullptr : &initial_state;
  job.x = get_real_data(job_template_.real, x, rows.append(cells_[0]->input_size)),
  job.y = get_real_data(job_template_.real, y, y_shape, true);
  if (!job.x || (output && !job.y) || !find_state_pointers(next_state, batch, true, final_state)) return py::none();
  if ((in && !find_state_pointers(state, batch, false, initial_state)) ||
      (!out.is_none() && has_overlap(job, in, final_state)))
    return py::none();
  segments ? launch_segments(job, rows.size(), *segments, in, final_state) : launch(job, rows.size(), in, final_state);
  return result;
}

// Whether an output of a step overlaps another output or an input. A state array may be updated in place.
bool Group::has_overlap(const Job& job, const StatePointers* in, const StatePointers& out) const {
  struct ByteRange {
    const char* start;
    Index bytes;
    bool intersects(const ByteRange& other) const {
      return other.start && start < other.start + other.bytes && other.start < start + bytes;
    }
  } written[kMaxStateParts * kMaxCells + 1], read[kMaxStateParts * kMaxCells + 1];
  int count = 0;
  const Index bytes_per_column = job.plan.count * real_bytes_;
  for (size_t k = 0; k < cells_.size(); ++k) {
    for (int part = 0; part < state_part_count_; ++part) {
      const Index bytes = bytes_per_column * cells_[k]->get_part_size(part);
      written[count] = {out.parts[part][k], bytes}, read[count++] = {in ? in->parts[part][k] : nullptr, bytes};
    }
  }
  written[count] = {job.y, bytes_per_column * get_output_width(&Cell::output_size)},
  read[count] = {job.x, bytes_per_column * cells_[0]->input_size};
  for (int a = 0; a <= count; ++a) {
    for (int b = 0; b <= count; ++b) {
      const bool in_place = a == b && a < count && written[a].start == read[a].start;
      if ((a < b && written[a].intersects(written[b])) || (!in_place && written[a].intersects(read[b]))) return true;
    }
  }
  return false;
}

}  // namespace pylstm
