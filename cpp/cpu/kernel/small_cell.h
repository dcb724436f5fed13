// Runs many steps of one sequence through a standard cell whose accumulators fit in registers, in at most two passes.
//
// Such a step is one dependency chain. This loop keeps calls and index tables out of the chain, and only h passes
// through memory. It performs the same operations as gemm.h and gates.h, in the same order.
#pragma once

#include "gates.h"

namespace pylstm {
namespace {

constexpr int kSmallVectors = kVectorBytes >= 32 || kRegisters > 16 ? 16 : 12;
constexpr int kMaxPassVectors = kRegisters > 16 ? 16 : 12;  // a wider R takes two passes over h

// sums[kFirst:kEnd] = start + h . R, for those vectors.
template <int kFirst, int kEnd>
PYLSTM_INLINE void multiply_small(Floats* sums, const char* start, const char* w, const char* h, Index depth) {
  const Index panel_bytes = depth * kPanelVectors * kVectorBytes;
#pragma GCC unroll 16
  for (int v = kFirst; v < kEnd; ++v) sums[v] = load<Floats>(start + v * kVectorBytes);
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, w += kPanelVectors * kVectorBytes) {
    const Floats input = splat<Floats>(load<float>(h + k * sizeof(float)));
#pragma GCC unroll 16
    for (int v = kFirst; v < kEnd; ++v) {
      sums[v] =
          fma(input, load<Floats>(w + v / kPanelVectors * panel_bytes + v % kPanelVectors * kVectorBytes), sums[v]);
    }
  }
}

// kVectors is the width of R. With kFullLastBlock, the hidden size is a multiple of the lane count.
template <int kGates, int kVectors, bool kFullLastBlock>
void run_small_steps(const Matrix& R, const CellOptions& options, const SmallCellArgs& arguments) {
  using V = Floats;
  constexpr int kBlocks = (kVectors + kGates - 1) / kGates;
  const SmallCellArgs args = arguments;
  const Index depth = R.depth;
  const Index last_bytes = kFullLastBlock ? kVectorBytes : options.last_bytes;
  const char *const weights = R.weights, *const bias = R.bias, *previous_h = args.previous_h;
  V c[kBlocks];
  for (int block = 0; block < kBlocks; ++block) c[block] = load<V>(args.c + block * kVectorBytes);

  for (Index step = 0; step < args.count; ++step) {
    char *const z = args.z + step * args.z_stride, *const h = args.h + step * args.h_stride;
    V sums[kVectors];
    const char* const start = kGates == 4 ? z : bias;
    constexpr int kFirstPass = kVectors > kMaxPassVectors ? 8 : kVectors;
    multiply_small<0, kFirstPass>(sums, start, weights, previous_h, depth);
    if constexpr (kFirstPass < kVectors) multiply_small<kFirstPass, kVectors>(sums, start, weights, previous_h, depth);

    // The gates of a partial last block straddle vectors, so they are reloaded from memory.
    V last[kGates] = {};
#pragma GCC unroll 4
    for (int v = (kBlocks - 1) * kGates; v < kVectors; ++v) last[v % kGates] = sums[v];
    const auto gate = [&](int block, int k) PYLSTM_ALWAYS_INLINE {
      const bool is_full = kFullLastBlock || block < kBlocks - 1;
      return is_full ? sums[block * kGates + k] : GateView<V>{reinterpret_cast<char*>(last), last_bytes}[k];
    };
#pragma GCC unroll 8
    for (int b = 0; b < kBlocks; ++b) {
      if constexpr (kGates == 4) {
        c[b] = compute_standard_c(c[b], gate(b, 0), gate(b, 1), gate(b, 2));
      } else {
        const StandardActivations<V> activations;
        const GateView<V> x{z + b * kGates * kVectorBytes, b < kBlocks - 1 ? kVectorBytes : last_bytes};
        c[b] = interpolate_state(activations.gate(x[1] + gate(b, 1)), c[b],
                                 activations.candidate(fma(activations.gate(x[0] + gate(b, 0)), gate(b, 2), x[2])));
      }
    }
#pragma GCC unroll 8
    for (int b = 0; b < kBlocks; ++b) {
      store(h + b * kVectorBytes, kGates == 4 ? compute_standard_h(c[b], gate(b, kGates - 1)) : c[b]);
    }
    previous_h = h;
  }
  for (int block = 0; block < kBlocks; ++block) store(args.c + block * kVectorBytes, c[block]);
}

template <int kGates, int kVectors = kSmallVectors / kGates * kGates>
bool dispatch_small_steps(Index vectors, const Matrix& R, const CellOptions& options, const SmallCellArgs& steps) {
  if constexpr (kVectors > 0) {
    if (vectors != kVectors) {
      return vectors < kVectors && dispatch_small_steps<kGates, kVectors - 1>(vectors, R, options, steps);
    }
    constexpr bool kMayBeFull = kVectors % kGates == 0;
    (options.last_bytes == kVectorBytes ? run_small_steps<kGates, kVectors, kMayBeFull>
                                        : run_small_steps<kGates, kVectors, false>)(R, options, steps);
  }
  return kVectors > 0;
}

bool run_small_cell(const Matrix& R, Index vectors, const CellOptions& options, const SmallCellArgs& steps) {
  return options.variant == kLstm ? dispatch_small_steps<4>(vectors, R, options, steps)
                                  : dispatch_small_steps<3>(vectors, R, options, steps);
}

}  // namespace
}  // namespace pylstm
