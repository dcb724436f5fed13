// One LSTM step's gate arithmetic for the portable engine, with one thread for each hidden unit of each sequence.
// The hidden size is an argument, so that layers of every width share one kernel.

struct Arguments {
  CellVectors vectors;
  const Real* sums;        // (batch, 4, hidden_size): W x + R h
  const Real* previous_c;  // (batch, hidden_size)
  Real *h, *c;             // (batch, hidden_size): the results, with h before any projection
  long long count;         // batch * hidden_size
  long long hidden_size;
};

extern "C" __global__ void run_kernel(const Arguments arguments) {
  const long long index = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= arguments.count) return;
  const int hidden_size = arguments.hidden_size, unit = index % hidden_size;
  Real z[kGates], h = 0, c = arguments.previous_c[index];
#pragma unroll
  for (int g = 0; g < kGates; ++g) z[g] = arguments.sums[(index - unit) * kGates + g * hidden_size + unit];
  Unit(arguments.vectors, unit, hidden_size).update(z, {}, h, c);
  arguments.h[index] = h, arguments.c[index] = c;
}
