// The argument types and the function table of the kernels. Plain data only: this header is compiled for every
// instruction set, and a shared inline function could be linked from one that the CPU does not support.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pylstm {

using Index = std::int64_t;

constexpr Index kCacheLineBytes = 64;

enum DataType { kFloat32, kFloat64, kInt16, kInt8, kDataTypeCount };

// In the order of pylstm.activations.PARAMETER_COUNTS.
enum ActivationFunction {
  kSigmoid,
  kTanh,
  kIdentity,
  kRelu,
  kRelu6,
  kSoftsign,
  kSoftplus,
  kSilu,
  kSelu,
  kExponential,
  kLeakyRelu,
  kThresholdedRelu,
  kElu,
  kAffine,
  kScaledTanh,
  kHardSigmoid,
  kActivationCount
};

// A "vector" is one SIMD register of values, and "real" is the model's floating-point type.
//
// A matrix's columns are its outputs, in blocks: a block has one vector per gate for one vector of hidden units. In the
// last block each gate omits its unused lanes, so the column count equals the output count.
//
// The GEMM is independent of the gates. It starts at a multiple of kTileVectors, and storage is padded to one.
constexpr int kTileVectors = 4;

// Sparse terms that are added to an int8 matrix. Vector v has the entries [offsets[v], offsets[v + 1]), and an entry is
// one vector of weights for the depth index lanes[entry].
struct Residual {
  const std::int32_t *offsets, *lanes;
  const char* weights;
};

// A packed matrix: [panel][depth][the panel's vectors]. Along the depth, a lane holds one float, two int16 or four
// int8.
struct Matrix {
  const char* weights;
  Index depth;
  const char* bias;          // one real per column, which initializes the sums. Null to accumulate into the output.
  const float* scales;       // integer types only: one per column
  const float* column_sums;  // int8 only
  Residual residual{};       // null offsets for none. Requires Kernels::supports_residual, and an even depth.
};

// Row i is at base + stride * (index ? index[i] : i).
struct RowView {
  char* base;
  Index stride;
  const Index* index;
};

// A quantized row represents step * (value - zero).
struct RowScale {
  float step, zero;
  float norm;  // the Euclidean norm before quantization: not finite if any element is not
};

constexpr int kProbes = 8;  // see pylstm.engines.cpu.quantization

// out[:, vectors] = bias (or out) + in . matrix[:, vectors]. `in` and `out` must not overlap. The padding of the last
// tile of `out` may be written too.
struct GemmArgs {
  RowView in, out;
  Index rows, first_vector, end_vector;
  bool reverse_columns;    // changes the cache behaviour only, not the result
  bool prefetch;           // the weights are not expected to be in L2
  const RowScale* scales;  // integer types only: one per row
};

// The terms [first, end) of a GEMM with a bias, for incremental evaluation. Terms are numbered along the depth of a
// tile, then by blocks of Kernels::interleaved_rows rows, then by groups of kInterleavedVectors vectors.
constexpr int kInterleavedVectors = 2;
struct PartialGemm {
  const Matrix* matrix;
  GemmArgs gemm;
  Index first, end;
  const char* packed_input;  // a copy of the input: [row block][cache line of a row][row in the block]
  char* saved_sums;          // the accumulators of the tile that the previous PartialGemm left incomplete
};

struct Activation {
  ActivationFunction function;
  double alpha, beta;
};

enum CellVariant { kLstm, kGruResetAfter, kGruResetBefore, kRnn, kCellVariantCount };

// The options of pylstm.cell.Cell. A disabled clip is infinite.
struct CellOptions {
  CellVariant variant;
  Index last_block, last_bytes;  // the last block's index, and its stride between gates
  Activation gate, candidate, output, projection;
  double gate_clip, cell_clip, proj_clip;
  const char* peepholes;  // blocks of i, f, o, or null
  bool coupled;
  bool is_standard;  // an LSTM or GRU with sigmoid and tanh, and no gate or cell clip, peephole or coupling
};

// One step of a batch. Rows consist of full, aligned vectors, and strides are in bytes. z is overwritten.
struct StepArgs {
  char* z;        // W x and the bias. For an LSTM, R h has been added.
  const char* q;  // for a GRU or a plain RNN: R h and any inner bias
  char* c;        // updated in place: c, or a GRU's private copy of h
  char* h;
  Index z_stride, q_stride, c_stride, h_stride;
  Index rows, first_block, end_block;
};

// Consecutive steps of one sequence, each with a row of z and of h. `previous_h` precedes the first step.
struct SmallCellArgs {
  char *z, *c, *h;
  const char* previous_h;
  Index z_stride, h_stride, count;
};

// Vectors that a tape saves per block: i, f, g, o and the previous c, or r, z, n and m = R_n h + rb_n.
constexpr int kLstmSavedVectors = 5, kGruSavedVectors = 4;

// One step of the backward pass, for a slice of the hidden units. All rows start at the slice's first unit.
struct BackwardStepArgs {
  CellVariant variant;
  RowView records;
  Index output_offset;       // from the saved vectors to the cell's output
  Index next_record_offset;  // from these records to those of the step that is processed next
  RowView dh;                // the gradient of the cell's output, in full, aligned vectors
  RowView carried_gradient;  // same layout, updated in place: dc, or the part of a GRU's dh that bypasses R
  RowView dz;                // 4 x hidden_units values: i, f, g, o or n, r, z, m. One more vector may be overwritten.
  Index rows, hidden_units;
};

// The kernels for training, for one real type. Widths are in elements.
struct GradientKernels {
  // Kernels::apply_gates for a standard cell, which also writes the step's tape records.
  void (*apply_gates)(const CellOptions&, const StepArgs&, const RowView& records, Index output_offset);
  void (*compute_gate_gradients)(const BackwardStepArgs&);
  void (*accumulate_gemm)(const Matrix&, const GemmArgs&);  // no bias: computes the full product, then adds it
  void (*copy_rows)(const RowView& in, const RowView& out, Index rows, Index width, Index padded_width);
  void (*add_rows)(const RowView& in, const RowView& out, Index rows, Index width);  // `out` is padded to full vectors
  // With `pad_to_vector`, the rows of `out` are zero-padded to a multiple of the vector size.
  void (*transpose)(const RowView& in, const RowView& out, Index rows, Index columns, bool pad_to_vector);
};

// The kernels that multiply in one data type.
struct GemmKernels {
  void (*gemm)(const Matrix&, const GemmArgs&);
  // A GEMM of one row (or null for none), interleaved with part of another GEMM.
  void (*multiply_interleaved)(const Matrix*, const GemmArgs*, const PartialGemm&);
  // Multiply-adds with no memory access. Returns the operation count.
  Index (*run_peak_loop)(Index round_count);
};

// The entries of Kernels that an extension such as VNNI replaces.
struct IntegerKernels {
  bool pairs_saturate, supports_residual;
  GemmKernels int16, int8;
};

struct Kernels {
  const char* name;
  int vector_bytes, panel_vectors, tile_rows, interleaved_rows;
  bool pairs_saturate;     // the int8 kernel adds adjacent products in saturating 16-bit arithmetic
  bool supports_residual;  // in the int8 `gemm`. `multiply_interleaved` never does.
  GemmKernels by_dtype[kDataTypeCount];
  // Complete steps of a standard float32 cell with no second GEMM. Returns false, with no effect, if R is too wide.
  bool (*run_small_cell)(const Matrix& R, Index vectors, const CellOptions&, const SmallCellArgs&);
  // Quantizes rows of `size` floats to full vectors of integers. Input may be unaligned, and is not read past its end.
  void (*quantize[kDataTypeCount])(const RowView& in, Index rows, Index size, const RowView& out, RowScale* scales);
  // Estimates the output error from quantizing this row. `probes` is [vector of the row][probe][lane].
  float (*estimate_quantization_error)(const char* row, Index size, const RowScale&, const float* probes);
  // Writes c and h. If the step has a second GEMM, h receives that GEMM's input.
  void (*apply_gates[kDataTypeCount])(const CellOptions&, const StepArgs&);
  // Writes h after the second GEMM: an LSTM's projection, which is in h, or a GRU's R_n (r * h), which is in q.
  void (*finish_step[kDataTypeCount])(const CellOptions&, const StepArgs&);
  // Copies `width` elements of each row. If `padded_width` is nonzero, `out` is zero-padded to that width, rounded up
  // to a multiple of the vector size.
  void (*copy_rows[kDataTypeCount])(const RowView& in, const RowView& out, Index rows, Index width, Index padded_width);
  GradientKernels gradients[kFloat64 + 1];
};

extern const Kernels kSse2, kAvx2, kAvx512, kNeon;
extern const IntegerKernels kAvxVnni, kAvx512Vnni;

}  // namespace pylstm
