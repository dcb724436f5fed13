"""A backend whose arrays are graph symbols, so that an operation's NumPy formula also writes its ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import numpy as np

from pylstm.formats.onnx.builder import GraphBuilder, Symbol
from pylstm.models.backend import Backend
from pylstm.models.operations.base import Context, Operation


def trace_operation(operation: Operation, *inputs: Symbol) -> Symbol:
    return operation.bind(cast(Backend, _TracingBackend(inputs[0].graph)))(Context(), *inputs)


def _make_array_function(op_type: str) -> Callable[..., Symbol]:
    return lambda self, *operands: self._graph.add_node(op_type, *operands)


class _TracingBackend:
    """Substitutes for a `Backend`, and for its `xp`."""

    def __init__(self, graph: GraphBuilder) -> None:
        self._graph, self.xp, self.dtype = graph, self, np.float32

    def upload_weights(self, array: np.ndarray) -> Symbol:
        """Drop the leading axes of size 1, since ONNX Runtime only fuses a layer normalization with 1-D weights."""
        while array.shape[:1] == (1,):
            array = array[0]
        return self._graph.add_constant(np.asarray(array, np.float32))

    abs, exp, log, sqrt, tanh = map(_make_array_function, ("Abs", "Exp", "Log", "Sqrt", "Tanh"))
    maximum, minimum, clip, where = map(_make_array_function, ("Max", "Min", "Clip", "Where"))

    def log1p(self, x: Symbol) -> Symbol:
        return self.log(1 + x)

    def trunc(self, x: Symbol) -> Symbol:
        return self._graph.add_node("Sign", x) * self._graph.add_node("Floor", self.abs(x))
