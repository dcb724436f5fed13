// The backward pass of out = M in + bias, where M is all or part of one of the caller's matrices:
//
//   d in = d out . M            a GEMM with M's rows as its depth, so packing M is only a copy
//   dM.T += in.T . d out        a GEMM with a chunk's rows as its depth
//
// A row of ones below in.T gives the bias gradient in the same GEMM.
#pragma once

#include <vector>

#include "../forward/scratch.h"
#include "../memory.h"

namespace pylstm {

// A caller's matrix, and the destinations of its gradients. Those that are not requested are null.
struct Parameter {
  const char* matrix;
  char *gradient, *bias_gradient;
};

// Whether a chunk is the first or the last of its shard.
struct ChunkPosition {
  bool first, last;
};

class LinearGradient {
 public:
  // Scratch memory for `accumulate`, which one thread may reuse for several matrices.
  struct Workspace {
    char *transposed, *panels;
    Index transposed_stride;
  };

  LinearGradient() = default;

  // M is the columns `inputs` of the rows `outputs` of a matrix with `width` columns. Each shard has private sums.
  LinearGradient(const Kernels& kernels, DataType real, const Parameter& parameter, Index width, Range inputs,
                 std::vector<Index> outputs, bool propagates, int shard_count, Layout& memory);

  // `memory` is what the constructor's layout describes.
  void bind_memory(char* memory);

  Index inputs() const { return inputs_; }
  Index input_bytes() const { return input_tiles_ * tile_bytes_; }  // of a row of d in
  Index packed_bytes() const { return propagates_ ? input_bytes() * outputs() : 0; }
  bool accumulates() const { return parameter_.gradient || parameter_.bias_gradient; }

  // Packing and reduction are divided into tiles, which any threads may process in any order.
  Index tile_count() const { return (outputs() + tile_width_ - 1) / tile_width_; }
  void pack(Index tile) const;
  // Adds the shards' sums, in order, into the caller's gradients. A single shard does this in its last chunk instead.
  void reduce_shards(Index tile) const;

  // d_in's rows are aligned, and `input_bytes` long.
  void propagate(const RowView& d_out, const RowView& d_in, Index rows, bool reverse_columns, bool prefetch) const;
  void accumulate(int shard, ChunkPosition chunk, const RowView& in, const RowView& d_out, Index rows,
                  const Workspace& workspace) const;

 private:
  Index outputs() const { return outputs_.size(); }
  Index get_vector_count(Index width) const { return ceil_div(width * real_bytes_, kernels_->vector_bytes); }
  Range get_output_range(Index tile) const {
    return {tile * tile_width_, std::min(outputs(), (tile + 1) * tile_width_)};
  }
  RowView get_matrix_rows(const char* matrix, Range outputs) const;
  void write_gradients(Index tile, const RowView& total) const;
  RowView get_sums(int shard, Index tile) const;
  void pack_panels(const RowView& in, Index rows, Index width, char* panels, Index depth) const;

  const Kernels* kernels_ = nullptr;
  const GradientKernels* gradient_kernels_ = nullptr;
  DataType real_ = kFloat32;
  Parameter parameter_{};
  std::vector<Index> outputs_;
  bool propagates_ = false;
  int shard_count_ = 0;
  Index real_bytes_ = 0, tile_bytes_ = 0, tile_width_ = 1;
  Index width_ = 0, first_input_ = 0, inputs_ = 0, input_tiles_ = 0;
  char* memory_ = nullptr;
  // Offsets into memory_. The sums are [shard][tile][input, then the bias][output in the tile].
  Index panels_ = 0, sums_ = 0, zeros_ = 0;
};

}  // namespace pylstm
