// The right operand of a GEMM that is an activation, and so is packed in every call.
#pragma once

#include "packed.h"

namespace pylstm {

class DynamicMatrix {
 public:
  static constexpr Index kBlockRows = 72;  // the most rows of one multiplication

  DynamicMatrix(const Packed& type, Index depth, Index columns)
      : type_(type),
        depth_(depth),
        columns_(columns),
        stride_(round_up(columns, kTileVectors * type.lanes()) * type.real_bytes()) {}

  // A row of zeros, the panels, and one block of the output.
  Index get_scratch_bytes() const { return (1 + depth_ + kBlockRows) * stride_; }

  // Returns the end of the scratch memory that it takes.
  char* assign_scratch(char* scratch) {
    std::memset(zeros_ = scratch, 0, (1 + depth_) * stride_);
    return scratch + get_scratch_bytes();
  }

  // `source` has `depth` rows, or if `is_transposed`, `columns` rows.
  void pack_panels(char* source, Index source_stride, bool is_transposed) const {
    const Index bytes = type_.real_bytes(), panel_width = type_.kernels->panel_vectors * type_.lanes();
    for (Index column = 0; column < columns_; column += panel_width) {
      const Index width = std::min(panel_width, columns_ - column);
      const RowView in{source + column * (is_transposed ? source_stride : bytes), source_stride, nullptr};
      const RowView panel{zeros_ + stride_ + column * depth_ * bytes, panel_width * bytes, nullptr};
      is_transposed ? type_.kernels->gradients[type_.real].transpose(in, panel, width, depth_, true)
                    : type_.kernels->copy_rows[type_.real](in, panel, depth_, width, panel_width);
    }
  }

  // Returns in . matrix in scratch memory, as rows of full, aligned vectors.
  RowView multiply_rows(const RowView& in, Index rows) const {
    const RowView out{zeros_ + (1 + depth_) * stride_, stride_, nullptr};
    type_.kernels->by_dtype[type_.real].gemm({zeros_ + stride_, depth_, zeros_, nullptr, nullptr},
                                             {in, out, rows, 0, count_vectors(), false, false, nullptr});
    return out;
  }

  Index count_vectors() const { return ceil_div(columns_, type_.lanes()); }
  const char* get_zero_row() const { return zeros_; }

 private:
  const Packed& type_;
  Index depth_, columns_, stride_;
  char* zeros_ = nullptr;
};

}  // namespace pylstm
