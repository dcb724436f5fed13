// The recurrent product, with R in registers. R is (kGates, kHidden, kHidden) as torch stores it, 16-byte aligned.

DEVICE float add_dot_product(const float4 a, const float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// A lane's quad q holds the four columns from 4 * (q * kSlices + slice), of R or of its transpose.
template <bool kTransposed>
DEVICE void load_weights(float4 (&weights)[kGates][kQuads], const Lane& lane, const Stored* __restrict__ R) {
#pragma unroll
  for (int g = 0; g < kGates; ++g) {
    const Stored* const matrix = R + g * kHidden * kHidden;
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const int column = 4 * (q * kSlices + lane.slice);
      const auto load = [&](int k) {
        return lane.unit < kHidden && k < kHidden
                   ? float(matrix[kTransposed ? k * kHidden + lane.unit : lane.unit * kHidden + k])
                   : 0.0f;
      };
      if (!kTransposed && kHidden % 4 == 0 && sizeof(Stored) == 4) {
        const bool inside = lane.unit < kHidden && column < kHidden;
        weights[g][q] = inside ? *reinterpret_cast<const float4*>(matrix + lane.unit * kHidden + column) : float4{};
      } else {
        weights[g][q] = make_float4(load(column), load(column + 1), load(column + 2), load(column + 3));
      }
    }
  }
}

#if TENSOR_CORES
// R h on tensor cores. A warp's 16 rows are 4 gates of 4 units, and its 8 columns are the sequences. Both operands take
// their k in the same permuted order, so that one 128-bit load of h serves two instructions.
struct RecurrentProduct {
  unsigned weights[kQuads][2][4];

  DEVICE RecurrentProduct(const Lane& lane, const Stored* __restrict__ R) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
#pragma unroll
      for (int upper = 0; upper < 2; ++upper) {
        const int gate = lane.index / 16 * 2 + upper;
        const Stored* const row = R + (gate * kHidden + lane.unit) * kHidden;
        const auto is_inside = [&](int k) { return gate < kGates && lane.unit < kHidden && k < kHidden; };
        const auto load = [&](int k) { return is_inside(k) ? float(row[k]) : 0.0f; };
        const int first = 32 * q + 8 * lane.slice;
        const float4 quad =
            kHidden % 8 == 0 && is_inside(first) ? *reinterpret_cast<const float4*>(row + first) : float4{};
        const float words[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int k = first + 2 * word;
          weights[q][word / 2][word % 2 * 2 + upper] =
              kHidden % 8 == 0 ? __float_as_uint(words[word]) : pack_halves(load(k), load(k + 1));
        }
      }
    }
  }

  static DEVICE float encode(const Lane& lane, float h) {
    const float other = __shfl_xor_sync(kFullWarp, h, 4);
    return __uint_as_float(lane.unit % 2 ? pack_halves(other, h) : pack_halves(h, other));
  }

  DEVICE void multiply(const Lane& lane, const float4* all_h, float (&sum)[kGates]) const {
    float chains[4][4] = {}, tile[4];
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const float4 quad = all_h[lane.index / 4 * (kWidth / 4) + 4 * q + lane.slice];
      multiply_tile(chains[q % 2 * 2], weights[q][0], __float_as_uint(quad.x), __float_as_uint(quad.y));
      multiply_tile(chains[q % 2 * 2 + 1], weights[q][1], __float_as_uint(quad.z), __float_as_uint(quad.w));
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) tile[k] = (chains[0][k] + chains[1][k]) + (chains[2][k] + chains[3][k]);
    // Each half of the warp has two gates of two sequences, and swaps them for four gates of one.
    const bool upper = lane.index >= 16;
#pragma unroll
    for (int g = 0; g < 2; ++g) {
      const float own = upper ? tile[2 * g + 1] : tile[2 * g];
      const float other = __shfl_xor_sync(kFullWarp, upper ? tile[2 * g] : tile[2 * g + 1], 16);
      sum[g] = upper ? other : own;
      if (g + 2 < kGates) sum[(g + 2) % kGates] = upper ? own : other;
    }
  }
};
#else
struct RecurrentProduct {
  float4 weights[kGates][kQuads];

  DEVICE RecurrentProduct(const Lane& lane, const Stored* __restrict__ R) { load_weights<false>(weights, lane, R); }
  static DEVICE float encode(const Lane&, float h) { return h; }

  DEVICE void multiply(const Lane& lane, const float4* all_h, float (&sum)[kGates]) const {
    float sums[kBatch][kGates] = {};
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const float4 quad = all_h[n * kWidth / 4 + q * kSlices + lane.slice];
#pragma unroll
        for (int g = 0; g < kGates; ++g) sums[n][g] = add_dot_product(weights[g][q], quad, sums[n][g]);
      }
    }
    reduce_slices<kSlices>(sums);
#pragma unroll
    for (int g = 0; g < kGates; ++g) sum[g] = sums[0][g];
  }
};
#endif
