// The equations of pylstm.cell, for one hidden unit of one sequence.
//
// source.py defines Real (the arithmetic type), Stored (the type of arrays), kGates, kHidden, kPeepholes, kCoupled, and
// a macro for each activation and clip. Every comparison is written so that NaN propagates.

DEVICE Real clamp(Real x, Real low, Real high) { return x < low ? low : x > high ? high : x; }

namespace activation {
DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
DEVICE double tanh(double x) { return ::tanh(x); }
DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
// The quotient has an absolute error of about 1e-7, so a Taylor series keeps the relative error small near 0.
DEVICE float tanh(float x) {
  const float square = x * x, series = fmaf(x * square, fmaf(square, 2.0f / 15, -1.0f / 3), x);
  const float quotient = 1.0f - __fdividef(2.0f, 1.0f + __expf(2.0f * x));
  return square < 1.0f / 64 ? series : quotient;
}
DEVICE Real identity(Real x) { return x; }
DEVICE Real relu(Real x) { return x < 0 ? 0 : x; }
DEVICE Real relu6(Real x) { return clamp(x, 0, 6); }
DEVICE Real softsign(Real x) { return fabs(x) > Real(1e30) ? (x < 0 ? -1 : 1) : x / (1 + fabs(x)); }
DEVICE Real softplus(Real x) { return relu(x) + log1p(exp(-fabs(x))); }
DEVICE Real silu(Real x) { return x < Real(-1e30) ? 0 : x * sigmoid(x); }  // -inf * 0 would be NaN
DEVICE Real exponential(Real x) { return exp(x); }
DEVICE Real leaky_relu(Real x, Real alpha) { return x < 0 ? alpha * x : x; }
DEVICE Real thresholded_relu(Real x, Real alpha) { return x <= alpha ? 0 : x; }
DEVICE Real elu(Real x, Real alpha) { return x < 0 ? alpha * expm1(x) : x; }
DEVICE Real selu(Real x) { return Real(1.0507009873554805) * elu(x, Real(1.6732632423543772)); }
DEVICE Real affine(Real x, Real alpha, Real beta) { return alpha * x + beta; }
DEVICE Real scaled_tanh(Real x, Real alpha, Real beta) { return alpha * tanh(beta * x); }
DEVICE Real hard_sigmoid(Real x, Real alpha, Real beta) { return clamp(alpha * x + beta, 0, 1); }
}  // namespace activation

constexpr bool kIsLstm = kGates == 4;
constexpr int kLastGate = kGates - 1;

// One direction's biases, each (kGates, kHidden), and peepholes, (3, kHidden). A null bias is zero.
struct CellVectors {
  const Stored *bias, *recurrent_bias, *peepholes;
};

// One hidden unit's biases and peepholes, in registers.
struct Unit {
  Real bias[kGates], inner_bias = 0, peepholes[3] = {};

  DEVICE Unit(const CellVectors vectors, int unit, int hidden_size = kHidden) {
#pragma unroll
    for (int g = 0; g < kGates; ++g) {
      const Real recurrent = vectors.recurrent_bias ? Real(vectors.recurrent_bias[g * hidden_size + unit]) : 0;
      bias[g] = vectors.bias ? Real(vectors.bias[g * hidden_size + unit]) : 0;
      // A GRU's reset gate scales the recurrent bias of n, so that one stays separate.
      (!kIsLstm && g == 2 ? inner_bias : bias[g]) += recurrent;
    }
#pragma unroll
    for (int k = 0; k < 3 * kPeepholes; ++k) peepholes[k] = vectors.peepholes[k * hidden_size + unit];
  }

  // Advances h (before any projection) and c by one step. z holds W x on entry, and the activated gates on return.
  // Returns the value that the backward pass needs: the previous c, or for a GRU, R_n h + rb_n.
  DEVICE Real update(Real (&z)[kGates], const Real (&recurrent)[kGates], Real& h, Real& c) const {
    const Real previous_c = c;
    z[0] = apply_gate(z[0] + bias[0] + recurrent[0], peepholes[0], c);
    z[1] = kCoupled ? 1 - z[0] : apply_gate(z[1] + bias[1] + recurrent[1], peepholes[1], c);
    if (!kIsLstm) {
      const Real inner = recurrent[2] + inner_bias;
      z[2] = ACTIVATION(GATE_CLIP(z[0] * inner + (z[2] + bias[2])));
      h = z[1] * h + (1 - z[1]) * z[2];
      return inner;
    }
    z[2] = ACTIVATION(GATE_CLIP(z[2] + bias[2] + recurrent[2]));
    c = CELL_CLIP(z[1] * c + z[0] * z[2]);
    z[kLastGate] = apply_gate(z[kLastGate] + bias[kLastGate] + recurrent[kLastGate], peepholes[2], c);
    h = z[kLastGate] * OUTPUT_ACTIVATION(c);
    return previous_c;
  }

  static DEVICE Real apply_gate(Real sum, Real peephole, Real c) {
    return GATE_ACTIVATION(GATE_CLIP(kPeepholes ? sum + peephole * c : sum));
  }
};
