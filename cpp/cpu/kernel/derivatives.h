// Records a step's gates, and computes the gradients of its pre-activations from them. The equations are derived in
// pylstm.engines.portable_gradients. A tape may be copied to any address, so its records may be unaligned.
#pragma once

#include "gates.h"
#include "gemm.h"
#include "rows.h"

namespace pylstm {
namespace {

// A tape is read much later, and writing it through the caches would evict the weights. So where a vector is a full
// cache line, it is written with non-temporal stores. `destination` is aligned.
#ifdef __AVX512F__
constexpr bool kHasNontemporalStores = kVectorBytes == 64;
template <class V>
PYLSTM_INLINE void store_nontemporal(char* destination, V value) {
  asm("vmovntps %1, %0" : "=m"(*reinterpret_cast<V*>(destination)) : "v"(value));
}
PYLSTM_INLINE void fence_nontemporal() { asm volatile("sfence" : : : "memory"); }
#else
constexpr bool kHasNontemporalStores = false;
template <class V>
PYLSTM_INLINE void store_nontemporal(char* destination, V value) {
  store(destination, value);
}
PYLSTM_INLINE void fence_nontemporal() {}
#endif

// Writes the gate values into the tape's records.
template <class V, int kSavedVectors>
struct Recorder {
  RowView records;
  Index output_offset;  // within a record
  bool nontemporal;
  PYLSTM_INLINE void save(const UnitBlock<V>& units, int slot, V value) const {
    write_vector(units, (units.block * kSavedVectors + slot) * kVectorBytes, value);
  }
  PYLSTM_INLINE void save_output(const UnitBlock<V>& units, V h) const {
    write_vector(units, output_offset + units.block * kVectorBytes, h);
  }
  PYLSTM_INLINE void write_vector(const UnitBlock<V>& units, Index offset, V value) const {
    char* const destination = records.base + units.row * records.stride + offset;
    nontemporal ? store_nontemporal(destination, value) : store(destination, value);
  }
};

template <class V>
void apply_and_record_gates(const CellOptions& options, const StepArgs& step, const RowView& records,
                            Index output_offset) {
  constexpr Index kMinNontemporalBlocks = 16;  // smaller steps produce a short tape, or are latency-bound
  const bool nontemporal = kHasNontemporalStores &&
                           step.rows * (step.end_block - step.first_block) > kMinNontemporalBlocks &&
                           reinterpret_cast<std::uintptr_t>(records.base) % kVectorBytes == 0;
  if (options.variant == kLstm) {
    apply_standard_lstm<V>(options, step, Recorder<V, kLstmSavedVectors>{records, output_offset, nontemporal});
  } else {
    apply_gru<V>(options, step, StandardActivations<V>{},
                 Recorder<V, kGruSavedVectors>{records, output_offset, nontemporal});
  }
  if (nontemporal) fence_nontemporal();
}

// Calls differentiate(saved, h, dh, carried, dz) for each block, and writes its four dz vectors.
//
// Each gate's section of dz has exactly hidden_units values, so the last block overruns into the next section. Blocks
// are processed from last to first, which overwrites the overrun.
template <class V, int kSavedVectors, class Differentiate>
PYLSTM_INLINE void for_each_record(const BackwardStepArgs& step, Differentiate differentiate) {
  const BackwardStepArgs args = step;
  const Index gate_bytes = args.hidden_units * sizeof(Scalar<V>), last_block = (args.hidden_units - 1) / kLaneCount<V>;
  for (Index row = 0; row < args.rows; ++row) {
    const char *record = get_row(args.records, row), *h = record + args.output_offset;
    const V* dh = reinterpret_cast<const V*>(get_row(args.dh, row));
    V* carried = reinterpret_cast<V*>(get_row(args.carried_gradient, row));
    char* out = get_row(args.dz, row);
    for (Index block = last_block; block >= 0; --block) {
      V saved[kSavedVectors], dz[4];
#pragma GCC unroll 8
      for (int k = 0; k < kSavedVectors; ++k) {
        const char* source = record + (block * kSavedVectors + k) * kVectorBytes;
        saved[k] = load<V>(source);
        __builtin_prefetch(source + args.next_record_offset, 0, 2);
      }
      __builtin_prefetch(h + block * kVectorBytes + args.next_record_offset, 0, 2);
      differentiate(saved, load<V>(h + block * kVectorBytes), dh[block], carried[block], dz);
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) store(out + k * gate_bytes + block * kVectorBytes, dz[k]);
    }
  }
}

template <class V>
void compute_gate_gradients(const BackwardStepArgs& step) {
  const V one = splat<V>(1);
  if (step.variant == kLstm) {
    return for_each_record<V, kLstmSavedVectors>(step, [=](const V* saved, V, V dh, V& carried, V* dz) {
      const V i = saved[0], f = saved[1], g = saved[2], o = saved[3], previous_c = saved[4];
      const V tanh_c = divide_tanh(fma(f, previous_c, i * g), one), d_tanh_c = dh * o;
      const V dc = fma(d_tanh_c, fma(-tanh_c, tanh_c, one), carried), dg = dc * i;
      carried = dc * f;
      dz[0] = dg * g * (one - i), dz[1] = carried * previous_c * (one - f);
      dz[2] = dg * fma(-g, g, one), dz[3] = d_tanh_c * tanh_c * (one - o);
    });
  }
  for_each_record<V, kGruSavedVectors>(step, [=](const V* saved, V h, V recurrent_dh, V& carried, V* dz) {
    const V r = saved[0], z = saved[1], n = saved[2], m = saved[3];
    const V dh = recurrent_dh + carried, dn = dh * (one - z);
    carried = dh * z;
    dz[0] = dn * fma(-n, n, one), dz[3] = dz[0] * r;
    dz[1] = dz[3] * m * (one - r), dz[2] = dn * (h - n);  // h = n + z (previous h - n)
  });
}

// Accumulates from zero, and adds to the output only at the end. A weight gradient has one term per step of every
// sequence, and adding those one by one to a large running total would lose most of their precision.
template <class V>
struct DeferredAccumulator : FloatAccumulator<V> {
  static constexpr bool kCanPrefetch = false;  // its weights have just been packed, so they are cached
  static PYLSTM_INLINE V initialize(const char* start) { return __builtin_prefetch(start, 1), V{}; }
  static PYLSTM_INLINE V finalize(V sum, const char* start, const Matrix&, Index, const RowScale*, Index) {
    return load<V>(start) + sum;
  }
};

template <class V>
constexpr GradientKernels create_gradient_kernels() {
  return {apply_and_record_gates<V>,
          compute_gate_gradients<V>,
          gemm<DeferredAccumulator<V>>,
          copy_rows<V>,
          add_rows<V>,
          transpose<V>};
}

}  // namespace
}  // namespace pylstm
