// The module pylstm._cpu, documented in pylstm/_cpu.pyi.
#include <pybind11/stl.h>

#include <cmath>

#include "../../onnxruntime/node.h"
#include "../threads/pool.h"
#include "attention.h"
#include "differentiable.h"
#include "group.h"

using namespace pylstm;

// Objects are passed through their holders, since pybind11 then rejects one whose constructor never ran.
template <class T>
static T& dereference(const std::shared_ptr<T>& object) {
  require(object != nullptr, "expected an object, not None");
  return *object;
}

PYBIND11_MODULE(_cpu, module) {
  module.attr("MAX_THREADS") = kMaxThreads;
  module.def("get_instruction_sets", [] {
    py::dict instruction_sets;
    for (const Kernels* kernels : get_supported_kernels()) {
      instruction_sets[kernels->name] = py::make_tuple(kernels->vector_bytes, kernels->panel_vectors,
                                                       kernels->pairs_saturate, kernels->supports_residual);
    }
    return instruction_sets;
  });
  module.def("find_openmp", [](const std::string& library) { return find_openmp(library.c_str()); });
  module.def("borrow_openmp", borrow_openmp);
  module.def("batched_matmul", batched_matmul);
  module.def("compute_attention", compute_attention);
  module.def(
      "run_peak_loop",
      [](const std::string& isa, int dtype, Index round_count) {
        require_in_range("dtype", dtype, 0, kDataTypeCount - 1);
        require_in_range("round_count", round_count, 0, 1 << 28);
        return get_kernels(isa).by_dtype[dtype].run_peak_loop(round_count);
      },
      py::call_guard<py::gil_scoped_release>());

  py::class_<PackedCell, std::shared_ptr<PackedCell>>(module, "Cell", py::is_final())
      .def(py::init<const std::string&, bool, py::handle>());
  py::class_<PackedPlan, std::shared_ptr<PackedPlan>>(module, "Plan", py::is_final())
      .def(py::init<py::handle, py::handle, py::handle, Index, Index>());
  py::class_<PackedMatrix, std::shared_ptr<PackedMatrix>>(module, "Matrix", py::is_final())
      .def(py::init<const std::string&, bool, py::handle, Index, Index>())
      .def("try_apply", [](const std::shared_ptr<PackedMatrix>& self, py::handle x, int threads) {
        return dereference(self).try_apply(x, threads);
      });
  py::class_<Autotuner, std::shared_ptr<Autotuner>>(module, "Autotuner", py::is_final())
      .def(py::init([](int candidate_count) {
        require_in_range("candidate_count", candidate_count, 1, kMaxThreads);
        return std::make_shared<Autotuner>(candidate_count);
      }))
      .def("get_candidate_index",
           [](const std::shared_ptr<Autotuner>& self) { return dereference(self).get_candidate_index(); })
      .def("record_timing", [](const std::shared_ptr<Autotuner>& self, double seconds, double work) {
        require(std::isfinite(seconds) && seconds >= 0, "seconds must be finite and non-negative, but is ", seconds);
        require(work >= 1, "work must be at least 1, but is ", work);
        dereference(self).record_timing(seconds, work);
      });
  using Self = const std::shared_ptr<Group>&;
  py::class_<Group, std::shared_ptr<Group>>(module, "Group", py::is_final())
      .def(py::init<std::vector<std::shared_ptr<PackedCell>>, py::function, Index, Index>())
      .def("run_chunk",
           [](Self self, py::handle x, const std::shared_ptr<PackedPlan>& plan, Index first_step, Index end_step,
              py::handle state, py::handle y, py::handle cell_states) {
             dereference(self).run_chunk(x, dereference(plan), first_step, end_step, state, y, cell_states);
           })
      .def(
          "try_step",
          [](Self self, py::handle frame, py::handle state, py::handle out, py::handle slots) {
            return dereference(self).try_step(frame, state, out, slots);
          },
          py::arg("frame"), py::arg("state"), py::arg("out"), py::arg("slots") = py::none())
      .def(
          "try_call",
          [](Self self, py::handle x, py::handle state, py::handle lengths, py::handle offsets, bool time_major,
             bool output, py::handle mask, py::handle reset) {
            return dereference(self).try_call(x, state, lengths, offsets, time_major, output, mask, reset);
          },
          py::arg("x"), py::arg("state"), py::arg("lengths"), py::arg("offsets"), py::arg("time_major"),
          py::arg("output"), py::arg("mask") = py::none(), py::arg("reset") = py::none());
  bind_onnx_node(module);
  using Layer = const std::shared_ptr<DifferentiableLayer>&;
  using Arrays = const DifferentiableLayer::Arrays&;
  using PlanHolder = const std::shared_ptr<PackedPlan>&;
  py::class_<DifferentiableLayer, std::shared_ptr<DifferentiableLayer>>(module, "DifferentiableLayer", py::is_final())
      .def(py::init<const std::string&, bool, const std::vector<py::object>&, std::vector<std::vector<Index>>,
                    py::function, int>())
      .def("get_tape_size",
           [](Layer self, PlanHolder plan) { return dereference(self).get_tape_size(dereference(plan)); })
      .def("forward", [](Layer self, Arrays weights, py::handle x, PlanHolder plan, py::handle state, py::handle y,
                         py::handle tape) { dereference(self).forward(weights, x, dereference(plan), state, y, tape); })
      .def("backward", [](Layer self, Arrays weights, py::handle x, PlanHolder plan, py::handle tape, py::handle dy,
                          py::handle dstate, const std::vector<py::object>& dx, Arrays gradients,
                          const DifferentiableLayer::BackwardStrategyFields& strategy) {
        dereference(self).backward(weights, x, dereference(plan), tape, dy, dstate, dx, gradients, strategy);
      });
}
