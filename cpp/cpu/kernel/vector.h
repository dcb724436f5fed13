// Vector types over the compiler's extensions. An instruction set defines kVectorBytes, includes this file, and then
// defines what needs intrinsics. All of kernel/ has internal linkage, so no code is shared between instruction sets.
#pragma once

#include "../kernels.h"

#define PYLSTM_ALWAYS_INLINE __attribute__((always_inline))  // for lambdas
#define PYLSTM_INLINE inline PYLSTM_ALWAYS_INLINE

namespace pylstm {
namespace {

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef std::int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef std::uint32_t Words __attribute__((vector_size(kVectorBytes)));
typedef std::uint64_t LongWords __attribute__((vector_size(kVectorBytes)));
typedef std::int16_t Shorts __attribute__((vector_size(kVectorBytes)));
typedef std::uint16_t HalfWords __attribute__((vector_size(kVectorBytes)));

template <class V>
struct Lanes;
template <>
struct Lanes<Floats> {
  using Scalar = float;
  using Bits = Words;
};
template <>
struct Lanes<Doubles> {
  using Scalar = double;
  using Bits = LongWords;
};
template <>
struct Lanes<Ints> {
  using Scalar = std::int32_t;
};

template <class V>
using Scalar = typename Lanes<V>::Scalar;

template <class T>
PYLSTM_INLINE T load(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
PYLSTM_INLINE void store(void* destination, T value) {
  __builtin_memcpy(destination, &value, sizeof value);
}

// Subtracting zero changes no value, not even -0, so this compiles to one broadcast.
template <class V, class T>
PYLSTM_INLINE V splat(T value) {
  return static_cast<Scalar<V>>(value) - V{};
}

PYLSTM_INLINE char* get_row(const RowView& rows, Index i) {
  return rows.base + rows.stride * (rows.index ? rows.index[i] : i);
}

}  // namespace
}  // namespace pylstm
