// AVX2 with FMA, and AVX-VNNI if PYLSTM_VNNI is defined.
#pragma once

#include <immintrin.h>

constexpr int kVectorBytes = 32;
#include "../kernel/vector.h"

namespace pylstm {
namespace {

constexpr int kRegisters = 16, kPanelVectors = 2;
constexpr bool kFusedMultiplyAdd = true;

template <class V>
PYLSTM_INLINE void keep_in_register(V& v) {
  asm volatile("" : "+x"(v));
}
PYLSTM_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
PYLSTM_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
PYLSTM_INLINE Floats max_propagating_nan(Floats bound, Floats x) { return _mm256_max_ps(bound, x); }
PYLSTM_INLINE Floats min_propagating_nan(Floats bound, Floats x) { return _mm256_min_ps(bound, x); }
PYLSTM_INLINE Doubles max_propagating_nan(Doubles bound, Doubles x) { return _mm256_max_pd(bound, x); }
PYLSTM_INLINE Doubles min_propagating_nan(Doubles bound, Doubles x) { return _mm256_min_pd(bound, x); }
PYLSTM_INLINE Ints round_to_int(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }

// Packing operates on each 128-bit lane, so the 64-bit elements are in the order 0, 2, 1, 3.
PYLSTM_INLINE __m256i restore_lane_order(__m256i packed) { return _mm256_permute4x64_epi64(packed, 0xd8); }
PYLSTM_INLINE Shorts narrow16(Ints a, Ints b) {
  return (Shorts)restore_lane_order(_mm256_packs_epi32((__m256i)a, (__m256i)b));
}
PYLSTM_INLINE Ints narrow8(Shorts a, Shorts b) {
  return (Ints)restore_lane_order(_mm256_packus_epi16((__m256i)a, (__m256i)b));
}

PYLSTM_INLINE Floats load_first(const float* from, int count) {
  return _mm256_maskload_ps(from, (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count));
}

#ifdef PYLSTM_VNNI
constexpr bool kPairsSaturate = false;
PYLSTM_INLINE Ints dot16(Ints sum, Ints a, Ints b) {
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}
PYLSTM_INLINE Ints dot8(Ints sum, Ints a, Ints b) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}
#else
constexpr bool kPairsSaturate = true;
PYLSTM_INLINE Ints dot16(Ints sum, Ints a, Ints b) { return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#define PYLSTM_MERGES_INT8_LANES
PYLSTM_INLINE HalfWords multiply_pairs(Ints a, Ints b) {
  return (HalfWords)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
PYLSTM_INLINE Ints dot8(Ints sum, Ints a, Ints b) {
  return dot16(sum, (Ints)multiply_pairs(a, b), splat<Ints>(0x10001));
}
#endif

}  // namespace
}  // namespace pylstm

#ifdef PYLSTM_VNNI
#include "../kernel/integer_table.h"
#else
#include "../kernel/table.h"
#endif
