// A GEMM in an operand's data type. For integer types, the input rows are quantized first.
#pragma once

#include <cstring>

#include "job.h"
#include "scratch.h"

namespace pylstm {

// Each row runs in integers if its quantization error is within the tolerance, and otherwise in float32. Computes the
// GEMM of the float32 rows, and returns the arguments for the integer GEMM of the others.
inline GemmArgs quantize_input(const Kernels& kernels, const Operand& operand, const GemmArgs& args,
                               const QuantizationLayout& layout, char* memory) {
  const RowView quantized{memory + layout.quantized, layout.stride, nullptr};
  RowScale* scales = reinterpret_cast<RowScale*>(memory + layout.scales);
  Index* integer_rows = reinterpret_cast<Index*>(memory + layout.integer_rows);
  Index* real_rows = reinterpret_cast<Index*>(memory + layout.real_rows);
  Index* real_sources = reinterpret_cast<Index*>(memory + layout.real_sources);
  kernels.quantize[operand.dtype](args.in, args.rows, operand.input_size, quantized, scales);

  GemmArgs float_args = args, integer_args = args;
  float_args.rows = integer_args.rows = 0;
  for (Index i = 0; i < args.rows; ++i) {
    const RowScale& scale = scales[i];
    const Index source = args.in.index ? args.in.index[i] : i;
    const char* const row = args.in.base + source * args.in.stride;
    if (scale.step * operand.error_per_step + scale.norm * operand.error_per_norm <= 1 &&
        (scale.step * operand.max_error_per_step <= 1 ||
         kernels.estimate_quantization_error(row, operand.input_size, scale, operand.probes) <= 1)) {
      scales[integer_args.rows] = scales[i], integer_rows[integer_args.rows++] = i;
    } else {
      real_sources[float_args.rows] = source, real_rows[float_args.rows++] = i;
    }
  }
  integer_args.in = quantized, integer_args.scales = scales;
  if (float_args.rows) {
    float_args.in.index = real_sources, float_args.out.index = real_rows;
    integer_args.in.index = integer_args.out.index = integer_rows;
    kernels.by_dtype[kFloat32].gemm(operand.real, float_args);
  }
  return integer_args;
}

// Copies `bytes` of each row into the layout of PartialGemm::packed_input. A partial last block repeats the last row.
inline void pack_input_rows(const RowView& in, Index rows, Index bytes, Index height, char* out) {
  const Index full_lines = bytes / kCacheLineBytes, block_bytes = round_up(bytes, kCacheLineBytes) * height;
  for (Index i = 0; i < round_up(rows, height); ++i) {
    const Index source = std::min(i, rows - 1);
    const char* row = in.base + in.stride * (in.index ? in.index[source] : source);
    char* destination = out + i / height * block_bytes + i % height * kCacheLineBytes;
    for (Index line = 0; line < full_lines; ++line, row += kCacheLineBytes, destination += height * kCacheLineBytes) {
      std::memcpy(destination, row, kCacheLineBytes);
    }
    std::memcpy(destination, row, bytes % kCacheLineBytes);
  }
}

// Computes a GEMM whose output has no index table, and the `pending` partial GEMM if that is not null.
__attribute__((always_inline)) inline void multiply(const Kernels& kernels, const Operand& operand,
                                                    const GemmArgs& original_args, const Scratch& scratch,
                                                    char* thread_scratch, const PendingGemm* pending = nullptr) {
  if (!pending && !operand.is_quantized()) return kernels.by_dtype[operand.dtype].gemm(operand.real, original_args);
  const GemmArgs args = operand.is_quantized()
                            ? quantize_input(kernels, operand, original_args, scratch.quantization, thread_scratch)
                            : original_args;
  if (pending && pending->dtype == operand.dtype && args.rows == 1) {
    return kernels.by_dtype[operand.dtype].multiply_interleaved(&operand.matrix(), &args, pending->partial);
  }
  if (args.rows) kernels.by_dtype[operand.dtype].gemm(operand.matrix(), args);
  if (pending) kernels.by_dtype[pending->dtype].multiply_interleaved(nullptr, nullptr, pending->partial);
}

}  // namespace pylstm
