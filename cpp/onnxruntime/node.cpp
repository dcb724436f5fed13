#include "node.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <unordered_map>

namespace pylstm {
namespace {

// Guarded by the GIL. Never destroyed, as sessions may still be alive at exit.
auto& registry = *new std::unordered_map<std::int64_t, std::weak_ptr<OnnxNode>>;

std::string format_shape(const Extents& shape) {
  std::string joined;
  for (const std::int64_t extent : shape) joined += (joined.empty() ? "" : ", ") + std::to_string(extent);
  return "(" + joined + ")";
}

[[noreturn]] void throw_input_error(const std::string& input, const std::string& expected, const std::string& actual) {
  throw std::invalid_argument(input + " must be " + expected + ", but it is " + actual + ".");
}

template <class T>
void require_shape(const char* input, const OnnxTensor<T>& tensor, std::initializer_list<std::int64_t> shape) {
  if (tensor.is_present && !std::equal(shape.begin(), shape.end(), tensor.shape.begin(), tensor.shape.end())) {
    throw_input_error(input, format_shape(shape), format_shape(tensor.shape));
  }
}

// The engine writes a step's two directions side by side, as (B, 2, H). ONNX has them as (2, B, H).
void separate_directions(float* y, Index T, Index B, Index H) {
  std::vector<float> reverse(B * H);
  for (float* step = y; step < y + T * 2 * B * H; step += 2 * B * H) {
    for (Index b = 0; b < B; ++b) {
      std::copy_n(step + (2 * b + 1) * H, H, &reverse[b * H]);
      if (b) std::copy_n(step + 2 * b * H, H, step + b * H);
    }
    std::copy(reverse.begin(), reverse.end(), step + B * H);
  }
}

int raise_pending(void* error) {
  std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(error))->restore();
  return -1;
}

// For a new shape the engine calls Python before it computes, and a signal handler may raise there, as for Ctrl-C. ONNX
// Runtime would report that as its own failure. So the work is completed, and the exception is raised afterwards.
template <class Work>
void run_deferring_signals(Work work) {
  try {
    work();
  } catch (const py::error_already_set& error) {
    work();  // an error that no signal caused is raised again
    const py::gil_scoped_acquire gil;
    const py::object main_thread = py::module_::import("threading").attr("main_thread")();
    if (main_thread.attr("ident").cast<unsigned long>() != PyThread_get_thread_ident()) throw;
    auto pending = std::make_unique<py::error_already_set>(error);
    if (Py_AddPendingCall(raise_pending, pending.get())) throw;
    pending.release();
  }
}

}  // namespace

std::shared_ptr<OnnxNode> OnnxNode::create(std::shared_ptr<Group> group) {
  require(group && group->job_template().layer_count == 1 && group->job_template().real == kFloat32,
          "group must be one float32 layer");
  const Cell &first = *group->job_template().cells[0],
             &last = *group->job_template().cells[group->job_template().direction_count - 1];
  const Index H = first.hidden_size;
  require(first.output_size == H && last.output_size == H && last.hidden_size == H,
          "every cell of group must have hidden size and output size ", H);
  static std::int64_t last_id = 0;
  const std::shared_ptr<OnnxNode> node(new OnnxNode(std::move(group), ++last_id));
  registry[node->id()] = node;
  return node;
}

std::shared_ptr<OnnxNode> OnnxNode::find(std::int64_t id) {
  const py::gil_scoped_acquire gil;
  const auto entry = registry.find(id);
  const std::shared_ptr<OnnxNode> node = entry == registry.end() ? nullptr : entry->second.lock();
  if (!node) throw std::invalid_argument("This node has no weights: only pylstm.onnx.InferenceSession can make one.");
  return node;
}

OnnxNode::~OnnxNode() {
  const py::gil_scoped_acquire gil;  // a group holds Python objects
  registry.erase(id_);
  group_.reset();
}

std::array<std::int64_t, 4> OnnxNode::validate_shapes(const OnnxInputs& in) const {
  if (in.x.shape.size() != 3 || in.x.shape[2] != cell().input_size) {
    throw_input_error("X", "(steps, batch, " + std::to_string(cell().input_size) + ")", format_shape(in.x.shape));
  }
  const std::int64_t T = in.x.shape[0], B = in.x.shape[1], D = directions(), H = hidden_size();
  require_shape("sequence_lens", in.lengths, {B});
  require_shape("initial_h", in.state[0], {D, B, H});
  require_shape("initial_c", in.state[1], {D, B, H});
  return {T, D, B, H};
}

void OnnxNode::run(const OnnxInputs& in, const OnnxOutputs& out) {
  const Index T = in.x.shape[0], B = in.x.shape[1], D = directions(), H = hidden_size();
  PackedPlan::Table lengths;  // empty if absent. Copied, since another thread could modify the input.
  if (in.lengths.is_present) lengths.assign(in.lengths.data, in.lengths.data + B);
  for (size_t b = 0; b < lengths.size(); ++b) {
    if (lengths[b] >= 0 && lengths[b] <= T) continue;
    throw_input_error("sequence_lens[" + std::to_string(b) + "]", "from 0 to " + std::to_string(T),
                      std::to_string(lengths[b]));
  }
  calls_.fetch_add(1, std::memory_order_relaxed);

  std::vector<float> temporary_state[kMaxStateParts];
  float* state[kMaxStateParts] = {};
  for (int part = 0; part < state_part_count(); ++part) {
    if (!out.state[part]) temporary_state[part].resize(D * B * H);
    state[part] = out.state[part] ? out.state[part] : temporary_state[part].data();
  }
  if (!T || !B) {
    for (int part = 0; part < state_part_count(); ++part) std::fill_n(state[part], D * B * H, 0.0f);
    return;
  }
  if (std::all_of(lengths.begin(), lengths.end(), [&](Index length) { return length == T; })) {
    execute(in, Plan::create_dense(B, T, true), out.y, state);
  } else {
    PackedPlan::Table starts(B);
    std::iota(starts.begin(), starts.end(), 0);
    execute(in, PackedPlan(lengths, starts, std::nullopt, B, T * B).view, out.y, state);
    for (Index b = 0; b < B; ++b) {
      for (Index t = lengths[b]; out.y && t < T; ++t) std::fill_n(out.y + (t * B + b) * D * H, D * H, 0.0f);
      for (Index k = 0; !lengths[b] && k < state_part_count() * D; ++k) {
        std::fill_n(state[k / D] + (k % D * B + b) * H, H, 0.0f);
      }
    }
  }
  if (out.y && D == 2 && B > 1) separate_directions(out.y, T, B, H);
}

void OnnxNode::execute(const OnnxInputs& in, const Plan& plan, float* y, float* const* state) {
  const auto bytes = [](const float* data) { return reinterpret_cast<char*>(const_cast<float*>(data)); };
  const Index size = plan.count * hidden_size();
  const bool has_initial_state = in.state[0].is_present || in.state[1].is_present;
  StatePointers first, last;
  for (int part = 0; part < state_part_count(); ++part) {
    if (has_initial_state && !in.state[part].is_present) std::fill_n(state[part], directions() * size, 0.0f);
    const float* source = in.state[part].is_present ? in.state[part].data : state[part];
    for (int d = 0; d < directions(); ++d) {
      first.parts[part][d] = bytes(source + d * size), last.parts[part][d] = bytes(state[part] + d * size);
    }
  }
  const Index rows = in.x.shape[0] * plan.count;
  run_deferring_signals(
      [&] { group_->execute(plan, rows, bytes(in.x.data), bytes(y), has_initial_state ? &first : nullptr, last); });
}

void bind_onnx_node(py::module_& module) {
  // Passed through the holder, since pybind11 then rejects an object whose constructor never ran.
  const auto property = [](auto getter) {
    return [getter](const std::shared_ptr<OnnxNode>& self) {
      require(self != nullptr, "expected an object, not None");
      return (*self.*getter)();
    };
  };
  py::class_<OnnxNode, std::shared_ptr<OnnxNode>>(module, "OnnxNode", py::is_final())
      .def(py::init(&OnnxNode::create))
      .def_property_readonly("id", property(&OnnxNode::id))
      .def_property_readonly("calls", property(&OnnxNode::calls))
      .def_property_readonly("directions", property(&OnnxNode::directions))
      .def_property_readonly("hidden_size", property(&OnnxNode::hidden_size));
}

}  // namespace pylstm
