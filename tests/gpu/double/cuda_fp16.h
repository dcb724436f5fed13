// CUDA's float16, as far as conversion to and from float goes.
#pragma once

#include <math.h>

struct __half {
  explicit __half(float value) {
    const float size = fabsf(value);
    int exponent = -13;  // that of the subnormals
    if (size >= 0x1p-14f) frexpf(size, &exponent);
    const bool finite = size < 65520;
    bits = finite ? ((exponent + 13) << 10) + static_cast<int>(rintf(ldexpf(size, 11 - exponent))) : 0x7C00;
    bits |= (isnan(value) ? 0x200 : 0) | (signbit(value) ? 0x8000 : 0);
  }
  operator float() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float finite = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    return (exponent < 31 ? finite : fraction ? NAN : INFINITY) * (bits & 0x8000 ? -1 : 1);
  }
  unsigned short bits;
};
