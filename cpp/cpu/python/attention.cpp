// Products of two activations, and dot-product attention, on the engine's kernels and thread pool.
#include "attention.h"

#include <limits>

#include "../threads/parallel.h"
#include "dynamic_matrix.h"

namespace pylstm {
namespace {

constexpr Index kBlockRows = DynamicMatrix::kBlockRows;

// A contiguous array of shape (samples, rows, columns).
struct MatrixBatch {
  MatrixBatch(const char* name, const Packed& type, py::handle value) {
    const py::detail::PyArray_Proxy* array =
        type.real == kFloat64 ? get_contiguous_array<double>(value) : get_contiguous_array<float>(value);
    require(array && array->nd == 3, name, " must be a contiguous float", 8 * type.real_bytes(), " array of rank 3");
    data = array->data, element_bytes = type.real_bytes();
    samples = array->dimensions[0], rows = array->dimensions[1], columns = array->dimensions[2];
    require(samples && rows && columns, name, " must not be empty");
  }
  RowView get_rows(Index sample, Index row = 0, Index column = 0) const {
    return {data + ((sample * rows + row) * columns + column) * element_bytes, columns * element_bytes, nullptr};
  }

  char* data;
  Index element_bytes, samples, rows, columns;
};

// Divides [0, unit_count) among threads, and calls work(first, end, scratch) for each range.
template <class Work>
void run_units(Index unit_count, double vector_products, Index scratch_bytes, int threads, Work work) {
  constexpr double kSecondsPerVectorProduct = 0.2e-9, kMinSecondsPerThread = 10e-6;
  require_in_range("threads", threads, 1, kMaxThreads);
  const double seconds = kSecondsPerVectorProduct * vector_products;
  const Index tasks = std::clamp<Index>(seconds / kMinSecondsPerThread, 1, std::min<Index>(threads, unit_count));
  const Index task_bytes = round_up(scratch_bytes, kFalseSharingBytes);
  const Buffer scratch(tasks * task_bytes);
  const auto run_tasks = [&] {
    ThreadLease lease(tasks, seconds, false);
    const FloatModeGuard float_modes;
    parallel_for(lease, tasks, [&](Index task) {
      work(unit_count * task / tasks, unit_count * (task + 1) / tasks, scratch.data() + task * task_bytes);
    });
  };
  seconds < kMinSecondsPerThread ? run_tasks() : run_without_gil(run_tasks);
}

// Replaces each row of `scores`, the output of `keys`, by softmax(scale * row). With `accumulate`, the first row
// instead receives the sum of all the results.
template <class T>
void apply_softmax(const Packed& type, const DynamicMatrix& keys, const RowView& scores, Index rows, Index columns,
                   T scale, bool accumulate) {
  typedef T Vector __attribute__((vector_size(16)));  // the baseline instruction set
  constexpr Index kLanes = 16 / sizeof(T);
  const Index vectors = ceil_div(columns, kLanes);
  const auto get_row = [&](Index row) { return reinterpret_cast<Vector*>(scores.base + row * scores.stride); };
  const auto fill_padding = [&](Vector* row, T value) {
    for (Index lane = columns - (vectors - 1) * kLanes; lane < kLanes; ++lane) row[vectors - 1][lane] = value;
  };
  for (Index index = 0; index < rows; ++index) {
    Vector* row = get_row(index);
    fill_padding(row, row[0][0]);
    Vector maxima = row[0] * scale;
    for (Index k = 0; k < vectors; ++k) row[k] *= scale, maxima = row[k] > maxima ? row[k] : maxima;
    T maximum = maxima[0];
    for (Index lane = 1; lane < kLanes; ++lane) maximum = std::max<T>(maximum, maxima[lane]);
    for (Index k = 0; k < vectors; ++k) row[k] -= maximum;
  }
  // The step of a plain RNN is activation(z + q), which gives the engine's vectorized exponential.
  CellOptions options{};
  options.variant = kRnn, options.candidate.function = kExponential;
  options.gate_clip = std::numeric_limits<double>::infinity();
  options.last_block = keys.count_vectors() - 1, options.last_bytes = type.kernels->vector_bytes;
  type.kernels->apply_gates[type.real](
      options, {scores.base, keys.get_zero_row(), scores.base, scores.base, scores.stride, 0, scores.stride,
                scores.stride, rows, 0, keys.count_vectors()});
  for (Index index = 0; index < rows; ++index) {
    Vector *row = get_row(index), *first_row = get_row(0), sums{};
    fill_padding(row, 0);
    for (Index k = 0; k < vectors; ++k) sums += row[k];
    T sum = 0;
    for (Index lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    const T factor = 1 / sum;
    if (accumulate && index) {
      for (Index k = 0; k < vectors; ++k) first_row[k] += row[k] * factor;
    } else {
      for (Index k = 0; k < vectors; ++k) row[k] *= factor;
    }
  }
}

template <class T>
void add_scaled_row(const char* source, char* target, Index count, double factor) {
  for (Index k = 0; k < count; ++k)
    reinterpret_cast<T*>(target)[k] += reinterpret_cast<const T*>(source)[k] * T(factor);
}

}  // namespace

py::object batched_matmul(const std::string& isa, bool float64, py::handle a_array, bool transpose_a,
                          py::handle b_array, bool transpose_b, int threads) {
  const Packed type(isa, float64);
  const MatrixBatch a("a", type, a_array), b("b", type, b_array);
  const Index rows = transpose_a ? a.columns : a.rows, depth = transpose_a ? a.rows : a.columns;
  const Index columns = transpose_b ? b.rows : b.columns, blocks = ceil_div(rows, kBlockRows);
  require(a.samples == b.samples && depth == (transpose_b ? b.columns : b.rows), "cannot multiply ",
          Shape{a.samples, a.rows, a.columns}, " by ", Shape{b.samples, b.rows, b.columns});
  py::object result = allocate_array(type.real, {a.samples, rows, columns});
  const MatrixBatch y("y", type, result);
  const DynamicMatrix layout(type, depth, columns);
  const auto multiply_blocks = [&](Index first, Index end, char* scratch) {
    DynamicMatrix matrix = layout;
    const RowView transposed{matrix.assign_scratch(scratch), depth * a.element_bytes, nullptr};
    for (Index unit = first; unit < end; ++unit) {
      const Index sample = unit / blocks, row = unit % blocks * kBlockRows, count = std::min(kBlockRows, rows - row);
      if (unit == first || !row) matrix.pack_panels(b.get_rows(sample).base, b.get_rows(sample).stride, transpose_b);
      if (transpose_a) {
        type.kernels->gradients[type.real].transpose(a.get_rows(sample, 0, row), transposed, depth, count, false);
      }
      const RowView product = matrix.multiply_rows(transpose_a ? transposed : a.get_rows(sample, row), count);
      type.kernels->copy_rows[type.real](product, y.get_rows(sample, row), count, columns, 0);
    }
  };
  run_units(a.samples * blocks, 1.0 * a.samples * rows * depth * layout.count_vectors(),
            layout.get_scratch_bytes() + transpose_a * kBlockRows * depth * a.element_bytes, threads, multiply_blocks);
  return result;
}

py::object compute_attention(const std::string& isa, bool float64, py::handle query_array, py::handle key_array,
                             py::handle value_array, Index head_count, double scale, bool average_queries,
                             int threads) {
  const Packed type(isa, float64);
  const MatrixBatch query("query", type, query_array), key("key", type, key_array), value("value", type, value_array);
  require(key.samples == query.samples && value.samples == query.samples && key.columns == query.columns &&
              value.rows == key.rows,
          "query, key and value must have shapes (B, Tq, D), (B, Tk, D) and (B, Tk, Dv)");
  require(head_count > 0 && key.columns % head_count == 0 && value.columns % head_count == 0,
          "head_count must divide the widths of key and value, but is ", head_count);
  py::object result =
      allocate_array(type.real, {query.samples, average_queries ? 1 : query.rows, value.columns}, average_queries);
  const MatrixBatch y("y", type, result);
  const Index key_size = key.columns / head_count, value_size = value.columns / head_count;
  const DynamicMatrix key_layout(type, key_size, key.rows), value_layout(type, key.rows, value_size);
  const auto run_heads = [&](Index first, Index end, char* scratch) {
    DynamicMatrix keys = key_layout, values = value_layout;
    values.assign_scratch(keys.assign_scratch(scratch));
    for (Index unit = first; unit < end; ++unit) {
      const Index sample = unit / head_count, head = unit % head_count;
      const RowView key_rows = key.get_rows(sample, 0, head * key_size);
      const RowView value_rows = value.get_rows(sample, 0, head * value_size);
      keys.pack_panels(key_rows.base, key_rows.stride, true);
      values.pack_panels(value_rows.base, value_rows.stride, false);
      for (Index row = 0; row < query.rows; row += kBlockRows) {
        const Index count = std::min(kBlockRows, query.rows - row);
        const RowView scores = keys.multiply_rows(query.get_rows(sample, row, head * key_size), count);
        float64 ? apply_softmax<double>(type, keys, scores, count, key.rows, scale, average_queries)
                : apply_softmax<float>(type, keys, scores, count, key.rows, scale, average_queries);
        const RowView product = values.multiply_rows(scores, average_queries ? 1 : count);
        const RowView out = y.get_rows(sample, average_queries ? 0 : row, head * value_size);
        if (!average_queries) {
          type.kernels->copy_rows[type.real](product, out, count, value_size, 0);
        } else {
          (float64 ? add_scaled_row<double> : add_scaled_row<float>)(product.base, out.base, value_size,
                                                                     1.0 / query.rows);
        }
      }
    }
  };
  run_units(query.samples * head_count,
            1.0 * query.samples * query.rows * key.rows * ceil_div(key.columns + value.columns, type.lanes()),
            key_layout.get_scratch_bytes() + value_layout.get_scratch_bytes(), threads, run_heads);
  return result;
}

}  // namespace pylstm
