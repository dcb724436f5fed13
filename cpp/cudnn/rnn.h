// A stack of LSTM or GRU layers as cuDNN sees it: descriptors, weight blocks, and the forward and backward calls.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "library.h"

namespace pylstm::cudnn {

struct Settings {
  CellMode cell;
  Algorithm algorithm;
  DataType data, arithmetic;
  MathType math;
  int32_t input_size, hidden_size;
  int32_t output_size;  // hidden_size means no projection
  int32_t layers;
  bool bidirectional;
  bool padded;  // takes the time-major layout, and not the packed one
};

// Addresses are on the GPU, and no output may overlap another argument. With D directions and N described rows:
using Rows = uintptr_t;                // (N, input_size) for x, and (N, D * output_size) for y
using State = std::vector<uintptr_t>;  // h as (layers * D, batch, output_size), then an LSTM's c with hidden_size
using Buffer = std::pair<uintptr_t, size_t>;  // address, bytes

// Cell (layer * D + direction), block index, whether it is a bias, offset in bytes, elements.
// With G gates, blocks 0 to G - 1 act on x and the next G on h, each in the order i, f, g, o or r, z, n.
// Block 2G is an LSTM's projection.
using WeightBlock = std::tuple<int, int, bool, ptrdiff_t, size_t>;

using DataInfo = std::tuple<DataType, Layout, int, int, std::vector<int>>;    // ..., steps, width, lengths
using TensorInfo = std::tuple<DataType, std::vector<int>, std::vector<int>>;  // ..., shape, strides

// Serves one thread at a time.
class Rnn {
 public:
  // With no handle, which needs no GPU, the descriptors can be set and read but not run.
  Rnn(const Library& library, const Settings& settings, const Handle* handle);

  size_t get_weight_bytes(const Handle& handle) const;
  std::vector<WeightBlock> get_weight_blocks(const Handle& handle, Buffer weights) const;

  // Describes the next calls' batch. The time-major layout takes equal lengths only: no padding value is set.
  void set_batch(Layout layout, const int* lengths, int batch);

  // The bytes of workspace and of reserve space that the described batch needs.
  std::pair<size_t, size_t> get_space_bytes(const Handle& handle, bool training) const;

  // These three queue their work on the handle's stream and return.
  // A null initial state is zero. With a reserve space, `forward` runs in training mode, and stores there what
  // `backward_data` needs.
  void forward(const Handle& handle, Rows x, Rows y, const State& initial, const State& final, Buffer weights,
               Buffer workspace, std::optional<Buffer> reserve) const;
  // Writes dx and `d_initial`, and changes the reserve space into what `backward_weights` needs.
  void backward_data(const Handle& handle, Rows y, Rows dy, Rows dx, const State& initial, const State& d_final,
                     const State& d_initial, Buffer weights, Buffer workspace, Buffer reserve) const;
  // Adds to `d_weights`, which has the layout of the weights.
  void backward_weights(const Handle& handle, Rows x, Rows y, const State& initial, Buffer d_weights, Buffer workspace,
                        Buffer reserve) const;

  // What cuDNN holds, read back from it: the settings; x and y; each part of the state.
  Settings read_settings() const;
  std::tuple<DataInfo, DataInfo, std::vector<TensorInfo>> read_batch() const;

 private:
  WeightBlock locate_block(const Handle& handle, Buffer weights, int cell, int block, bool bias) const;
  void set_state_descriptor(const TensorDescriptor& state, int batch, int width);
  DataInfo read_descriptor(const RNNDataDescriptor& data) const;
  TensorInfo read_descriptor(const TensorDescriptor& tensor) const;
  bool has_c() const { return settings_.cell == CellMode::kLstm; }
  int count_gates() const { return has_c() ? 4 : 3; }
  // A GRU passes null for c, and for its descriptor.
  RawTensor get_c_descriptor() const { return has_c() ? c_.get() : nullptr; }
  void* get_c(const State& state) const;
  int count_directions() const { return settings_.bidirectional ? 2 : 1; }

  Library library_;
  Settings settings_;
  DropoutDescriptor dropout_;  // rnn_ points to it, so it is declared first and destroyed last
  RNNDescriptor rnn_;
  RNNDataDescriptor x_, y_;
  TensorDescriptor h_, c_;
};

}  // namespace pylstm::cudnn
