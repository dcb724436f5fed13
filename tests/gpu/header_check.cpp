// Compiles only if every value and prototype in cpp/cudnn/api.h is the one in NVIDIA's header.
#include <cudnn.h>

#include <type_traits>

#include "api.h"

using namespace pylstm::cudnn;

// Official<T> is T with each of pylstm's types replaced by NVIDIA's. The types stay distinct, so order is checked too.
template <class T>
struct Translate {
  using type = T;
};
template <class T>
using Official = typename Translate<T>::type;
template <class T>
struct Translate<T*> {
  using type = Official<T>*;
};
template <class Result, class... Parameters>
struct Translate<Result(Parameters...)> {
  using type = Official<Result>(Official<Parameters>...);
};

#define SAME_TYPE(declared, official)                    \
  template <>                                            \
  struct Translate<declared> {                           \
    static_assert(sizeof(declared) == sizeof(official)); \
    using type = official;                               \
  }
SAME_TYPE(Status, cudnnStatus_t);
SAME_TYPE(Algorithm, cudnnRNNAlgo_t);
SAME_TYPE(CellMode, cudnnRNNMode_t);
SAME_TYPE(BiasMode, cudnnRNNBiasMode_t);
SAME_TYPE(Directions, cudnnDirectionMode_t);
SAME_TYPE(InputMode, cudnnRNNInputMode_t);
SAME_TYPE(DataType, cudnnDataType_t);
SAME_TYPE(MathType, cudnnMathType_t);
SAME_TYPE(Layout, cudnnRNNDataLayout_t);
SAME_TYPE(ForwardMode, cudnnForwardMode_t);
SAME_TYPE(GradientMode, cudnnWgradMode_t);
SAME_TYPE(RawHandle, cudnnHandle_t);
SAME_TYPE(RawStream, cudaStream_t);
SAME_TYPE(RawRnn, cudnnRNNDescriptor_t);
SAME_TYPE(RawData, cudnnRNNDataDescriptor_t);
SAME_TYPE(RawTensor, cudnnTensorDescriptor_t);
SAME_TYPE(RawDropout, cudnnDropoutDescriptor_t);

#define SAME_VALUE(declared, official) static_assert(static_cast<int>(declared) == official)
SAME_VALUE(Status::kSuccess, CUDNN_STATUS_SUCCESS);
SAME_VALUE(Status::kNotSupported, CUDNN_STATUS_NOT_SUPPORTED);
SAME_VALUE(kStatusesPerCategory, CUDNN_STATUS_CATEGORY(1999));
SAME_VALUE(Algorithm::kStandard, CUDNN_RNN_ALGO_STANDARD);
SAME_VALUE(Algorithm::kStatic, CUDNN_RNN_ALGO_PERSIST_STATIC);
SAME_VALUE(Algorithm::kSmallH, CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H);
SAME_VALUE(CellMode::kLstm, CUDNN_LSTM);
SAME_VALUE(CellMode::kGru, CUDNN_GRU);
SAME_VALUE(BiasMode::kDouble, CUDNN_RNN_DOUBLE_BIAS);
SAME_VALUE(Directions::kOne, CUDNN_UNIDIRECTIONAL);
SAME_VALUE(Directions::kBoth, CUDNN_BIDIRECTIONAL);
SAME_VALUE(InputMode::kLinear, CUDNN_LINEAR_INPUT);
SAME_VALUE(DataType::kFloat32, CUDNN_DATA_FLOAT);
SAME_VALUE(DataType::kFloat64, CUDNN_DATA_DOUBLE);
SAME_VALUE(DataType::kFloat16, CUDNN_DATA_HALF);
SAME_VALUE(DataType::kBfloat16, CUDNN_DATA_BFLOAT16);
SAME_VALUE(MathType::kDefault, CUDNN_DEFAULT_MATH);
SAME_VALUE(MathType::kTensorOp, CUDNN_TENSOR_OP_MATH);
SAME_VALUE(MathType::kFma, CUDNN_FMA_MATH);
SAME_VALUE(Layout::kTimeMajor, CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED);
SAME_VALUE(Layout::kPacked, CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED);
SAME_VALUE(ForwardMode::kInference, CUDNN_FWD_MODE_INFERENCE);
SAME_VALUE(ForwardMode::kTraining, CUDNN_FWD_MODE_TRAINING);
SAME_VALUE(GradientMode::kAdd, CUDNN_WGRAD_MODE_ADD);
SAME_VALUE(kPaddedIo, CUDNN_RNN_PADDED_IO_ENABLED);

#define SAME_PROTOTYPE(name, result, parameters) \
  static_assert(std::is_same_v<Official<decltype(Api::name)>, decltype(&cudnn##name)>, "cudnn" #name);
PYLSTM_CUDNN_FUNCTIONS(SAME_PROTOTYPE)
