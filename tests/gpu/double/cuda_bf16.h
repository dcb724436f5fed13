// CUDA's bfloat16, as far as conversion to and from float goes.
#pragma once

#include <string.h>

struct __nv_bfloat16 {
  explicit __nv_bfloat16(float value) {
    unsigned wide;
    memcpy(&wide, &value, 4);
    bits = value != value ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    const unsigned wide = static_cast<unsigned>(bits) << 16;
    float value;
    memcpy(&value, &wide, 4);
    return value;
  }
  unsigned short bits;
};
