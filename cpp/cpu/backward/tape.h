// The values of one cell that the forward pass saves for the backward pass.
#pragma once

#include "../forward/job.h"
#include "../memory.h"

namespace pylstm {

// One record per step of each sequence, ordered by step and then by rank, followed by the initial h of every sequence.
// A record holds kLstmSavedVectors or kGruSavedVectors vectors per block, then the cell's output, and then the result
// of any projection.
struct Tape {
  char* records = nullptr;
  const Index* step_offsets = nullptr;  // each step's first record
  Index block_bytes, unprojected, h;    // in a record: a block's size, and two offsets, equal without a projection
  Index stride, initial_h, size;        // in bytes

  Tape(const Cell& cell, const Plan& plan, Index vector_bytes, Index real_bytes) {
    block_bytes = (cell.is_lstm() ? kLstmSavedVectors : kGruSavedVectors) * vector_bytes;
    unprojected = cell.W.blocks * block_bytes;
    h = unprojected + (cell.second.blocks ? cell.W.blocks * vector_bytes : 0);
    stride = h + round_up(cell.output_size * real_bytes, vector_bytes);
    initial_h = plan.size * stride;
    size = round_up(initial_h + plan.count * cell.output_size * real_bytes, kFalseSharingBytes);
  }

  // One step's records for the ranks first, first + rank_stride, ..., starting at `offset` in each.
  RowView get_records(Index step, Index first, Index rank_stride, Index offset = 0) const {
    return {records + (step_offsets[step] + first) * stride + offset, rank_stride * stride, nullptr};
  }
};

}  // namespace pylstm
