// All the sources that include pybind11, as one translation unit. Each unit that includes pybind11 compiles its runtime
// again, which takes several times as long as any of these files does.
#include "../onnxruntime/node.cpp"
#include "../onnxruntime/operator.cpp"
#include "python/affine.cpp"
#include "python/attention.cpp"
#include "python/differentiable.cpp"
#include "python/fast_path.cpp"
#include "python/group.cpp"
#include "python/module.cpp"
#include "python/packed.cpp"
#include "python/plan.cpp"
#include "python/strategy_cache.cpp"
