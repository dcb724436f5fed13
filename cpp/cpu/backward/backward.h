// The validated backward pass of one layer. This code is independent of Python.
#pragma once

#include "linear_gradient.h"
#include "tape.h"

namespace pylstm {

// Selected by pylstm.engines.cpu.backward_strategy. The summation order depends on it, but not on how many threads are
// available at run time.
struct BackwardStrategy {
  int thread_count;
  int shard_count;                 // subsets of each direction's sequences, which run with no synchronization
  int slice_count;                 // slices of each shard's hidden units, with a barrier at every step
  Index max_sequences;             // per shard and round
  Index max_chunk_rows;            // the depth of the GEMMs that compute the weight gradients
  Index prefetch_threshold_bytes;  // a thread prefetches its weights if they are larger than this
  double serial_seconds;           // the estimated time on one thread
};

struct BackwardCell {
  const Cell* cell;  // only its sizes and its variant are read
  const Tape* tape;
  Parameter W, R, projection;
  RowView dy;                    // this direction's columns. The base is null for zeros.
  char* dx;                      // private to this direction, or null if it is not requested
  char* dstate[kMaxStateParts];  // updated in place, from the final state's gradient to the initial state's
};

struct BackwardJob {
  const Kernels* kernels;
  DataType real;
  Plan plan;
  const char* x;
  int direction_count;
  BackwardCell cells[2];
  BackwardStrategy strategy;
};

// Throws only std::bad_alloc.
void run_backward(const BackwardJob& job);

}  // namespace pylstm
