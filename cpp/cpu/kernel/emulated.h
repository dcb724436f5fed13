// Emulates dot8 (through dot16) and masked loads, for instruction sets that have neither.
#pragma once

namespace pylstm {
namespace {

PYLSTM_INLINE Ints dot8(Ints sum, Ints a, Ints b) {
  sum = dot16(sum, (Ints)((HalfWords)a & 0xff), (Ints)((Shorts)((HalfWords)b << 8) >> 8));
  return dot16(sum, (Ints)((HalfWords)a >> 8), (Ints)((Shorts)b >> 8));
}

PYLSTM_INLINE Floats load_first(const float* from, int count) {
  return Floats{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

}  // namespace
}  // namespace pylstm
