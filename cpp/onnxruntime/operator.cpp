// The custom operator `pylstm.Recurrent`, which passes ONNX Runtime's tensors and threads to an OnnxNode.
//
// Inputs: X, sequence_lens, initial_h, initial_c. Outputs: Y, Y_h, Y_c. All are as in ONNX's LSTM and GRU, and all but
// X may have an empty name. The weights are not inputs: the attribute `node` is the id of the OnnxNode that has them.
#include <memory>
#include <stdexcept>

#include "../cpu/threads/pool.h"
#include "api.h"
#include "node.h"

namespace pylstm::ort {
namespace {

enum Input { kX, kLengths, kFirstState, kInputs = kFirstState + kMaxStateParts };
enum Output { kY, kFinalState, kOutputs = kFinalState + kMaxStateParts };

// A status from ONNX Runtime as an exception, which `catch_as_status` converts back.
struct StatusError {
  Status* status;
};
void check_status(Status* status) {
  if (status) throw StatusError{status};
}

// No exception may cross into ONNX Runtime. It raises the returned status in the caller of `run`.
template <class Work>
Status* catch_as_status(const Functions& api, Work work) {
  try {
    work();
    return nullptr;
  } catch (const StatusError& failure) {
    return failure.status;
  } catch (const std::invalid_argument& error) {
    return api.CreateStatus(ErrorCode::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(ErrorCode::kFail, error.what());
  }
}

// The tensors and threads of one run of one node.
class Call {
 public:
  Call(const Functions& api, KernelContext* context) : api_(api), context_(context) {}

  template <class T>
  OnnxTensor<T> get_input(int index) const {
    const Value* value = nullptr;
    check_status(api_.KernelContext_GetInput(context_, index, &value));
    if (!value) return {};
    ShapeInfo* info;
    check_status(api_.GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<ShapeInfo, void (*)(ShapeInfo*)> owner(info, api_.ReleaseTensorTypeAndShapeInfo);
    size_t rank;
    check_status(api_.GetDimensionsCount(info, &rank));
    OnnxTensor<T> tensor{true, static_cast<const T*>(data(const_cast<Value*>(value))), Extents(rank)};
    check_status(api_.GetDimensions(info, tensor.shape.data(), rank));
    return tensor;
  }

  // Null if the node does not have this output.
  float* get_output(int index, std::initializer_list<std::int64_t> shape) const {
    Value* value = nullptr;
    check_status(api_.KernelContext_GetOutput(context_, index, shape.begin(), shape.size(), &value));
    return value ? static_cast<float*>(data(value)) : nullptr;
  }

  // As HostThreads::run. ONNX Runtime fails only for a null argument.
  static void run_parallel(void* self, int threads, void (*work)(void*, size_t), void* data) {
    const Call& call = *static_cast<Call*>(self);
    call.api_.ReleaseStatus(call.api_.KernelContext_ParallelFor(call.context_, work, threads, 0, data));
  }

 private:
  void* data(Value* value) const {
    void* address;
    check_status(api_.GetTensorMutableData(value, &address));
    return address;
  }

  const Functions& api_;
  KernelContext* context_;
};

// One node of one session. It keeps the weights alive, however long the session outlives its Python object.
struct Kernel {
  Functions api;
  std::shared_ptr<OnnxNode> node;

  void compute(KernelContext* context) const {
    Call call(api, context);
    OnnxInputs in{call.get_input<float>(kX), call.get_input<std::int32_t>(kLengths), {}};
    for (int part = 0; part < node->state_part_count(); ++part) {
      in.state[part] = call.get_input<float>(kFirstState + part);
    }
    const auto [T, D, B, H] = node->validate_shapes(in);
    OnnxOutputs out{call.get_output(kY, {T, D, B, H}), {}};
    for (int part = 0; part < node->state_part_count(); ++part) {
      out.state[part] = call.get_output(kFinalState + part, {D, B, H});
    }
    const HostThreads threads(Call::run_parallel, &call);
    node->run(in, out);
  }
};

Status* create_kernel(const CustomOp*, const Api* table, const KernelInfo* info, void** kernel) {
  const Functions api(table);
  return catch_as_status(api, [&] {
    std::int64_t id;
    check_status(api.KernelInfoGetAttribute_int64(info, "node", &id));
    *kernel = new Kernel{api, OnnxNode::find(id)};
  });
}

CustomOp describe_operator() {
  CustomOp op{};
  op.version = kApiVersion;
  op.GetName = [](const CustomOp*) { return "Recurrent"; };
  op.GetExecutionProviderType = [](const CustomOp*) { return "CPUExecutionProvider"; };
  op.GetInputTypeCount = [](const CustomOp*) -> size_t { return kInputs; };
  op.GetInputType = [](const CustomOp*, size_t k) { return k == kLengths ? ElementType::kInt32 : ElementType::kFloat; };
  op.GetInputCharacteristic = [](const CustomOp*, size_t k) {
    return k == kX ? Characteristic::kRequired : Characteristic::kOptional;
  };
  op.GetInputMemoryType = [](const CustomOp*, size_t) { return MemoryType::kDefault; };
  op.GetOutputTypeCount = [](const CustomOp*) -> size_t { return kOutputs; };
  op.GetOutputType = [](const CustomOp*, size_t) { return ElementType::kFloat; };
  op.GetOutputCharacteristic = [](const CustomOp*, size_t) { return Characteristic::kOptional; };
  op.CreateKernelV2 = create_kernel;
  op.KernelComputeV2 = [](void* opaque, KernelContext* context) {
    const Kernel& kernel = *static_cast<Kernel*>(opaque);
    return catch_as_status(kernel.api, [&] { kernel.compute(context); });
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  return op;
}

Domain* create_domain(const Functions& api) {
  static const CustomOp op = describe_operator();
  Domain* domain;
  check_status(api.CreateCustomOpDomain("pylstm", &domain));
  check_status(api.CustomOpDomain_Add(domain, &op));
  return domain;
}

}  // namespace

// What `SessionOptions.register_custom_ops_library` calls.
extern "C" __attribute__((visibility("default"))) Status* RegisterCustomOps(SessionOptions* options,
                                                                            const ApiBase* base) {
  const Api* table = base->GetApi(kApiVersion);
  if (!table) return nullptr;  // ONNX Runtime has printed that it is too old, and will not find the operator
  const Functions api(table);
  return catch_as_status(api, [&] {
    static Domain* const domain = create_domain(api);  // never released, since it must outlive every session
    check_status(api.AddCustomOpDomain(options, domain));
  });
}

}  // namespace pylstm::ort
