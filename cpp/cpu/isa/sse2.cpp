// The x86-64 baseline.
#include <emmintrin.h>

constexpr int kVectorBytes = 16;
#include "../kernel/vector.h"

namespace pylstm {
namespace {

constexpr int kRegisters = 16, kPanelVectors = 2;
constexpr bool kFusedMultiplyAdd = false, kPairsSaturate = false;

template <class V>
PYLSTM_INLINE V fma(V a, V b, V c) {
  return a * b + c;
}
PYLSTM_INLINE Floats max_propagating_nan(Floats bound, Floats x) { return _mm_max_ps(bound, x); }
PYLSTM_INLINE Floats min_propagating_nan(Floats bound, Floats x) { return _mm_min_ps(bound, x); }
PYLSTM_INLINE Doubles max_propagating_nan(Doubles bound, Doubles x) { return _mm_max_pd(bound, x); }
PYLSTM_INLINE Doubles min_propagating_nan(Doubles bound, Doubles x) { return _mm_min_pd(bound, x); }
PYLSTM_INLINE Ints round_to_int(Floats x) { return (Ints)_mm_cvtps_epi32(x); }
PYLSTM_INLINE Shorts narrow16(Ints a, Ints b) { return (Shorts)_mm_packs_epi32((__m128i)a, (__m128i)b); }
PYLSTM_INLINE Ints narrow8(Shorts a, Shorts b) { return (Ints)_mm_packus_epi16((__m128i)a, (__m128i)b); }
PYLSTM_INLINE Ints dot16(Ints sum, Ints a, Ints b) { return sum + (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b); }
template <class V>
PYLSTM_INLINE void keep_in_register(V& v) {
  asm volatile("" : "+x"(v));
}

}  // namespace
}  // namespace pylstm

#include "../kernel/emulated.h"
#include "../kernel/table.h"

const pylstm::Kernels pylstm::kSse2 = create_kernel_table("sse2");
