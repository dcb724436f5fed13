// The units that a job is divided into: slices of the hidden units, and chunks of steps.
#pragma once

#include "job.h"
#include "subsets.h"

namespace pylstm {

// A range of a layer's blocks: one thread's slice, or all blocks as slice 0.
struct Slice {
  int index;
  Range blocks;
};

// Consecutive steps of a subset. Its rows are step 0 of every active sequence, then step 1, and so on.
struct Chunk {
  Index start, steps;     // steps is 0 after the subset has ended
  Index* row_indices;     // into x and y
  Index* offsets;         // the first row of each step
  int parity;             // the index into double buffers
  Index previous_offset;  // the first row of the previous step, in the other buffer

  Index rows() const { return offsets[steps]; }
  Index get_step_rows(Index step) const { return offsets[step + 1] - offsets[step]; }
};

}  // namespace pylstm
