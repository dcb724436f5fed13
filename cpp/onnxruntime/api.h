// The part of ONNX Runtime's C interface that the operator uses, declared here so that the build needs no header of
// ONNX Runtime. tests/deep/onnxruntime_header.cpp compares every position, value and prototype with the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pylstm::ort {

constexpr std::uint32_t kApiVersion = 17;  // ONNX Runtime 1.17. Later versions only append to the tables below.

enum class ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum class ElementType : int { kFloat = 1, kInt32 = 6 };
enum class Characteristic : int { kRequired = 0, kOptional = 1 };
enum class MemoryType : int { kDefault = 0 };

struct Api;  // an array of function pointers
struct Status;
struct SessionOptions;
struct Domain;
struct KernelInfo;
struct KernelContext;
struct Value;
struct ShapeInfo;

struct ApiBase {
  const Api* (*GetApi)(std::uint32_t version);
};

// The callbacks of a custom operator. Those that pylstm leaves null are declared as plain pointers.
struct CustomOp {
  std::uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  ElementType (*GetInputType)(const CustomOp*, size_t index);
  size_t (*GetInputTypeCount)(const CustomOp*);
  ElementType (*GetOutputType)(const CustomOp*, size_t index);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void* kernel);
  Characteristic (*GetInputCharacteristic)(const CustomOp*, size_t index);
  Characteristic (*GetOutputCharacteristic)(const CustomOp*, size_t index);
  MemoryType (*GetInputMemoryType)(const CustomOp*, size_t index);
  void *GetVariadicInputMinArity, *GetVariadicInputHomogeneity;
  void *GetVariadicOutputMinArity, *GetVariadicOutputHomogeneity;
  Status* (*CreateKernelV2)(const CustomOp*, const Api*, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  void *InferOutputShapeFn, *GetStartVersion, *GetEndVersion;
};

// X(name, position in Api, result, parameters). A null Status means success.
#define PYLSTM_ORT_FUNCTIONS(X)                                                                                 \
  X(CreateStatus, 0, Status*, (ErrorCode, const char* message))                                                 \
  X(CreateCustomOpDomain, 26, Status*, (const char* name, Domain**))                                            \
  X(CustomOpDomain_Add, 27, Status*, (Domain*, const CustomOp*))                                                \
  X(AddCustomOpDomain, 28, Status*, (SessionOptions*, Domain*))                                                 \
  X(GetTensorMutableData, 51, Status*, (Value*, void** data))                                                   \
  X(GetDimensionsCount, 61, Status*, (const ShapeInfo*, size_t* rank))                                          \
  X(GetDimensions, 62, Status*, (const ShapeInfo*, std::int64_t* extents, size_t rank))                         \
  X(GetTensorTypeAndShape, 65, Status*, (const Value*, ShapeInfo**))                                            \
  X(KernelInfoGetAttribute_int64, 86, Status*, (const KernelInfo*, const char* name, std::int64_t* value))      \
  X(KernelContext_GetInput, 90, Status*, (const KernelContext*, size_t index, const Value**))                   \
  X(KernelContext_GetOutput, 91, Status*, (KernelContext*, size_t index, const std::int64_t*, size_t, Value**)) \
  X(ReleaseStatus, 93, void, (Status*))                                                                         \
  X(ReleaseTensorTypeAndShapeInfo, 99, void, (ShapeInfo*))                                                      \
  X(KernelContext_ParallelFor, 274, Status*,                                                                    \
    (const KernelContext*, void (*work)(void* data, size_t part), size_t parts, size_t batches, void* data))

// The functions above, looked up by position.
struct Functions {
  explicit Functions(const Api* api) : table(reinterpret_cast<void (*const*)()>(api)) {}

  void (*const* table)();
#define PYLSTM_DECLARE(name, position, Result, parameters) \
  Result(*name) parameters = reinterpret_cast<Result(*) parameters>(table[position]);
  PYLSTM_ORT_FUNCTIONS(PYLSTM_DECLARE)
#undef PYLSTM_DECLARE
};

}  // namespace pylstm::ort
