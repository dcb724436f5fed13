// One task's chunks: their row addresses, input GEMMs and results. The steps are in recurrence.h. x and y are accessed
// in place, and a sequence that has ended costs nothing.
#pragma once

#include <cstring>

#include "chunk.h"
#include "multiply.h"

namespace pylstm {

class TaskContext {
 public:
  // Each thread reads 1 / `slice_count` of the weights.
  TaskContext(const Job& job, const Scratch& scratch, const Subset& subset, char* group_scratch, char* thread_scratch,
              int slice_count)
      : job_(job),
        kernels_(*job.kernels),
        scratch_(scratch),
        subset_(subset),
        group_scratch_(group_scratch),
        thread_scratch_(thread_scratch),
        real_bytes_(get_byte_size(job.real)),
        end_(std::min(job.end_step, get_length(0))),
        slice_count_(slice_count),
        sequences_(reinterpret_cast<Index*>(thread_scratch + scratch.sequence_list)) {
    for (int k = 0; k < job.layer_count; ++k) {
      weight_bytes_ += get_cell(k).W.bytes + get_cell(k).R.bytes + get_cell(k).second.bytes;
    }
    for (Index i = 0; i < subset.count; ++i) sequences_[i] = job.plan.get_sequence(get_rank(i));
  }

  const Cell& get_cell(int layer) const { return *job_.cells[layer + subset_.direction]; }
  Index get_dense_row_count() const { return subset_.count * (end_ - job_.first_step); }  // if no sequence ends early
  bool is_last(const Chunk& chunk) const { return chunk.start + chunk.steps == end_; }

  // The chunk after `previous_chunk`, or the first: as many steps as fit the scratch memory. Its tables use `slot`.
  Chunk create_next_chunk(const Chunk* previous_chunk, int slot, Index spare_rows = 0) const {
    Index* row_indices = reinterpret_cast<Index*>(thread_scratch_ + scratch_.tables + slot * scratch_.table_stride);
    Chunk chunk{job_.first_step, 0, row_indices, row_indices + scratch_.rows, 0, 0};
    Index active_count = subset_.count, rows = 0;
    if (previous_chunk) {
      chunk.start = previous_chunk->start + previous_chunk->steps, chunk.parity = previous_chunk->parity ^ 1;
      if (previous_chunk->steps) {
        chunk.previous_offset = previous_chunk->offsets[previous_chunk->steps - 1],
        active_count = previous_chunk->rows() - chunk.previous_offset;
      }
    }
    const Plan plan = job_.plan;
    const bool reverse = get_cell(0).reverse;
    chunk.offsets[0] = 0;
    for (Index step = chunk.start; step < end_; ++step) {
      while (plan.get_length(get_rank(active_count - 1)) <= step) --active_count;
      if (rows && rows + active_count > scratch_.rows - spare_rows) break;
      if (rows && !plan.row_indices) {
        const Index* const previous = row_indices + chunk.offsets[chunk.steps - 1];
        for (Index i = 0; i < active_count; ++i) {
          row_indices[rows + i] = previous[i] + (reverse ? -plan.stride : plan.stride);
        }
      } else {
        for (Index i = 0; i < active_count; ++i) row_indices[rows + i] = plan.get_row(get_rank(i), step, reverse);
      }
      rows += active_count;
      chunk.offsets[++chunk.steps] = rows;
    }
    return chunk;
  }

  void compute_input_gemm(const Chunk& chunk, int layer, Range rows, Slice slice) const {
    multiply(kernels_, get_cell(layer).W, get_input_gemm(chunk, layer, rows, slice), scratch_, thread_scratch_);
  }

  // Prepares the same GEMM in the slice's memory, for incremental evaluation.
  void prepare_input_gemm(const Chunk& chunk, int layer, Slice slice) const {
    const Operand& W = get_cell(layer).W;
    char* const memory = get_slice_memory(slice);
    GemmArgs args = get_input_gemm(chunk, layer, {0, chunk.rows()}, slice);
    if (W.is_quantized()) args = quantize_input(kernels_, W, args, scratch_.pending_quantization, memory);
    const Index height = kernels_.interleaved_rows, row_blocks = ceil_div(args.rows, height), depth = W.matrix().depth;
    const Index terms = ceil_div(args.end_vector - args.first_vector, kInterleavedVectors) * row_blocks * depth;
    pack_input_rows(args.in, args.rows, depth * real_bytes_, height, memory + scratch_.packed_input);
    const PartialGemm whole_gemm{
        &W.matrix(), args, 0, terms, memory + scratch_.packed_input, memory + scratch_.saved_sums};
    new (memory + scratch_.pending_gemm) PendingGemm{whole_gemm, W.dtype};
  }

  const PendingGemm& get_pending_gemm(Slice slice) const {
    return *reinterpret_cast<const PendingGemm*>(get_slice_memory(slice) + scratch_.pending_gemm);
  }

  void write_output(const Chunk& chunk, Range rows) const {
    if (!job_.y) return;
    const int last_layer = job_.layer_count - 1;
    const RowView y = get_result_rows(job_.y, &Cell::output_size, chunk.row_indices + rows.first);
    kernels_.copy_rows[job_.real](get_h_rows(last_layer, chunk.parity, rows.first), y, rows.end - rows.first,
                                  get_cell(last_layer).output_size, 0);
  }

  // Writes the final h of those `sequences` that end in this chunk. Every slice reads the initial h, which may alias
  // it, so unlike c it is written only after the chunk's last step.
  void write_final_h(const Chunk& chunk, int layer, Range sequences) const {
    const Index h_bytes = get_cell(layer).output_size * real_bytes_;
    for (Index i = sequences.end - 1; i >= sequences.first; --i) {
      const Index last = std::min(get_length(i), end_) - 1 - chunk.start;
      if (last >= chunk.steps) break;
      std::memcpy(get_state(layer).out[0] + sequences_[i] * h_bytes,
                  get_h_rows(layer, chunk.parity, chunk.offsets[last] + i).base, h_bytes);
    }
  }

 private:
  friend class Recurrence;

  const Scratch::Layer& get_layout(int layer) const { return scratch_.layers[layer + subset_.direction]; }
  const State& get_state(int layer) const { return job_.states[layer + subset_.direction]; }
  Index get_rank(Index i) const { return subset_.first + i * subset_.rank_stride; }
  Index get_length(Index i) const { return job_.plan.get_length(get_rank(i)); }
  bool exceeds_cache(Index bytes) const { return bytes > job_.strategy.prefetch_threshold_bytes * slice_count_; }

  RowView get_shared_rows(Index offset, Index row, Index stride) const {
    return {group_scratch_ + offset + row * stride, stride, nullptr};
  }
  char* get_slice_memory(Slice slice) const {
    return group_scratch_ + scratch_.first_slice + slice.index * scratch_.slice.size;
  }
  // Rows that store only the slice's blocks, offset so that they are indexed by the layer's block indices.
  RowView get_slice_rows(Slice slice, Index block_bytes, Index offset, Index row, Index stride) const {
    return {get_slice_memory(slice) + offset - slice.blocks.first * block_bytes + row * stride, stride, nullptr};
  }
  RowView get_z_rows(const Chunk& chunk, int layer, Index row, Slice slice) const {
    return get_slice_rows(slice, get_cell(layer).W.gates * kernels_.vector_bytes, get_layout(layer).z[chunk.parity],
                          row, get_layout(layer).z_stride);
  }
  RowView get_q_rows(int layer, const Operand& matrix, Slice slice) const {
    return get_slice_rows(slice, matrix.gates * kernels_.vector_bytes, get_layout(layer).q, 0,
                          get_layout(layer).z_stride);
  }
  RowView get_c_rows(int layer, Slice slice) const {
    return get_slice_rows(slice, kernels_.vector_bytes, get_layout(layer).c, 0, get_layout(layer).c_stride);
  }
  // Later rows have lower addresses. So when a core reads one step, its hardware prefetcher fetches the previous step,
  // and not the one that another core is writing.
  RowView get_h_rows(int layer, int parity, Index row) const {
    return get_shared_rows(get_layout(layer).h[parity] + (scratch_.rows - 1) * get_layout(layer).h_stride, row,
                           -get_layout(layer).h_stride);
  }
  RowView second_input(int layer) const {
    return get_shared_rows(get_layout(layer).second_input, 0, get_layout(layer).second_input_stride);
  }

  GemmArgs get_input_gemm(const Chunk& chunk, int layer, Range rows, Slice slice) const {
    const RowView x{const_cast<char*>(job_.x), get_cell(0).input_size * real_bytes_, chunk.row_indices + rows.first};
    const RowView in = layer ? get_h_rows(layer - 1, chunk.parity, rows.first) : x,
                  z = get_z_rows(chunk, layer, rows.first, slice);
    const Range vectors = get_cell(layer).W.get_vector_range(slice.blocks);
    return {in, z, rows.end - rows.first, vectors.first, vectors.end, false, exceeds_cache(weight_bytes_), nullptr};
  }

  // This direction's columns of the indexed rows of y or of cell_states.
  RowView get_result_rows(char* result, Index Cell::* width, const Index* row_indices) const {
    const Index forward = job_.direction_count == 2 ? job_.cells[0]->*width : 0;
    const Index total = forward + job_.cells[job_.layer_count * job_.direction_count - 1]->*width;
    return {result + subset_.direction * forward * real_bytes_, total * real_bytes_, row_indices};
  }

  const Job& job_;
  const Kernels& kernels_;
  const Scratch& scratch_;
  const Subset subset_;
  char *const group_scratch_, *const thread_scratch_;
  const Index real_bytes_, end_;
  const int slice_count_;
  Index* const sequences_;  // each sequence's row of the state
  Index weight_bytes_ = 0;
};

}  // namespace pylstm
