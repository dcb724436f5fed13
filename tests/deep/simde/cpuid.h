// Stands in for the compiler's header, and says that the CPU has every feature.
#pragma once

#define __builtin_cpu_supports(feature) true

static inline int __get_cpuid_count(unsigned, unsigned, unsigned* a, unsigned* b, unsigned* c, unsigned* d) {
  *a = *b = *c = *d = ~0u;
  return 1;
}
