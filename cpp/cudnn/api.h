// The part of cuDNN 9's C interface that pylstm calls, declared here so that the build needs nothing of CUDA.
// tests/gpu/header_check.cpp compares every type, value and prototype with NVIDIA's header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pylstm::cudnn {

// A status's thousands give its category, and the rest a detail: 3004 is one kind of kNotSupported.
enum class Status : int { kSuccess = 0, kNotSupported = 3000 };
constexpr int kStatusesPerCategory = 1000;

enum class Algorithm : int { kStandard = 0, kStatic = 1, kSmallH = 3 };
enum class CellMode : int { kLstm = 2, kGru = 3 };
enum class BiasMode : int { kDouble = 2 };
enum class Directions : int { kOne = 0, kBoth = 1 };
enum class InputMode : int { kLinear = 0 };
enum class DataType : int { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBfloat16 = 9 };
enum class MathType : int { kDefault = 0, kTensorOp = 1, kFma = 3 };
enum class Layout : int { kTimeMajor = 0, kPacked = 1 };
enum class ForwardMode : int { kInference = 0, kTraining = 1 };
enum class GradientMode : int { kAdd = 0 };
constexpr uint32_t kPaddedIo = 1;

using RawHandle = struct OpaqueHandle*;
using RawStream = struct OpaqueStream*;
using RawRnn = struct OpaqueRnn*;
using RawData = struct OpaqueData*;
using RawTensor = struct OpaqueTensor*;
using RawDropout = struct OpaqueDropout*;

// X(name without "cudnn", result, parameters)
#define PYLSTM_CUDNN_FUNCTIONS(X)                                                                                   \
  X(GetVersion, size_t, ())                                                                                         \
  X(GetErrorString, const char*, (Status))                                                                          \
  X(GetLastErrorString, void, (char* message, size_t bytes))                                                        \
  X(Create, Status, (RawHandle*))                                                                                   \
  X(Destroy, Status, (RawHandle))                                                                                   \
  X(SetStream, Status, (RawHandle, RawStream))                                                                      \
  X(CreateDropoutDescriptor, Status, (RawDropout*))                                                                 \
  X(DestroyDropoutDescriptor, Status, (RawDropout))                                                                 \
  X(SetDropoutDescriptor, Status, (RawDropout, RawHandle, float p, void* states, size_t bytes, unsigned long long)) \
  X(CreateTensorDescriptor, Status, (RawTensor*))                                                                   \
  X(DestroyTensorDescriptor, Status, (RawTensor))                                                                   \
  X(SetTensorNdDescriptor, Status, (RawTensor, DataType, int rank, const int* shape, const int* strides))           \
  X(GetTensorNdDescriptor, Status, (RawTensor, int capacity, DataType*, int* rank, int* shape, int* strides))       \
  X(CreateRNNDataDescriptor, Status, (RawData*))                                                                    \
  X(DestroyRNNDataDescriptor, Status, (RawData))                                                                    \
  X(SetRNNDataDescriptor, Status,                                                                                   \
    (RawData, DataType, Layout, int steps, int batch, int width, const int* lengths, void* fill))                   \
  X(GetRNNDataDescriptor, Status,                                                                                   \
    (RawData, DataType*, Layout*, int* steps, int* batch, int* width, int capacity, int* lengths, void* fill))      \
  X(CreateRNNDescriptor, Status, (RawRnn*))                                                                         \
  X(DestroyRNNDescriptor, Status, (RawRnn))                                                                         \
  X(SetRNNDescriptor_v8, Status,                                                                                    \
    (RawRnn, Algorithm, CellMode, BiasMode, Directions, InputMode, DataType data, DataType arithmetic, MathType,    \
     int32_t input, int32_t hidden, int32_t output, int32_t layers, RawDropout, uint32_t flags))                    \
  X(GetRNNDescriptor_v8, Status,                                                                                    \
    (RawRnn, Algorithm*, CellMode*, BiasMode*, Directions*, InputMode*, DataType * data, DataType * arithmetic,     \
     MathType*, int32_t* input, int32_t* hidden, int32_t* output, int32_t* layers, RawDropout*, uint32_t* flags))   \
  X(GetRNNWeightSpaceSize, Status, (RawHandle, RawRnn, size_t* bytes))                                              \
  X(GetRNNWeightParams, Status,                                                                                     \
    (RawHandle, RawRnn, int32_t cell, size_t bytes, const void* weights, int32_t block, RawTensor, void** matrix,   \
     RawTensor, void** bias))                                                                                       \
  X(GetRNNTempSpaceSizes, Status, (RawHandle, RawRnn, ForwardMode, RawData x, size_t* work, size_t* reserve))       \
  X(RNNForward, Status,                                                                                             \
    (RawHandle, RawRnn, ForwardMode, const int32_t* device_lengths, RawData, const void* x, RawData, void* y,       \
     RawTensor, const void* hx, void* hy, RawTensor, const void* cx, void* cy, size_t weight_bytes,                 \
     const void* weights, size_t work_bytes, void* work, size_t reserve_bytes, void* reserve))                      \
  X(RNNBackwardData_v8, Status,                                                                                     \
    (RawHandle, RawRnn, const int32_t* device_lengths, RawData, const void* y, const void* dy, RawData, void* dx,   \
     RawTensor, const void* hx, const void* dhy, void* dhx, RawTensor, const void* cx, const void* dcy, void* dcx,  \
     size_t weight_bytes, const void* weights, size_t work_bytes, void* work, size_t reserve_bytes, void* reserve)) \
  X(RNNBackwardWeights_v8, Status,                                                                                  \
    (RawHandle, RawRnn, GradientMode, const int32_t* device_lengths, RawData, const void* x, RawTensor,             \
     const void* hx, RawData, const void* y, size_t weight_bytes, void* dweights, size_t work_bytes, void* work,    \
     size_t reserve_bytes, void* reserve))

struct Api {
#define PYLSTM_DECLARE(name, result, parameters) result(*name) parameters = nullptr;
  PYLSTM_CUDNN_FUNCTIONS(PYLSTM_DECLARE)
#undef PYLSTM_DECLARE
};

}  // namespace pylstm::cudnn
