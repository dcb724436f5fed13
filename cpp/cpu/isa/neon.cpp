// 64-bit Arm.
#include <arm_neon.h>

constexpr int kVectorBytes = 16;
#include "../kernel/vector.h"

namespace pylstm {
namespace {

constexpr int kRegisters = 32, kPanelVectors = 4;
constexpr bool kFusedMultiplyAdd = true, kPairsSaturate = false;

PYLSTM_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
PYLSTM_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
PYLSTM_INLINE Floats max_propagating_nan(Floats bound, Floats x) { return vmaxq_f32(bound, x); }
PYLSTM_INLINE Floats min_propagating_nan(Floats bound, Floats x) { return vminq_f32(bound, x); }
PYLSTM_INLINE Doubles max_propagating_nan(Doubles bound, Doubles x) { return vmaxq_f64(bound, x); }
PYLSTM_INLINE Doubles min_propagating_nan(Doubles bound, Doubles x) { return vminq_f64(bound, x); }
PYLSTM_INLINE Ints round_to_int(Floats x) { return vcvtnq_s32_f32(x); }
PYLSTM_INLINE Shorts narrow16(Ints a, Ints b) { return vqmovn_high_s32(vqmovn_s32(a), b); }
PYLSTM_INLINE Ints narrow8(Shorts a, Shorts b) { return (Ints)vqmovun_high_s16(vqmovun_s16(a), b); }
// Every lane of `a` is the same pair. De-interleaving b is shared by all the rows of a tile.
PYLSTM_INLINE Ints dot16(Ints sum, Ints a, Ints b) {
  const uint8x16_t by_term = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const int16x8_t pair = (int16x8_t)a, terms = (int16x8_t)vqtbl1q_u8((uint8x16_t)b, by_term);
  return vmlal_high_laneq_s16(vmlal_laneq_s16(sum, vget_low_s16(terms), pair, 0), terms, pair, 1);
}
template <class V>
PYLSTM_INLINE void keep_in_register(V& v) {
  asm volatile("" : "+w"(v));
}

}  // namespace
}  // namespace pylstm

#include "../kernel/emulated.h"
#include "../kernel/table.h"

const pylstm::Kernels pylstm::kNeon = create_kernel_table("neon");
