// The activation functions.
//
// All are based on e^x + k. Write x / ln 2 = n + r, with integer n and |r| <= 1/2. Then e^x + k = 2^n r q(r) + (2^n +
// k), where q(r) = (2^r - 1) / r. With k = 1 that is a sigmoid's denominator. With k = -1 it is expm1, which keeps its
// relative accuracy near 0, and tanh x = expm1(2x) / (expm1(2x) + 2).
//
// Where one vector holds the 16 floats 2^(j / 16), n is a multiple of 1/16 instead, and q needs two fewer terms.
#pragma once

namespace pylstm {
namespace {

template <class V>
struct Exp;

template <>
struct Exp<Floats> {
  // 1.5 * 2^23 + 127: adding it rounds to an integer, and leaves the exponent field of 2^n in the low bits.
  static constexpr float kRoundingBias = 12583039.0f;
  static constexpr int kMantissaBits = 23;
  // n stays within the exponent field. At the top, 1 / e^x is denormal and is flushed, so a sigmoid reaches 0.
  static constexpr float kMinArgument = -87.0f, kMaxArgument = 88.0f, kTanhSaturation = 10.0f;
  // The minimax fit of q, whose relative error is 4e-7: 2e-7 in e^x.
  static constexpr float kSeries[] = {0.693147123f, 0.240223512f, 0.0555050038f, 0.00966624543f, 0.00133335381f};
  static constexpr int kLogTerms = 8;
};

template <>
struct Exp<Doubles> {
  static constexpr double kRoundingBias = 6755399441056767.0;  // 1.5 * 2^52 + 1023
  static constexpr int kMantissaBits = 52;
  static constexpr double kMinArgument = -708.0, kMaxArgument = 709.0, kTanhSaturation = 20.0;
  // The Taylor series of q: (ln 2)^k / k!, from k = 1.
  static constexpr double kSeries[] = {0.6931471805599453,     0.2402265069591007,     0.055504108664821576,
                                       0.009618129107628477,   0.0013333558146428441,  0.00015403530393381606,
                                       1.5252733804059838e-05, 1.3215486790144305e-06, 1.0178086009239696e-07,
                                       7.054911620801121e-09,  4.44553827187081e-10,   2.5678435993488196e-11,
                                       1.3691488853904124e-12};
  static constexpr int kLogTerms = 17;
};

// Propagates NaN.
template <class V>
PYLSTM_INLINE V clamp(V x, double low, double high) {
  return min_propagating_nan(splat<V>(high), max_propagating_nan(splat<V>(low), x));
}

#ifdef PYLSTM_HAS_TABLE_LOOKUP
// `exp_plus` below, for float32 and an offset of 1 or -1.
template <int kRate, int kOffset>
PYLSTM_INLINE Floats exp_plus_by_table(Floats x) {
  constexpr int kShift = Exp<Floats>::kMantissaBits - 4;
  // Adding 1.5 * 2^19 + 127 leaves j in the low four bits, and the exponent field above them. Shifting moves both, so
  // the table's entries have j and the exponent of 1 taken out.
  const Floats rate = splat<Floats>(kRate * 1.4426950408889634), rounding_bias = splat<Floats>(786559);
  const Floats powers{1.0f,        1.04427373f, 1.09050775f, 1.13878858f, 1.18920708f, 1.24185777f,
                      1.29683959f, 1.35425556f, 1.41421354f, 1.47682619f, 1.54221082f, 1.61049032f,
                      1.68179286f, 1.75625217f, 1.8340081f,  1.91520655f};
  const Words lane_indices{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Words table = (Words)powers - (Words)splat<Floats>(1) - (lane_indices << kShift);
  const Floats rounded = fma(x, rate, rounding_bias), r = fma(x, rate, rounding_bias - rounded);
  const Floats power = (Floats)(((Words)rounded << kShift) + lookup_table(table, (Words)rounded));
  // The Taylor series of q, with its next term folded into the second: a relative error of 1e-7 for |r| <= 1/32.
  const Floats q = fma(fma(splat<Floats>(0.0555041087), r, splat<Floats>(0.240233552)), r, splat<Floats>(0.693147181));
  return fma(power * r, q, power + splat<Floats>(kOffset));
}
#endif

// e^(kRate x) + kOffset, for an exponent within [kMinArgument, kMaxArgument].
template <int kRate, int kOffset, class V>
PYLSTM_INLINE V exp_plus(V x) {
#ifdef PYLSTM_HAS_TABLE_LOOKUP
  if constexpr (kOffset != 0 && sizeof(Scalar<V>) == sizeof(float)) return exp_plus_by_table<kRate, kOffset>(x);
#endif
  using E = Exp<V>;
  constexpr int kTerms = sizeof E::kSeries / sizeof E::kSeries[0];
  const V rate = splat<V>(kRate * 1.4426950408889634), rounding_bias = splat<V>(E::kRoundingBias);
  const V rounded = fma(x, rate, rounding_bias);
  const V minus_n = rounding_bias - rounded;
  // The one-step range reduction loses precision only for large x, where a sigmoid or tanh has saturated. The two-step
  // reduction splits ln 2 so that n times its first part is exact (Cody-Waite).
  const V r = kOffset ? fma(x, rate, minus_n)
                      : rate * fma(minus_n, splat<V>(-2.1219444005469057e-4), fma(minus_n, splat<V>(0.693359375), x));
  const V power = (V)((typename Lanes<V>::Bits)rounded << E::kMantissaBits);
  V q = splat<V>(E::kSeries[kTerms - 1]);
#pragma GCC unroll 16
  for (int k = kTerms - 2; k >= 0; --k) q = fma(q, r, splat<V>(E::kSeries[k]));
  return fma(power * r, q, kOffset ? power + splat<V>(kOffset) : power);
}

// 1 / sigmoid(x), which is never below 1.
template <class V>
PYLSTM_INLINE V get_sigmoid_divisor(V x) {
  return exp_plus<-1, 1>(clamp(x, -Exp<V>::kMaxArgument, -Exp<V>::kMinArgument));
}

// tanh(x) / divisor, in one division.
template <class V>
PYLSTM_INLINE V divide_tanh(V x, V divisor) {
  const V e = exp_plus<2, -1>(clamp(x, -Exp<V>::kTanhSaturation, Exp<V>::kTanhSaturation));
  return e / ((e + splat<V>(2)) * divisor);
}

template <int kOffset, class V>
PYLSTM_INLINE V safe_exp_plus(V x) {
  return exp_plus<1, kOffset>(clamp(x, Exp<V>::kMinArgument, Exp<V>::kMaxArgument));
}

// log(1 + e) = 2 atanh(u) = 2 (u + u^3 / 3 + ...) with u = e / (2 + e), which is at most 1/3 for e <= 1.
template <class V>
PYLSTM_INLINE V log1p_unit_interval(V e) {
  const V u = e / (e + splat<V>(2));
  V sum{};
  for (int k = Exp<V>::kLogTerms - 1; k >= 0; --k) sum = fma(sum, u * u, splat<V>(2.0 / (2 * k + 1)));
  return sum * u;
}

template <class V>
__attribute__((noinline)) V activate_uncommon(const Activation& activation, V x) {
  const V zero{}, one = splat<V>(1), alpha = splat<V>(activation.alpha), beta = splat<V>(activation.beta);
  switch (activation.function) {
    case kRelu6:
      return clamp(x, 0, 6);
    case kSoftsign:
      x = clamp(x, -1e30, 1e30);
      return x / (one + max_propagating_nan(-x, x));
    case kSoftplus:
      return max_propagating_nan(zero, x) + log1p_unit_interval(safe_exp_plus<0>(min_propagating_nan(-x, x)));
    case kSilu:
      return max_propagating_nan(splat<V>(-1e30), x) * (one / get_sigmoid_divisor(x));
    case kSelu:
      return splat<V>(1.0507009873554805) * (x < zero ? splat<V>(1.6732632423543772) * safe_exp_plus<-1>(x) : x);
    case kExponential:
      x = safe_exp_plus<0>(x * splat<V>(0.5));  // squared, it overflows and underflows where e^x does
      return x * x;
    case kLeakyRelu:
      return x < zero ? alpha * x : x;
    case kThresholdedRelu:
      return x <= alpha ? zero : x;
    case kElu:
      return x < zero ? alpha * safe_exp_plus<-1>(x) : x;
    case kAffine:
      return fma(alpha, x, beta);
    case kScaledTanh:
      return alpha * divide_tanh(beta * x, one);
    default:
      return x;
  }
}

template <class V>
PYLSTM_INLINE V activate(const Activation& activation, V x) {
  const ActivationFunction function = activation.function;
  if (function == kSigmoid) return splat<V>(1) / get_sigmoid_divisor(x);
  if (function == kTanh) return divide_tanh(x, splat<V>(1));
  if (function == kHardSigmoid) return clamp(fma(splat<V>(activation.alpha), x, splat<V>(activation.beta)), 0, 1);
  if (function == kRelu) return max_propagating_nan(V{}, x);
  return function == kIdentity ? x : activate_uncommon(activation, x);
}

}  // namespace
}  // namespace pylstm
