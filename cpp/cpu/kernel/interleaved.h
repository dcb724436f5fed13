// Interleaves one sequence's recurrent GEMV with part of the next input GEMM, in one loop.
//
// With one row, R h is bound by cache bandwidth, and the input GEMM by arithmetic. Interleaved, they take less time
// than in sequence. Each sum keeps its order, so the results are bitwise equal to those of gemm.h.
#pragma once

#include "gemm.h"

namespace pylstm {
namespace {

// The tile height of the input GEMM. Its tile and that of the GEMV fill the registers. It is tall and narrow to use
// little L2 bandwidth.
constexpr int kInterleavedRows = kRegisters > 16 ? 12 : 4;

// The incremental state of the recurrent product of one row.
template <class Accumulator>
class RecurrentGemv {
 public:
  using Sum = typename Accumulator::Sum;

  PYLSTM_INLINE RecurrentGemv(const Matrix* matrix, const GemmArgs* args) : matrix_(matrix), args_(args) {
    if (!matrix) return;
    tiles_ = (args->end_vector - args->first_vector + kTileVectors - 1) / kTileVectors;
    in_ = get_row(args->in, 0), out_ = get_row(args->out, 0), start_ = matrix->bias ? matrix->bias : out_;
    panel_bytes_ = matrix->depth * kPanelVectors * kVectorBytes;
    start_tile();
  }

  Index remaining_tile_terms() const { return remaining_terms_; }
  Index remaining_terms() const {
    return remaining_terms_ ? remaining_terms_ + (tiles_ - tile_ - 1) * matrix_->depth : 0;
  }

  // Accumulates the next term of each sum. The caller then passes the number of terms to `advance`.
  PYLSTM_INLINE void add() {
    const Sum input = splat<Sum>(load<Scalar<Sum>>(h_));
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
      const char* weights = w_ + v / kPanelVectors * panel_bytes_ + v % kPanelVectors * kVectorBytes;
      sums_[v] = Accumulator::add(sums_[v], input, load<Sum>(weights));
    }
    h_ += sizeof(Scalar<Sum>), w_ += kPanelVectors * kVectorBytes;
  }

  PYLSTM_INLINE void advance(Index terms) {
    if ((remaining_terms_ -= terms)) return;
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
      const Index offset = (vector_ + v) * kVectorBytes;
      store(out_ + offset, Accumulator::finalize(sums_[v], start_ + offset, *matrix_, vector_ + v, args_->scales, 0));
    }
    if (++tile_ < tiles_) start_tile();
  }

  PYLSTM_INLINE void finish_tile() {
    for (Index k = 0; k < remaining_terms_; ++k) add();
    advance(remaining_terms_);
  }

  // Passes the tiles that have not started to `gemm`, whose wider tiles are faster for one row.
  PYLSTM_INLINE void finish() {
    if (remaining_terms_ && remaining_terms_ < matrix_->depth) finish_tile();
    if (!remaining_terms_) return;
    GemmArgs remaining_args = *args_;
    if (remaining_args.reverse_columns) {
      remaining_args.end_vector = vector_ + kTileVectors;
    } else {
      remaining_args.first_vector = vector_;
    }
    gemm<Accumulator>(*matrix_, remaining_args);
  }

 private:
  PYLSTM_INLINE void start_tile() {
    vector_ = args_->first_vector + (args_->reverse_columns ? tiles_ - 1 - tile_ : tile_) * kTileVectors;
    remaining_terms_ = matrix_->depth, h_ = in_, w_ = matrix_->weights + vector_ * kVectorBytes * matrix_->depth;
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) sums_[v] = Accumulator::initialize(start_ + (vector_ + v) * kVectorBytes);
  }

  const Matrix* matrix_;
  const GemmArgs* args_;
  const char *in_ = nullptr, *start_ = nullptr, *h_ = nullptr, *w_ = nullptr;
  char* out_ = nullptr;
  Index tiles_ = 0, tile_ = 0, vector_ = 0, remaining_terms_ = 0, panel_bytes_ = 0;
  Sum sums_[kTileVectors] = {};
};

// Terms [k, end) of one tile of the input GEMM, each interleaved with up to kRatio terms of the recurrent GEMV.
template <class Accumulator, int kRatio>
PYLSTM_INLINE void interleave_tile(RecurrentGemv<Accumulator>& recurrent, const PartialGemm& partial, Index row_blocks,
                                   Index tile, Index k, Index end) {
  using Sum = typename Accumulator::Sum;
  constexpr Index kPanelRowBytes = kPanelVectors * kVectorBytes;
  const Matrix& matrix = *partial.matrix;
  const GemmArgs& args = partial.gemm;
  const Index row_block = tile % row_blocks, vector = args.first_vector + tile / row_blocks * kInterleavedVectors;
  const Index column = vector * kVectorBytes, depth = matrix.depth;
  Sum* const saved = reinterpret_cast<Sum*>(partial.saved_sums);
  Sum sums[kInterleavedRows][kInterleavedVectors];
#pragma GCC unroll 16
  for (int r = 0; r < kInterleavedRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kInterleavedVectors; ++v) {
      sums[r][v] =
          k ? saved[r * kInterleavedVectors + v] : Accumulator::initialize(matrix.bias + column + v * kVectorBytes);
    }
  }

  constexpr Index kTermsPerLine = kCacheLineBytes / sizeof(Scalar<Sum>),
                  kBlockLineBytes = kInterleavedRows * kCacheLineBytes;
  const char* const packed_input =
      partial.packed_input + row_block * ((depth + kTermsPerLine - 1) / kTermsPerLine) * kBlockLineBytes;
  const Index vector_in_panel = vector % kPanelVectors, panel = vector - vector_in_panel;
  const char* w = matrix.weights + panel * kVectorBytes * depth + k * kPanelRowBytes + vector_in_panel * kVectorBytes;
  // A panel's tiles share the prefetching of the next panel.
  const Index tiles = row_blocks * (kPanelVectors / kInterleavedVectors),
              tile_index = vector_in_panel / kInterleavedVectors * row_blocks + row_block;
  const Index next_panel = panel + kPanelVectors < args.end_vector ? panel + kPanelVectors : args.first_vector;
  const Index stride = !args.prefetch                             ? 0
                       : tiles * kCacheLineBytes < kPanelRowBytes ? kCacheLineBytes
                                                                  : (kPanelRowBytes + tiles - 1) / tiles;
  const char* next = matrix.weights + next_panel * kVectorBytes * depth + (tile_index * depth + k) * stride;
  const auto add = [&]() PYLSTM_ALWAYS_INLINE {
    const char* const in = packed_input + static_cast<std::size_t>(k) / kTermsPerLine * kBlockLineBytes +
                           static_cast<std::size_t>(k) % kTermsPerLine * sizeof(Scalar<Sum>);
    Sum weights[kInterleavedVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kInterleavedVectors; ++v) weights[v] = load<Sum>(w + v * kVectorBytes);
    __builtin_prefetch(next, 0, 2);
#pragma GCC unroll 16
    for (int r = 0; r < kInterleavedRows; ++r) {
      Sum input = splat<Sum>(load<Scalar<Sum>>(in + r * kCacheLineBytes));
      keep_in_register(input);
#pragma GCC unroll 8
      for (int v = 0; v < kInterleavedVectors; ++v) sums[r][v] = Accumulator::add(sums[r][v], input, weights[v]);
    }
    w += kPanelRowBytes, next += stride, ++k;
  };
  while (k < end && recurrent.remaining_tile_terms()) {
    const Index max_count = recurrent.remaining_tile_terms() / kRatio,
                count = max_count < end - k ? max_count : end - k;
    const Index stop = k + count;
    while (k < stop) {
#pragma GCC unroll 4
      for (int j = 0; j < kRatio; ++j) recurrent.add();
      add();
    }
    count ? recurrent.advance(count * kRatio) : recurrent.finish_tile();
  }
  while (k < end) add();

#pragma GCC unroll 16
  for (int r = 0; r < kInterleavedRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kInterleavedVectors; ++v) saved[r * kInterleavedVectors + v] = sums[r][v];
  }
  for (Index r = 0, row = row_block * kInterleavedRows; end == depth && r < kInterleavedRows && row < args.rows;
       ++r, ++row) {
    for (int v = 0; v < kInterleavedVectors; ++v) {
      const Index offset = column + v * kVectorBytes;
      store(get_row(args.out, row) + offset,
            Accumulator::finalize(saved[r * kInterleavedVectors + v], matrix.bias + offset, matrix, vector + v,
                                  args.scales, row));
    }
  }
}

template <class Accumulator, int kRatio>
__attribute__((noinline)) void interleave_at_ratio(const Matrix* matrix, const GemmArgs* args,
                                                   const PartialGemm& partial) {
  RecurrentGemv<Accumulator> recurrent(matrix, args);
  const Index depth = partial.matrix->depth, row_blocks = (partial.gemm.rows + kInterleavedRows - 1) / kInterleavedRows;
  for (Index tile = partial.first / depth, term = partial.first; term < partial.end; term = ++tile * depth) {
    const Index start = tile * depth, remaining = partial.end - start;
    interleave_tile<Accumulator, kRatio>(recurrent, partial, row_blocks, tile, term - start,
                                         remaining < depth ? remaining : depth);
  }
  recurrent.finish();
}

template <class Accumulator>
void multiply_interleaved(const Matrix* matrix, const GemmArgs* args, const PartialGemm& partial) {
  const Index terms = RecurrentGemv<Accumulator>(matrix, args).remaining_terms(),
              input_terms = partial.end - partial.first;
  terms > 3 * input_terms ? interleave_at_ratio<Accumulator, 4>(matrix, args, partial)
                          : interleave_at_ratio<Accumulator, 2>(matrix, args, partial);
}

}  // namespace
}  // namespace pylstm
