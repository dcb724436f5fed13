constexpr unsigned kFullWarp = 0xffffffffu;

// Adds partial sums across kSliceCount lanes, which are 32 / kSliceCount apart in the warp. Each stage halves the
// sequences that a lane carries, so sums[0] ends as the total of sequence `slice / (kSliceCount / kBatch)`.
template <int kSliceCount, int kValues>
DEVICE void reduce_slices(float (&sums)[kBatch][kValues]) {
#pragma unroll
  for (int stage = 0; (16 >> stage) >= 32 / kSliceCount; ++stage) {
    const int mask = 16 >> stage, half = kBatch >> (stage + 1);
    const bool upper = threadIdx.x & mask;
#pragma unroll
    for (int v = 0; v < kValues; ++v) {
      if (half == 0) sums[0][v] += __shfl_xor_sync(kFullWarp, sums[0][v], mask);
#pragma unroll
      for (int n = 0; n < half; ++n) {
        const float own = upper ? sums[n + half][v] : sums[n][v], other = upper ? sums[n][v] : sums[n + half][v];
        sums[n][v] = own + __shfl_xor_sync(kFullWarp, other, mask);
      }
    }
  }
}
