"""Builds a `Graph` from symbolic tensors, with shape inference and conversions between masks and numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pylstm.errors import FormatError
from pylstm.models.graph import Graph, InputSpec, Node, OutputSpec
from pylstm.models.operations.base import Operation, Shape
from pylstm.models.operations.elementwise import COMPARISONS, LOGICAL_FUNCTIONS, Elementwise
from pylstm.models.operations.linear import Embedding
from pylstm.models.operations.shapes import FULL_SLICE, Reduce, Slice, SliceItem
from pylstm.models.rewrites import remove_unused_nodes


@dataclass(eq=False)
class Tensor:
    """A value of the graph under construction."""

    value: int
    shape: Shape
    producer: str  # the name of a layer or an input
    is_boolean: bool = False
    mask: Tensor | None = None  # the mask that accompanies it, over its leading axes
    error: str | None = None  # why it cannot be computed. This is raised only if an output depends on it.
    is_integer: bool = False  # in the framework; here it is held in floating point


class GraphBuilder:
    def __init__(self, inputs: Sequence[InputSpec], dtype: str = "float32") -> None:
        self.dtype, self.input_specs, self._nodes, self._value_count = dtype, list(inputs), list[Node](), len(inputs)
        self.inputs = [
            Tensor(index, spec.value_shape, spec.name, spec.dtype == "bool", is_integer="int" in spec.dtype)
            for index, spec in enumerate(inputs)
        ]

    def add_node(self, operation: Operation, *inputs: Tensor, is_boolean: bool = False) -> list[Tensor]:
        """Append a node, and return its outputs, which have no masks. The inputs are used as they are."""
        node = Node(operation, tuple(tensor.value for tensor in inputs), ())
        shapes = node.infer_shapes([tensor.shape for tensor in inputs])
        values = range(self._value_count, self._value_count + len(shapes))
        self._nodes.append(replace(node, outputs=tuple(values)))
        self._value_count = values.stop
        error = next((tensor.error for tensor in inputs if tensor.error), None)
        return [
            Tensor(value, shape, operation.name, is_boolean, error=error)
            for value, shape in zip(values, shapes, strict=True)
        ]

    def add_real(self, operation: Operation, *inputs: Tensor) -> Tensor:
        """Apply an operation on real numbers. A boolean input is converted to 0 and 1."""
        return self.add_node(operation, *map(self.to_real, inputs))[0]

    def add_rearrangement(self, operation: Operation, *inputs: Tensor) -> Tensor:
        """Apply an operation that only moves elements, and so preserves a boolean or integer type."""
        if all(tensor.is_boolean for tensor in inputs):
            return self.add_node(operation, *inputs, is_boolean=True)[0]
        return replace(self.add_real(operation, *inputs), is_integer=all(tensor.is_integer for tensor in inputs))

    def add_elementwise(self, name: str, function: str, *operands: Any, dtype: str | None = None) -> Tensor:
        """An operand is a tensor, a scalar or an array of sample rank. `dtype` is that of a comparison."""
        is_logical, is_comparison = function in LOGICAL_FUNCTIONS, function in COMPARISONS
        inputs = [
            self.to_boolean(operand) if is_logical or (function, index) == ("where", 0) else self.to_real(operand)
            for index, operand in enumerate(operands)
            if isinstance(operand, Tensor)
        ]
        constants = tuple(
            None if isinstance(operand, Tensor) else np.asarray(operand, np.float64) for operand in operands
        )
        operation = Elementwise(name, function, constants, is_comparison and (dtype or self.dtype) == "float32")
        return self.add_node(operation, *inputs, is_boolean=is_logical or is_comparison)[0]

    def add_slice(self, name: str, x: Tensor, axis: int, item: SliceItem) -> Tensor:
        """Index one axis, or with None, insert a new axis at that position."""
        trailing_count = len(x.shape) - axis + (item is None)
        return self.add_rearrangement(
            Slice(name, (*[FULL_SLICE] * (axis - 1), item, *[FULL_SLICE] * trailing_count)), x
        )

    def add_masking(self, name: str, x: Tensor, mask_value: np.ndarray, dtype: str | None = None) -> Tensor:
        """Return x with a mask that excludes each step whose features all equal `mask_value`, and zeros there."""
        is_different = self.add_elementwise(name, "not_equal", x, mask_value, dtype=dtype)
        (mask,) = self.add_node(Reduce(name, "any", (len(x.shape),)), is_different, is_boolean=True)
        return replace(self.select_unmasked(name, mask, x, 0) if mask_value.any() else self.to_real(x), mask=mask)

    def select_unmasked(self, name: str, mask: Tensor, x: Tensor, replacement: Any) -> Tensor:
        """Return x with `replacement` at the masked steps."""
        return self.add_elementwise(
            name, "where", self.add_slice(name, mask, len(mask.shape) + 1, None), x, replacement
        )

    def to_real(self, x: Tensor) -> Tensor:
        return self.add_elementwise(x.producer, "where", x, 1, 0) if x.is_boolean else x

    def to_boolean(self, x: Tensor) -> Tensor:
        return x if x.is_boolean else self.add_elementwise(x.producer, "not_equal", x, 0)

    def build_graph(self, outputs: Mapping[str, Tensor], **fields: Any) -> Graph:
        """`fields` are further fields of the `Graph`."""
        if error := next((tensor.error for tensor in outputs.values() if tensor.error), None):
            raise FormatError(error)
        specs = tuple(OutputSpec(name, self.to_real(tensor).value) for name, tensor in outputs.items())
        return remove_unused_nodes(
            Graph(tuple(self.input_specs), tuple(self._nodes), specs, dtype=self.dtype, **fields)
        )


def mark_token_inputs(graph: Graph) -> Graph:
    """Set `token_count` on each input that only embeddings and comparisons read, so that it stays an integer array."""
    consumers: dict[int, list[Operation | None]] = defaultdict(list, {output.value: [None] for output in graph.outputs})
    for node in graph.nodes:
        for value in node.inputs:
            consumers[value].append(node.operation)
    inputs = list(graph.inputs)
    for index, spec in enumerate(inputs):
        readers = [
            reader
            for reader in consumers[index]
            if not (isinstance(reader, Elementwise) and reader.function in COMPARISONS)
        ]
        token_counts = [len(reader.table) if isinstance(reader, Embedding) else 0 for reader in readers]
        inputs[index] = replace(spec, token_count=min(token_counts, default=0))
    return replace(graph, inputs=tuple(inputs))
