// The backward pass of one slice of a layer's hidden units.
//
// A slice owns the rows of W and R for its hidden units. So it computes their pre-activation gradients dz and their
// weight gradients independently, and its dh and dx are partial sums over those rows. Slices exchange only these
// partial sums, which are a quarter of the size of dz.
#pragma once

#include "../forward/subsets.h"
#include "backward.h"

namespace pylstm {

// A slice's rows of the matrices, shared by all shards.
struct SliceWeights {
  SliceWeights(const BackwardJob& job, const BackwardCell& cell, Range hidden_units, int shard_count, Layout& memory);

  Range hidden_units;
  LinearGradient W, R, projection;
};

// One slice of one shard. `peers` are all the shard's slices, including this one. A method may start only when every
// peer has finished the previous one, except that finish_chunk may directly follow run_backward_step.
class BackwardSlice {
 public:
  BackwardSlice(const BackwardJob& job, const BackwardCell& cell, const SliceWeights& weights, int shard,
                Index sequences, Index rows, Layout& memory);
  void bind_memory(char* memory, const BackwardSlice* peers, int peer_count);

  void load_state(const Subset& subset) const;
  // Runs one step for the subset's first `active_count` sequences, and stores it in the chunk starting at `row`.
  void run_backward_step(const Subset& subset, Index step, Index active_count, Index row) const;
  // Adds the chunk to the weight gradients, and computes the partial dx.
  void finish_chunk(Index rows, ChunkPosition chunk) const;
  void write_dx(Range rows) const;
  void store_state(const Subset& subset) const;

 private:
  struct Block {  // rows in the job's memory
    Index offset, stride;
  };

  RowView get_rows(Block block, Index row = 0, Index column = 0) const {
    return {memory_ + block.offset + row * block.stride + column * real_bytes_, block.stride, nullptr};
  }
  Index* get_table(Index offset) const { return reinterpret_cast<Index*>(memory_ + offset); }
  RowView get_state_rows(int part, Index column = 0) const;
  RowView gather_dh(Index step, Index active_count, Index row) const;
  Index unit_count() const { return weights_.hidden_units.end - weights_.hidden_units.first; }
  bool has_projection() const { return cell_.cell->second.blocks; }

  const BackwardJob& job_;
  const BackwardCell& cell_;
  const SliceWeights& weights_;
  const GradientKernels& kernels_;
  const int shard_;
  const Index real_bytes_;
  char* memory_ = nullptr;
  const BackwardSlice* peers_ = nullptr;
  int peer_count_ = 0;

  // A row for each sequence
  Block partial_dh_[2];     // double-buffered, so that peers can still read the previous step's
  Block carried_gradient_;  // dc, or the part of a GRU's dh that bypasses R
  Block unprojected_;       // the gradient of the projection's input
  Index sequences_;         // a table of each sequence's row of the state
  // A row for each row of a chunk
  Block dz_, dh_, partial_dx_;  // dh is kept only for a projection's gradient
  // Tables: the row of x, and the tape offsets of the record and of the previous h
  Index x_rows_, record_offsets_, previous_h_offsets_;
  Block transposed_;
  Index panels_;
};

}  // namespace pylstm
