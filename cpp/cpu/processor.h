// Processor-specific code outside the kernels: feature detection, spin hints and floating-point modes.
#pragma once

#include <vector>

#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#endif

namespace pylstm {

// Two cache lines, since some processors prefetch them in pairs.
constexpr int kFalseSharingBytes = 128;

#ifdef __x86_64__

inline Kernels replace_integer_kernels(Kernels base, const char* name, const IntegerKernels& integers) {
  base.name = name, base.pairs_saturate = integers.pairs_saturate, base.supports_residual = integers.supports_residual;
  base.by_dtype[kInt16] = integers.int16, base.by_dtype[kInt8] = integers.int8;
  return base;
}

// Fastest first.
inline std::vector<const Kernels*> get_supported_kernels() {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  constexpr unsigned kExtendedFeatures = 7, kAvxVnniBit = 1 << 4;
  unsigned a = 0, b, c, d;
  __get_cpuid_count(kExtendedFeatures, 1, &a, &b, &c, &d);  // not every compiler knows AVX-VNNI by name
  static const Kernels avx512_vnni = replace_integer_kernels(kAvx512, "avx512vnni", kAvx512Vnni);
  static const Kernels avx_vnni = replace_integer_kernels(kAvx2, "avxvnni", kAvxVnni);
  std::vector<const Kernels*> supported;
  if (avx512 && __builtin_cpu_supports("avx512vnni")) supported.push_back(&avx512_vnni);
  if (avx512) supported.push_back(&kAvx512);
  if (avx2 && (a & kAvxVnniBit)) supported.push_back(&avx_vnni);
  if (avx2) supported.push_back(&kAvx2);
  supported.push_back(&kSse2);
  return supported;
}

inline void relax_cpu() { _mm_pause(); }
inline void prefetch_to_write(const char* line) { asm volatile("prefetchw %0" : : "m"(*line)); }

// Sets round-to-nearest, masks exceptions and flushes denormals. The destructor restores the thread's modes and flags.
class FloatModeGuard {
 public:
  FloatModeGuard() : saved_(_mm_getcsr()) {
    _mm_setcsr(_MM_ROUND_NEAREST | _MM_MASK_MASK | _MM_FLUSH_ZERO_ON | kDenormalsAreZero);
  }
  ~FloatModeGuard() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kDenormalsAreZero = 1 << 6;
  unsigned saved_;
};

#else

inline std::vector<const Kernels*> get_supported_kernels() { return {&kNeon}; }

inline void relax_cpu() { asm volatile("isb"); }
inline void prefetch_to_write(const char* line) { __builtin_prefetch(line, 1); }

class FloatModeGuard {
 public:
  FloatModeGuard() {
    asm volatile("mrs %0, fpcr\n mrs %1, fpsr" : "=r"(control_), "=r"(status_));
    asm volatile("msr fpcr, %0" : : "r"(kFlushToZero) : "memory");
  }
  ~FloatModeGuard() { asm volatile("msr fpcr, %0\n msr fpsr, %1" : : "r"(control_), "r"(status_) : "memory"); }

 private:
  static constexpr std::uint64_t kFlushToZero = 1 << 24;
  std::uint64_t control_, status_;
};

#endif

}  // namespace pylstm
