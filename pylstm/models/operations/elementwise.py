"""Activations, arithmetic and normalization. The same formulas also emit ONNX nodes (see `models.onnx`)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pylstm.models.operations.activations import ACTIVATION_FUNCTIONS
from pylstm.models.operations.base import Context, Kernel, Operation, Shape, ShapeMismatchError, unify_shapes
from pylstm.support.arrays import Array

if TYPE_CHECKING:
    from pylstm.models.backend import Backend

COMPARISONS: dict[str, Callable[..., Array]] = {  # real operands, boolean result
    "equal": lambda xp, a, b: a == b,
    "not_equal": lambda xp, a, b: a != b,
    "less": lambda xp, a, b: a < b,
    "less_equal": lambda xp, a, b: a <= b,
    "greater": lambda xp, a, b: a > b,
    "greater_equal": lambda xp, a, b: a >= b,
}
LOGICAL_FUNCTIONS: dict[str, Callable[..., Array]] = {  # boolean operands and result
    "logical_and": lambda xp, a, b: a & b,
    "logical_or": lambda xp, a, b: a | b,
    "logical_not": lambda xp, a: ~a,
}
ARITHMETIC_FUNCTIONS: dict[str, Callable[..., Array]] = {  # real operands and result
    "add": lambda xp, a, b: a + b,
    "subtract": lambda xp, a, b: a - b,
    "multiply": lambda xp, a, b: a * b,
    "divide": lambda xp, a, b: a / b,
    "power": lambda xp, a, b: a**b,
    "maximum": lambda xp, a, b: xp.maximum(a, b),
    "minimum": lambda xp, a, b: xp.minimum(a, b),
    "negative": lambda xp, a: -a,
    "abs": lambda xp, a: xp.abs(a),
    "square": lambda xp, a: a * a,
    "sqrt": lambda xp, a: xp.sqrt(a),
    "log": lambda xp, a: xp.log(a),
    "trunc": lambda xp, a: xp.trunc(a),
    "where": lambda xp, condition, a, b: xp.where(condition, a, b),  # `condition` is boolean
}
ELEMENTWISE_FUNCTIONS = COMPARISONS | LOGICAL_FUNCTIONS | ARITHMETIC_FUNCTIONS


@dataclass(frozen=True, eq=False)
class Elementwise(Operation):
    """A function of operands with equal ranks, which are broadcast against each other."""

    function: str  # a key of `ELEMENTWISE_FUNCTIONS`
    constants: tuple[np.ndarray | None, ...]  # per operand: a scalar or an array of sample rank, or None for an input
    compares_in_float32: bool = False  # so that a mask does not depend on the precision setting

    def bind(self, backend: Backend) -> Kernel:
        xp, function = backend.xp, ELEMENTWISE_FUNCTIONS[self.function]
        constants = [None if constant is None else backend.upload_weights(constant) for constant in self.constants]
        needs_cast = self.compares_in_float32 and backend.dtype != np.float32

        def run(context: Context, *arrays: Array) -> Array:
            inputs = iter(arrays)
            operands = [next(inputs) if constant is None else constant for constant in constants]
            return function(xp, *([operand.astype(np.float32) for operand in operands] if needs_cast else operands))

        return run

    def infer_shape(self, *shapes: Shape) -> Shape:
        return unify_shapes(*shapes, *self._get_constant_shapes(), broadcast=True)

    def mixes_steps(self, *shapes: Shape) -> bool:
        return any(shape[0] != 1 for shape in self._get_constant_shapes())

    def _get_constant_shapes(self) -> list[Shape]:
        return [constant.shape for constant in self.constants if constant is not None and constant.ndim]


@dataclass(frozen=True, eq=False)
class Activation(Operation):
    function: str  # a key of `ACTIVATION_FUNCTIONS`
    parameters: tuple[float, ...] = ()

    def bind(self, backend: Backend) -> Kernel:
        xp, function, parameters = backend.xp, ACTIVATION_FUNCTIONS[self.function], self.parameters
        return lambda context, x: function(xp, x, *parameters)

    def infer_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        if self.function == "sparsemax" and not shape:
            raise ShapeMismatchError("requires a feature axis for sparsemax")
        if self.function != "glu":
            return shape
        if not shape or shape[-1] is None or shape[-1] % 2:
            raise ShapeMismatchError("requires a last axis of even size for glu")
        return (*shape[:-1], shape[-1] // 2)

    def mixes_steps(self, *shapes: Shape) -> bool:
        return self.function in ("glu", "sparsemax") and len(shapes[0]) == 1


@dataclass(frozen=True, eq=False)
class _AxisOperation(Operation):
    axes: tuple[int, ...]

    def mixes_steps(self, *shapes: Shape) -> bool:
        return 1 in self.axes


@dataclass(frozen=True, eq=False)
class Softmax(_AxisOperation):
    log: bool = False

    def bind(self, backend: Backend) -> Kernel:
        xp = backend.xp

        def run(context: Context, x: Array) -> Array:
            x = x - x.max(axis=self.axes, keepdims=True)
            exponentials = xp.exp(x)
            total = exponentials.sum(axis=self.axes, keepdims=True)
            return x - xp.log(total) if self.log else exponentials / total

        return run


@dataclass(frozen=True, eq=False)
class Standardize(_AxisOperation):
    """Layer normalization, without its learned scale and shift."""

    epsilon: float
    center: bool = True

    def bind(self, backend: Backend) -> Kernel:
        def run(context: Context, x: Array) -> Array:
            centered = x - x.mean(axis=self.axes, keepdims=True)
            variance = (centered * centered).mean(axis=self.axes, keepdims=True)
            return (centered if self.center else x) / backend.xp.sqrt(variance + self.epsilon)

        return run


@dataclass(frozen=True, eq=False)
class _ScaledOperation(Operation):
    scale: np.ndarray  # of sample rank, and broadcast along its axes of size 1

    def infer_shape(self, *shapes: Shape) -> Shape:
        if any(size not in (1, input_size) for size, input_size in zip(self.scale.shape, shapes[0], strict=True)):
            raise ShapeMismatchError(f"has weights of shape {self.scale.shape}")
        return shapes[0]

    def mixes_steps(self, *shapes: Shape) -> bool:
        return self.scale.shape[:1] != (1,)


@dataclass(frozen=True, eq=False)
class Rescale(_ScaledOperation):
    """(x - mean) * scale + shift. Folding a large mean into the shift would lose precision."""

    mean: np.ndarray | None = None
    shift: np.ndarray | None = None

    def bind(self, backend: Backend) -> Kernel:
        weights = self.scale, self.mean, self.shift
        scale, mean, shift = (None if array is None else backend.upload_weights(array) for array in weights)

        def run(context: Context, x: Array) -> Array:
            y = (x if mean is None else x - mean) * scale
            if shift is not None:
                y += shift
            return y

        return run


@dataclass(frozen=True, eq=False)
class PReLU(_ScaledOperation):
    def bind(self, backend: Backend) -> Kernel:
        xp, slope = backend.xp, backend.upload_weights(self.scale)
        return lambda context, x: xp.maximum(x, 0) + slope * xp.minimum(x, 0)
