// Stands in for the compiler's header, so that the AVX-512 and AVX-VNNI kernels run on a CPU with only AVX2.
#pragma once

#include_next <immintrin.h>

#ifdef EMULATED_ISA
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe lacks these two. Like the instruction, the first does not touch the elements that are masked out.
static inline simde__m512 masked_load(unsigned mask, const float* from) {
  simde__m512 result = {};
  for (int lane = 0; lane < 16; ++lane) result[lane] = mask >> lane & 1 ? from[lane] : 0;
  return result;
}

static inline simde__m512i round_halves(simde__m512 x) {
  __m256 halves[2];
  __builtin_memcpy(halves, &x, sizeof x);
  return simde_mm512_inserti64x4(simde_mm512_castsi256_si512(_mm256_cvtps_epi32(halves[0])),
                                 _mm256_cvtps_epi32(halves[1]), 1);
}

// SIMDe's own aliases for these two split a braced list, and take the wrong number of arguments.
#undef _mm512_permutexvar_epi64
#undef _mm512_madd_epi16
#define _mm512_permutexvar_epi64 simde_mm512_permutexvar_epi64
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#define _mm512_cvtps_epi32 round_halves
#define _mm512_maskz_loadu_ps masked_load
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#endif
