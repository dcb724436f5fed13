// The cuDNN double's calls that need no handle. test_library.py holds these and the real library to one set of rules.
#pragma once

#include <cstdio>
#include <string>

#include "cudnn_model.h"

enum { kBadParameter = 2000, kNotSupported = 3000, kExecutionFailed = 5000 };

static thread_local std::string last_reason;

// As in the real library, only a bad parameter leaves a reason, which stays until it is read.
#define REQUIRE(condition) \
  if (!(condition)) return last_reason = "not " #condition, kBadParameter
#define SUPPORTED(condition) \
  if (!(condition)) return kNotSupported

#define LIFE_CYCLE(name, Type)                                                                 \
  int cudnnCreate##name##Descriptor(Type** descriptor) { return *descriptor = new Type(), 0; } \
  int cudnnDestroy##name##Descriptor(Type* descriptor) { return delete descriptor, 0; }

extern "C" {

LIFE_CYCLE(RNN, Rnn)
LIFE_CYCLE(RNNData, Data)
LIFE_CYCLE(Tensor, Tensor)
LIFE_CYCLE(Dropout, Dropout)

const char* cudnnGetErrorString(int status) {
  if (status == kBadParameter) return "CUDNN_STATUS_BAD_PARAM";
  return status / 1000 == 3 ? "CUDNN_STATUS_NOT_SUPPORTED" : "CUDNN_STATUS_EXECUTION_FAILED";
}

void cudnnGetLastErrorString(char* message, size_t bytes) {
  snprintf(message, bytes, "%s", last_reason.c_str());
  last_reason.clear();
}

int cudnnSetRNNDescriptor_v8(Rnn* rnn, int algorithm, int cell, int bias, int direction, int input_mode, int type,
                             int arithmetic, int math, int input, int hidden, int output, int layers, Dropout* dropout,
                             uint32_t flags) {
  REQUIRE(rnn && algorithm >= 0 && algorithm <= kSmallH && (direction == 0 || direction == 1) && flags <= 1);
  REQUIRE(input > 0 && hidden > 0 && output > 0 && layers > 0);
  REQUIRE((cell == kLstm || cell == kGru) && bias == 2 && input_mode == 0);  // all that the double computes
  SUPPORTED(output <= hidden && (output == hidden || (cell == kLstm && algorithm == kStandard)));
  if (type == kDouble) {
    SUPPORTED(arithmetic == kDouble && algorithm == kStandard);
  } else {
    SUPPORTED(arithmetic == kFloat || (type == kHalf && arithmetic == kHalf && algorithm == kStandard));
  }
  *rnn = {algorithm, cell,   bias,   direction, input_mode, type,  arithmetic, math,
          input,     hidden, output, layers,    dropout,    flags, 0};
  return 0;
}

int cudnnGetRNNDescriptor_v8(Rnn* rnn, int* algorithm, int* cell, int* bias, int* direction, int* input_mode, int* type,
                             int* arithmetic, int* math, int* input, int* hidden, int* output, int* layers,
                             Dropout** dropout, uint32_t* flags) {
  *algorithm = rnn->algorithm, *cell = rnn->cell, *bias = rnn->bias, *direction = rnn->direction;
  *input_mode = rnn->input_mode, *type = rnn->type, *arithmetic = rnn->arithmetic, *math = rnn->math;
  *input = rnn->input, *hidden = rnn->hidden, *output = rnn->output, *layers = rnn->layers;
  *dropout = rnn->dropout, *flags = rnn->flags;
  return 0;
}

int cudnnSetRNNDataDescriptor(Data* data, int type, int layout, int steps, int batch, int width, const int* lengths,
                              void*) {
  REQUIRE(data && lengths && steps > 0 && batch > 0 && width > 0 && layout >= 0 && layout <= kPacked);
  SUPPORTED(steps <= 65535);
  for (int b = 0; b < batch; ++b) {
    REQUIRE(lengths[b] >= 0 && lengths[b] <= steps);
    REQUIRE(layout != kPacked || (lengths[b] > 0 && (b ? lengths[b] <= lengths[b - 1] : lengths[b] == steps)));
  }
  *data = {type, layout, steps, width, {lengths, lengths + batch}};
  return 0;
}

int cudnnGetRNNDataDescriptor(Data* data, int* type, int* layout, int* steps, int* batch, int* width, int capacity,
                              int* lengths, void* fill) {
  REQUIRE(capacity >= data->batch() && fill);
  *type = data->type, *layout = data->layout, *steps = data->steps, *batch = data->batch(), *width = data->width;
  std::copy(data->lengths.begin(), data->lengths.end(), lengths);
  return 0;
}

int cudnnSetTensorNdDescriptor(Tensor* tensor, int type, int rank, const int* shape, const int* strides) {
  REQUIRE(tensor && rank == 3 && shape[0] > 0 && shape[1] > 0 && shape[2] > 0);
  SUPPORTED(1.0 * shape[0] * shape[1] * shape[2] < 0x1p31);
  *tensor = {type, {shape, shape + rank}, {strides, strides + rank}};
  return 0;
}

int cudnnGetTensorNdDescriptor(Tensor* tensor, int capacity, int* type, int* rank, int* shape, int* strides) {
  *type = tensor->type, *rank = tensor->shape.size();
  std::copy_n(tensor->shape.begin(), std::min(capacity, *rank), shape);
  std::copy_n(tensor->strides.begin(), std::min(capacity, *rank), strides);
  return 0;
}

}  // extern "C"
