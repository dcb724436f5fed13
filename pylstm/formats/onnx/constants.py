"""Constant folding: evaluates initializers, and the values that are computed from them alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.onnx.graph import Node, Value, get_attributes
from pylstm.formats.onnx.operations import DATA_MOVEMENT_OPERATIONS, OPERATIONS, Invocation
from pylstm.support.arrays import is_float

_CONSTANT_ATTRIBUTE_DTYPES = {
    "value": None,
    "value_float": "f4",
    "value_floats": "f4",
    "value_int": "i8",
    "value_ints": "i8",
}
_UNKNOWN_RANK = 8  # the rank assumed for an unknown shape: high enough for a graph to index any real axis
_MAX_PLACEHOLDER_ELEMENTS = 2**20  # limit on an array that is created only for shape inference


class NotConstantError(FormatError):
    """A value depends on an input, or on an operator that is not evaluated here."""


class ConstantEvaluator:
    """Evaluates and caches values.

    To probe the graph with hypothetical input, `bindings` supplies values, `unknown_dim_size` is the size of every
    dynamic axis, and `node_overrides` replaces nodes by functions of their first input.
    """

    def __init__(
        self,
        load_tensor: Callable[[TensorProto], np.ndarray],
        limiter: limits.ResourceLimiter,
        bindings: Mapping[Value, np.ndarray] = {},
        unknown_dim_size: int | None = None,
        node_overrides: Mapping[Node, Callable[[np.ndarray], np.ndarray]] = {},
    ) -> None:
        self._load_tensor, self.limiter, self._unknown_dim_size, self._node_overrides = (
            load_tensor,
            limiter,
            unknown_dim_size,
            node_overrides,
        )
        self._cache: dict[Value, Any] = dict(bindings)
        self._has_inputs = bool(bindings)

    def with_bindings(self, bindings: Mapping[Value, np.ndarray] = {}, **settings: Any) -> ConstantEvaluator:
        return ConstantEvaluator(self._load_tensor, self.limiter, bindings, **settings)

    def evaluate(self, value: Value) -> np.ndarray:
        if value not in self._cache and (self._has_inputs or not value.is_data_dependent):
            self.limiter.count_steps()
            if value.tensor is not None:
                self._cache[value] = self._load_tensor(value.tensor)
            elif value.node is not None:
                self._cache.update(zip(value.node.outputs, self._evaluate_node(value.node), strict=False))
        if self._cache.get(value) is None:
            raise NotConstantError(f"{value.name!r} is not stored in the file: it is a run-time value.")
        return self._cache[value]

    def evaluate_weight(self, value: Value) -> np.ndarray:
        """Evaluate `value`, keeping the stored dtype if the graph only casts it to float32."""
        node = value.node
        if node and node.op_type == "Cast" and get_attributes(node.proto)["to"] == TensorProto.FLOAT and node.inputs[0]:
            stored = self.evaluate(node.inputs[0])
            if is_float(stored.dtype):
                return stored
        return self.evaluate(value)

    def get_integer_argument(self, node: Node, name: str, input_index: int) -> list[int] | None:
        """Return an argument that is input `input_index` in later opsets, and the attribute `name` in earlier ones."""
        array = self.evaluate(value) if (value := node.get_input(input_index)) else None
        return Invocation(get_attributes(node.proto), 1, lambda shape: None).get_integer_argument(name, array)

    def get_sources(self, value: Value) -> Iterator[Value]:
        """Yield the leaves of the expression for `value`, following the operators that can be evaluated here."""
        visited, worklist = {value}, [value]
        while worklist:
            self.limiter.count_steps()
            node = (value := worklist.pop()).node
            if node is None or is_stored(value) or node.op_type not in OPERATIONS:
                yield value
                continue
            inputs = node.inputs[:1] if node.op_type in DATA_MOVEMENT_OPERATIONS else node.inputs
            unvisited = {item: None for item in inputs if item and item not in visited}
            worklist += unvisited
            visited.update(unvisited)

    def reserve_array(self, shape: Iterable[Any], description: str) -> None:
        self.limiter.reserve_bytes(4 * abs(math.prod(map(int, shape))), description)

    def _evaluate_node(self, node: Node) -> list[Any]:
        if node in self._node_overrides and node.inputs[0]:
            return [self._node_overrides[node](self.evaluate(node.inputs[0]))]
        node_attributes = get_attributes(node.proto)
        node_attributes |= {
            key: self._load_tensor(item) for key, item in node_attributes.items() if isinstance(item, TensorProto)
        }
        if node.op_type == "Constant" and (key := next(iter(node_attributes))) in _CONSTANT_ATTRIBUTE_DTYPES:
            return [np.asarray(node_attributes[key], _CONSTANT_ATTRIBUTE_DTYPES[key])]
        if node.op_type == "Shape" and node.inputs[0]:
            return [
                np.array(
                    self._get_shape(node.inputs[0])[node_attributes.get("start") : node_attributes.get("end")], np.int64
                )
            ]
        if node.op_type == "If" and node.inputs[0]:
            branch_outputs = node.branches["then_branch" if self.evaluate(node.inputs[0]) else "else_branch"]
            return [value and self.evaluate(value) for value in branch_outputs]
        if node.op_type not in OPERATIONS:
            raise NotConstantError(f"Constant folding does not support the {node.op_type} node {node.name!r}.")
        inputs = [self.evaluate(value) if value else None for value in node.inputs]
        reserve_array = partial(self.reserve_array, description=f"the result of {node.name!r}")
        reserve_array(() if inputs[0] is None else inputs[0].shape)  # the bound for operators that cannot grow it
        with np.errstate(all="ignore"):
            result = OPERATIONS[node.op_type](Invocation(node_attributes, len(node.outputs), reserve_array), *inputs)
        return result if isinstance(result, list) else [result if result is None else np.asarray(result)]

    def _get_shape(self, value: Value) -> tuple[int, ...]:
        try:
            return self.evaluate(value).shape
        except NotConstantError:
            if self._unknown_dim_size is None:
                raise
        return self._get_declared_shape(value, self._unknown_dim_size) or (self._unknown_dim_size,) * _UNKNOWN_RANK

    def _get_declared_shape(self, value: Value, unknown_dim_size: int, depth: int = 0) -> tuple[int, ...] | None:
        """Infer the shape from the declared shape of `value`, or of a value that it is sliced or reshaped from."""
        if value.shape:
            return tuple(size or unknown_dim_size for size in value.shape)
        source = (
            value.node.get_input(0)
            if value.node and value.node.op_type in DATA_MOVEMENT_OPERATIONS and depth < limits.MAX_DEPTH
            else None
        )
        shape = source and self._get_declared_shape(source, unknown_dim_size, depth + 1)
        if not source or not shape or math.prod(shape) > _MAX_PLACEHOLDER_ELEMENTS:
            return None
        try:
            return self.with_bindings({source: np.broadcast_to(False, shape)}).evaluate(value).shape
        except (NotConstantError, ValueError, IndexError):
            return None


def is_stored(source: Value) -> bool:
    """Whether a value from `ConstantEvaluator.get_sources` is stored in the file."""
    return source.tensor is not None or (
        source.node is not None and source.node.op_type in ("Constant", "ConstantOfShape")
    )
