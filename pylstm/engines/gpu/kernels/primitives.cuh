// Inline PTX for the kernels. The tests' emulator defines the same functions for the CPU.
// Addresses and barriers are byte offsets into the block's dynamic shared memory.

#define DEVICE __device__ __forceinline__

extern __shared__ float4 shared_memory[];

DEVICE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE void store_relaxed(unsigned long long* address, unsigned long long value) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DEVICE void load_pair_relaxed(unsigned long long (&pair)[2], const unsigned long long* address) {
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];" : "=l"(pair[0]), "=l"(pair[1]) : "l"(address) : "memory");
}

struct Half {
  unsigned short bits;
  Half() = default;
  DEVICE Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  DEVICE operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

#if __CUDA_ARCH__ >= 800
DEVICE unsigned pack_halves(float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// sums (16 x 8, float32) += a (16 x 16, float16) b (16 x 8, float16), across the warp.
DEVICE void multiply_tile(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif

#if __CUDA_ARCH__ >= 900
DEVICE unsigned get_shared_address(unsigned offset) {
  return static_cast<unsigned>(__cvta_generic_to_shared(shared_memory)) + offset;
}

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEVICE void init_barrier(unsigned barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(get_shared_address(barrier)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Writes value into another block of the cluster, and counts its 4 bytes on that block's barrier.
DEVICE void store_to_block(int block, unsigned address, float value, unsigned barrier) {
  unsigned base;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(base) : "r"(get_shared_address(0)), "r"(block));
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(base + address),
               "r"(__float_as_uint(value)), "r"(base + barrier)
               : "memory");
}

DEVICE void expect_bytes(unsigned barrier, unsigned byte_count) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(get_shared_address(barrier)),
               "r"(byte_count)
               : "memory");
}

DEVICE bool try_wait(unsigned barrier, unsigned parity) {
  unsigned done;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
      "selp.u32 %0, 1, 0, p; }"
      : "=r"(done)
      : "r"(get_shared_address(barrier)), "r"(parity)
      : "memory");
  return done;
}
#endif
