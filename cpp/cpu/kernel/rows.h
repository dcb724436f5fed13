// Copies, adds and transposes rows: to write y, and to pack training weights and gradient factors for the GEMM. Rows
// may be unaligned, and are never read past their end.
#pragma once

#include <utility>

namespace pylstm {
namespace {

template <class V>
constexpr Index kLaneCount = kVectorBytes / sizeof(Scalar<V>);

// `count` elements, fewer than a vector, and then zeros.
template <class V>
PYLSTM_INLINE V load_partial(const char* source, Index count) {
  return (V)load_first(reinterpret_cast<const float*>(source), count * sizeof(Scalar<V>) / sizeof(float));
}

template <class V>
PYLSTM_INLINE void store_partial(char* destination, V value, Index count) {
  const Index bytes = count * sizeof(Scalar<V>);
  const char* source = reinterpret_cast<const char*>(&value);
#pragma GCC unroll 4
  for (int chunk_bytes = kVectorBytes / 2; chunk_bytes >= 4;
       chunk_bytes /= 2) {  // a constant size avoids a call of memcpy
    if (bytes & chunk_bytes) {
      __builtin_memcpy(destination, source, chunk_bytes), destination += chunk_bytes, source += chunk_bytes;
    }
  }
}

// Copies one panel's width of each row. Packing copies the panels from left to right, so prefetch the one after next.
template <class V>
PYLSTM_INLINE void copy_panel_rows(const RowView in, const RowView out, Index rows) {
  constexpr Index kPanelRowBytes = kPanelVectors * kVectorBytes;
  for (Index row = 0; row < rows; ++row) {
    const char* source = get_row(in, row);
    char* destination = get_row(out, row);
    __builtin_prefetch(source + 2 * kPanelRowBytes, 0, 2);
#pragma GCC unroll 4
    for (Index offset = 0; offset < kPanelRowBytes; offset += kVectorBytes) {
      store(destination + offset, load<V>(source + offset));
    }
  }
}

template <class V>
void copy_rows(const RowView& in_rows, const RowView& out_rows, Index rows, Index width, Index padded_width) {
  const RowView in = in_rows, out = out_rows;  // the stores could alias the arguments
  if (kVectorBytes == 32 && width == kPanelVectors * kLaneCount<V> && padded_width == width) {
    return copy_panel_rows<V>(in, out, rows);
  }
  const Index full_bytes = width / kLaneCount<V> * kVectorBytes, remainder = width % kLaneCount<V>;
  const Index end = padded_width * sizeof(Scalar<V>);
  for (Index row = 0; row < rows; ++row) {
    const char* source = get_row(in, row);
    char* destination = get_row(out, row);
    Index offset = 0;
    for (; offset < full_bytes; offset += kVectorBytes) {
      V value = load<V>(source + offset);
      keep_in_register(value);  // otherwise the loop compiles to a call of memcpy, which is slow on short rows
      store(destination + offset, value);
    }
    if (remainder) {
      const V last = load_partial<V>(source + offset, remainder);
      end ? store(destination + offset, last) : store_partial(destination + offset, last, remainder);
      offset += kVectorBytes;
    }
    for (; offset < end; offset += kVectorBytes) {
      V zero{};
      keep_in_register(zero);
      store(destination + offset, zero);
    }
  }
}

template <class V>
void add_rows(const RowView& in, const RowView& out, Index rows, Index width) {
  const Index full_bytes = width / kLaneCount<V> * kVectorBytes, remainder = width % kLaneCount<V>;
  for (Index row = 0; row < rows; ++row) {
    const char* source = get_row(in, row);
    char* destination = get_row(out, row);
    for (Index offset = 0; offset < full_bytes; offset += kVectorBytes) {
      store(destination + offset, load<V>(destination + offset) + load<V>(source + offset));
    }
    if (remainder) {
      store(destination + full_bytes,
            load<V>(destination + full_bytes) + load_partial<V>(source + full_bytes, remainder));
    }
  }
}

// Within each segment of kSegment lanes, alternates groups of kGroup lanes of a and b, starting at lane kFirst of each.
template <int kSegment, int kGroup, int kFirst, class V, std::size_t... kLane>
PYLSTM_INLINE V interleave(V a, V b, std::index_sequence<kLane...>) {
#define PYLSTM_SOURCE_LANE                                                                            \
  (kLane / kSegment * kSegment + kFirst + kLane % kSegment / (2 * kGroup) * kGroup + kLane % kGroup + \
   kLane / kGroup % 2 * kLaneCount<V>)
#ifdef __clang__
  return __builtin_shufflevector(a, b, PYLSTM_SOURCE_LANE...);
#else
  return __builtin_shuffle(a, b, typename Lanes<V>::Bits{PYLSTM_SOURCE_LANE...});
#endif
#undef PYLSTM_SOURCE_LANE
}

// Each round rotates the bits of an element's (row, lane) position by one, so log2(lanes) rounds swap the two.
// AVX2 cannot interleave across its 128-bit halves in one instruction. So it transposes the four quadrants in this way,
// and then exchanges two of them.
template <class V>
PYLSTM_INLINE void transpose_square(V (&square)[kLaneCount<V>]) {
  constexpr int kSide = kLaneCount<V>, kSegment = kVectorBytes == 32 ? kSide / 2 : kSide;
  constexpr auto kIndices = std::make_index_sequence<kSide>();
#pragma GCC unroll 4
  for (int round = 1; round < kSegment; round *= 2) {
    V next[kSide];
#pragma GCC unroll 8
    for (int i = 0; i < kSide; i += 2) {
      const int row = i / kSegment * kSegment + i % kSegment / 2;
      next[i] = interleave<kSegment, 1, 0>(square[row], square[row + kSegment / 2], kIndices);
      next[i + 1] = interleave<kSegment, 1, kSegment / 2>(square[row], square[row + kSegment / 2], kIndices);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) square[i] = next[i];
  }
  if constexpr (kSegment < kSide) {
#pragma GCC unroll 4
    for (int i = 0; i < kSegment; ++i) {
      const V upper = square[i], lower = square[i + kSegment];
      square[i] = interleave<kSide, kSegment, 0>(upper, lower, kIndices);
      square[i + kSegment] = interleave<kSide, kSegment, kSegment>(upper, lower, kIndices);
    }
  }
}

template <class V>
void transpose(const RowView& in_rows, const RowView& out_rows, Index rows, Index columns, bool pad_to_vector) {
  constexpr Index kSide = kLaneCount<V>, kBytes = sizeof(Scalar<V>);
  const RowView in = in_rows, out = out_rows;
  for (Index row = 0; row < rows; row += kSide) {
    const Index height = rows - row < kSide ? rows - row : kSide;
    const char* source[kSide];
    for (Index i = 0; i < height; ++i) source[i] = get_row(in, row + i);
    Index column = 0;
    for (; height == kSide && column + kSide <= columns; column += kSide) {
      V square[kSide];
#pragma GCC unroll 16
      for (Index i = 0; i < kSide; ++i) square[i] = load<V>(source[i] + column * kBytes);
      transpose_square(square);
#pragma GCC unroll 16
      for (Index i = 0; i < kSide; ++i) store(get_row(out, column + i) + row * kBytes, square[i]);
    }
    for (; column < columns; column += kSide) {  // partial squares
      const Index width = columns - column < kSide ? columns - column : kSide;
      V square[kSide];
#pragma GCC unroll 16
      for (Index i = 0; i < kSide; ++i) {
        const char* address = i < height ? source[i] + column * kBytes : nullptr;
        square[i] = !address ? V{} : width == kSide ? load<V>(address) : load_partial<V>(address, width);
      }
      transpose_square(square);
      for (Index i = 0; i < width; ++i) {
        char* destination = get_row(out, column + i) + row * kBytes;
        pad_to_vector || height == kSide ? store(destination, square[i])
                                         : store_partial(destination, square[i], height);
      }
    }
  }
}

}  // namespace
}  // namespace pylstm
