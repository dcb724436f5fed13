"""Converts each operation of a model graph to ONNX nodes. Values are float32 or boolean."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_lowercase, ascii_uppercase

import numpy as np

from pylstm.formats.onnx.builder import Symbol
from pylstm.models.onnx.activations import add_activation
from pylstm.models.onnx.tracing import trace_operation
from pylstm.models.onnx.windows import add_window_operation
from pylstm.models.operations.base import Operation, Shape
from pylstm.models.operations.elementwise import Activation, Elementwise, Softmax, Standardize
from pylstm.models.operations.linear import Dense, Dot
from pylstm.models.operations.shapes import (
    FULL_SLICE,
    REDUCTION_IDENTITIES,
    Concatenate,
    Pad,
    Reduce,
    Repeat,
    Reshape,
    Slice,
    Transpose,
)
from pylstm.models.operations.windows import Convolution, Pooling


def add_operation(operation: Operation, inputs: Sequence[Symbol], shapes: Sequence[Shape]) -> Symbol:
    """Add an operation with one output. `shapes` has each input's sample shape."""
    x, shape, graph = inputs[0], shapes[0], inputs[0].graph
    match operation:
        case Activation():
            return add_activation(operation, x, shape)
        case Concatenate():
            return graph.concatenate(inputs, operation.axis)
        case Convolution() | Pooling():
            return add_window_operation(operation, x, shape)
        case Dense():
            kernel, bias = operation.kernel.astype(np.float32), operation.bias.astype(np.float32)
            return x.apply_before_transpose(lambda source: source @ kernel + bias, uses_last_axis=True)
        case Dot():
            return _add_dot(operation, inputs, shapes)
        case Elementwise(function="equal" | "not_equal"):
            return _add_equality(operation, inputs)
        case Pad():
            zeros = [0] * (len(shape) - 1)
            return graph.add_node("Pad", x, [0, operation.before, *zeros, 0, operation.after, *zeros])
        case Reduce():
            return _add_reduction(operation, x, shape, *inputs[1:])
        case Repeat():
            return _add_repeat(operation, x, shape)
        case Reshape():
            return x.reshape(0, *(size or -1 for size in operation.infer_shape(shape)))
        case Slice():
            return _add_slice(operation, x)
        case Softmax(axes=(axis,)):
            return graph.add_node("LogSoftmax" if operation.log else "Softmax", x, axis=axis)
        case Standardize(center=True):  # in the form that ONNX Runtime fuses
            axes = [axis - len(shape) - 1 for axis in operation.axes]
            centered = x - x.mean(axes, keepdims=True)
            return centered / graph.add_node("Sqrt", (centered**2).mean(axes, keepdims=True) + operation.epsilon)
        case Transpose():
            return x.transpose(0, *operation.axes)
    return trace_operation(operation, *inputs)


def _add_equality(operation: Elementwise, inputs: Sequence[Symbol]) -> Symbol:
    """These are not traced, because `==` on symbols is identity."""
    graph, remaining = inputs[0].graph, iter(inputs)
    operands = [next(remaining) if array is None else array.astype(np.float32) for array in operation.constants]
    is_equal = graph.add_node("Equal", *operands)
    return is_equal if operation.function == "equal" else ~is_equal


def _add_dot(operation: Dot, inputs: Sequence[Symbol], shapes: Sequence[Shape]) -> Symbol:
    (a, b), (a_rank, b_rank), (a_axis, b_axis) = inputs, map(len, shapes), operation.axes
    if max(a_rank, b_rank) > 2:
        left, right = list(ascii_lowercase[: a_rank + 1]), ["a", *ascii_uppercase[:b_rank]]
        left[a_axis] = right[b_axis] = "z"
        output = "".join(left + right[1:]).replace("z", "")
        return a.graph.add_node("Einsum", a, b, equation=f"{''.join(left)},{''.join(right)}->{output}")
    a = a.unsqueeze(1) if a_rank == 1 else a.transpose(0, 3 - a_axis, a_axis)
    b = b.unsqueeze(2) if b_rank == 1 else b.transpose(0, b_axis, 3 - b_axis)
    return (a @ b).squeeze(1) if a_rank == 1 else (a @ b).squeeze(2) if b_rank == 1 else a @ b


def _add_reduction(operation: Reduce, x: Symbol, shape: Shape, mask: Symbol | None = None) -> Symbol:
    function, options = operation.function, (operation.axes, operation.keepdims)
    if mask and len(shape) > 1:
        mask = mask.unsqueeze(*range(2, len(shape) + 1))
    is_boolean = function in ("any", "all")
    if is_boolean:
        x = x.cast(np.float32)
    if mask:
        x = x.graph.add_node("Where", mask, x, float(REDUCTION_IDENTITIES[function]))
    if is_boolean:
        return (x.max(*options) if function == "any" else x.min(*options)) > 0
    if function == "mean" and mask:
        return x.mean(*options) / mask.cast(np.float32).mean(*options)
    return getattr(x, function)(*options)


def _add_repeat(operation: Repeat, x: Symbol, shape: Shape) -> Symbol:
    axis, count = operation.axis, operation.count
    if (size := shape[axis - 1]) == 1:
        return x.graph.add_node("Tile", x, [count if index == axis else 1 for index in range(len(shape) + 1)])
    indices = x.graph.add_node("Tile", x.get_indices(axis, size).unsqueeze(1), [1, count]).reshape(-1)
    return x.graph.add_node("Gather", x, indices, axis=axis)


def _add_slice(operation: Slice, x: Symbol) -> Symbol:
    input_items = list(enumerate((item for item in operation.key if item is not None), 1))
    for axis, item in input_items:
        if item != FULL_SLICE:
            x = x.slice_axis(axis, item, item + 1 or None) if isinstance(item, int) else x.slice_axis(axis, *item)
    if removed_axes := [axis for axis, item in input_items if isinstance(item, int)]:
        x = x.squeeze(*removed_axes)
    output_items = enumerate((item for item in operation.key if not isinstance(item, int)), 1)
    return x.unsqueeze(*new_axes) if (new_axes := [axis for axis, item in output_items if item is None]) else x
