// Reads a DLPack capsule in place. Exporting one from a torch tensor is five times as fast as creating a NumPy view.
#pragma once

#include <Python.h>

#include <cstdint>

namespace pylstm {

// The DLTensor of DLPack's ABI, with which the struct in a capsule named "dltensor" starts.
struct DLTensor {
  static constexpr int32_t kCpu = 1;
  static constexpr uint8_t kFloat = 2;

  void* base;
  int32_t device_type, device_id, rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;  // strides count elements, and are null for a contiguous tensor
  uint64_t byte_offset;

  char* data() const { return static_cast<char*>(base) + byte_offset; }
};

// The tensor in `value`, if that is a capsule of contiguous, aligned floats of this size on the CPU. Else null.
// The capsule is not consumed, so it keeps the memory alive.
inline const DLTensor* get_dlpack_tensor(PyObject* value, int bytes) {
  if (!value || !PyCapsule_CheckExact(value) || !PyCapsule_IsValid(value, "dltensor")) return nullptr;
  const auto* tensor = static_cast<const DLTensor*>(PyCapsule_GetPointer(value, "dltensor"));
  const bool has_dtype = tensor->type_code == DLTensor::kFloat && tensor->bits == 8 * bytes && tensor->lanes == 1;
  if (!has_dtype || tensor->device_type != DLTensor::kCpu || !tensor->base) return nullptr;
  int64_t expected_stride = 1;
  for (int axis = tensor->rank - 1; tensor->strides && axis >= 0; expected_stride *= tensor->shape[axis--]) {
    if (tensor->shape[axis] != 1 && tensor->strides[axis] != expected_stride) return nullptr;
  }
  return reinterpret_cast<uintptr_t>(tensor->data()) % bytes ? nullptr : tensor;
}

}  // namespace pylstm
