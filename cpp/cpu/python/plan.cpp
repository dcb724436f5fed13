#include "plan.h"

#include <algorithm>
#include <optional>

namespace pylstm {
namespace {

using Table = PackedPlan::Table;

// Integers up to 2^24 are exact in float32. Any other value falls back to Python's validation.
bool is_count(double value) { return value >= 0 && value <= 1 << 24 && value == static_cast<Index>(value); }

template <class T>
std::optional<Table> try_copy_array(py::handle value) {
  const py::detail::PyArray_Proxy* array = get_contiguous_array<T>(value);
  if (!array || array->nd != 1) return std::nullopt;
  const T *first = reinterpret_cast<const T*>(array->data), *end = first + array->dimensions[0];
  if (std::is_floating_point_v<T> && !std::all_of(first, end, is_count)) return std::nullopt;
  return Table(first, end);
}

// A 1-D array or a list of integer values, in the common dtypes.
std::optional<Table> try_read_integers(py::handle value) {
  if (!PyList_CheckExact(value.ptr())) {
    for (const auto read :
         {try_copy_array<Index>, try_copy_array<std::int32_t>, try_copy_array<float>, try_copy_array<double>}) {
      if (std::optional<Table> table = read(value)) return table;
    }
    return std::nullopt;
  }
  Table table;
  for (const py::handle item : py::reinterpret_borrow<py::list>(value)) {
    int overflow;
    if (PyLong_CheckExact(item.ptr())) {
      table.push_back(PyLong_AsLongLongAndOverflow(item.ptr(), &overflow));  // -1 on overflow, which is never valid
    } else if (PyFloat_CheckExact(item.ptr()) && is_count(PyFloat_AS_DOUBLE(item.ptr()))) {
      table.push_back(PyFloat_AS_DOUBLE(item.ptr()));
    } else {
      return std::nullopt;
    }
  }
  return table;
}

Table read_integers(const char* name, py::handle value) {
  std::optional<Table> table = try_read_integers(value);
  require(table.has_value(), name, " must be a contiguous 1-D array or a list of integers");
  return std::move(*table);
}

}  // namespace

PackedPlan::PackedPlan(py::handle lengths, py::handle starts, py::handle row_indices, Index stride, Index rows)
    : PackedPlan(read_integers("lengths", lengths), read_integers("starts", starts),
                 row_indices.is_none() ? std::nullopt : std::optional(read_integers("row_indices", row_indices)),
                 stride, rows) {}

PackedPlan::PackedPlan(const Table& lengths, const Table& starts, std::optional<Table> row_indices, Index stride,
                       Index rows)
    : rows(rows), order_(lengths.size()) {
  require(starts.size() == lengths.size(), "starts has ", starts.size(), " items, but lengths has ", lengths.size());
  require(stride > 0 && rows >= 0, "stride must be positive and rows non-negative, but they are ", stride, " and ",
          rows);
  if (row_indices) row_indices_ = std::move(*row_indices);
  for (const Index row : row_indices_) require_in_range("an item of row_indices", row, 0, rows - 1);
  const Index positions = row_indices ? row_indices_.size() : rows;

  std::iota(order_.begin(), order_.end(), 0);
  std::stable_sort(order_.begin(), order_.end(), [&](Index a, Index b) { return lengths[a] > lengths[b]; });
  lengths_.reserve(order_.size()), starts_.reserve(order_.size());
  Index size = 0;
  for (const Index sequence : order_) {
    const Index length = lengths[sequence], start = starts[sequence];
    const bool is_in_bounds =
        start >= 0 && start < positions && length > 0 && length - 1 <= (positions - 1 - start) / stride;
    require((!length || is_in_bounds) && length <= positions - size, "sequence ", sequence, " (start ", start,
            ", length ", length, ", stride ", stride, ") does not fit in ", positions, " rows");
    lengths_.push_back(length), starts_.push_back(start), size += length;
  }
  view = {static_cast<Index>(order_.size()),
          size,
          stride,
          0,
          0,
          order_.data(),
          starts_.data(),
          lengths_.data(),
          row_indices_.empty() ? nullptr : row_indices_.data()};
}

std::unique_ptr<PackedPlan> PackedPlan::try_from_lengths(py::handle value, const Plan& dense_plan) {
  const std::optional<Table> lengths = try_read_integers(value);
  if (!lengths || static_cast<Index>(lengths->size()) != dense_plan.count) return nullptr;
  Table starts;
  for (const Index length : *lengths) {
    if (length < 0 || length > dense_plan.length) return nullptr;
    starts.push_back(starts.size() * dense_plan.sequence_stride);
  }
  return std::unique_ptr<PackedPlan>(
      new PackedPlan(*lengths, starts, std::nullopt, dense_plan.stride, dense_plan.size));
}

std::unique_ptr<PackedPlan> PackedPlan::try_from_offsets(py::handle value, Index rows) {
  std::optional<Table> offsets = try_read_integers(value);
  if (!offsets || offsets->empty() || offsets->front() || offsets->back() != rows) return nullptr;
  if (!std::is_sorted(offsets->begin(), offsets->end())) return nullptr;
  Table lengths(offsets->size() - 1);
  std::transform(offsets->begin() + 1, offsets->end(), offsets->begin(), lengths.begin(), std::minus<Index>());
  offsets->pop_back();
  return std::unique_ptr<PackedPlan>(new PackedPlan(lengths, *offsets, std::nullopt, 1, rows));
}

}  // namespace pylstm
