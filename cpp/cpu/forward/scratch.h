// The scratch memory of a job. Its size depends on the strategy, and not on the input length.
#pragma once

#include <algorithm>

#include "../memory.h"
#include "job.h"

namespace pylstm {

constexpr Index kPrefetchGuardBytes = 4096;  // keeps one core's hardware prefetcher out of another core's memory

// Rows a multiple of 1 KiB apart would map to a few L1 sets, so such a stride is padded by one cache line.
constexpr Index get_row_stride(Index bytes) {
  return round_up(bytes, kCacheLineBytes) + (bytes % 1024 == 0 ? kCacheLineBytes : 0);
}

// One of `part_count` nearly equal ranges of `total` items. With enough items, the boundaries are multiples of
// `alignment`. No range is empty, unless part_count > total.
inline Range partition_range(Index total, int part, int part_count, Index alignment = 1) {
  if (part_count == 1) return {0, total};
  if (total < 4 * alignment * part_count) alignment = 1;
  const auto get_boundary = [&](int k) {
    return k == part_count ? total : (2 * total * k / part_count + alignment) / (2 * alignment) * alignment;
  };
  return {get_boundary(part), get_boundary(part + 1)};
}

// The number of slices of `blocks` that start at multiples of `alignment`, and the block range of one slice.
inline int get_slice_count(Index blocks, Index alignment, int max_slices) {
  return std::min<Index>(max_slices, (blocks + alignment - 1) / alignment);
}
inline Range get_slice_blocks(Index blocks, Index alignment, int slice, int slice_count, Index line_blocks = 1) {
  const Range units = partition_range((blocks + alignment - 1) / alignment, slice, slice_count,
                                      std::max<Index>(1, line_blocks / alignment));
  return {units.first * alignment, std::min(blocks, units.end * alignment)};
}

// An input GEMM that is computed incrementally, during the steps that precede its use.
struct PendingGemm {
  PartialGemm partial;  // covers all terms
  DataType dtype;
};

// Offsets of the buffers for quantizing input rows.
struct QuantizationLayout {
  Index quantized, stride, scales, integer_rows, real_rows, real_sources;

  QuantizationLayout() = default;
  QuantizationLayout(Layout& layout, Index rows, Index width, Index vector_bytes) {
    stride = get_row_stride(round_up(2 * width, vector_bytes));
    quantized = layout.allocate(rows * stride), scales = layout.allocate(rows * sizeof(RowScale));
    for (Index* list : {&integer_rows, &real_rows, &real_sources}) *list = layout.allocate(rows * sizeof(Index));
  }
};

// Offsets into the memory of a thread group, of a slice, and of a thread. The z and c of adjacent slices are pages
// apart, since otherwise each core's prefetcher would invalidate the other's cache lines.
struct Scratch {
  // Chunks alternate between two buffers, so that one chunk's last step is available to the next.
  struct Layer {
    Index z[2], q, c;          // per slice
    Index h[2], second_input;  // per group. `second_input` is the input of a step's second GEMM.
    Index z_stride, c_stride, h_stride, second_input_stride;
  };

  Index rows;  // of a chunk
  Layout shared, slice, thread;
  Index first_slice;  // in the shared memory
  Index sequence_list, tables, table_stride;
  QuantizationLayout quantization;               // in the thread's memory
  Index pending_gemm, saved_sums, packed_input;  // per slice: the next input GEMM and its buffers
  QuantizationLayout pending_quantization;
  Layer layers[kMaxCells];

  // `slice_count` threads divide the hidden units of each step.
  Scratch(const Job& job, Index sequences, Index rows, int slice_count, Schedule schedule) : rows(rows) {
    const Index vector = job.kernels->vector_bytes;
    const int cells = job.layer_count * job.direction_count;
    // Alignment to tiles and to cache lines adds at most one of each to an equal division.
    const auto get_max_slice_blocks = [&](const Cell& cell) {
      return std::min(cell.W.blocks,
                      cell.W.blocks / slice_count + 2 * cell.slice_alignment() + kCacheLineBytes / vector);
    };
    const auto get_padded_stride = [&](Index vectors) {
      return get_row_stride(round_up(vectors, kTileVectors) * vector);
    };
    Index z_stride = 0, max_quantized_width = 0, max_input_width = 0;
    for (int k = 0; k < cells; ++k) {
      layers[k].z_stride = get_padded_stride(get_max_slice_blocks(*job.cells[k]) * job.cells[k]->W.gates);
      z_stride = std::max(z_stride, layers[k].z_stride),
      max_input_width = std::max(max_input_width, job.cells[k]->input_size);
    }
    const Index first_z = slice.allocate(rows * z_stride);  // shared by all layers, unless they run concurrently
    for (int k = 0; k < cells; ++k) {
      const Cell& cell = *job.cells[k];
      Layer& layer = layers[k];
      layer.c_stride = get_row_stride(get_max_slice_blocks(cell) * vector);
      layer.second_input_stride = get_row_stride(cell.W.blocks * vector);
      layer.h_stride =
          cell.is_lstm() && cell.second.blocks ? get_padded_stride(cell.second.blocks) : layer.second_input_stride;
      layer.z[0] = schedule == kLockstep ? first_z : slice.allocate(rows * layer.z_stride);
      layer.z[1] = k < job.direction_count    ? first_z
                   : schedule == kInterleaved ? slice.allocate(rows * layer.z_stride)
                                              : layer.z[0];
      layer.q = slice.allocate(cell.is_lstm() ? 0 : sequences * layer.z_stride);
      layer.c = slice.allocate(sequences * layer.c_stride);
      for (Index& buffer : layer.h) buffer = shared.allocate(rows * layer.h_stride);
      layer.second_input = shared.allocate(cell.second.blocks ? sequences * layer.second_input_stride : 0);
      for (const Operand* operand : {&cell.W, &cell.R, &cell.second}) {
        if (operand->dtype != job.real) max_quantized_width = std::max(max_quantized_width, operand->input_size);
      }
    }
    const Index quantized_rows = max_quantized_width ? rows : 0;
    if (schedule == kInterleaved) {
      pending_gemm = slice.allocate(sizeof(PendingGemm));
      saved_sums = slice.allocate(job.kernels->interleaved_rows * kInterleavedVectors * vector);
      packed_input = slice.allocate(round_up(rows, job.kernels->interleaved_rows) *
                                    round_up(max_input_width * get_byte_size(job.real), kCacheLineBytes));
      pending_quantization = QuantizationLayout(slice, quantized_rows, max_quantized_width, vector);
    }
    slice.allocate(kPrefetchGuardBytes), shared.allocate(kPrefetchGuardBytes);
    first_slice = shared.allocate(slice_count * slice.size);

    sequence_list = thread.allocate(sequences * sizeof(Index));
    table_stride = (2 * rows + 1) * sizeof(Index);
    tables = thread.allocate((schedule == kLockstep ? 2 : job.layer_count + 2) * table_stride);
    quantization = QuantizationLayout(thread, quantized_rows, max_quantized_width, vector);
    thread.allocate(kPrefetchGuardBytes);
  }
};

}  // namespace pylstm
