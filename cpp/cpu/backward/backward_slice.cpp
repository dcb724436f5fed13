#include "backward_slice.h"

#include <numeric>

namespace pylstm {
namespace {

// The matrix rows of `hidden_units`, for each of `gates` in order.
std::vector<Index> get_gate_rows(std::initializer_list<int> gates, Index hidden_size, Range hidden_units) {
  std::vector<Index> rows(gates.size() * (hidden_units.end - hidden_units.first));
  auto next = rows.begin();
  for (const int gate : gates) {
    std::iota(next, next + (hidden_units.end - hidden_units.first), gate * hidden_size + hidden_units.first);
    next += hidden_units.end - hidden_units.first;
  }
  return rows;
}

}  // namespace

// A GRU's dz has the sections n, r, z, m, so that W reads the first three and R the last three.
SliceWeights::SliceWeights(const BackwardJob& job, const BackwardCell& arrays, Range hidden_units, int shard_count,
                           Layout& memory)
    : hidden_units(hidden_units) {
  const Cell& cell = *arrays.cell;
  const auto create_gradient = [&](const Parameter& parameter, Index width, Range inputs, std::vector<Index> outputs,
                                   bool propagates) {
    return LinearGradient(*job.kernels, job.real, parameter, width, inputs, std::move(outputs), propagates, shard_count,
                          memory);
  };
  const auto get_cell_rows = [&](std::initializer_list<int> gru_gate_order) {
    return cell.is_lstm() ? get_gate_rows({0, 1, 2, 3}, cell.hidden_size, hidden_units)
                          : get_gate_rows(gru_gate_order, cell.hidden_size, hidden_units);
  };
  W = create_gradient(arrays.W, cell.input_size, {0, cell.input_size}, get_cell_rows({2, 0, 1}), arrays.dx);
  R = create_gradient(arrays.R, cell.output_size, {0, cell.output_size}, get_cell_rows({0, 1, 2}), true);
  if (cell.second.blocks) {
    projection = create_gradient(arrays.projection, cell.hidden_size, hidden_units,
                                 get_gate_rows({0}, 0, {0, cell.output_size}), true);
  }
}

BackwardSlice::BackwardSlice(const BackwardJob& job, const BackwardCell& cell, const SliceWeights& weights, int shard,
                             Index sequences, Index rows, Layout& memory)
    : job_(job),
      cell_(cell),
      weights_(weights),
      kernels_(job.kernels->gradients[job.real]),
      shard_(shard),
      real_bytes_(get_byte_size(job.real)) {
  const Index vector = job.kernels->vector_bytes;
  const auto allocate_block = [&](Index count, Index bytes) {
    return Block{memory.allocate(count * get_row_stride(bytes)), get_row_stride(bytes)};
  };
  for (Block& buffer : partial_dh_) buffer = allocate_block(sequences, weights.R.input_bytes());
  carried_gradient_ = allocate_block(sequences, unit_count() * real_bytes_);
  unprojected_ = allocate_block(has_projection() ? sequences : 0, weights.projection.input_bytes());
  sequences_ = memory.allocate(sequences * sizeof(Index));
  dz_ = allocate_block(rows, 4 * unit_count() * real_bytes_ + (unit_count() * real_bytes_ % vector ? vector : 0));
  dh_ = allocate_block(has_projection() ? rows : 0, weights.R.input_bytes());
  partial_dx_ = allocate_block(cell.dx ? rows : 0, weights.W.input_bytes());
  for (Index* table : {&x_rows_, &record_offsets_, &previous_h_offsets_}) {
    *table = memory.allocate(rows * sizeof(Index));
  }
  const Index max_width = std::max({weights.W.inputs(), weights.R.inputs(), weights.projection.inputs()});
  transposed_ = allocate_block(max_width + 1, rows * real_bytes_);
  panels_ = memory.allocate(rows * kTileVectors * vector);
  memory.allocate(kPrefetchGuardBytes);
}

void BackwardSlice::bind_memory(char* memory, const BackwardSlice* peers, int peer_count) {
  memory_ = memory, peers_ = peers, peer_count_ = peer_count;
}

RowView BackwardSlice::get_state_rows(int part, Index column) const {
  return {cell_.dstate[part] + column * real_bytes_, cell_.cell->get_part_size(part) * real_bytes_,
          get_table(sequences_)};
}

// Initializes both buffers, since a sequence's rows are next written only after its last step has read one of them.
void BackwardSlice::load_state(const Subset& subset) const {
  const Cell& cell = *cell_.cell;
  for (Index i = 0; i < subset.count; ++i) {
    get_table(sequences_)[i] = job_.plan.get_sequence(subset.first + i * subset.rank_stride);
  }
  for (const Block buffer : partial_dh_) {
    kernels_.copy_rows(get_state_rows(0), get_rows(buffer), subset.count, this == peers_ ? cell.output_size : 0,
                       cell.output_size);
  }
  const RowView dc = cell.is_lstm() ? get_state_rows(1, weights_.hidden_units.first) : get_state_rows(0);
  kernels_.copy_rows(dc, get_rows(carried_gradient_), subset.count, cell.is_lstm() ? unit_count() : 0, unit_count());
}

// Sums dy and every slice's partial dh, and returns the gradient of the output of this slice's hidden units.
RowView BackwardSlice::gather_dh(Index step, Index active_count, Index row) const {
  const Index column = has_projection() ? 0 : weights_.hidden_units.first,
              width = has_projection() ? cell_.cell->output_size : unit_count();
  const int parity = (step + 1) % 2;
  RowView dh = get_rows(partial_dh_[parity], 0, column);  // no peer reads these columns, unless there is a projection
  if (has_projection()) {
    kernels_.copy_rows(dh, get_rows(dh_, row), active_count, width, width);
    dh = get_rows(dh_, row);
  }
  for (const BackwardSlice* peer = peers_; peer < peers_ + peer_count_; ++peer) {
    if (peer != this) kernels_.add_rows(peer->get_rows(peer->partial_dh_[parity], 0, column), dh, active_count, width);
  }
  if (const RowView& dy = cell_.dy; dy.base) {
    kernels_.add_rows({dy.base + column * real_bytes_, dy.stride, get_table(x_rows_) + row}, dh, active_count, width);
  }
  if (!has_projection()) return dh;
  weights_.projection.propagate(dh, get_rows(unprojected_), active_count, false, false);
  return get_rows(unprojected_);
}

void BackwardSlice::run_backward_step(const Subset& subset, Index step, Index active_count, Index row) const {
  const Cell& cell = *cell_.cell;
  const Tape& tape = *cell_.tape;
  const Index record = tape.step_offsets[step], previous_record = step ? tape.step_offsets[step - 1] : record;
  for (Index i = 0, rank = subset.first; i < active_count; ++i, rank += subset.rank_stride) {
    get_table(x_rows_)[row + i] = job_.plan.get_row(rank, step, cell.reverse);
    get_table(record_offsets_)[row + i] = (record + rank) * tape.stride;
    get_table(previous_h_offsets_)[row + i] =
        step ? (previous_record + rank) * tape.stride + tape.h
             : tape.initial_h + get_table(sequences_)[i] * cell.output_size * real_bytes_;
  }
  const Index first_byte = weights_.hidden_units.first * real_bytes_;
  const Index first_block = first_byte / job_.kernels->vector_bytes * tape.block_bytes;
  kernels_.compute_gate_gradients({cell.options.variant,
                                   tape.get_records(step, subset.first, subset.rank_stride, first_block),
                                   tape.unprojected + first_byte - first_block,
                                   (previous_record - record) * tape.stride, gather_dh(step, active_count, row),
                                   get_rows(carried_gradient_), get_rows(dz_, row), active_count, unit_count()});
  // Reverse the column order on odd steps: the weights that were read last are still cached.
  const bool exceeds_cache = !row || weights_.R.packed_bytes() > job_.strategy.prefetch_threshold_bytes;
  weights_.R.propagate(get_rows(dz_, row, cell.is_lstm() ? 0 : unit_count()), get_rows(partial_dh_[step % 2]),
                       active_count, step % 2, exceeds_cache);
}

void BackwardSlice::finish_chunk(Index rows, ChunkPosition chunk) const {
  const Cell& cell = *cell_.cell;
  const Tape& tape = *cell_.tape;
  const LinearGradient::Workspace workspace{memory_ + transposed_.offset, memory_ + panels_, transposed_.stride};
  const RowView x{const_cast<char*>(job_.x), cell.input_size * real_bytes_, get_table(x_rows_)};
  const RowView h{tape.records, 1, get_table(previous_h_offsets_)};
  const RowView unprojected{tape.records + tape.unprojected + weights_.hidden_units.first * real_bytes_, 1,
                            get_table(record_offsets_)};
  weights_.R.accumulate(shard_, chunk, h, get_rows(dz_, 0, cell.is_lstm() ? 0 : unit_count()), rows, workspace);
  weights_.W.accumulate(shard_, chunk, x, get_rows(dz_), rows, workspace);
  weights_.projection.accumulate(shard_, chunk, unprojected, get_rows(dh_), rows, workspace);
  if (cell_.dx) weights_.W.propagate(get_rows(dz_), get_rows(partial_dx_), rows, false, true);
}

void BackwardSlice::write_dx(Range rows) const {
  const Index count = rows.end - rows.first, width = cell_.cell->input_size;
  const RowView total = get_rows(partial_dx_, rows.first);
  for (const BackwardSlice* peer = peers_; peer < peers_ + peer_count_; ++peer) {
    if (peer != this) kernels_.add_rows(peer->get_rows(peer->partial_dx_, rows.first), total, count, width);
  }
  kernels_.copy_rows(total, {cell_.dx, width * real_bytes_, get_table(x_rows_) + rows.first}, count, width, 0);
}

void BackwardSlice::store_state(const Subset& subset) const {
  const Cell& cell = *cell_.cell;
  if (cell.is_lstm()) {
    kernels_.copy_rows(get_rows(carried_gradient_), get_state_rows(1, weights_.hidden_units.first), subset.count,
                       unit_count(), 0);
  }
  if (this != peers_) return;
  const RowView dh = get_rows(partial_dh_[0]);
  for (const BackwardSlice* peer = peers_; peer < peers_ + peer_count_; ++peer) {
    if (peer != this) kernels_.add_rows(peer->get_rows(peer->partial_dh_[0]), dh, subset.count, cell.output_size);
    if (cell.is_lstm()) continue;
    const RowView columns = get_rows(partial_dh_[0], 0, peer->weights_.hidden_units.first);
    kernels_.add_rows(peer->get_rows(peer->carried_gradient_), columns, subset.count, peer->unit_count());
  }
  kernels_.copy_rows(dh, get_state_rows(0), subset.count, cell.output_size, 0);
}

}  // namespace pylstm
