// One validated call of the engine. This code is independent of Python.
#pragma once

#include <algorithm>

#include "../kernels.h"

namespace pylstm {

constexpr int kMaxCells = 64, kMaxStateParts = 2;  // per job, and per cell's state

constexpr Index get_byte_size(DataType real) { return real == kFloat64 ? 8 : 4; }

struct Tape;

struct Range {
  Index first, end;
};

// A matrix in the model's floating-point ("real") type and, if it is quantized, in integers too.
struct Operand {
  Matrix real, integer;
  Index input_size, vectors;
  Index gates, blocks;  // vectors per block, and the block count
  DataType dtype;       // of the preferred representation
  Index bytes;          // of that representation
  // These select integers or float32 for each input row. See pylstm.engines.cpu.quantization.
  float error_per_step, error_per_norm, max_error_per_step;
  const float* probes;

  bool is_quantized() const { return dtype >= kInt16; }
  const Matrix& matrix() const { return is_quantized() ? integer : real; }
  Range get_vector_range(Range block_range) const {
    return {block_range.first * gates, std::min(block_range.end * gates, vectors)};
  }
};

struct Cell {
  Index input_size, hidden_size, output_size;
  // `second` is a step's second GEMM, and has no blocks if there is none. It is an LSTM's projection or, for a GRU with
  // reset_after=False, the candidate's rows of R.
  Operand W, R, second;
  CellOptions options;
  bool reverse;
  bool has_finite_r;  // so R times zero is zero

  bool has_residual() const { return W.integer.residual.offsets || R.integer.residual.offsets; }
  bool is_lstm() const { return options.variant == kLstm; }
  int state_part_count() const { return is_lstm() ? 2 : 1; }  // h, and an LSTM's c
  Index get_part_size(int part) const { return part ? hidden_size : output_size; }
  Index slice_alignment() const {
    return is_lstm() ? 1 : kTileVectors;
  }  // in blocks, so that a slice ends at a tile boundary
};

// A view of a SequencePlan, sorted by decreasing length: a sequence's rank is its index in that order. If the tables
// are null, `count` sequences of equal length start `sequence_stride` rows apart.
struct Plan {
  Index count, size, stride, length, sequence_stride;
  const Index *order, *starts, *lengths, *row_indices;

  static Plan create_dense(Index B, Index T, bool time_major) {
    return {B, B * T, time_major ? B : 1, T, time_major ? 1 : T, nullptr, nullptr, nullptr, nullptr};
  }
  Index max_length() const { return count ? get_length(0) : 0; }
  Index get_sequence(Index rank) const { return order ? order[rank] : rank; }
  Index get_length(Index rank) const { return lengths ? lengths[rank] : length; }
  Index get_row(Index rank, Index step, bool reverse) const {
    const Index start = starts ? starts[rank] : rank * sequence_stride;
    const Index position = start + stride * (reverse ? get_length(rank) - 1 - step : step);
    return row_indices ? row_indices[position] : position;
  }
};

// One cell's state, with a contiguous row per sequence. `in` may alias `out`, or be null for zeros if has_finite_r.
struct State {
  const char* in[kMaxStateParts];
  char* out[kMaxStateParts];
};

// How a thread group schedules chunks and layers. Each value is documented in task.h.
enum Schedule { kLockstep, kPipeline, kInterleaved, kScheduleCount };

// pylstm.engines.cpu.strategy lists candidates, and an Autotuner selects one. Results are independent of the choice.
struct ParallelStrategy {
  int thread_count;
  int slice_count;  // threads per group. The threads of a group run the same sequences.
  Schedule schedule;
  Index max_sequences;             // per task
  Index max_chunk_rows;            // per input GEMM
  Index prefetch_threshold_bytes;  // a thread prefetches its weights if they are larger than this
  double serial_seconds;           // the estimated time on one thread
};

// Unidirectional or bidirectional layers. `cells` and `states` are in state order.
struct Job {
  const Kernels* kernels;
  DataType real;
  const Cell* const* cells;
  int layer_count, direction_count;
  const State* states;
  Plan plan;
  Index first_step, end_step;
  const char* x;
  char *y, *cell_states;  // may be null. cell_states requires a single layer.
  const Tape* tapes;      // one per direction of a single layer of standard cells, or null
  ParallelStrategy strategy;
};

// x and y have `rows` rows. Throws only std::bad_alloc.
void run_forward(const Job& job, Index rows);

}  // namespace pylstm
