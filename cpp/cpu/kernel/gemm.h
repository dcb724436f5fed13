// The GEMM, generic over the data type.
//
// Every sum is accumulated in increasing depth order, one multiply-add at a time, for any tile shape. So a row's result
// is bitwise independent of the other rows, and of the thread that computes it.
#pragma once

namespace pylstm {
namespace {

constexpr int kTileRows = 6;

template <class V>
struct FloatAccumulator {
  using Sum = V;
  using Real = V;
  // Tile widths are multiples of this. Tiles of every width justify their code size only in float32.
  static constexpr int kTileGranularity = sizeof(Scalar<V>) == 4 ? 1 : kTileVectors;
  static constexpr int kMaxRows = kTileRows;
  static constexpr bool kCanPrefetch = true, kMergesLanes = false;
  static constexpr int kSpareRegisters = kFusedMultiplyAdd ? 1 : 2;
  static PYLSTM_INLINE V add(V sum, V input, V weights) { return fma(input, weights, sum); }
  static PYLSTM_INLINE V initialize(const char* start) { return load<V>(start); }
  static PYLSTM_INLINE V finalize(V sum, const char*, const Matrix&, Index, const RowScale*, Index) { return sum; }
};

template <DataType kDataType>
struct IntegerAccumulator {
  using Sum = Ints;
  using Real = Floats;
  static constexpr int kTileGranularity = kTileVectors;
  static constexpr int kMaxRows = kTileRows;
  static constexpr bool kCanPrefetch = true, kMergesLanes = false;
  static constexpr int kSpareRegisters = 2;
  static PYLSTM_INLINE Ints add(Ints sum, Ints input, Ints weights) {
    return kDataType == kInt16 ? dot16(sum, input, weights) : dot8(sum, input, weights);
  }
  static PYLSTM_INLINE Ints initialize(const char*) { return Ints{}; }
  static PYLSTM_INLINE Floats finalize(Ints sum, const char* start, const Matrix& matrix, Index vector,
                                       const RowScale* scales, Index row) {
    const Index column = vector * (kVectorBytes / 4);
    Floats total = __builtin_convertvector(sum, Floats);
    if (kDataType == kInt8) {
      total = fma(splat<Floats>(-scales[row].zero), load<Floats>(matrix.column_sums + column), total);
    }
    return fma(total, load<Floats>(matrix.scales + column) * scales[row].step, load<Floats>(start));
  }
};

// Addresses to prefetch into L2 while a tile runs: one per depth iteration, `stride` bytes apart.
struct PrefetchCursor {
  const char* next;
  Index stride;
};

template <int kRows>
struct TileRows {
  const char *in[kRows], *start[kRows];  // `start` initializes the sums: the bias, or the output
  char* out[kRows];
  const RowScale* scales;
};

// Adds every term of a tile to `sums`. `column` is in bytes.
template <class Accumulator, int kRows, int kVectors, bool kPrefetch>
PYLSTM_INLINE void accumulate_tile(typename Accumulator::Sum (&sums)[kRows][kVectors], const Matrix& matrix,
                                   const TileRows<kRows>& rows, Index column, PrefetchCursor& cursor) {
  using Sum = typename Accumulator::Sum;
  constexpr Index kPanelRowBytes = kPanelVectors * kVectorBytes;
  const Index depth = matrix.depth, panel_bytes = depth * kPanelRowBytes;
  const char* w = matrix.weights + column * depth;
  const char* next = cursor.next;
  const Index stride = cursor.stride;
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, w += kPanelRowBytes) {
    const auto input = [&](int r) { return splat<Sum>(load<Scalar<Sum>>(rows.in[r] + k * sizeof(Scalar<Sum>))); };
    const auto weights = [&](int v) {
      return load<Sum>(w + v / kPanelVectors * panel_bytes + v % kPanelVectors * kVectorBytes);
    };
    if (kPrefetch) __builtin_prefetch(next, 0, 2), next += stride;
    // Keep the shorter side of the tile in registers, and stream the longer side through one register.
    constexpr bool kResidentRows = kRows < kVectors;
    constexpr int kResidentCount = kResidentRows ? kRows : kVectors, kStreamedCount = kResidentRows ? kVectors : kRows;
    Sum resident[kResidentCount];
#pragma GCC unroll 16
    for (int i = 0; i < kResidentCount; ++i) resident[i] = kResidentRows ? input(i) : weights(i);
#pragma GCC unroll 16
    for (int j = 0; j < kStreamedCount; ++j) {
      Sum streamed = kResidentRows ? weights(j) : input(j);
      if (kResidentCount > 1) keep_in_register(streamed);
#pragma GCC unroll 16
      for (int i = 0; i < kResidentCount; ++i) {
        if constexpr (kResidentRows) {
          sums[i][j] = Accumulator::add(sums[i][j], resident[i], streamed);
        } else {
          sums[j][i] = Accumulator::add(sums[j][i], streamed, resident[i]);
        }
      }
    }
  }
  cursor.next = next;
}

// kRows rows by kVectors vectors, held in registers through the whole depth.
template <class Accumulator, int kRows, int kVectors, bool kPrefetch>
PYLSTM_INLINE void compute_tile(const Matrix& matrix, const TileRows<kRows>& rows, Index vector,
                                PrefetchCursor& cursor) {
  using Sum = typename Accumulator::Sum;
  const Index column = vector * kVectorBytes;
  Sum sums[kRows][kVectors];
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Accumulator::initialize(rows.start[r] + column + v * kVectorBytes);
  }

  if constexpr (Accumulator::kMergesLanes) {
    Accumulator::template accumulate<kRows, kVectors, kPrefetch>(sums, matrix, rows, vector, cursor);
  } else {
    accumulate_tile<Accumulator, kRows, kVectors, kPrefetch>(sums, matrix, rows, column, cursor);
  }

#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const Index offset = column + v * kVectorBytes;
      *reinterpret_cast<typename Accumulator::Real*>(rows.out[r] + offset) =
          Accumulator::finalize(sums[r][v], rows.start[r] + offset, matrix, vector + v, rows.scales, r);
    }
  }
}

// The widest tile of `rows` rows that the registers hold. Eight sums hide the latency of a multiply-add.
template <class Accumulator>
constexpr int get_max_tile_vectors(int rows) {
  int vectors = rows <= 2 ? 8 : 4;
  while (rows * vectors + (rows < vectors ? rows : vectors) + Accumulator::kSpareRegisters > kRegisters) vectors /= 2;
  return vectors;
}

// One tile of `count` vectors, which is at most kVectors.
template <class Accumulator, int kRows, int kVectors>
PYLSTM_INLINE void compute_last_tile(Index count, const Matrix& matrix, const TileRows<kRows>& rows, Index vector) {
  constexpr int kNarrower = kVectors - Accumulator::kTileGranularity;
  if constexpr (kNarrower > 0) {
    if (count <= kNarrower) return compute_last_tile<Accumulator, kRows, kNarrower>(count, matrix, rows, vector);
  }
  PrefetchCursor no_prefetch{};
  compute_tile<Accumulator, kRows, kVectors, false>(matrix, rows, vector, no_prefetch);
}

// kRows rows, over the vectors from `vector` to `end`.
template <class Accumulator, int kRows, bool kPrefetch>
__attribute__((noinline)) void compute_row_block(const Matrix& matrix, const GemmArgs& args, Index row, Index vector,
                                                 Index end, PrefetchCursor& cursor) {
  constexpr int kVectors = get_max_tile_vectors<Accumulator>(kRows);
  const Matrix local_matrix = matrix;
  TileRows<kRows> rows;
  rows.scales = args.scales ? args.scales + row : nullptr;
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r) {
    rows.in[r] = get_row(args.in, row + r), rows.out[r] = get_row(args.out, row + r);
    rows.start[r] = matrix.bias ? matrix.bias : rows.out[r];
  }
  // The maximum width of the last tile. It excludes the widths that round up to kVectors, which the loop handles.
  // One row is latency-bound, so a narrow tile takes as long as a wide one: with enough registers, merge the last two.
  constexpr int kNarrower = kVectors - Accumulator::kTileGranularity;
  constexpr int kLast = kRows == 1 && kRegisters > 16 ? 2 * kVectors : kNarrower > 0 ? kNarrower : 0;
  for (; vector < end - kLast; vector += kVectors) {
    compute_tile<Accumulator, kRows, kVectors, kPrefetch>(local_matrix, rows, vector, cursor);
  }
  if constexpr (kLast > 0) {
    if (vector < end) compute_last_tile<Accumulator, kRows, kLast>(end - vector, local_matrix, rows, vector);
  }
}

template <class Accumulator, bool kPrefetch, int kRows = Accumulator::kMaxRows>
PYLSTM_INLINE void dispatch_row_block(Index rows, const Matrix& matrix, const GemmArgs& args, Index row, Index vector,
                                      Index end, PrefetchCursor& cursor) {
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      return dispatch_row_block<Accumulator, kPrefetch, kRows - 1>(rows, matrix, args, row, vector, end, cursor);
    }
  }
  compute_row_block<Accumulator, kRows, kPrefetch && (kRows > 2)>(matrix, args, row, vector, end, cursor);
}

// The weights are read once, in passes of a few tiles. Each pass is applied to all rows while it is in L1.
template <class Accumulator>
void gemm(const Matrix& matrix, const GemmArgs& args) {
  constexpr Index kPassBytes = (kVectorBytes == 64 ? 32 : 16) << 10, kPageBytes = 4096;
  const int rows = args.rows, row_blocks = (rows + Accumulator::kMaxRows - 1) / Accumulator::kMaxRows;
  if (row_blocks == 1 && !args.reverse_columns && !args.prefetch) {
    PrefetchCursor no_prefetch{};
    return dispatch_row_block<Accumulator, false>(rows, matrix, args, 0, args.first_vector, args.end_vector,
                                                  no_prefetch);
  }
  const int height = rows / row_blocks, remainder = rows % row_blocks;
  const Index vector_bytes = matrix.depth * kVectorBytes;
  int shift = __builtin_ctz(kTileVectors) + (rows <= 2);
  while (vector_bytes << (shift + 1) <= kPassBytes) ++shift;
  const Index pass_vectors = Index{1} << shift,
              passes = (args.end_vector - args.first_vector + pass_vectors - 1) >> shift;
  const Index prefetch_stride = args.prefetch ? (kPanelVectors * kVectorBytes + row_blocks - 1) / row_blocks : 0;
  for (Index pass = 0; pass < passes; ++pass) {
    const Index vector = args.first_vector + (args.reverse_columns ? passes - 1 - pass : pass) * pass_vectors;
    const Index end = vector + pass_vectors < args.end_vector ? vector + pass_vectors : args.end_vector;
    const Index next_vector = pass + 1 == passes     ? vector
                              : args.reverse_columns ? vector - pass_vectors
                                                     : vector + pass_vectors;
    PrefetchCursor cursor{matrix.weights + next_vector * vector_bytes,
                          prefetch_stride < kCacheLineBytes ? prefetch_stride : kCacheLineBytes};
    // Several row blocks share the prefetching of the next pass. A single block has no spare bandwidth for that, and
    // prefetches one page ahead of its own reads.
    if (row_blocks == 1) cursor = {matrix.weights + vector * vector_bytes + kPageBytes, prefetch_stride};
    for (Index block = 0, row = 0; block < row_blocks; row += height + (block < remainder), ++block) {
      if (args.prefetch) {
        dispatch_row_block<Accumulator, Accumulator::kCanPrefetch>(height + (block < remainder), matrix, args, row,
                                                                   vector, end, cursor);
      } else {
        dispatch_row_block<Accumulator, false>(height + (block < remainder), matrix, args, row, vector, end, cursor);
      }
    }
  }
}

// The arithmetic of a tile with no memory access, to measure the peak throughput.
template <class Accumulator, int kTermsPerLane>
Index run_peak_loop(Index round_count) {
  constexpr int kSums = 12;
  typename Accumulator::Sum sums[kSums] = {}, factor = {};
  for (Index round = 0; round < round_count; ++round) {
#pragma GCC unroll 16
    for (int k = 0; k < kSums; ++k) {
      keep_in_register(factor);
      sums[k] = Accumulator::add(sums[k], factor, factor);
      keep_in_register(sums[k]);
    }
  }
  return round_count * kSums * 2 * kTermsPerLane * (kVectorBytes / sizeof(Scalar<typename Accumulator::Sum>));
}

}  // namespace
}  // namespace pylstm
