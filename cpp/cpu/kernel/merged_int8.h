// The int8 GEMM for a matrix with a sparse residual, on AVX2 without VNNI. See pylstm.engines.cpu.residual.
//
// dot8 takes two multiplications: one for the pairs of products, and one to widen them. Here the pairs of two
// consecutive lanes are added in int16 and widened together, which takes three multiplications instead of four. The
// weights that could overflow that sum are in Matrix::residual. The result is the exact integer product.
#pragma once

#include "gemm.h"

namespace pylstm {
namespace {

struct MergedInt8Accumulator : IntegerAccumulator<kInt8> {
  static constexpr bool kMergesLanes = true;
  static constexpr int kMaxRows = 5;  // the sums, two inputs, two products and a constant fill 15 registers

  template <int kRows, int kVectors, bool kPrefetch>
  static PYLSTM_INLINE void accumulate(Ints (&sums)[kRows][kVectors], const Matrix& matrix, const TileRows<kRows>& rows,
                                       Index vector, PrefetchCursor& cursor) {
    constexpr Index kPanelRowBytes = kPanelVectors * kVectorBytes;
    const auto input = [&](int r, Index k) { return splat<Ints>(load<std::int32_t>(rows.in[r] + 4 * k)); };
    const Index depth = matrix.depth, panel_bytes = depth * kPanelRowBytes, stride = cursor.stride;
    const char *w = matrix.weights + vector * kVectorBytes * depth, *next = cursor.next;
    for (Index k = 0; k < depth; k += 2, w += 2 * kPanelRowBytes) {
      if (kPrefetch) __builtin_prefetch(next, 0, 2), __builtin_prefetch(next + stride, 0, 2), next += 2 * stride;
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        asm volatile("" : "+r"(w));  // the weights stay memory operands, since no register is free for them
        const Ints first = input(r, k), second = input(r, k + 1);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          const char* weights = w + v / kPanelVectors * panel_bytes + v % kPanelVectors * kVectorBytes;
          const HalfWords pairs =
              multiply_pairs(first, load<Ints>(weights)) + multiply_pairs(second, load<Ints>(weights + kPanelRowBytes));
          sums[r][v] = dot16(sums[r][v], (Ints)pairs, splat<Ints>(0x10001));
          keep_in_register(sums[r][v]);
        }
      }
    }
    cursor.next = next;

    const Residual& residual = matrix.residual;
    if (residual.offsets[vector] == residual.offsets[vector + kVectors]) return;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      for (Index entry = residual.offsets[vector + v]; entry < residual.offsets[vector + v + 1]; ++entry) {
        const Ints weights = load<Ints>(residual.weights + entry * kVectorBytes);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) sums[r][v] = dot8(sums[r][v], input(r, residual.lanes[entry]), weights);
      }
    }
  }
};

void gemm_int8(const Matrix& matrix, const GemmArgs& args) {
  (matrix.residual.offsets ? gemm<MergedInt8Accumulator> : gemm<IntegerAccumulator<kInt8>>)(matrix, args);
}

}  // namespace
}  // namespace pylstm
