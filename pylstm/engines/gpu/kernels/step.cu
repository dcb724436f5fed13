// One time step of one direction in one launch, including W x. Each warp computes one hidden unit of kBatch sequences:
// its lanes divide the columns of W and R, and shuffles add their sums. The grid is (kHidden / warps, batch / kBatch).

struct Arguments {
  const Stored *W, *R;  // (kGates, kHidden, input_size) and (kGates, kHidden, kHidden)
  CellVectors vectors;
  const Stored *x, *h0, *c0;    // (batch, width). A null state is zero.
  Stored *y, *h_last, *c_last;  // (batch, kHidden), overlapping no input. y may be null.
  int batch, input_size;
};

// Multiplies the rows of `matrix` for one unit by kBatch rows of `vectors`. Each lane gets the result for its slot.
DEVICE void multiply_rows(float (&result)[kGates], const Stored* matrix, const Stored* vectors, int width, int unit,
                          int first_sequence, int batch) {
  float sums[kBatch][kGates] = {};
#pragma unroll 4
  for (int column = threadIdx.x % 32; vectors && column < width; column += 32) {
    float weights[kGates];
#pragma unroll
    for (int g = 0; g < kGates; ++g) weights[g] = matrix[(1ll * g * kHidden + unit) * width + column];
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const float value = vectors[1ll * min(first_sequence + n, batch - 1) * width + column];
#pragma unroll
      for (int g = 0; g < kGates; ++g) sums[n][g] = fmaf(weights[g], value, sums[n][g]);
    }
  }
  reduce_slices<32>(sums);
#pragma unroll
  for (int g = 0; g < kGates; ++g) result[g] = sums[0][g];
}

extern "C" __global__ void run_kernel(const Arguments arguments) {
  const int unit = (blockIdx.x * blockDim.x + threadIdx.x) / 32, first_sequence = blockIdx.y * kBatch;
  if (unit >= kHidden) return;  // uniform across the warp
  const int slot = threadIdx.x % 32 / (32 / kBatch), batch = arguments.batch;
  const long long offset = 1ll * min(first_sequence + slot, batch - 1) * kHidden + unit;
  const Unit constants(arguments.vectors, unit);
  float h = arguments.h0 ? float(arguments.h0[offset]) : 0, c = arguments.c0 ? float(arguments.c0[offset]) : 0;
  float z[kGates], recurrent[kGates];
  multiply_rows(z, arguments.W, arguments.x, arguments.input_size, unit, first_sequence, batch);
  multiply_rows(recurrent, arguments.R, arguments.h0, kHidden, unit, first_sequence, batch);
  constants.update(z, recurrent, h, c);
  if (first_sequence + slot >= batch || threadIdx.x % (32 / kBatch)) return;
  if (arguments.y) arguments.y[offset] = h;
  arguments.h_last[offset] = h;
  if (kIsLstm) arguments.c_last[offset] = c;
}
