// Builds the table of kernel function pointers. An instruction set includes this last, after defining:
//
//   kRegisters, kPanelVectors, kFusedMultiplyAdd, kPairsSaturate
//   fma(a, b, c)                  a * b + c
//   max_propagating_nan(bound, x) the maximum, or NaN where x is NaN. Likewise min_propagating_nan.
//   dot16(sum, a, b)              adds each lane's two int16 products. Here and below, a's lanes are identical.
//   dot8(sum, a, b)               adds each lane's four products of a's uint8 and b's int8
//   round_to_int, narrow16, narrow8   float to int32 to int16 to uint8, in order, saturating
//   load_first(from, n)           n floats, then zeros
//   keep_in_register(v)           an optimization barrier: v is neither reloaded nor constant-folded
//   lookup_table(table, index)    with PYLSTM_HAS_TABLE_LOOKUP: the lanes selected by each index's low four bits
//   multiply_pairs(a, b)          with PYLSTM_MERGES_INT8_LANES: the first half of dot8, as int16 sums of two products
#pragma once

#include "derivatives.h"
#include "gates.h"
#include "integer_table.h"
#include "quantize.h"
#include "small_cell.h"

namespace pylstm {
namespace {

constexpr Kernels create_kernel_table(const char* name) {
  constexpr IntegerKernels kIntegers = create_integer_table();
  return {name,
          kVectorBytes,
          kPanelVectors,
          kTileRows,
          kInterleavedRows,
          kPairsSaturate,
          kIntegers.supports_residual,
          {create_gemm_kernels<FloatAccumulator<Floats>, 1>(), create_gemm_kernels<FloatAccumulator<Doubles>, 1>(),
           kIntegers.int16, kIntegers.int8},
          run_small_cell,
          {nullptr, nullptr, quantize<kInt16>, quantize<kInt8>},
          estimate_quantization_error,
          {apply_gates<Floats>, apply_gates<Doubles>},
          {finish_step<Floats>, finish_step<Doubles>},
          {copy_rows<Floats>, copy_rows<Doubles>},
          {create_gradient_kernels<Floats>(), create_gradient_kernels<Doubles>()}};
}

}  // namespace
}  // namespace pylstm
