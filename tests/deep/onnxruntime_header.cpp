// Compiles only if cpp/onnxruntime/api.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "../../cpp/onnxruntime/api.h"

using namespace pylstm::ort;

// Official<T> is T with each of pylstm's types replaced by ONNX Runtime's.
template <class T>
struct Translate {
  using Type = T;
};
template <class T>
using Official = typename Translate<T>::Type;
template <class T>
struct Translate<T*> {
  using Type = Official<T>*;
};
template <class T>
struct Translate<const T> {
  using Type = const Official<T>;
};
template <class Result, class... Parameters>
struct Translate<Result(Parameters...)> {
  using Type = Official<Result>(Official<Parameters>...);
};
#define SAME_TYPE(declared, official) \
  template <>                         \
  struct Translate<declared> {        \
    using Type = official;            \
  }
SAME_TYPE(ErrorCode, OrtErrorCode);
SAME_TYPE(ElementType, ONNXTensorElementDataType);
SAME_TYPE(Characteristic, OrtCustomOpInputOutputCharacteristic);
SAME_TYPE(MemoryType, OrtMemType);
SAME_TYPE(Api, OrtApi);
SAME_TYPE(Status, OrtStatus);
SAME_TYPE(SessionOptions, OrtSessionOptions);
SAME_TYPE(Domain, OrtCustomOpDomain);
SAME_TYPE(KernelInfo, OrtKernelInfo);
SAME_TYPE(KernelContext, OrtKernelContext);
SAME_TYPE(Value, OrtValue);
SAME_TYPE(ShapeInfo, OrtTensorTypeAndShapeInfo);
SAME_TYPE(CustomOp, OrtCustomOp);

// The same type, but for a `noexcept` in ONNX Runtime's.
template <class Declared, class Expected>
constexpr bool kIsCompatible = std::is_convertible_v<Expected, Official<Declared>>;

#define SAME_VALUE(declared, official) \
  static_assert(static_cast<int>(declared) == official && sizeof(declared) == sizeof(official))
SAME_VALUE(ErrorCode::kFail, ORT_FAIL);
SAME_VALUE(ErrorCode::kInvalidArgument, ORT_INVALID_ARGUMENT);
SAME_VALUE(ElementType::kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
SAME_VALUE(ElementType::kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
SAME_VALUE(Characteristic::kRequired, INPUT_OUTPUT_REQUIRED);
SAME_VALUE(Characteristic::kOptional, INPUT_OUTPUT_OPTIONAL);
SAME_VALUE(MemoryType::kDefault, OrtMemTypeDefault);

#define SAME_FUNCTION(name, position, Result, parameters)            \
  static_assert(offsetof(OrtApi, name) == position * sizeof(void*)); \
  static_assert(kIsCompatible<Result(*) parameters, decltype(OrtApi::name)>);
PYLSTM_ORT_FUNCTIONS(SAME_FUNCTION)

#define SAME_FIELD(Struct, name)                                         \
  static_assert(offsetof(Struct, name) == offsetof(Ort##Struct, name) && \
                kIsCompatible<decltype(Struct::name), decltype(Ort##Struct::name)>)
SAME_FIELD(ApiBase, GetApi);
SAME_FIELD(CustomOp, version);
SAME_FIELD(CustomOp, GetName);
SAME_FIELD(CustomOp, GetExecutionProviderType);
SAME_FIELD(CustomOp, GetInputType);
SAME_FIELD(CustomOp, GetInputTypeCount);
SAME_FIELD(CustomOp, GetOutputType);
SAME_FIELD(CustomOp, GetOutputTypeCount);
SAME_FIELD(CustomOp, KernelDestroy);
SAME_FIELD(CustomOp, GetInputCharacteristic);
SAME_FIELD(CustomOp, GetOutputCharacteristic);
SAME_FIELD(CustomOp, GetInputMemoryType);
SAME_FIELD(CustomOp, CreateKernelV2);
SAME_FIELD(CustomOp, KernelComputeV2);

static_assert(kApiVersion <= ORT_API_VERSION);
static_assert(sizeof(CustomOp) == offsetof(OrtCustomOp, GetMayInplace), "the first field of version 18");
