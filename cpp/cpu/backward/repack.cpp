#include "repack.h"

#include <cstring>

#include "../threads/parallel.h"

namespace pylstm {
namespace {

constexpr double kSecondsPerByte = 0.04e-9, kMinParallelSeconds = 10e-6;

}  // namespace

// A GRU's reset gate multiplies the last third of the recurrent bias, so that third is packed with R.
void Repacker::add(Cell& cell, const CellTensors& tensors, const Index* order) {
  const auto& fields = tensors.fields;
  const Index rows = cell.W.gates * cell.hidden_size, summed_bias_rows = cell.is_lstm() ? rows : 2 * cell.hidden_size;
  const auto add = [&](Operand& operand, Field field, const Index* order, Index rows, bool biased, Terms terms) {
    const Index row_bytes = round_up(operand.gates * operand.blocks, kTileVectors) * kernels_.vector_bytes;
    const Index panels = layout_.allocate(row_bytes * operand.input_size),
                bias = biased ? layout_.allocate(row_bytes) : -1;
    sources_.push_back(
        {&operand, fields[field], order, cell.reverse, rows, row_bytes / get_byte_size(real_), panels, bias, terms});
  };
  add(cell.W, kW, order, rows, true, {{{fields[kBias], {0, rows}}, {fields[kRecurrentBias], {0, summed_bias_rows}}}});
  add(cell.R, kR, order, rows, !cell.is_lstm(), {{{fields[kRecurrentBias], {summed_bias_rows, rows}}, {}}});
  if (cell.second.blocks) add(cell.second, kProjection, nullptr, cell.output_size, true, {});
}

void Repacker::pack(char* memory, int threads) const {
  const Index width = kernels_.panel_vectors * kernels_.vector_bytes / get_byte_size(real_);
  struct Panel {
    const Source* source;
    Index first_row;
    double sort_key;  // the direction, plus the relative position among the hidden units
  };
  std::vector<Panel> panels;
  for (const Source& source : sources_) {
    Matrix& matrix = source.operand->real;
    matrix.weights = memory + source.panels, matrix.bias = source.bias < 0 ? nullptr : memory + source.bias;
    if (matrix.bias) real_ == kFloat64 ? pack_bias<double>(source) : pack_bias<float>(source);
    const size_t previous_count = panels.size();
    for (Index row = 0; row < source.columns; row += width) {
      panels.push_back({&source, row, source.direction + static_cast<double>(row) / source.columns});
    }
    // In this order, a thread mostly packs the panels that it later reads, whether threads divide directions or units.
    std::inplace_merge(panels.begin(), panels.begin() + previous_count, panels.end(),
                       [](const Panel& a, const Panel& b) { return a.sort_key < b.sort_key; });
  }
  const double seconds = kSecondsPerByte * bytes();
  ThreadLease lease(seconds < kMinParallelSeconds ? 1 : threads, seconds, false);
  parallel_for(lease, panels.size(), [&](Index k) { pack_panel(*panels[k].source, panels[k].first_row); });
}

void Repacker::pack_panel(const Source& source, Index first_row) const {
  const Index depth = source.operand->input_size, row_bytes = depth * get_byte_size(real_);
  const Index panel_bytes = kernels_.panel_vectors * kernels_.vector_bytes, width = panel_bytes / get_byte_size(real_);
  const RowView panel{const_cast<char*>(source.operand->real.weights) + first_row * row_bytes, panel_bytes, nullptr};
  const Index rows = std::min(width, source.rows - first_row);
  if (rows < width) std::memset(panel.base, 0, depth * panel_bytes);
  if (rows < 1) return;
  char* const matrix = const_cast<char*>(source.matrix);
  const RowView in = source.order ? RowView{matrix, row_bytes, source.order + first_row}
                                  : RowView{matrix + first_row * row_bytes, row_bytes, nullptr};
  kernels_.gradients[real_].transpose(in, panel, rows, depth, true);
}

template <class Real>
void Repacker::pack_bias(const Source& source) {
  Real* bias = reinterpret_cast<Real*>(const_cast<char*>(source.operand->real.bias));
  std::fill_n(bias, source.columns, 0);
  for (const auto& [values, rows] : source.terms) {
    for (Index column = 0; values && column < source.rows; ++column) {
      const Index row = source.order[column];
      if (row >= rows.first && row < rows.end) bias[column] += reinterpret_cast<const Real*>(values)[row];
    }
  }
}

}  // namespace pylstm
