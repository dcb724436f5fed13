"""The operators with which exporters compute weights, in NumPy.

`onnx.reference` has them too, but allocates whatever a file asks for. Here each function takes an `Invocation`, and
calls its `reserve_array` with the shape of any result that can be larger than the inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from pylstm.formats.common import limits
from pylstm.formats.common.tensors import parse_dtype
from pylstm.formats.onnx.storage import DTYPES


class Invocation(NamedTuple):
    """An operator's arguments other than its inputs."""

    attributes: dict[str, Any]
    output_count: int
    reserve_array: Callable[[Any], None]

    def get_integer_argument(self, name: str, input_array: Any) -> list[int] | None:
        """Return an argument that is an input in later opsets, and an attribute in earlier ones."""
        value: Any = self.attributes.get(name) if input_array is None else input_array
        limits.check_limit(np.size(value), limits.MAX_NODES, f"The length of {name}")
        return None if value is None else [int(item) for item in np.ravel(value)]


def _evaluate_slice(
    call: Invocation, x: Any, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None
) -> Any:
    starts, ends = call.get_integer_argument("starts", starts), call.get_integer_argument("ends", ends)
    axes, steps = (
        call.get_integer_argument("axes", axes) or range(len(starts)),
        call.get_integer_argument("steps", steps) or [1] * len(starts),
    )
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _evaluate_reshape(call: Invocation, x: Any, shape: Any = None) -> Any:
    zero_copies_dimension = not call.attributes.get("allowzero")
    return x.reshape(
        [
            x.shape[k] if n == 0 and zero_copies_dimension else n
            for k, n in enumerate(call.get_integer_argument("shape", shape) or [])
        ]
    )


def _evaluate_squeeze(call: Invocation, x: Any, axes: Any = None) -> Any:
    return x.squeeze(tuple(call.get_integer_argument("axes", axes) or ()) or None)


def _evaluate_concat(call: Invocation, *parts: Any) -> Any:
    call.reserve_array([sum(part.size for part in parts)])
    return np.concatenate(parts, call.attributes["axis"])


def _evaluate_split(call: Invocation, x: Any, sizes: Any = None) -> Any:
    axis = call.attributes.get("axis", 0)
    if (sizes := call.get_integer_argument("split", sizes)) and sum(sizes) != x.shape[axis]:
        raise ValueError(f"split sizes sum to {sum(sizes)}, but axis {axis} has size {x.shape[axis]}")
    sizes = sizes or [-(-x.shape[axis] // call.output_count)] * call.output_count
    return np.split(x, np.cumsum(sizes[:-1], dtype=int), axis)


def _evaluate_gather(call: Invocation, x: Any, indices: Any) -> Any:
    axis = call.attributes.get("axis", 0)
    call.reserve_array([indices.size, x.size // max(x.shape[axis], 1)])
    return np.take(x, indices, axis)


def _evaluate_gather_nd(call: Invocation, x: Any, indices: Any) -> Any:
    if call.attributes.get("batch_dims") or indices.shape[-1] != 1:
        raise ValueError("GatherND is supported only for rows of axis 0")
    return _evaluate_gather(call, x, indices[..., 0])


def _evaluate_expand(call: Invocation, x: Any, shape: Any) -> Any:
    call.reserve_array(target := np.broadcast_shapes(x.shape, tuple(call.get_integer_argument("shape", shape) or ())))
    return np.broadcast_to(x, target)


def _evaluate_tile(call: Invocation, x: Any, repeats: Any) -> Any:
    counts = call.get_integer_argument("repeats", repeats) or []
    limits.check_limit(len(counts), x.ndim, "The length of repeats")
    call.reserve_array([x.size, *(max(count, 1) for count in counts)])
    return np.tile(x, counts)


def _evaluate_cast(call: Invocation, x: Any) -> Any:
    return x.astype(parse_dtype(DTYPES[call.attributes["to"]]))


def _wrap_elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate_operator(call: Invocation, *inputs: Any) -> Any:
        if call.attributes:  # before opset 7, broadcasting had other rules
            raise ValueError(f"the attributes {list(call.attributes)} are not supported")
        call.reserve_array(np.broadcast_shapes(*(x.shape for x in inputs)))
        return function(*inputs)

    return evaluate_operator


def _wrap_reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate_operator(call: Invocation, x: Any, axes: Any = None) -> Any:
        axis = tuple(call.get_integer_argument("axes", axes) or ()) or (
            () if call.attributes.get("noop_with_empty_axes") else None
        )
        return function(x, axis=axis, keepdims=bool(call.attributes.get("keepdims", 1))).astype(x.dtype)

    return evaluate_operator


def _broadcast_quantization_parameter(call: Invocation, x: Any, parameter: Any) -> Any:
    """Reshape a per-tensor, per-axis or per-block scale or zero point so that it broadcasts over x."""
    axis, block = call.attributes.get("axis", 1), call.attributes.get("block_size", 0)
    if parameter is None or parameter.size == 1:
        return np.float32(0) if parameter is None else parameter.astype(np.float32).reshape(())
    if block:
        return np.take(parameter.astype(np.float32), np.arange(x.shape[axis]) // block, axis)
    return parameter.astype(np.float32).reshape([x.shape[k] if k == axis % x.ndim else 1 for k in range(x.ndim)])


def _evaluate_dequantize(call: Invocation, x: Any, scale: Any, zero: Any = None) -> Any:
    dtype = parse_dtype(DTYPES[call.attributes["output_dtype"]]) if call.attributes.get("output_dtype") else scale.dtype
    return (
        (x.astype(np.float32) - _broadcast_quantization_parameter(call, x, zero))
        * _broadcast_quantization_parameter(call, x, scale)
    ).astype(dtype)


def _evaluate_quantize(call: Invocation, x: Any, scale: Any, zero: Any = None) -> Any:
    target = np.iinfo(DTYPES[call.attributes.get("output_dtype") or TensorProto.UINT8] if zero is None else zero.dtype)
    return np.clip(
        np.rint(x / _broadcast_quantization_parameter(call, x, scale))
        + _broadcast_quantization_parameter(call, x, zero),
        target.min,
        target.max,
    ).astype(target.dtype)


def _evaluate_reverse_sequence(call: Invocation, x: Any, lengths: Any) -> Any:
    time = call.attributes.get("time_axis", 0)
    if (lengths != x.shape[time]).any():
        raise ValueError(f"ReverseSequence is supported only if every length is {x.shape[time]}")
    return np.flip(x, time)


def _evaluate_flatten(call: Invocation, x: Any) -> Any:
    return x.reshape(math.prod(x.shape[: call.attributes.get("axis", 1)]), -1)


# These rearrange the elements of their first input. Any other input supplies only sizes or indices.
DATA_MOVEMENT_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Identity": lambda call, x: x,
    "Dropout": lambda call, x, ratio=None, training=None: None if training else x,
    "Cast": _evaluate_cast,
    "CastLike": lambda call, x, like: x.astype(like.dtype),
    "Slice": _evaluate_slice,
    "Split": _evaluate_split,
    "Gather": _evaluate_gather,
    "GatherND": _evaluate_gather_nd,
    "Reshape": _evaluate_reshape,
    "Flatten": _evaluate_flatten,
    "Squeeze": _evaluate_squeeze,
    "Unsqueeze": lambda call, x, axes=None: np.expand_dims(x, tuple(call.get_integer_argument("axes", axes))),
    "Transpose": lambda call, x: x.transpose(call.attributes.get("perm")),
    "Expand": _evaluate_expand,
    "Tile": _evaluate_tile,
    "ReverseSequence": _evaluate_reverse_sequence,
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **DATA_MOVEMENT_OPERATIONS,
    "Concat": _evaluate_concat,
    "ConstantOfShape": lambda call, shape: _evaluate_expand(
        call, call.attributes.get("value", np.float32(0)).reshape(()), shape
    ),
    "Add": _wrap_elementwise(np.add),
    "Sub": _wrap_elementwise(np.subtract),
    "Mul": _wrap_elementwise(np.multiply),
    "Div": _wrap_elementwise(lambda a, b: (a / b).astype(a.dtype)),
    "Pow": _wrap_elementwise(lambda a, b: (a**b).astype(a.dtype)),
    "Neg": _wrap_elementwise(np.negative),
    "Sqrt": _wrap_elementwise(np.sqrt),
    "Tanh": _wrap_elementwise(np.tanh),
    "Sigmoid": _wrap_elementwise(lambda x: (0.5 + 0.5 * np.tanh(0.5 * x.astype(np.float64))).astype(x.dtype)),
    "Relu": _wrap_elementwise(lambda x: np.maximum(x, 0)),
    "Exp": _wrap_elementwise(np.exp),
    "Abs": _wrap_elementwise(np.abs),
    "Equal": _wrap_elementwise(np.equal),
    "Not": _wrap_elementwise(np.logical_not),
    "Where": _wrap_elementwise(np.where),
    "ReduceSum": _wrap_reduction(np.sum),
    "ReduceMean": _wrap_reduction(np.mean),
    "ReduceProd": _wrap_reduction(np.prod),
    "ReduceL2": _wrap_reduction(lambda x, **axes: np.sqrt(np.square(x, dtype=np.float64).sum(**axes))),
    "DequantizeLinear": _evaluate_dequantize,
    "QuantizeLinear": _evaluate_quantize,
}
