// Quantizes rows of activations. Each row has its own scale, so its result is independent of the other rows.
#pragma once

namespace pylstm {
namespace {

constexpr int kFloatLanes = kVectorBytes / 4;

// A row as vectors, with zeros past its end.
class PaddedRow {
 public:
  PYLSTM_INLINE PaddedRow(const float* row, Index size) : row_(row), full_vectors_(size / kFloatLanes), tail_{} {
    const int remainder = size % kFloatLanes;
    if (remainder) tail_ = load_first(row + full_vectors_ * kFloatLanes, remainder);
    vectors = full_vectors_ + (remainder > 0);
  }
  PYLSTM_INLINE Floats operator[](Index k) const {
    return k < full_vectors_ ? load<Floats>(row_ + k * kFloatLanes) : k == full_vectors_ ? tail_ : Floats{};
  }
  Index vectors;

 private:
  const float* row_;
  Index full_vectors_;
  Floats tail_;
};

template <int kDistance = kFloatLanes / 2, class Combine>
PYLSTM_INLINE float reduce_lanes(Floats v, Combine combine) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    Floats partner;
#pragma GCC unroll 16
    for (int lane = 0; lane < kFloatLanes; ++lane) partner[lane] = v[lane ^ kDistance];
    return reduce_lanes<kDistance / 2>(combine(v, partner), combine);
  }
}

struct RowStatistics {
  float low, high, norm;  // low <= 0 <= high
};

PYLSTM_INLINE RowStatistics measure_row(const PaddedRow& row) {
  Floats low{}, high{}, even{}, odd{};
  for (Index k = 0; k < row.vectors; k += 2) {
    const Floats a = row[k], b = row[k + 1];
    low = min_propagating_nan(low, min_propagating_nan(a, b)),
    high = max_propagating_nan(high, max_propagating_nan(a, b));
    even = fma(a, a, even), odd = fma(b, b, odd);
  }
  return {reduce_lanes(low, [](Floats a, Floats b) { return min_propagating_nan(a, b); }),
          reduce_lanes(high, [](Floats a, Floats b) { return max_propagating_nan(a, b); }),
          __builtin_sqrtf(reduce_lanes(even + odd, [](Floats a, Floats b) { return a + b; }))};
}

PYLSTM_INLINE float max_float(float a, float b) { return a > b ? a : b; }

// Below this, squares underflow and the norm is underestimated. Such a row is quantized to few bits, or to zero.
constexpr float kMinStep = 1e-18f;

// No element exceeds 32767, and the quantized norm is at most 46340, as for the weights. So no int32 sum can overflow
// (Cauchy-Schwarz). Rounding adds at most sqrt(size) / 2 to the norm.
PYLSTM_INLINE RowScale get_int16_scale(const RowStatistics& statistics, float step_per_norm) {
  return {max_float(
              max_float(max_float(statistics.high, -statistics.low) * (1 / 32766.0f), statistics.norm * step_per_norm),
              kMinStep),
          0, statistics.norm};
}

// The row's range is mapped to [0, 255], so non-negative input uses all eight bits.
PYLSTM_INLINE RowScale get_int8_scale(const RowStatistics& statistics) {
  const float step = max_float((statistics.high - statistics.low) * (1 / 255.0f), kMinStep);
  return {step, static_cast<float>(round_to_int(splat<Floats>(-statistics.low / step))[0]), statistics.norm};
}

// All rows are measured before any is quantized, so that their dependency chains overlap.
template <DataType kDataType>
void quantize(const RowView& in, Index rows, Index size, const RowView& out, RowScale* scales) {
  const float step_per_norm = 1 / (46300.0f - 0.5f * __builtin_sqrtf(size));
  for (Index i = 0; i < rows; ++i) {
    const RowStatistics statistics = measure_row(PaddedRow(reinterpret_cast<const float*>(get_row(in, i)), size));
    scales[i] = kDataType == kInt16 ? get_int16_scale(statistics, step_per_norm) : get_int8_scale(statistics);
  }
  for (Index i = 0; i < rows; ++i) {
    const PaddedRow row(reinterpret_cast<const float*>(get_row(in, i)), size);
    const Floats scale = splat<Floats>(1 / scales[i].step), zero = splat<Floats>(scales[i].zero);
    const auto quantize_pair = [&](Index k) {
      return narrow16(round_to_int(fma(row[k], scale, zero)), round_to_int(fma(row[k + 1], scale, zero)));
    };
    char* destination = get_row(out, i);
    for (Index k = 0; k < row.vectors; k += kDataType == kInt16 ? 2 : 4, destination += kVectorBytes) {
      kDataType == kInt16 ? store(destination, quantize_pair(k))
                          : store(destination, narrow8(quantize_pair(k), quantize_pair(k + 2)));
    }
  }
}

// The sum of the squared dot products of the probes with the row's quantization error.
float estimate_quantization_error(const char* in, Index size, const RowScale& scale, const float* probes) {
  const PaddedRow row(reinterpret_cast<const float*>(in), size);
  const Floats inverse = splat<Floats>(1 / scale.step), zero = splat<Floats>(scale.zero);
  Floats sums[kProbes] = {};
  for (Index k = 0; k < row.vectors; ++k, probes += kProbes * kFloatLanes) {
    const Floats exact = fma(row[k], inverse, zero),
                 error = exact - __builtin_convertvector(round_to_int(exact), Floats);
#pragma GCC unroll 8
    for (int p = 0; p < kProbes; ++p) sums[p] = fma(error, load<Floats>(probes + p * kFloatLanes), sums[p]);
  }
  float squares = 0;
#pragma GCC unroll 8
  for (int p = 0; p < kProbes; ++p) {
    const float total = scale.step * reduce_lanes(sums[p], [](Floats a, Floats b) { return a + b; });
    squares += total * total;
  }
  return squares;
}

}  // namespace
}  // namespace pylstm
