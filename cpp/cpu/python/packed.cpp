#include "packed.h"

#include <pybind11/stl.h>

#include <cstring>
#include <limits>

namespace pylstm {
namespace {

constexpr Index kMaxWidth = 1 << 24;

// Weights that use huge pages share blocks of them, or each cell would waste up to 2 MB. A block is freed with its last
// cell. The caller holds the GIL.
std::shared_ptr<char> allocate_weights(Index bytes) {
  constexpr Index kBlockBytes = 4 * Buffer::kHugePageBytes;
  static std::weak_ptr<Buffer> open_block;
  static Index used = 0;
  if (bytes < Buffer::kHugePageThreshold || bytes > kBlockBytes / 2) {
    const auto buffer = std::make_shared<Buffer>(bytes);
    return {buffer, buffer->data()};
  }
  std::shared_ptr<Buffer> block = open_block.lock();
  if (!block || used + bytes > kBlockBytes) open_block = block = std::make_shared<Buffer>(kBlockBytes), used = 0;
  return {block, block->data() + std::exchange(used, used + bytes)};
}

// Collects arrays, then copies them into one buffer and points their fields at the copies. An array may also be an
// iterable of chunks, so that a large one is never in memory twice.
class WeightCopier {
 public:
  template <class T>
  void add(const T*& field, py::object source, DataType dtype, Index count) {
    entries_.push_back({&field, std::move(source), dtype, count, layout_.allocate(count * kBytes[dtype])});
  }

  std::shared_ptr<char> finish() const {
    const std::shared_ptr<char> buffer = allocate_weights(layout_.size);
    for (const Entry& entry : entries_) {
      char* const start = buffer.get() + entry.offset;
      const py::object chunks =
          py::isinstance<py::array>(entry.source) ? py::object(py::make_tuple(entry.source)) : entry.source;
      Index filled = 0;
      const py::iterator next = py::iter(chunks);
      while (const py::object chunk = call_python_for_object([&] { return PyIter_Next(next.ptr()); })) {
        const py::detail::PyArray_Proxy* array = get_typed_array(chunk, entry.dtype);
        require(array && array->nd == 1 && array->dimensions[0] <= entry.count - filled,
                "a packed array must be 1-D and contiguous, with ", entry.count, " elements of ", kBytes[entry.dtype],
                " bytes");
        std::memcpy(start + filled * kBytes[entry.dtype], array->data, array->dimensions[0] * kBytes[entry.dtype]);
        filled += array->dimensions[0];
      }
      require(filled == entry.count, "a packed array has ", filled, " elements, expected ", entry.count);
      std::memcpy(entry.field, &start, sizeof start);
    }
    return buffer;
  }

 private:
  static constexpr Index kBytes[kDataTypeCount] = {4, 8, 2, 1};

  static const py::detail::PyArray_Proxy* get_typed_array(py::handle array, DataType dtype) {
    constexpr decltype(&get_contiguous_array<float>) kReaders[kDataTypeCount] = {
        get_contiguous_array<float>, get_contiguous_array<double>, get_contiguous_array<std::int16_t>,
        get_contiguous_array<std::int8_t>};
    return kReaders[dtype](array);
  }

  struct Entry {
    void* field;
    py::object source;
    DataType dtype;
    Index count, offset;
  };
  Layout layout_;
  std::vector<Entry> entries_;
};

// The stored column count for `gates` gates of `hidden_units` units, padded to full blocks and then to full tiles.
Index get_column_count(const Packed& packed, Index gates, Index hidden_units) {
  return round_up(gates * round_up(hidden_units, packed.lanes()), kTileVectors * packed.lanes());
}

// Reads a pylstm.engines.cpu.residual.Residual for a matrix whose depth is set, and that stores `vector_count` vectors.
void read_residual(Matrix& matrix, py::handle residual, Index vector_count, Packed& packed, WeightCopier& copier) {
  using Table = std::vector<std::int32_t>;
  const Table& offsets = packed.residual_tables.emplace_back(residual.attr("offsets").cast<Table>());
  const Table& lanes = packed.residual_tables.emplace_back(residual.attr("lanes").cast<Table>());
  const Index entry_count = lanes.size();
  require(static_cast<Index>(offsets.size()) == vector_count + 1 && !offsets.front() && offsets.back() == entry_count &&
              std::is_sorted(offsets.begin(), offsets.end()),
          "residual.offsets must be ", vector_count + 1, " sorted values from 0 to ", entry_count);
  for (const Index lane : lanes) require_in_range("an item of residual.lanes", lane, 0, matrix.depth - 1);
  matrix.residual.offsets = offsets.data(), matrix.residual.lanes = lanes.data();
  copier.add(matrix.residual.weights, residual.attr("weights"), kInt8, entry_count * packed.kernels->vector_bytes);
}

// Reads a matrix that maps `input_size` values to `gates` gates of `hidden_units` units.
void read_operand(Operand& operand, py::handle matrix, Index input_size, Index gates, Index hidden_units, bool has_bias,
                  Packed& cell, WeightCopier& copier) {
  const Index lanes = cell.lanes(), columns = get_column_count(cell, gates, hidden_units);
  operand.gates = gates, operand.blocks = round_up(hidden_units, lanes) / lanes;
  operand.vectors = round_up(gates * hidden_units, lanes) / lanes, operand.dtype = cell.real;
  const Index row_bytes = operand.vectors * cell.kernels->vector_bytes;
  operand.input_size = operand.real.depth = input_size, operand.bytes = row_bytes * input_size;
  copier.add(operand.real.weights, matrix.attr("panels"), cell.real, columns * input_size);
  if (has_bias) copier.add(operand.real.bias, matrix.attr("bias"), cell.real, columns);

  const py::object quantized = matrix.attr("quantized");
  if (quantized.is_none()) return;
  require(cell.real == kFloat32, "quantized must be None when float64 is true");
  operand.dtype = get_contiguous_array<std::int8_t>(quantized.attr("panels")) ? kInt8 : kInt16;
  const py::object residual = quantized.attr("residual");
  require(residual.is_none() || (operand.dtype == kInt8 && cell.kernels->supports_residual),
          "residual must be None, except for int8 on an instruction set that supports it");
  const Index values_per_lane = operand.dtype == kInt8 ? 4 : 2;
  const Index padded = round_up(input_size, residual.is_none() ? values_per_lane : 2 * values_per_lane);
  operand.integer.depth = padded / values_per_lane, operand.bytes = row_bytes * operand.integer.depth;
  operand.error_per_step = quantized.attr("error_per_step").cast<float>(),
  operand.error_per_norm = quantized.attr("error_per_norm").cast<float>();
  operand.max_error_per_step = quantized.attr("max_error_per_step").cast<float>();
  copier.add(operand.probes, quantized.attr("probes"), kFloat32, kProbes * round_up(input_size, lanes));
  copier.add(operand.integer.weights, quantized.attr("panels"), operand.dtype, columns * padded);
  copier.add(operand.integer.scales, quantized.attr("scales"), kFloat32, columns);
  copier.add(operand.integer.column_sums, quantized.attr("sums"), kFloat32, columns);
  if (!residual.is_none()) read_residual(operand.integer, residual, columns / lanes, cell, copier);
}

Activation read_activation(py::handle entry) {
  const auto [function, alpha, beta] = entry.cast<std::tuple<int, double, double>>();
  require_in_range("an activation index", function, 0, kActivationCount - 1);
  return {static_cast<ActivationFunction>(function), alpha, beta};
}

CellOptions read_options(py::handle description) {
  CellOptions options{};
  const int variant = description.attr("variant").cast<int>();
  require_in_range("variant", variant, 0, kCellVariantCount - 1);
  options.variant = static_cast<CellVariant>(variant);
  options.gate = read_activation(description.attr("gate_activation")),
  options.candidate = read_activation(description.attr("activation"));
  options.output = read_activation(description.attr("output_activation")),
  options.projection = read_activation(description.attr("proj_activation"));
  options.gate_clip = description.attr("gate_clip").cast<double>(),
  options.cell_clip = description.attr("cell_clip").cast<double>();
  options.proj_clip = description.attr("proj_clip").cast<double>(),
  options.coupled = description.attr("coupled").cast<bool>();
  options.is_standard = options.variant != kRnn && options.gate.function == kSigmoid &&
                        options.candidate.function == kTanh && options.output.function == kTanh && !options.coupled &&
                        std::min(options.gate_clip, options.cell_clip) == std::numeric_limits<double>::infinity() &&
                        description.attr("peepholes").is_none();
  return options;
}

}  // namespace

const Kernels& get_kernels(const std::string& isa) {
  static const std::vector<const Kernels*> supported = get_supported_kernels();
  for (const Kernels* kernels : supported) {
    if (isa == kernels->name) return *kernels;
  }
  throw_value_error("isa is '", isa, "', which this CPU does not support");
}

Packed::Packed(const std::string& isa, bool float64)
    : kernels(&get_kernels(isa)), real(float64 ? kFloat64 : kFloat32) {}

PackedMatrix::PackedMatrix(const std::string& isa, bool float64, py::handle description, Index input_size,
                           Index output_size)
    : Packed(isa, float64), output_size(output_size) {
  require_in_range("input_size", input_size, 1, kMaxWidth);
  require_in_range("output_size", output_size, 1, kMaxWidth);
  WeightCopier copier;
  read_operand(matrix, description, input_size, 1, output_size, true, *this, copier);
  require(!matrix.is_quantized(), "description.quantized must be None for a dense layer");
  memory = copier.finish();
}

PackedCell::PackedCell(const std::string& isa, bool float64, py::handle description, bool weights)
    : Packed(isa, float64) {
  std::tie(cell.input_size, cell.hidden_size, cell.output_size) =
      description.attr("sizes").cast<std::tuple<Index, Index, Index>>();
  for (const Index size : {cell.input_size, cell.hidden_size, cell.output_size}) {
    require_in_range("an item of sizes", size, 1, kMaxWidth);
  }
  cell.reverse = description.attr("reverse").cast<bool>(),
  cell.has_finite_r = description.attr("has_finite_r").cast<bool>();
  cell.options = read_options(description);
  const Index H = cell.hidden_size, last_block = (H - 1) / lanes();
  cell.options.last_block = last_block, cell.options.last_bytes = (H - last_block * lanes()) * real_bytes();
  cell.second.dtype = real;

  const bool reset_before = cell.options.variant == kGruResetBefore;
  const Index gates = cell.is_lstm() ? 4 : cell.options.variant == kRnn ? 1 : 3;
  const py::object second = description.attr("second");
  require((cell.is_lstm() && !second.is_none()) || cell.output_size == H, "without a projection, the output size ",
          cell.output_size, " must equal the hidden size ", H);
  WeightCopier copier;
  read_operand(cell.W, description.attr("W"), cell.input_size, gates, H, true, *this, copier);
  read_operand(cell.R, description.attr("R"), cell.output_size, gates - reset_before, H, !cell.is_lstm(), *this,
               copier);
  if (cell.is_lstm() ? !second.is_none() : reset_before) {
    read_operand(cell.second, second, H, 1, cell.output_size, true, *this, copier);
  }
  if (py::object peepholes = description.attr("peepholes"); !peepholes.is_none()) {
    copier.add(cell.options.peepholes, std::move(peepholes), real, get_column_count(*this, 3, H));
  }
  if (weights) memory = copier.finish();
  for (Operand* operand : {&cell.W, &cell.R, &cell.second}) operand->integer.bias = operand->real.bias;
}

}  // namespace pylstm
