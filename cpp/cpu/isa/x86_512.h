// AVX-512 F, BW, DQ and VL, and VNNI if PYLSTM_VNNI is defined.
#pragma once

// GCC 12 warns of its own _mm512_undefined_ps.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

constexpr int kVectorBytes = 64;
#include "../kernel/vector.h"

namespace pylstm {
namespace {

constexpr int kRegisters = 32, kPanelVectors = 4;
constexpr bool kFusedMultiplyAdd = true;

template <class V>
PYLSTM_INLINE void keep_in_register([[maybe_unused]] V& v) {
#ifdef __AVX512F__  // not where the tests emulate the intrinsics
  asm volatile("" : "+v"(v));
#endif
}
PYLSTM_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
PYLSTM_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
PYLSTM_INLINE Floats max_propagating_nan(Floats bound, Floats x) { return _mm512_max_ps(bound, x); }
PYLSTM_INLINE Floats min_propagating_nan(Floats bound, Floats x) { return _mm512_min_ps(bound, x); }
PYLSTM_INLINE Doubles max_propagating_nan(Doubles bound, Doubles x) { return _mm512_max_pd(bound, x); }
PYLSTM_INLINE Doubles min_propagating_nan(Doubles bound, Doubles x) { return _mm512_min_pd(bound, x); }
PYLSTM_INLINE Ints round_to_int(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }

#define PYLSTM_HAS_TABLE_LOOKUP
PYLSTM_INLINE Words lookup_table(Words table, Words index) {
  return (Words)_mm512_permutexvar_epi32((__m512i)index, (__m512i)table);
}

// Packing operates on each 128-bit lane, so the 64-bit elements of its two arguments alternate.
PYLSTM_INLINE __m512i restore_lane_order(__m512i packed) {
  return _mm512_permutexvar_epi64((__m512i)LongWords{0, 2, 4, 6, 1, 3, 5, 7}, packed);
}
PYLSTM_INLINE Shorts narrow16(Ints a, Ints b) {
  return (Shorts)restore_lane_order(_mm512_packs_epi32((__m512i)a, (__m512i)b));
}
PYLSTM_INLINE Ints narrow8(Shorts a, Shorts b) {
  return (Ints)restore_lane_order(_mm512_packus_epi16((__m512i)a, (__m512i)b));
}

PYLSTM_INLINE Floats load_first(const float* from, int count) { return _mm512_maskz_loadu_ps((1 << count) - 1, from); }

#ifdef PYLSTM_VNNI
constexpr bool kPairsSaturate = false;
PYLSTM_INLINE Ints dot16(Ints sum, Ints a, Ints b) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
PYLSTM_INLINE Ints dot8(Ints sum, Ints a, Ints b) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
#else
constexpr bool kPairsSaturate = true;
PYLSTM_INLINE Ints dot16(Ints sum, Ints a, Ints b) { return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
PYLSTM_INLINE Ints dot8(Ints sum, Ints a, Ints b) {
  return dot16(sum, (Ints)_mm512_maddubs_epi16((__m512i)a, (__m512i)b), splat<Ints>(0x10001));
}
#endif

}  // namespace
}  // namespace pylstm

#ifdef PYLSTM_VNNI
#include "../kernel/integer_table.h"
#else
#include "../kernel/table.h"
#endif
