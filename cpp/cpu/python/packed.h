// A cell's packed weights: validated once, and copied to memory that Python cannot modify.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "../forward/job.h"
#include "../memory.h"
#include "checks.h"

namespace pylstm {

const Kernels& get_kernels(const std::string& isa);

struct Packed {
  Packed(const std::string& isa, bool float64);
  Index real_bytes() const { return get_byte_size(real); }
  Index lanes() const { return kernels->vector_bytes / real_bytes(); }

  const Kernels* kernels;
  DataType real;
  std::shared_ptr<char> memory;
  std::list<std::vector<std::int32_t>> residual_tables;  // a list, so that their addresses are stable
};

struct PackedCell : Packed {
  // `description` is a pylstm.engines.cpu.panels.PackedCell. Without `weights`, only its shapes are read.
  PackedCell(const std::string& isa, bool float64, py::handle description, bool weights = true);

  Cell cell{};
};

// The weights and bias of a dense layer.
struct PackedMatrix : Packed {
  // `description` is a pylstm.engines.cpu.panels.PackedMatrix.
  PackedMatrix(const std::string& isa, bool float64, py::handle description, Index input_size, Index output_size);

  // bias + x . matrix for a contiguous (N, inputs) array, on up to `threads` threads. None for any other x.
  py::object try_apply(py::handle x, int threads) const;

  Index output_size;
  Operand matrix{};
};

}  // namespace pylstm
