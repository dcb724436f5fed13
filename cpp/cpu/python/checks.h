// Validates arguments from Python. The package's own calls always pass: the checks prevent out-of-bounds access.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <cstring>
#include <initializer_list>
#include <numeric>
#include <string>

#include "../forward/job.h"
#include "dlpack.h"

namespace pylstm {

namespace py = pybind11;

// Makes a Python C API call that may wait for the GIL. During finalization, Python terminates a daemon thread there by
// unwinding, which would run destructors of Python objects without the GIL. This blocks the thread instead.
template <class Call>
auto call_python_api(Call call) {
  try {
    return call();
  } catch (...) {
    for (;;) pause();
  }
}

// As call_python_api, for a call that returns a new reference, or null with or without an error.
template <class Call>
py::object call_python_for_object(Call call) {
  PyObject* result = call_python_api(call);
  if (!result && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

template <class Work>
void run_without_gil(Work work) {
  PyThreadState* thread = PyEval_SaveThread();
  bool allocated = true;
  try {
    work();
  } catch (const std::bad_alloc&) {
    allocated = false;
  }
  call_python_api([&] { PyEval_RestoreThread(thread); });
  if (!allocated) throw std::bad_alloc();
}

// `value`'s fields, if it is exactly an ndarray of native T, contiguous and aligned. Otherwise null.
template <class T>
const py::detail::PyArray_Proxy* get_contiguous_array(py::handle value) {
  using Api = py::detail::npy_api;
  constexpr int kFlags = Api::NPY_ARRAY_C_CONTIGUOUS_ | Api::NPY_ARRAY_ALIGNED_;
  const Api& api = Api::get();
  if (!value || Py_TYPE(value.ptr()) != api.PyArray_Type_) return nullptr;
  const py::detail::PyArray_Proxy* array = py::detail::array_proxy(value.ptr());
  const py::dtype expected_dtype = py::dtype::of<T>();
  const bool has_dtype =
      array->descr == expected_dtype.ptr() || api.PyArray_EquivTypes_(array->descr, expected_dtype.ptr());
  return has_dtype && (array->flags & kFlags) == kFlags ? array : nullptr;
}

struct Shape {
  int rank = 0;
  py::ssize_t extents[4] = {};

  Shape(std::initializer_list<Index> list = {}) {
    for (const Index extent : list) extents[rank++] = extent;
  }
  Index size() const { return std::accumulate(extents, extents + rank, Index{1}, std::multiplies<Index>()); }
  Shape append(Index extent) const {
    Shape result = *this;
    result.extents[result.rank++] = extent;
    return result;
  }
};

inline std::string format_value(const char* text) { return text; }
inline std::string format_value(const std::string& text) { return text; }
template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
std::string format_value(Number value) {
  return std::to_string(value);
}
inline std::string format_value(const Shape& shape) {
  std::string text;
  for (int axis = 0; axis < shape.rank; ++axis) text += (axis ? ", " : "") + std::to_string(shape.extents[axis]);
  return "(" + text + ")";
}

// Not inlined, so that each instantiation of throw_value_error is small.
template <class T>
__attribute__((noinline)) void append_value(std::string& message, const T& value) {
  message += format_value(value);
}

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void throw_value_error(Parts... parts) {
  std::string message;
  (append_value(message, parts), ...);
  throw py::value_error(message);
}

// Raises ValueError unless `condition` holds. Only then are `parts` formatted and concatenated.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw_value_error(parts...);
}

inline void require_in_range(const char* name, Index value, Index low, Index high) {
  require(value >= low && value <= high, name, " is ", value, ", which is out of range [", low, ", ", high, "]");
}

// The data of a contiguous, aligned array of this shape, or null.
template <class T>
char* get_array_data(py::handle value, const Shape& shape, bool writable = false) {
  const py::detail::PyArray_Proxy* array = get_contiguous_array<T>(value);
  if (!array || array->nd != shape.rank) return nullptr;
  if (writable && !(array->flags & py::detail::npy_api::NPY_ARRAY_WRITEABLE_)) return nullptr;
  return std::equal(shape.extents, shape.extents + shape.rank, array->dimensions) ? array->data : nullptr;
}

// A read-only argument may also be a DLPack capsule.
inline char* get_real_data(DataType real, py::handle value, const Shape& shape, bool writable = false) {
  if (const DLTensor* tensor = writable ? nullptr : get_dlpack_tensor(value.ptr(), get_byte_size(real))) {
    const bool has_shape =
        std::equal(shape.extents, shape.extents + shape.rank, tensor->shape, tensor->shape + tensor->rank);
    return has_shape ? tensor->data() : nullptr;
  }
  return real == kFloat64 ? get_array_data<double>(value, shape, writable)
                          : get_array_data<float>(value, shape, writable);
}

// The shape of a contiguous real array without its last axis. For any other value, the rank is -1.
inline Shape get_leading_shape(DataType real, py::handle value) {
  if (const DLTensor* tensor = get_dlpack_tensor(value.ptr(), get_byte_size(real))) {
    Shape shape;
    shape.rank = tensor->rank <= 3 ? tensor->rank - 1 : -1;
    if (shape.rank > 0) std::copy_n(tensor->shape, shape.rank, shape.extents);
    return shape;
  }
  const py::detail::PyArray_Proxy* array =
      real == kFloat64 ? get_contiguous_array<double>(value) : get_contiguous_array<float>(value);
  Shape shape;
  shape.rank = array && array->nd <= 3 && array->nd && array->dimensions[array->nd - 1] ? array->nd - 1 : -1;
  if (shape.rank > 0) std::copy_n(array->dimensions, shape.rank, shape.extents);
  return shape;
}

inline py::object allocate_array(DataType real, const Shape& shape, bool zeroed = false) {
  const auto& api = py::detail::npy_api::get();
  py::dtype type = real == kFloat64 ? py::dtype::of<double>() : py::dtype::of<float>();
  PyObject* array = api.PyArray_NewFromDescr_(api.PyArray_Type_, type.release().ptr(), shape.rank, shape.extents,
                                              nullptr, nullptr, 0, nullptr);
  if (!array) throw py::error_already_set();
  if (zeroed) std::memset(py::detail::array_proxy(array)->data, 0, shape.size() * get_byte_size(real));
  return py::reinterpret_steal<py::object>(array);
}

// The two items of a tuple, or null handles. A tuple is immutable, so they stay alive while the GIL is released.
inline std::pair<py::handle, py::handle> unpack_pair(py::handle value) {
  if (!value || !PyTuple_CheckExact(value.ptr()) || PyTuple_GET_SIZE(value.ptr()) != 2) return {};
  return {PyTuple_GET_ITEM(value.ptr(), 0), PyTuple_GET_ITEM(value.ptr(), 1)};
}

// As get_real_data, but raises ValueError for the parameter `name`.
inline char* require_real_data(const char* name, DataType real, py::handle value, const Shape& shape,
                               bool writable = false) {
  char* data = get_real_data(real, value, shape, writable);
  require(data, name, writable ? " must be a writable, " : " must be a ", "contiguous float", 8 * get_byte_size(real),
          " array of shape ", shape);
  return data;
}

}  // namespace pylstm
