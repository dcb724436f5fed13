// The table entries that depend on dot16 and dot8. A VNNI variant compiles only these, and shares the other kernels
// with its base instruction set (processor.h). The prerequisites are listed in table.h.
#pragma once

#include "gemm.h"
#include "interleaved.h"
#ifdef PYLSTM_MERGES_INT8_LANES
#include "merged_int8.h"
#endif

namespace pylstm {
namespace {

template <class Accumulator, int kTermsPerLane>
constexpr GemmKernels create_gemm_kernels() {
  return {gemm<Accumulator>, multiply_interleaved<Accumulator>, run_peak_loop<Accumulator, kTermsPerLane>};
}

constexpr IntegerKernels create_integer_table() {
  IntegerKernels table{kPairsSaturate, false, create_gemm_kernels<IntegerAccumulator<kInt16>, 2>(),
                       create_gemm_kernels<IntegerAccumulator<kInt8>, 4>()};
#ifdef PYLSTM_MERGES_INT8_LANES
  table.supports_residual = true, table.int8.gemm = gemm_int8;
#endif
  return table;
}

}  // namespace
}  // namespace pylstm
