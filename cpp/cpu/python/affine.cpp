// A dense layer on the engine's GEMM kernel and thread pool, so that no BLAS threads compete for the cores.
#include "../threads/parallel.h"
#include "packed.h"

namespace pylstm {
namespace {

// The size of one task.
constexpr Index kRows = 48, kVectors = 16;
constexpr double kSecondsPerVector = 0.2e-9, kMinParallelSeconds = 8e-6;  // per multiply-add, and per call

struct AffineJob {
  const PackedMatrix& packed;
  const char* x;
  char* y;
  Index rows, column_tasks, task_count;

  void run(Index task) const {
    alignas(64) char sums[kRows * kVectors * 64];
    const Index vector_bytes = packed.kernels->vector_bytes, stride = kVectors * vector_bytes;
    const Index x_bytes = packed.matrix.input_size * packed.real_bytes(),
                y_bytes = packed.output_size * packed.real_bytes();
    const Index row = task / column_tasks * kRows, count = std::min(kRows, rows - row);
    const Index vector = task % column_tasks * kVectors, vectors = std::min(kVectors, packed.matrix.vectors - vector);
    const Index column_offset = vector * vector_bytes;
    Matrix columns = packed.matrix.real;
    columns.weights += column_offset * columns.depth, columns.bias += column_offset;
    const RowView in{const_cast<char*>(x) + row * x_bytes, x_bytes, nullptr};
    packed.kernels->by_dtype[packed.real].gemm(columns,
                                               {in, {sums, stride, nullptr}, count, 0, vectors, false, false, nullptr});
    for (Index i = 0; i < count; ++i) {
      std::memcpy(y + (row + i) * y_bytes + column_offset, sums + i * stride,
                  std::min(stride, y_bytes - column_offset));
    }
  }
};

}  // namespace

py::object PackedMatrix::try_apply(py::handle x, int threads) const {
  require_in_range("threads", threads, 1, kMaxThreads);
  const Shape leading = get_leading_shape(real, x);
  const char* data = leading.rank < 0 ? nullptr : get_real_data(real, x, leading.append(matrix.input_size));
  if (!data) return py::none();
  py::object y = allocate_array(real, leading.append(output_size));
  const Index rows = leading.size(), column_tasks = round_up(matrix.vectors, kVectors) / kVectors;
  AffineJob job{*this, data,         get_real_data(real, y, leading.append(output_size)),
                rows,  column_tasks, round_up(rows, kRows) / kRows * column_tasks};
  const double seconds = kSecondsPerVector * rows * matrix.input_size * std::max<Index>(matrix.vectors, 2);
  const auto work = [&] {
    ThreadLease lease(seconds < kMinParallelSeconds ? 1 : std::min<Index>(threads, job.task_count), seconds, false);
    const FloatModeGuard float_modes;
    parallel_for(lease, job.task_count, [&](Index task) { job.run(task); });
  };
  seconds < kMinParallelSeconds ? work() : run_without_gil(work);
  return y;
}

}  // namespace pylstm
