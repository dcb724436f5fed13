"""Activation functions, as ONNX operators where those exist."""

from __future__ import annotations

import math

import numpy as np

from pylstm.activations import PARAMETER_COUNTS
from pylstm.formats.onnx.builder import Symbol
from pylstm.models.onnx.tracing import trace_operation
from pylstm.models.operations.base import Shape
from pylstm.models.operations.elementwise import Activation

_OPERATORS = {
    "celu": "Celu",
    "elu": "Elu",
    "hard_sigmoid": "HardSigmoid",
    "hard_silu": "HardSwish",
    "leaky_relu": "LeakyRelu",
    "relu": "Relu",
    "selu": "Selu",
    "sigmoid": "Sigmoid",
    "softplus": "Softplus",
    "softsign": "Softsign",
    "thresholded_relu": "ThresholdedRelu",
}


def add_activation(operation: Activation, x: Symbol, shape: Shape) -> Symbol:
    graph = x.graph
    if operation.function == "glu":
        values, gates = graph.add_multi_output_node("Split", 2, x, axis=-1)
        return values * graph.add_node("Sigmoid", gates)
    if operation.function == "sparsemax":
        descending = graph.add_multi_output_node("TopK", 2, x, x.get_sizes(-1, None))[0]
        counts = x.get_indices(len(shape), shape[-1]).cast(np.float32) + 1
        sums = graph.add_node("CumSum", descending, np.int64(-1))
        return graph.add_node("Relu", x - ((sums - 1) / counts).max(axis=-1, keepdims=True))
    return x.apply_before_transpose(lambda source: _add_elementwise_function(operation, source))


def _add_elementwise_function(operation: Activation, x: Symbol) -> Symbol:
    graph, name = x.graph, operation.function
    if name in _OPERATORS:
        attributes = zip(("alpha", "beta"), operation.parameters[: PARAMETER_COUNTS.get(name, 0)], strict=False)
        return graph.add_node(_OPERATORS[name], x, **{key: float(value) for key, value in attributes})
    if name == "silu":
        return x * graph.add_node("Sigmoid", x)
    if name == "gelu":
        return x * (graph.add_node("Erf", x / math.sqrt(2)) + 1) * 0.5
    return trace_operation(operation, x)
