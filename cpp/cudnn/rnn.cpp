#include "rnn.h"

#include <algorithm>
#include <climits>
#include <functional>
#include <numeric>

namespace pylstm::cudnn {
namespace {

constexpr int kMaxRank = 8;

// cuDNN 9 takes the lengths from the data descriptor, so it needs no copy of them on the GPU.
constexpr const int32_t* kNoDeviceLengths = nullptr;

void* to_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }
void* get_h(const State& state) { return to_pointer(state.at(0)); }
ForwardMode get_mode(bool training) { return training ? ForwardMode::kTraining : ForwardMode::kInference; }

}  // namespace

Rnn::Rnn(const Library& library, const Settings& settings, const Handle* handle)
    : library_(library),
      settings_(settings),
      dropout_(library),
      rnn_(library),
      x_(library),
      y_(library),
      h_(library),
      c_(library) {
  if (handle) PYLSTM_CALL(library_, SetDropoutDescriptor, dropout_.get(), handle->get(), 0.0f, nullptr, 0, 0);
  PYLSTM_CALL(library_, SetRNNDescriptor_v8, rnn_.get(), settings.algorithm, settings.cell, BiasMode::kDouble,
              settings.bidirectional ? Directions::kBoth : Directions::kOne, InputMode::kLinear, settings.data,
              settings.arithmetic, settings.math, settings.input_size, settings.hidden_size, settings.output_size,
              settings.layers, handle ? dropout_.get() : nullptr, settings.padded ? kPaddedIo : 0);
}

size_t Rnn::get_weight_bytes(const Handle& handle) const {
  size_t bytes = 0;
  PYLSTM_CALL(library_, GetRNNWeightSpaceSize, handle.get(), rnn_.get(), &bytes);
  return bytes;
}

std::vector<WeightBlock> Rnn::get_weight_blocks(const Handle& handle, Buffer weights) const {
  const int projection = 2 * count_gates();
  std::vector<WeightBlock> blocks;
  for (int cell = 0; cell < settings_.layers * count_directions(); ++cell) {
    for (int block = 0; block < projection; ++block) {
      for (bool bias : {false, true}) blocks.push_back(locate_block(handle, weights, cell, block, bias));
    }
    if (settings_.output_size != settings_.hidden_size) {
      blocks.push_back(locate_block(handle, weights, cell, projection, false));
    }
  }
  return blocks;
}

WeightBlock Rnn::locate_block(const Handle& handle, Buffer weights, int cell, int block, bool bias) const {
  const TensorDescriptor tensor(library_);
  void* address = nullptr;
  PYLSTM_CALL(library_, GetRNNWeightParams, handle.get(), rnn_.get(), cell, weights.second, to_pointer(weights.first),
              block, bias ? nullptr : tensor.get(), bias ? nullptr : &address, bias ? tensor.get() : nullptr,
              bias ? &address : nullptr);
  if (!address) return {cell, block, bias, 0, 0};
  const std::vector<int> shape = std::get<1>(read_descriptor(tensor));
  const size_t elements = std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies<size_t>());
  return {cell, block, bias, reinterpret_cast<uintptr_t>(address) - weights.first, elements};
}

void Rnn::set_batch(Layout layout, const int* lengths, int batch) {
  const int steps = batch ? *std::max_element(lengths, lengths + batch) : 0;
  PYLSTM_CALL(library_, SetRNNDataDescriptor, x_.get(), settings_.data, layout, steps, batch, settings_.input_size,
              lengths, nullptr);
  PYLSTM_CALL(library_, SetRNNDataDescriptor, y_.get(), settings_.data, layout, steps, batch,
              count_directions() * settings_.output_size, lengths, nullptr);
  set_state_descriptor(h_, batch, settings_.output_size);
  if (has_c()) set_state_descriptor(c_, batch, settings_.hidden_size);
}

void Rnn::set_state_descriptor(const TensorDescriptor& state, int batch, int width) {
  if (int64_t{batch} * width > INT_MAX) throw std::overflow_error("batch * width does not fit cuDNN's int strides");
  const int shape[] = {settings_.layers * count_directions(), batch, width}, strides[] = {batch * width, width, 1};
  PYLSTM_CALL(library_, SetTensorNdDescriptor, state.get(), settings_.data, 3, shape, strides);
}

std::pair<size_t, size_t> Rnn::get_space_bytes(const Handle& handle, bool training) const {
  size_t work = 0, reserve = 0;
  PYLSTM_CALL(library_, GetRNNTempSpaceSizes, handle.get(), rnn_.get(), get_mode(training), x_.get(), &work, &reserve);
  return {work, reserve};
}

void* Rnn::get_c(const State& state) const { return has_c() ? to_pointer(state.at(1)) : nullptr; }

void Rnn::forward(const Handle& handle, Rows x, Rows y, const State& initial, const State& final, Buffer weights,
                  Buffer workspace, std::optional<Buffer> reserve) const {
  const Buffer reserve_buffer = reserve.value_or(Buffer{});
  PYLSTM_CALL(library_, RNNForward, handle.get(), rnn_.get(), get_mode(reserve.has_value()), kNoDeviceLengths, x_.get(),
              to_pointer(x), y_.get(), to_pointer(y), h_.get(), get_h(initial), get_h(final), get_c_descriptor(),
              get_c(initial), get_c(final), weights.second, to_pointer(weights.first), workspace.second,
              to_pointer(workspace.first), reserve_buffer.second, to_pointer(reserve_buffer.first));
}

void Rnn::backward_data(const Handle& handle, Rows y, Rows dy, Rows dx, const State& initial, const State& d_final,
                        const State& d_initial, Buffer weights, Buffer workspace, Buffer reserve) const {
  PYLSTM_CALL(library_, RNNBackwardData_v8, handle.get(), rnn_.get(), kNoDeviceLengths, y_.get(), to_pointer(y),
              to_pointer(dy), x_.get(), to_pointer(dx), h_.get(), get_h(initial), get_h(d_final), get_h(d_initial),
              get_c_descriptor(), get_c(initial), get_c(d_final), get_c(d_initial), weights.second,
              to_pointer(weights.first), workspace.second, to_pointer(workspace.first), reserve.second,
              to_pointer(reserve.first));
}

void Rnn::backward_weights(const Handle& handle, Rows x, Rows y, const State& initial, Buffer d_weights,
                           Buffer workspace, Buffer reserve) const {
  PYLSTM_CALL(library_, RNNBackwardWeights_v8, handle.get(), rnn_.get(), GradientMode::kAdd, kNoDeviceLengths, x_.get(),
              to_pointer(x), h_.get(), get_h(initial), y_.get(), to_pointer(y), d_weights.second,
              to_pointer(d_weights.first), workspace.second, to_pointer(workspace.first), reserve.second,
              to_pointer(reserve.first));
}

Settings Rnn::read_settings() const {
  Settings s{};
  BiasMode bias;
  Directions directions;
  InputMode input;
  RawDropout dropout;
  uint32_t flags;
  PYLSTM_CALL(library_, GetRNNDescriptor_v8, rnn_.get(), &s.algorithm, &s.cell, &bias, &directions, &input, &s.data,
              &s.arithmetic, &s.math, &s.input_size, &s.hidden_size, &s.output_size, &s.layers, &dropout, &flags);
  if (bias != BiasMode::kDouble || input != InputMode::kLinear) {
    throw Error("cuDNN's descriptor does not hold a cell with two biases and an input matrix", 0);
  }
  s.bidirectional = directions == Directions::kBoth;
  s.padded = flags & kPaddedIo;
  return s;
}

std::tuple<DataInfo, DataInfo, std::vector<TensorInfo>> Rnn::read_batch() const {
  std::vector<TensorInfo> state{read_descriptor(h_)};
  if (has_c()) state.push_back(read_descriptor(c_));
  return {read_descriptor(x_), read_descriptor(y_), state};
}

DataInfo Rnn::read_descriptor(const RNNDataDescriptor& data) const {
  DataType type;
  Layout layout;
  int steps, batch, width;
  double fill;  // wide enough for any type
  std::vector<int> lengths(std::get<1>(read_descriptor(h_)).at(1));
  PYLSTM_CALL(library_, GetRNNDataDescriptor, data.get(), &type, &layout, &steps, &batch, &width,
              static_cast<int>(lengths.size()), lengths.data(), &fill);
  lengths.resize(batch);
  return {type, layout, steps, width, lengths};
}

TensorInfo Rnn::read_descriptor(const TensorDescriptor& tensor) const {
  DataType type;
  int rank = 0, shape[kMaxRank], strides[kMaxRank];
  PYLSTM_CALL(library_, GetTensorNdDescriptor, tensor.get(), kMaxRank, &type, &rank, shape, strides);
  rank = std::min(rank, kMaxRank);
  return {type, {shape, shape + rank}, {strides, strides + rank}};
}

}  // namespace pylstm::cudnn
