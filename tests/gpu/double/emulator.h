// Replaces primitives.cuh and CUDA's built-ins, so that a kernel's real source runs on the CPU. emulator.cpp schedules
// the threads. This header includes nothing, because each kernel is compiled separately.
#pragma once

#define DEVICE inline
#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __trap __builtin_abort

struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
using Half = _Float16;

namespace emulator {
struct Index {
  unsigned x, y;
};
struct ThreadContext {
  Index thread_index, block_index;
  float4* memory;
};
extern ThreadContext* current;
extern Index grid_size, block_size;

void yield_thread();
void send_words(int block, unsigned address, const float* words, unsigned byte_count, unsigned barrier);
void run_grid(const unsigned* config, unsigned cluster_size, void (*kernel)(const void*), const void* arguments);
}  // namespace emulator

#define threadIdx emulator::current->thread_index
#define blockIdx emulator::current->block_index
#define gridDim emulator::grid_size
#define blockDim emulator::block_size
#define shared_memory emulator::current->memory

// In a namespace, so that they cannot clash with the C library's declarations in emulator.cpp.
#define DEFINE_MATH(name)                                       \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
inline namespace device_math {
DEFINE_MATH(exp)
DEFINE_MATH(expm1)
DEFINE_MATH(log1p)
DEFINE_MATH(fabs)
DEFINE_MATH(tanh)
}  // namespace device_math
#define fmaf __builtin_fmaf
#define __expf __builtin_expf

inline int min(int a, int b) { return a < b ? a : b; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __ldg(const float* address) { return *address; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

void __syncthreads();
float __shfl_xor_sync(unsigned lanes, float value, int mask);
bool __all_sync(unsigned lanes, bool value);
unsigned pack_halves(float low, float high);
void multiply_tile(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void sync_cluster();
void init_barrier(unsigned barrier);
void expect_bytes(unsigned barrier, unsigned byte_count);
bool try_wait(unsigned barrier, unsigned parity);

inline void prefetch_l2(const void* address) { (void)*static_cast<const volatile char*>(address); }
inline void store_relaxed(unsigned long long* address, unsigned long long value) { *address = value; }
inline void load_pair_relaxed(unsigned long long (&pair)[2], const unsigned long long* address) {
  emulator::yield_thread();
  pair[0] = address[0], pair[1] = address[1];
}
inline void store_to_block(int block, unsigned address, float value, unsigned barrier) {
  emulator::send_words(block, address, &value, sizeof value, barrier);
}

// Follows the kernel's source. `config` is the grid's two sizes, threads, shared bytes, and whether it is cooperative.
#define DEFINE_LAUNCHER(cluster_size)                                                                 \
  extern "C" int get_argument_bytes() { return sizeof(Arguments); }                                   \
  extern "C" void launch_kernel(const unsigned* config, const void* arguments) {                      \
    const auto kernel = [](const void* bytes) { run_kernel(*static_cast<const Arguments*>(bytes)); }; \
    emulator::run_grid(config, cluster_size, kernel, arguments);                                      \
  }
