// Packs weights that change between calls, as in training. The Python packer provides the matrix row of each packed
// column, once per shape, and this code only copies the values.
#pragma once

#include <array>
#include <vector>

#include "../forward/job.h"
#include "../memory.h"

namespace pylstm {

// In the order of pylstm.engines.base.DIFFERENTIABLE.
enum Field { kW, kR, kBias, kRecurrentBias, kProjection, kFieldCount };

// A cell's tensors, or their gradients, in the caller's layout. Absent ones are null.
struct CellTensors {
  char* fields[kFieldCount];
};

// Collects cells, and then packs them all into one block of memory.
class Repacker {
 public:
  Repacker(const Kernels& kernels, DataType real) : kernels_(kernels), real_(real) {}

  // `cell` is complete except for its weights. `order` has the row of W and R for each packed column.
  void add(Cell& cell, const CellTensors& tensors, const Index* order);
  Index bytes() const { return layout_.size; }
  // Fills `memory`, and points the cells at it.
  void pack(char* memory, int threads) const;

 private:
  struct Term {
    const char* values;
    Range rows;
  };
  using Terms = std::array<Term, 2>;  // a bias is the sum of these, each over a range of rows
  struct Source {
    Operand* operand;
    const char* matrix;
    const Index* order;  // null for the identity order
    int direction;
    Index rows, columns;  // of the matrix, and as stored
    Index panels, bias;   // offsets into the memory. `bias` is negative for a GEMM that accumulates into its output.
    Terms terms;
  };
  void pack_panel(const Source& source, Index first_row) const;
  template <class Real>
  static void pack_bias(const Source& source);

  const Kernels& kernels_;
  const DataType real_;
  Layout layout_;
  std::vector<Source> sources_;
};

}  // namespace pylstm
