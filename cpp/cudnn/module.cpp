// pylstm._cudnn. pylstm/_cudnn.pyi documents it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <climits>
#include <memory>

#include "rnn.h"

namespace py = pybind11;
using namespace py::literals;

namespace pylstm::cudnn {
namespace {

// A daemon thread that reacquires the GIL while Python exits is ended by pthread_exit, which would abort the
// process if it unwound through a destructor. Such a thread sleeps until the process is gone instead.
struct ReleasedGil {
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(thread);
    } catch (...) {
      for (;;) pause();
    }
  }
  PyThreadState* thread = PyEval_SaveThread();
};
using WithoutGil = py::call_guard<ReleasedGil>;

void bind_error(py::module_& module) {
  const py::object base = py::module_::import("pylstm.errors").attr("DeviceError");
  static const py::handle type = py::exception<Error>(module, "CudnnError", base).release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Error& error) {
      const py::object raised = type(py::bytes(error.what()).attr("decode")("utf-8", "replace"));
      raised.attr("status") = error.status;
      raised.attr("unsupported") = error.is_unsupported();
      PyErr_SetObject(type.ptr(), raised.ptr());
    }
  });
}

void bind_enums(py::module_& module) {
  py::enum_<CellMode>(module, "CellMode").value("lstm", CellMode::kLstm).value("gru", CellMode::kGru);
  py::enum_<Algorithm>(module, "Algorithm")
      .value("standard", Algorithm::kStandard)
      .value("static", Algorithm::kStatic)
      .value("small_h", Algorithm::kSmallH);
  py::enum_<DataType>(module, "DataType")
      .value("float32", DataType::kFloat32)
      .value("float64", DataType::kFloat64)
      .value("float16", DataType::kFloat16)
      .value("bfloat16", DataType::kBfloat16);
  py::enum_<MathType>(module, "MathType")
      .value("default", MathType::kDefault)
      .value("tensor_op", MathType::kTensorOp)
      .value("fma", MathType::kFma);
  py::enum_<Layout>(module, "Layout").value("time_major", Layout::kTimeMajor).value("packed", Layout::kPacked);
}

// A class that only factory functions instantiate. Through `__new__`, Python could otherwise make one whose C++
// constructor never ran.
template <class Class>
py::class_<Class> bind_sealed_class(py::module_& module, const char* name) {
  const auto seal = [](PyHeapTypeObject* type) { type->ht_type.tp_flags |= Py_TPFLAGS_DISALLOW_INSTANTIATION; };
  return py::class_<Class>(module, name, py::is_final(), py::custom_type_setup(seal));
}

std::unique_ptr<Rnn> create_rnn(const Library& library, const Handle* handle, CellMode cell, Algorithm algorithm,
                                DataType data, DataType arithmetic, MathType math, int32_t input_size,
                                int32_t hidden_size, int32_t output_size, int32_t layers, bool bidirectional,
                                bool padded) {
  const Settings settings{cell,        algorithm,   data,   arithmetic,    math,  input_size,
                          hidden_size, output_size, layers, bidirectional, padded};
  return std::make_unique<Rnn>(library, settings, handle);
}

py::dict read_settings(const Rnn& rnn) {
  const Settings settings = rnn.read_settings();
  return py::dict("cell"_a = settings.cell, "algorithm"_a = settings.algorithm, "data"_a = settings.data,
                  "arithmetic"_a = settings.arithmetic, "math"_a = settings.math, "input_size"_a = settings.input_size,
                  "hidden_size"_a = settings.hidden_size, "output_size"_a = settings.output_size,
                  "layers"_a = settings.layers, "bidirectional"_a = settings.bidirectional,
                  "padded"_a = settings.padded);
}

void set_batch(Rnn& rnn, Layout layout, const py::array_t<int, py::array::c_style>& lengths) {
  if (lengths.size() > INT_MAX) throw std::overflow_error("lengths has more than INT_MAX entries");
  rnn.set_batch(layout, lengths.data(), static_cast<int>(lengths.size()));
}

}  // namespace

PYBIND11_MODULE(_cudnn, module) {
  bind_error(module);
  bind_enums(module);
  bind_sealed_class<Handle>(module, "Handle").def("set_stream", &Handle::set_stream, "stream"_a);
  bind_sealed_class<Rnn>(module, "Rnn")
      .def("get_weight_bytes", &Rnn::get_weight_bytes, "handle"_a)
      .def("get_weight_blocks", &Rnn::get_weight_blocks, "handle"_a, "weights"_a)
      .def("set_batch", &set_batch, "layout"_a, "lengths"_a)
      .def("get_space_bytes", &Rnn::get_space_bytes, "handle"_a, "training"_a)
      .def("forward", &Rnn::forward, "handle"_a, "x"_a, "y"_a, "initial"_a, "final"_a, "weights"_a, "workspace"_a,
           "reserve"_a, WithoutGil())
      .def("backward_data", &Rnn::backward_data, "handle"_a, "y"_a, "dy"_a, "dx"_a, "initial"_a, "d_final"_a,
           "d_initial"_a, "weights"_a, "workspace"_a, "reserve"_a, WithoutGil())
      .def("backward_weights", &Rnn::backward_weights, "handle"_a, "x"_a, "y"_a, "initial"_a, "d_weights"_a,
           "workspace"_a, "reserve"_a, WithoutGil())
      .def("read_settings", &read_settings)
      .def("read_batch", [](const Rnn& rnn) { return rnn.read_batch(); });
  bind_sealed_class<Library>(module, "Library")
      .def_property_readonly("path", [](const Library& library) { return library.get_path(); })
      .def_property_readonly("version", [](const Library& library) { return library.GetVersion(); })
      .def("create_handle", [](const Library& library) { return std::make_unique<Handle>(library); })
      .def("create_rnn", &create_rnn, "handle"_a, py::kw_only(), "cell"_a, "algorithm"_a, "data"_a, "arithmetic"_a,
           "math"_a, "input_size"_a, "hidden_size"_a, "output_size"_a, "layers"_a, "bidirectional"_a, "padded"_a);
  module.def(
      "load", [](const std::string& path, bool loaded_only) { return Library(path, loaded_only); }, "path"_a,
      "loaded_only"_a = false);
}

}  // namespace pylstm::cudnn
