// One LSTM or GRU node of an ONNX graph: its packed weights, and ONNX Runtime's conventions for inputs and outputs.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "../cpu/python/group.h"

namespace pylstm {

using Extents = std::vector<std::int64_t>;

template <class T>
struct OnnxTensor {
  bool is_present;  // false for an omitted optional input
  const T* data;
  Extents shape;
};

// X is (T, B, I), lengths is (B), and each part of the state is (D, B, H), for D directions.
struct OnnxInputs {
  OnnxTensor<float> x;
  OnnxTensor<std::int32_t> lengths;
  OnnxTensor<float> state[kMaxStateParts];
};

// Y is (T, D, B, H). An omitted output is null. A state output may alias the corresponding input.
struct OnnxOutputs {
  float* y;
  float* state[kMaxStateParts];
};

class OnnxNode {
 public:
  // `group` is one float32 layer without a projection. During its lifetime, `find` returns the node by its id.
  static std::shared_ptr<OnnxNode> create(std::shared_ptr<Group> group);
  static std::shared_ptr<OnnxNode> find(std::int64_t id);
  ~OnnxNode();

  std::int64_t id() const { return id_; }
  std::int64_t calls() const { return calls_; }
  int directions() const { return group_->job_template().direction_count; }
  int state_part_count() const { return cell().state_part_count(); }
  Index hidden_size() const { return cell().hidden_size; }

  // Returns the shape of Y, or throws std::invalid_argument.
  std::array<std::int64_t, 4> validate_shapes(const OnnxInputs& in) const;

  // For inputs that passed `validate_shapes`. Throws for an out-of-range length. Thread-safe, and called without the
  // GIL. Y is zero past the end of each sequence, and an empty sequence has a zero final state.
  void run(const OnnxInputs& in, const OnnxOutputs& out);

 private:
  OnnxNode(std::shared_ptr<Group> group, std::int64_t id) : group_(std::move(group)), id_(id) {}
  const Cell& cell() const { return *group_->job_template().cells[0]; }
  void execute(const OnnxInputs& in, const Plan& plan, float* y, float* const* state);

  std::shared_ptr<Group> group_;
  const std::int64_t id_;
  std::atomic<std::int64_t> calls_{0};
};

// Adds the class OnnxNode to pylstm._cpu.
void bind_onnx_node(py::module_& module);

}  // namespace pylstm
