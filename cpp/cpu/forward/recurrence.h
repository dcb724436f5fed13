// The steps of one chunk in one layer, for one slice of the hidden units: the recurrent GEMM, and then the gates.
#pragma once

#include "../backward/tape.h"
#include "task_context.h"

namespace pylstm {

// Computing the addresses takes longer than a small cell's step, so the constructor does it once per chunk.
class Recurrence {
 public:
  Recurrence(const TaskContext& task, const Chunk& chunk, int layer, Slice slice)
      : task_(task),
        job_(task.job_),
        kernels_(task.kernels_),
        chunk_(chunk),
        cell_(task.get_cell(layer)),
        layer_(layer),
        slice_(slice),
        vectors_(cell_.R.get_vector_range(slice.blocks)),
        z_(task.get_z_rows(chunk, layer, 0, slice)),
        q_(cell_.is_lstm() ? z_ : task.get_q_rows(layer, cell_.R, slice)),
        c_(task.get_c_rows(layer, slice)),
        h_(task.get_h_rows(layer, chunk.parity, 0)),
        alternates_column_order_(cell_.R.bytes > kMinL1Bytes * task.slice_count_),
        exceeds_cache_(task.exceeds_cache(cell_.R.bytes + cell_.second.bytes)) {}

  // Runs step s up to any second GEMM, interleaved with `pending`, a part of a later input GEMM.
  __attribute__((always_inline)) void run_step(Index s, const PendingGemm* pending = nullptr) const {
    const Index rows = chunk_.get_step_rows(s), step = chunk_.start + s;
    const RowView z = get_step_rows(z_, s), h = cell_.second.blocks ? task_.second_input(layer_) : get_step_rows(h_, s);
    const RowView previous_h = s ? get_step_rows(h_, s - 1) : load_initial_state();
    if (task_.slice_count_ > 1 && step != job_.first_step) prefetch_remote_lines(previous_h, h, rows, slice_.blocks);
    RowView q = cell_.is_lstm() ? z : q_;
    if (previous_h.base) {
      // Reverse the column order on odd steps: the weights that were read last are still cached.
      const bool reverse_columns = alternates_column_order_ && step % 2,
                 prefetch = s ? exceeds_cache_ : task_.exceeds_cache(task_.weight_bytes_);
      multiply(kernels_, cell_.R,
               {previous_h, q, rows, vectors_.first, vectors_.end, reverse_columns, prefetch, nullptr}, task_.scratch_,
               task_.thread_scratch_, pending);
    } else {
      if (pending) kernels_.by_dtype[pending->dtype].multiply_interleaved(nullptr, nullptr, pending->partial);
      q = {const_cast<char*>(cell_.R.real.bias), 0, nullptr};
    }
    if (job_.tapes) {
      kernels_.gradients[job_.real].apply_gates(cell_.options, get_step_args(z, q, h, rows), get_records(s, 0),
                                                tape().unprojected);
    } else {
      kernels_.apply_gates[job_.real](cell_.options, get_step_args(z, q, h, rows));
    }
    const bool may_end_sequence = s + 1 == chunk_.steps || chunk_.get_step_rows(s + 1) < rows;
    if ((may_end_sequence || job_.cell_states) && cell_.is_lstm()) write_c(s);
  }

  // The rest of step s, if it has a second GEMM. For a GRU, the slice must be the same as in `run_step`.
  void finish_step(Index s) const {
    const Index rows = chunk_.get_step_rows(s);
    const RowView h = get_step_rows(h_, s), q = cell_.is_lstm() ? h : task_.get_q_rows(layer_, cell_.second, slice_);
    const Range vectors = cell_.second.get_vector_range(slice_.blocks);
    multiply(kernels_, cell_.second,
             {task_.second_input(layer_), q, rows, vectors.first, vectors.end, false, exceeds_cache_, nullptr},
             task_.scratch_, task_.thread_scratch_);
    kernels_.finish_step[job_.real](cell_.options, get_step_args(get_step_rows(z_, s), q, h, rows));
    if (!job_.tapes) return;
    const RowView saved_h = get_records(s, tape().h);
    const Range bytes{slice_.blocks.first * kernels_.vector_bytes, slice_.blocks.end * kernels_.vector_bytes};
    for (Index i = 0; i < rows; ++i) copy_range(saved_h.base + i * saved_h.stride, h.base + i * h.stride, bytes);
  }

  // Runs steps [first, end) in one loop, or returns false if the cell is not small and standard. The steps must have
  // one sequence, and exclude its first and last step. The slice must have all hidden units.
  bool try_run_small_cell(Index first, Index end) const {
    const bool is_standard = cell_.options.is_standard && !cell_.second.blocks && cell_.R.dtype == kFloat32;
    const SmallCellArgs steps{get_step_rows(z_, first).base,
                              c_.base,
                              get_step_rows(h_, first).base,
                              get_step_rows(h_, first - 1).base,
                              z_.stride,
                              h_.stride,
                              end - first};
    return is_standard && !job_.tapes && !job_.cell_states &&
           kernels_.run_small_cell(cell_.R.real, cell_.R.vectors, cell_.options, steps);
  }

  // Prefetches the h that other cores have written in step s.
  void prefetch_h(Index s) const {
    prefetch_remote_lines(get_step_rows(h_, s), get_step_rows(h_, s), chunk_.get_step_rows(s), {0, 0});
  }

 private:
  static constexpr Index kMaxPrefetchRows = 12, kMinL1Bytes = 20 << 10;

  RowView get_step_rows(const RowView& chunk_rows, Index s) const {
    return {chunk_rows.base + chunk_.offsets[s] * chunk_rows.stride, chunk_rows.stride, nullptr};
  }
  const Tape& tape() const { return job_.tapes[task_.subset_.direction]; }
  RowView get_records(Index s, Index offset) const {
    return tape().get_records(chunk_.start + s, task_.subset_.first, task_.subset_.rank_stride, offset);
  }
  StepArgs get_step_args(RowView z, RowView q, RowView h, Index rows) const {
    return {z.base,           q.base,    c_.base,  h.base, z.stride,
            q.stride,         c_.stride, h.stride, rows,   slice_.blocks.first,
            slice_.blocks.end};
  }

  // The bytes of a row of c that the slice holds.
  Range get_slice_bytes() const {
    return {slice_.blocks.first * kernels_.vector_bytes,
            std::min(cell_.hidden_size * task_.real_bytes_, slice_.blocks.end * kernels_.vector_bytes)};
  }
  static void copy_range(char* destination, const char* source, Range bytes) {
    std::memcpy(destination + bytes.first, source + bytes.first, bytes.end - bytes.first);
  }

  // Returns the h that precedes the chunk, or null if it is zero. In a job's first chunk, also loads the slice's c, or
  // a GRU's copy of h.
  RowView load_initial_state() const {
    if (chunk_.start != job_.first_step) return task_.get_h_rows(layer_, chunk_.parity ^ 1, chunk_.previous_offset);
    const Index vector = kernels_.vector_bytes, h_bytes = cell_.output_size * task_.real_bytes_;
    const State& state = task_.get_state(layer_);
    const char* const last_part = state.in[cell_.state_part_count() - 1];
    const Index first_cleared_block =
        last_part ? slice_.blocks.end - 1 : slice_.blocks.first;  // always clear the padding lanes
    bool h_is_zero = cell_.has_finite_r;
    for (Index i = 0; i < task_.subset_.count; ++i) {
      char* const c = c_.base + i * c_.stride;
      std::memset(c + first_cleared_block * vector, 0, (slice_.blocks.end - first_cleared_block) * vector);
      if (!last_part) continue;
      copy_range(c, last_part + task_.sequences_[i] * cell_.hidden_size * task_.real_bytes_, get_slice_bytes());
      const char* h = state.in[0] + task_.sequences_[i] * h_bytes;
      h_is_zero = h_is_zero && !h[0] && !std::memcmp(h, h + 1, h_bytes - 1);
    }
    return {h_is_zero ? nullptr : const_cast<char*>(state.in[0]), h_bytes, task_.sequences_};
  }

  // Writes c to cell_states, if requested, and to the state of the sequences that end at step s.
  void write_c(Index s) const {
    const Index rows = chunk_.get_step_rows(s);
    const auto write = [&](char* destination, Index i) {
      copy_range(destination, c_.base + i * c_.stride, get_slice_bytes());
    };
    for (Index i = 0; job_.cell_states && i < rows; ++i) {
      const RowView cell_states = task_.get_result_rows(job_.cell_states, &Cell::hidden_size, nullptr);
      write(cell_states.base + chunk_.row_indices[chunk_.offsets[s] + i] * cell_states.stride, i);
    }
    for (Index i = rows - 1; i >= 0 && std::min(task_.get_length(i), task_.end_) == chunk_.start + s + 1; --i) {
      write(task_.get_state(layer_).out[1] + task_.sequences_[i] * cell_.hidden_size * task_.real_bytes_, i);
    }
  }

  // Other cores have just written h, and were the last to read the lines that this step writes. Prefetch both.
  void prefetch_remote_lines(const RowView& read, const RowView& written, Index rows, Range blocks) const {
    const Index bytes = cell_.output_size * task_.real_bytes_, vector = kernels_.vector_bytes;
    for (Index i = 0; rows <= kMaxPrefetchRows && i < rows; ++i) {
      for (Index offset = 0; offset < bytes; offset += kCacheLineBytes) {
        __builtin_prefetch(read.base + i * read.stride + offset);
      }
      for (Index offset = blocks.first * vector; offset < blocks.end * vector; offset += kCacheLineBytes) {
        prefetch_to_write(written.base + i * written.stride + offset);
      }
    }
  }

  const TaskContext& task_;
  const Job& job_;
  const Kernels& kernels_;
  const Chunk& chunk_;
  const Cell& cell_;
  const int layer_;
  const Slice slice_;
  const Range vectors_;
  const RowView z_, q_, c_, h_;  // z and h start at the chunk's first row
  const bool alternates_column_order_, exceeds_cache_;
};

}  // namespace pylstm
