"""Converters for the tensor operations that a Functional model records: `keras.ops`, and Keras 2's TFOpLambda.

Keras 3 stores an operation's options in its configuration, and Keras 2 stores them as arguments of its call. Before
Keras 3.16, the computation of each implicit mask is recorded in the same way. No operation propagates a mask.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from pylstm.formats.keras.tree import LayerNode
from pylstm.models.builder import Tensor
from pylstm.models.keras.layer_call import LayerCall, is_integer_operand
from pylstm.models.keras.layers import Converter, add_reshape
from pylstm.models.keras.merging import add_full_mask
from pylstm.models.operations.elementwise import COMPARISONS, Activation, Softmax
from pylstm.models.operations.linear import Dense, Dot
from pylstm.models.operations.shapes import (
    FULL_SLICE,
    REDUCTION_IDENTITIES,
    Concatenate,
    Reduce,
    Repeat,
    Slice,
    Transpose,
)

_TENSORFLOW_CLASSES = ("TFOpLambda", "SlicingOpLambda")
_ARITHMETIC_FUNCTIONS = ("add", "subtract", "multiply", "power", "square", "negative", "abs")  # keep an integer dtype
_SELECTING_FUNCTIONS = ("maximum", "minimum", "where")  # return one of their operands
_TENSORFLOW_PREFIX = re.compile(r"^(compat\.v1\.)?((math|nn|linalg|__operators__)\.)?(reduce_)?")


def find_op_converter(layer: LayerNode) -> Converter | None:
    """An operation may have the class name of a layer, such as Add, but has no `trainable` flag."""
    if layer.class_name in _TENSORFLOW_CLASSES:
        name = _TENSORFLOW_PREFIX.sub("", str(layer.config.get("function")))
    elif "trainable" in layer.config:
        return None
    else:
        name = layer.class_name
    return _OP_CONVERTERS.get(name.replace("_", "").lower())


def _get_parameter(call: LayerCall, *names: str, default: Any = None) -> Any:
    """`names` are the parameter's names in Keras 3 and in TensorFlow."""
    values = [value for name in names for value in (call.get_argument(name), call.get_option(name))]
    return next((value for value in values if value is not None), default)


def _get_axis(call: LayerCall, sample_rank: int, default: Any = None) -> int:
    return call.normalize_axes([_get_parameter(call, "axis", default=default)], sample_rank)[0]


def _get_first_operand(call: LayerCall) -> Any:
    """Keras 2 may wrap a single tensor in a list."""
    operand = call.first_argument
    return operand[0] if isinstance(operand, list) and len(operand) == 1 else operand


def _add_elementwise(call: LayerCall, function: str, *operands: Any) -> Tensor:
    ranks = {len(operand.shape) for operand in operands if isinstance(operand, Tensor)}
    if len(ranks) != 1:
        call.fail("has tensor operands of different ranks, and so broadcasts the batch axis")
    if function == "add" and all(getattr(operand, "is_boolean", False) for operand in operands):
        call.fail("adds booleans")
    rank = ranks.pop()
    aligned = [operand if isinstance(operand, Tensor) else call.align_constant(operand, rank) for operand in operands]
    is_exact_comparison = any(not isinstance(item, Tensor) and np.all(np.abs(item) < 2**24) for item in aligned)
    if function in _ARITHMETIC_FUNCTIONS or (function in COMPARISONS and not is_exact_comparison):
        call.check_not_integers(*operands)
    y = call.builder.add_elementwise(call.name, function, *aligned)
    return replace(y, is_integer=function in _SELECTING_FUNCTIONS and all(map(is_integer_operand, operands[-2:])))


def _convert_elementwise(function: str, operand_names: str, call: LayerCall) -> Tensor:
    """`operand_names` has TensorFlow's one-letter name of each operand after the first."""
    others = [call.get_argument(name, position) for position, name in enumerate(operand_names, 2)]
    return _add_elementwise(call, function, _get_first_operand(call), *others)


def _convert_clip(call: LayerCall) -> Tensor:
    lower, upper = (_get_parameter(call, f"x_{bound}", f"clip_value_{bound}") for bound in ("min", "max"))
    return _add_elementwise(call, "minimum", _add_elementwise(call, "maximum", call.x, lower), upper)


def _convert_activation(function: str, call: LayerCall) -> Tensor:
    return call.apply_operation(Activation(call.name, function, (0, 0)))


def _convert_reduction(function: str, call: LayerCall, x: Tensor | None = None) -> Tensor:
    builder, axes = call.builder, call.normalize_axes(_get_parameter(call, "axis"), len(call.shape))
    operation = Reduce(call.name, function, axes, bool(_get_parameter(call, "keepdims")))
    if function in ("any", "all"):
        return builder.add_node(operation, builder.to_boolean(call.x), is_boolean=True)[0]
    x = x or call.x
    if function == "sum" or (function == "mean" and call.layer.class_name in _TENSORFLOW_CLASSES):
        call.check_not_integers(x)
    return replace(call.apply_operation(operation, x), is_integer=x.is_integer and function != "mean")


def _convert_variance(call: LayerCall) -> Tensor:
    axes = call.normalize_axes(_get_parameter(call, "axis"), len(call.shape))
    centered = _add_elementwise(call, "subtract", call.x, call.apply_operation(Reduce(call.name, "mean", axes, True)))
    return _convert_reduction("mean", call, _add_elementwise(call, "square", centered))


def _convert_cast(call: LayerCall) -> Tensor:
    builder, dtype = call.builder, _get_parameter(call, "dtype")
    if dtype in ("bool", None):
        y = builder.to_boolean(call.x) if dtype else call.x
    elif dtype in ("int32", "int64"):
        y = replace(_add_elementwise(call, "trunc", call.x), is_integer=True)
    elif dtype in (builder.dtype, "float64"):
        y = replace(builder.to_real(call.x), is_integer=False)
    else:
        call.fail(f"casts to {dtype!r} in a {builder.dtype} model")
    error = call.describe_unsupported("casts a masked tensor, where only some Keras backends keep the mask")
    return replace(y, mask=call.x.mask and replace(call.x.mask, error=error))


def _convert_full_like(value: bool, call: LayerCall) -> Tensor:
    call.get_argument("dtype")
    return add_full_mask(call, call.x, value)


def _convert_broadcast(call: LayerCall) -> Tensor:
    """Keras 3.4 to 3.11 broadcast a mask over the features of a Concatenate."""
    shape, y = _get_parameter(call, "shape"), call.x
    if len(shape) != len(y.shape) + 1:
        call.fail(f"broadcasts samples of {y.shape} to {shape}")
    for axis, (size, target) in enumerate(zip(y.shape, shape[1:], strict=True), 1):
        if size == 1 and target != 1:
            y = call.builder.add_rearrangement(Repeat(call.name, axis, target or call.reject_option("shape")), y)
    return replace(y, mask=None)


def _convert_get_item(call: LayerCall) -> Tensor:
    key = call.get_argument("key", 2) or call.get_argument("slice_spec") or call.get_option("key")
    items = [_parse_slice_item(call, item) for item in (key if isinstance(key, list) else [key])]
    if ... not in items:
        items.append(...)
    missing_count = len(call.shape) + 1 - sum(item is not None and item is not ... for item in items)
    index = items.index(...)
    items[index : index + 1] = [FULL_SLICE] * missing_count
    if missing_count < 0 or ... in items or items[0] != FULL_SLICE:
        call.fail("indexes the batch axis, or more axes than its input has")
    return call.builder.add_rearrangement(Slice(call.name, tuple(items[1:])), call.x)


def _parse_slice_item(call: LayerCall, item: Any) -> Any:
    if item is None or item is ... or type(item) is int:
        return item
    if isinstance(item, dict) and item.get("class_name") == "__ellipsis__":
        return ...
    if isinstance(item, dict) and (fields := item.get("config", item)).keys() == {"start", "stop", "step"}:
        bounds = fields["start"], fields["stop"], fields["step"]
        if all(bound is None or type(bound) is int for bound in bounds) and bounds[2] != 0:
            return bounds
    return call.fail("has an index that is not an integer, a constant slice, None or an ellipsis")


def _convert_squeeze(call: LayerCall) -> Tensor:
    axes = call.normalize_axes(_get_parameter(call, "axis"), len(call.shape))
    if any(call.shape[axis - 1] != 1 for axis in axes):
        call.fail(f"removes the axes {axes} from samples of {call.shape}")
    key = tuple(0 if axis in axes else FULL_SLICE for axis in range(1, len(call.shape) + 1))
    return call.builder.add_rearrangement(Slice(call.name, key), call.x)


def _convert_concatenate(is_stack: bool, call: LayerCall) -> Tensor:
    inputs = call.get_inputs()
    axis = _get_axis(call, len(inputs[0].shape) + is_stack)
    inputs = [call.builder.add_slice(call.name, x, axis, None) for x in inputs] if is_stack else inputs
    return call.builder.add_rearrangement(Concatenate(call.name, axis), *inputs)


def _convert_split(call: LayerCall) -> list[Tensor]:
    """A list has the boundaries in Keras 3, and the sizes in TensorFlow."""
    axis, sections = _get_axis(call, len(call.shape)), _get_parameter(call, "indices_or_sections", "num_or_size_splits")
    if type(sections) is int and (size := call.shape[axis - 1]) and sections > 0 and size % sections == 0:
        bounds = list(range(0, size, size // sections))
    elif isinstance(sections, list) and all(type(item) is int and item >= 0 for item in sections):
        bounds = [0, *(sections if call.get_option("indices_or_sections") else np.cumsum(sections[:-1]).tolist())]
    else:
        call.fail(f"splits samples of {call.shape} into {sections!r}")
    return [call.builder.add_slice(call.name, call.x, axis, (*pair, None)) for pair in pairwise([*bounds, None])]


def _convert_transpose(call: LayerCall) -> Tensor:
    axes = list(range(rank := len(call.shape) + 1))
    if call.layer.class_name == "Swapaxes":
        first, second = (call.normalize_axes([call.get_option(key)], rank - 1)[0] for key in ("axis1", "axis2"))
        axes[first], axes[second] = second, first
    else:
        axes = [axis % rank for axis in _get_parameter(call, "axes", "perm", default=axes[::-1])]
    if axes[0]:
        call.fail("moves the batch axis")
    return call.builder.add_rearrangement(Transpose(call.name, tuple(axes[1:])), call.x)


def _convert_reshape(call: LayerCall) -> Tensor:
    batch_size, *target = _get_parameter(call, "newshape", "shape")
    if batch_size != -1 or -1 in target or None in call.shape:
        call.fail(f"reshapes to {[batch_size, *target]}, whose first axis may not be the batch")
    return add_reshape(call, target)


def _convert_matmul(call: LayerCall) -> Tensor:
    right = call.get_argument("b", 2)
    call.check_not_integers(call.x, right)
    transposes_left, transposes_right = (bool(call.get_argument(f"transpose_{name}")) for name in "ab")
    if isinstance(right, Tensor) and len(call.shape) == len(right.shape) == 2:
        return call.builder.add_real(Dot(call.name, (2 - transposes_left, 1 + transposes_right)), call.x, right)
    if isinstance(right, Tensor) or np.ndim(right) != 2 or transposes_left or transposes_right:
        call.fail("multiplies operands other than two batches of matrices, or a tensor and a constant matrix")
    return call.apply_operation(Dense(call.name, np.array(right, np.float64), np.zeros(len(right[0]))))


def _create_converters(converter: Callable[..., Tensor], functions: str, *arguments: Any) -> dict[str, Converter]:
    """An item of `functions` is "name" or "name=function", where the name is lowercase and without underscores."""
    pairs = ((item.partition("=")[0], item.rpartition("=")[2]) for item in functions.split())
    return {name.replace("_", ""): partial(converter, function, *arguments) for name, function in pairs}


_BINARY_FUNCTIONS = "add subtract multiply divide truediv=divide truedivide=divide power pow=power maximum minimum"
_BINARY_FUNCTIONS += f" logical_and logical_or eq=equal ne=not_equal {' '.join(COMPARISONS)}"
_OP_CONVERTERS: dict[str, Converter] = {
    **_create_converters(_convert_elementwise, _BINARY_FUNCTIONS, "y"),
    **_create_converters(_convert_elementwise, "negative abs absolute=abs square sqrt log logical_not", ""),
    **_create_converters(_convert_elementwise, "where", "xy"),
    **_create_converters(_convert_activation, "tanh sigmoid relu softplus exp=exponential"),
    **_create_converters(_convert_reduction, f"amax=max amin=min {' '.join(REDUCTION_IDENTITIES)}"),
    **dict.fromkeys(("var", "variance"), _convert_variance),
    **dict.fromkeys(("clip", "clipbyvalue"), _convert_clip),
    **dict.fromkeys(("cast", "converttotensor"), _convert_cast),
    **dict.fromkeys(("transpose", "swapaxes"), _convert_transpose),
    **dict.fromkeys(("concatenate", "concat"), partial(_convert_concatenate, False)),
    "stack": partial(_convert_concatenate, True),
    "std": lambda call: _add_elementwise(call, "sqrt", _convert_variance(call)),
    "softmax": lambda call: call.apply_operation(Softmax(call.name, (_get_axis(call, len(call.shape), -1),))),
    "zeroslike": partial(_convert_full_like, False),
    "oneslike": partial(_convert_full_like, True),
    "broadcastto": _convert_broadcast,
    "getitem": _convert_get_item,
    "expanddims": lambda call: call.builder.add_slice(call.name, call.x, _get_axis(call, len(call.shape) + 1), None),
    "flip": lambda call: call.builder.add_slice(call.name, call.x, _get_axis(call, len(call.shape)), (None, None, -1)),
    "squeeze": _convert_squeeze,
    "split": _convert_split,
    "reshape": _convert_reshape,
    "matmul": _convert_matmul,
}
