#pragma once

#include "packed.h"

namespace pylstm {

// Documented in pylstm/_cpu.pyi.
py::object batched_matmul(const std::string& isa, bool float64, py::handle a, bool transpose_a, py::handle b,
                          bool transpose_b, int threads);
py::object compute_attention(const std::string& isa, bool float64, py::handle query, py::handle key, py::handle value,
                             Index head_count, double scale, bool average_queries, int threads);

}  // namespace pylstm
