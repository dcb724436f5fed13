// Computes the new state from the pre-activations, by the equations of pylstm.cell.
//
// The LSTM and the GRU make two passes. In a single pass, the dependency chain of one vector would be too long for the
// processor to overlap with that of the next.
#pragma once

#include "activations.h"

namespace pylstm {
namespace {

// The gates of one block. Lanes past the last hidden unit hold other gates' values, and their results are unused.
template <class V>
struct GateView {
  const char* first;
  Index gate_stride;
  PYLSTM_INLINE V operator[](int gate) const { return load<V>(first + gate * gate_stride); }
};

// One vector of hidden units of one sequence.
template <class V>
struct UnitBlock {
  GateView<V> z, q;
  V* scratch;  // aliases z: after reading z, the first pass may store full vectors here for the second
  V &c, &h;
  Index block, row;
};

// A recorder receives the values that the backward pass needs. This one discards them, so they are optimized out.
struct NoRecorder {
  template <class V>
  PYLSTM_INLINE void save(const UnitBlock<V>&, int, V) const {}
  template <class V>
  PYLSTM_INLINE void save_output(const UnitBlock<V>&, V) const {}
};

// kZ and kQ are the gate counts per block of z and of q.
template <class V, int kZ, int kQ, class Visit>
PYLSTM_INLINE void for_each_block(const CellOptions& cell_options, const StepArgs& step, Visit visit) {
  const StepArgs args = step;
  const auto visit_block = [&](Index row, Index block, Index gate_stride) PYLSTM_ALWAYS_INLINE {
    char* z = args.z + row * args.z_stride + block * kZ * kVectorBytes;
    const char* q = kQ ? args.q + row * args.q_stride + block * kQ * kVectorBytes : nullptr;
    V *c = reinterpret_cast<V*>(args.c + row * args.c_stride), *h = reinterpret_cast<V*>(args.h + row * args.h_stride);
    visit(UnitBlock<V>{{z, gate_stride}, {q, gate_stride}, reinterpret_cast<V*>(z), c[block], h[block], block, row});
  };
  // A last block that is partial, or is the only block, has a separate loop over the rows.
  const Index last_block = cell_options.last_block, last_bytes = cell_options.last_bytes;
  const Index end =
      args.end_block > last_block && (last_bytes < kVectorBytes || !last_block) ? last_block : args.end_block;
  for (Index row = 0; row < args.rows && args.first_block < end; ++row) {
    for (Index block = args.first_block; block < end; ++block) visit_block(row, block, kVectorBytes);
  }
  for (Index row = 0; end < args.end_block && row < args.rows; ++row) visit_block(row, last_block, last_bytes);
}

// The gate and candidate activations, each applied after the clip.
template <class V>
struct GeneralActivations {
  const CellOptions options;
  const bool clipped = options.gate_clip < __builtin_inf();
  PYLSTM_INLINE V clip(V z) const { return clipped ? clamp(z, -options.gate_clip, options.gate_clip) : z; }
  PYLSTM_INLINE V gate(V z) const { return activate(options.gate, clip(z)); }
  PYLSTM_INLINE V candidate(V z) const { return activate(options.candidate, clip(z)); }
};

template <class V>
struct StandardActivations {
  PYLSTM_INLINE V gate(V z) const { return splat<V>(1) / get_sigmoid_divisor(z); }
  PYLSTM_INLINE V candidate(V z) const { return divide_tanh(z, splat<V>(1)); }
};

// A standard LSTM's new c, and then its h: five exponentials and three divisions.
template <class V>
PYLSTM_INLINE V compute_standard_c(V c, V input, V forget, V candidate) {
  return divide_tanh(candidate, get_sigmoid_divisor(input)) + c / get_sigmoid_divisor(forget);
}

template <class V>
PYLSTM_INLINE V compute_standard_h(V c, V output) {
  return divide_tanh(c, get_sigmoid_divisor(output));
}

template <class V, class Recorder = NoRecorder>
PYLSTM_INLINE void apply_standard_lstm(const CellOptions& options, const StepArgs& step, Recorder tape = {}) {
  const StandardActivations<V> activations;
  for_each_block<V, 4, 0>(options, step, [=](UnitBlock<V> units) PYLSTM_ALWAYS_INLINE {
    const V input = units.z[0], forget = units.z[1], candidate = units.z[2], c = units.c;
    units.c = compute_standard_c(c, input, forget, candidate);
    tape.save(units, 0, activations.gate(input));
    tape.save(units, 1, activations.gate(forget));
    tape.save(units, 2, activations.candidate(candidate));
    tape.save(units, 4, c);
  });
  for_each_block<V, 4, 0>(options, step, [=](UnitBlock<V> units) PYLSTM_ALWAYS_INLINE {
    const V output = units.z[3];
    tape.save_output(units, units.h = compute_standard_h(units.c, output));
    tape.save(units, 3, activations.gate(output));
  });
}

template <class V>
PYLSTM_INLINE void apply_general_lstm(const CellOptions& cell_options, const StepArgs& step) {
  const GeneralActivations<V> activations{cell_options};
  const CellOptions& options = activations.options;
  const auto gate = [&](const UnitBlock<V>& units, int k, int peephole) PYLSTM_ALWAYS_INLINE {
    V z = units.z[k];
    if (options.peepholes) {
      const GateView<V> weights{options.peepholes + units.block * 3 * kVectorBytes, units.z.gate_stride};
      z = fma(weights[peephole], units.c, z);
    }
    return activations.gate(z);
  };
  for_each_block<V, 4, 0>(options, step, [&](UnitBlock<V> units) PYLSTM_ALWAYS_INLINE {
    const V input = gate(units, 0, 0), forget = options.coupled ? splat<V>(1) - input : gate(units, 1, 1);
    units.c =
        clamp(fma(forget, units.c, input * activations.candidate(units.z[2])), -options.cell_clip, options.cell_clip);
  });
  for_each_block<V, 4, 0>(options, step, [&](UnitBlock<V> units) PYLSTM_ALWAYS_INLINE {
    units.h = gate(units, 3, 2) * activate(options.output, units.c);
  });
}

// A GRU's new h, in the form that is exact where the update gate is 0 or 1.
template <class V>
PYLSTM_INLINE V interpolate_state(V update, V previous_h, V candidate) {
  return fma(update, previous_h, (splat<V>(1) - update) * candidate);
}

template <class V, class Activations, class Recorder = NoRecorder>
PYLSTM_INLINE void apply_gru(const CellOptions& options, const StepArgs& step, const Activations& activations,
                             Recorder tape = {}) {
  if (options.variant == kGruResetBefore) {
    return for_each_block<V, 3, 2>(options, step, [&](UnitBlock<V> units) PYLSTM_ALWAYS_INLINE {
      const V update = activations.gate(units.z[1] + units.q[1]), candidate = units.z[2];
      units.h = activations.gate(units.z[0] + units.q[0]) * units.c;
      units.scratch[0] = update, units.scratch[1] = candidate;
    });
  }
  for_each_block<V, 3, 3>(options, step, [&](UnitBlock<V> units) PYLSTM_ALWAYS_INLINE {
    const V reset = activations.gate(units.z[0] + units.q[0]), update = activations.gate(units.z[1] + units.q[1]),
            inner = units.q[2];
    const V candidate = fma(reset, inner, units.z[2]);
    units.scratch[0] = update, units.scratch[1] = candidate;
    tape.save(units, 0, reset), tape.save(units, 1, update), tape.save(units, 3, inner);
  });
  for_each_block<V, 3, 0>(options, step, [&](UnitBlock<V> units) PYLSTM_ALWAYS_INLINE {
    const V candidate = activations.candidate(units.scratch[1]);
    tape.save_output(units, units.h = units.c = interpolate_state(units.scratch[0], units.c, candidate));
    tape.save(units, 2, candidate);
  });
}

template <class V>
__attribute__((noinline)) void apply_rnn(const CellOptions& options, const StepArgs& step) {
  const GeneralActivations<V> activations{options};
  for_each_block<V, 1, 1>(options, step, [&](UnitBlock<V> units) PYLSTM_ALWAYS_INLINE {
    units.h = activations.candidate(units.z[0] + units.q[0]);
  });
}

template <class V>
void apply_gates(const CellOptions& options, const StepArgs& step) {
  if (options.variant == kLstm) {
    return options.is_standard ? apply_standard_lstm<V>(options, step) : apply_general_lstm<V>(options, step);
  }
  if (options.variant == kRnn) return apply_rnn<V>(options, step);
  options.is_standard ? apply_gru<V>(options, step, StandardActivations<V>{})
                      : apply_gru<V>(options, step, GeneralActivations<V>{options});
}

template <class V>
void finish_step(const CellOptions& options, const StepArgs& step) {
  if (options.variant == kGruResetBefore) {
    const GeneralActivations<V> activations{options};
    return for_each_block<V, 3, 1>(options, step, [&](UnitBlock<V> units) PYLSTM_ALWAYS_INLINE {
      units.h = units.c =
          interpolate_state(units.scratch[0], units.c, activations.candidate(units.scratch[1] + units.q[0]));
    });
  }
  for (Index row = 0; row < step.rows; ++row) {  // a projection's blocks are single vectors
    V* h = reinterpret_cast<V*>(step.h + row * step.h_stride);
    for (Index k = step.first_block; k < step.end_block; ++k) {
      h[k] = clamp(activate(options.projection, h[k]), -options.proj_clip, options.proj_clip);
    }
  }
}

}  // namespace
}  // namespace pylstm
