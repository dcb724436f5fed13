#include "linear_gradient.h"

#include <cstring>

namespace pylstm {

LinearGradient::LinearGradient(const Kernels& kernels, DataType real, const Parameter& parameter, Index width,
                               Range inputs, std::vector<Index> outputs, bool propagates, int shard_count,
                               Layout& memory)
    : kernels_(&kernels),
      gradient_kernels_(&kernels.gradients[real]),
      real_(real),
      parameter_(parameter),
      outputs_(std::move(outputs)),
      propagates_(propagates),
      shard_count_(shard_count),
      real_bytes_(get_byte_size(real)),
      tile_bytes_(kTileVectors * kernels.vector_bytes),
      tile_width_(tile_bytes_ / real_bytes_),
      width_(width),
      first_input_(inputs.first),
      inputs_(inputs.end - inputs.first),
      input_tiles_(round_up(inputs_, tile_width_) / tile_width_) {
  panels_ = memory.allocate(packed_bytes());
  sums_ = memory.allocate(accumulates() ? shard_count * tile_count() * (inputs_ + 1) * tile_bytes_ : 0);
  zeros_ = memory.allocate(input_bytes());
}

void LinearGradient::bind_memory(char* memory) {
  memory_ = memory;
  std::memset(memory + zeros_, 0, input_bytes());
}

RowView LinearGradient::get_matrix_rows(const char* matrix, Range outputs) const {
  return {const_cast<char*>(matrix) + first_input_ * real_bytes_, width_ * real_bytes_, &outputs_[outputs.first]};
}

RowView LinearGradient::get_sums(int shard, Index tile) const {
  return {memory_ + sums_ + (shard * tile_count() + tile) * (inputs_ + 1) * tile_bytes_, tile_bytes_, nullptr};
}

// Packs `rows` rows of a matrix of depth `depth`, starting at `panels`, with zero padding to full tiles.
void LinearGradient::pack_panels(const RowView& in, Index rows, Index width, char* panels, Index depth) const {
  const Index panel_bytes = kernels_->panel_vectors * kernels_->vector_bytes, panel_width = panel_bytes / real_bytes_;
  for (Index column = 0; column < round_up(width, tile_width_); column += panel_width) {
    const RowView source{in.base + column * real_bytes_, in.stride, in.index};
    const RowView destination{panels + column * real_bytes_ * depth, panel_bytes, nullptr};
    gradient_kernels_->copy_rows(source, destination, rows, std::clamp<Index>(width - column, 0, panel_width),
                                 panel_width);
  }
}

void LinearGradient::pack(Index tile) const {
  if (!propagates_) return;
  constexpr Index kRowsPerPass = 8;  // few enough streams for the hardware prefetcher
  const Range output_range = get_output_range(tile);
  for (Index first = output_range.first; first < output_range.end; first += kRowsPerPass) {
    const Range row_range{first, std::min(output_range.end, first + kRowsPerPass)};
    char* panels = memory_ + panels_ + first * kernels_->panel_vectors * kernels_->vector_bytes;
    pack_panels(get_matrix_rows(parameter_.matrix, row_range), row_range.end - first, inputs_, panels, outputs());
  }
}

void LinearGradient::propagate(const RowView& d_out, const RowView& d_in, Index rows, bool reverse_columns,
                               bool prefetch) const {
  const Matrix matrix{memory_ + panels_, outputs(), memory_ + zeros_, nullptr, nullptr};
  kernels_->by_dtype[real_].gemm(matrix,
                                 {d_out, d_in, rows, 0, get_vector_count(inputs_), reverse_columns, prefetch, nullptr});
}

void LinearGradient::accumulate(int shard, ChunkPosition chunk, const RowView& in, const RowView& d_out, Index rows,
                                const Workspace& workspace) const {
  if (!accumulates()) return;
  const RowView transposed{workspace.transposed, workspace.transposed_stride, nullptr};
  gradient_kernels_->transpose(in, transposed, rows, inputs_, true);
  char* ones = transposed.base + inputs_ * transposed.stride;
  if (real_ == kFloat64) {
    std::fill_n(reinterpret_cast<double*>(ones), rows, 1.0);
  } else {
    std::fill_n(reinterpret_cast<float*>(ones), rows, 1.0f);
  }
  const Matrix matrix{workspace.panels, rows, chunk.first ? memory_ + zeros_ : nullptr, nullptr, nullptr};
  for (Index tile = 0; tile < tile_count(); ++tile) {
    const Range output_range = get_output_range(tile);
    pack_panels({d_out.base + tile * tile_bytes_, d_out.stride, nullptr}, rows, output_range.end - output_range.first,
                workspace.panels, rows);
    const bool is_complete = chunk.last && shard_count_ == 1;  // then the sums are written while they are still cached
    const RowView total = get_sums(shard, is_complete && chunk.first ? 0 : tile);
    const GemmArgs args{transposed, total, inputs_ + 1, 0, get_vector_count(output_range.end - output_range.first),
                        false,      false, nullptr};
    (chunk.first ? kernels_->by_dtype[real_].gemm : gradient_kernels_->accumulate_gemm)(matrix, args);
    if (is_complete) write_gradients(tile, total);
  }
}

void LinearGradient::reduce_shards(Index tile) const {
  if (!accumulates() || shard_count_ == 1) return;
  const Range output_range = get_output_range(tile);
  const RowView total = get_sums(0, tile);
  for (int shard = 1; shard < shard_count_; ++shard) {
    gradient_kernels_->add_rows(get_sums(shard, tile), total, inputs_ + 1, output_range.end - output_range.first);
  }
  write_gradients(tile, total);
}

void LinearGradient::write_gradients(Index tile, const RowView& total) const {
  const Range output_range = get_output_range(tile);
  if (parameter_.gradient) {
    gradient_kernels_->transpose(total, get_matrix_rows(parameter_.gradient, output_range), inputs_,
                                 output_range.end - output_range.first, false);
  }
  if (parameter_.bias_gradient) {
    const RowView bias_row{total.base + inputs_ * total.stride, 0, nullptr};
    gradient_kernels_->transpose(bias_row, {parameter_.bias_gradient, real_bytes_, &outputs_[output_range.first]}, 1,
                                 output_range.end - output_range.first, false);
  }
}

}  // namespace pylstm
