"""Builds an ONNX graph from expressions. Equal constants and equal nodes are written once.

onnx-ir is not used here or by the drop-in: it imports SymPy, which doubles the import time and adds 39 MB.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import GraphProto, ModelProto, TensorProto, helper

from pylstm.errors import FormatError
from pylstm.formats.onnx.traversal import remove_unused

OPSET, IR_VERSION = 14, 7  # supported by every runtime in use
_MAX_TENSOR_BYTES = 2**31 - 2**20  # protobuf's limit on a message, less 1 MiB for the nodes
_RECURRENT_OPERATORS = ("LSTM", "GRU", "RNN")


def _get_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _make_operator(op_type: str, reflected: bool = False) -> Callable[..., Symbol]:
    return lambda self, *others: self.graph.add_node(op_type, *((*others, self) if reflected else (self, *others)))


def _make_reduction(op_type: str) -> Callable[..., Symbol]:
    def add_reduction(x: Symbol, axis: int | Sequence[int], keepdims: bool = False) -> Symbol:
        axes = np.ravel(axis).tolist()
        if op_type == "ReduceSum":  # the only one that takes its axes as an input in this opset
            return x.graph.add_node(op_type, x, axes, keepdims=int(keepdims))
        return x.graph.add_node(op_type, x, axes=axes, keepdims=int(keepdims))

    return add_reduction


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value of the graph under construction. Arithmetic on it adds nodes."""

    graph: GraphBuilder
    name: str
    transposed: tuple[Symbol, Sequence[int]] | None = None  # for the output of a Transpose: its input and `perm`
    squeezed: tuple[Symbol, Sequence[int]] | None = None  # for the output of a Squeeze: its input and `axes`

    __array_ufunc__ = None  # so that `array * symbol` calls `__rmul__`
    __add__, __sub__, __mul__, __truediv__, __matmul__ = map(_make_operator, ("Add", "Sub", "Mul", "Div", "MatMul"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_make_operator(name, True) for name in ("Add", "Sub", "Mul", "Div"))
    __lt__, __le__, __gt__, __ge__ = map(_make_operator, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))
    __neg__, __pow__, __and__, __or__, __invert__ = map(_make_operator, ("Neg", "Pow", "And", "Or", "Not"))
    sum, mean, max, min = map(_make_reduction, ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"))

    def transpose(self, *axes: int) -> Symbol:
        """Permute the axes. Consecutive permutations become one node, or none."""
        if self.transposed:
            source, previous_axes = self.transposed
            return source.transpose(*(previous_axes[axis] for axis in axes))
        if list(axes) == sorted(axes):
            return self
        return Symbol(self.graph, self.graph.add_node("Transpose", self, perm=axes).name, (self, axes))

    def apply_before_transpose(self, function: Callable[[Symbol], Symbol], uses_last_axis: bool = False) -> Symbol:
        """Apply an elementwise or last-axis `function` before any Transpose, which may then cancel with the next."""
        if self.transposed:
            source, axes = self.transposed
            if not uses_last_axis or axes[-1] == len(axes) - 1:
                return function(source).transpose(*axes)
        return function(self)

    def reshape(self, *shape: int) -> Symbol:
        """As in ONNX, a size of 0 keeps the input's size on that axis."""
        return self.graph.add_node("Reshape", self, shape)

    def squeeze(self, *axes: int) -> Symbol:
        return Symbol(self.graph, self.graph.add_node("Squeeze", self, axes).name, squeezed=(self, axes))

    def unsqueeze(self, *axes: int) -> Symbol:
        if self.squeezed and self.squeezed[1] == axes:
            return self.squeezed[0]
        return self.graph.add_node("Unsqueeze", self, axes)

    def cast(self, dtype: DTypeLike) -> Symbol:
        return self.graph.add_node("Cast", self, to=_get_element_type(dtype))

    def slice_axis(self, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Symbol:
        """Apply `start:stop:step` to one axis."""
        step = step or 1
        default_start, default_stop = (0, 2**63 - 1) if step > 0 else (-1, -(2**62))
        start, stop = default_start if start is None else start, default_stop if stop is None else stop
        return self.graph.add_node("Slice", self, [start], [stop], [axis], [step])

    def get_sizes(self, start_axis: int, stop_axis: int | None) -> Symbol:
        """Return `shape[start_axis:stop_axis]`, as a run-time vector."""
        return self.graph.add_node("Shape", self).slice_axis(0, start_axis, stop_axis)

    def get_indices(self, axis: int, static_size: int | None) -> Symbol:
        """Return `arange(shape[axis])`, as a constant if `static_size` is known."""
        if static_size is not None:
            return self.graph.add_constant(np.arange(static_size, dtype=np.int64))
        return self.graph.add_node("Range", np.int64(0), self.get_sizes(axis, axis + 1).squeeze(0), np.int64(1))


class GraphBuilder:
    """An operand of a node is a `Symbol`, None (omitted), or a constant in a form that `add_constant` takes."""

    def __init__(self, make_error: Callable[[str], FormatError], reserved_names: Sequence[str] = ()) -> None:
        self.make_error = make_error  # from the reason why the model has no ONNX form
        self._reserved_names = reserved_names  # which no generated name may equal
        self._graph = GraphProto(name="lstm")
        self._counts = Counter[str]()
        self._symbols: dict[Hashable, list[Symbol]] = {}  # by a constant's contents, or a node's operator and arguments
        self._tensor_bytes = 0

    def add_input(self, name: str, shape: Sequence[Any], dtype: DTypeLike = np.float32) -> Symbol:
        self._graph.input.append(helper.make_tensor_value_info(name, _get_element_type(dtype), shape))
        return Symbol(self, name)

    def add_constant(self, value: Any) -> Symbol:
        """A list or a tuple becomes int64, and a Python number float32. A NumPy value keeps its dtype."""
        if isinstance(value, list | tuple | int | float):
            value = np.array(value, np.int64 if isinstance(value, list | tuple) else np.float32)
        data, element_type = value.tobytes(), _get_element_type(value.dtype)
        if (key := (element_type, value.shape, hashlib.sha256(data).digest())) not in self._symbols:
            self._tensor_bytes += len(data)
            if self._tensor_bytes >= _MAX_TENSOR_BYTES:
                raise self.make_error("one file holds less than 2 GiB")
            name = self._generate_name("constant")
            self._graph.initializer.add(name=name, dims=value.shape, data_type=element_type, raw_data=data)
            self._symbols[key] = [Symbol(self, name)]
        return self._symbols[key][0]

    def add_weight(self, array: np.ndarray) -> Symbol:
        """Add a float32 value that is stored in the array's own dtype, so that no bit is lost."""
        stored = self.add_constant(array.astype(np.float32) if array.itemsize == 1 else array)
        return stored if array.itemsize in (1, 4) else stored.cast(np.float32)

    def add_node(self, op_type: str, *operands: Any, **attributes: Any) -> Symbol:
        return self.add_multi_output_node(op_type, 1, *operands, **attributes)[0]

    def add_multi_output_node(self, op_type: str, output_count: int, *operands: Any, **attributes: Any) -> list[Symbol]:
        inputs = [self._get_operand_name(operand) for operand in operands]
        while not inputs[-1]:
            inputs.pop()
        if (key := repr((op_type, output_count, inputs, attributes))) not in self._symbols:
            name = self._generate_name(op_type.lower())
            outputs = [f"{name}_out{index}" for index in range(output_count)]
            self._graph.node.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
            self._symbols[key] = [Symbol(self, output) for output in outputs]
        return self._symbols[key]

    def concatenate(self, operands: Sequence[Any], axis: int) -> Symbol:
        return operands[0] if len(operands) == 1 else self.add_node("Concat", *operands, axis=axis)

    def split(self, value: Symbol, sizes: Sequence[int], axis: int) -> list[Symbol]:
        return [value] if len(sizes) == 1 else self.add_multi_output_node("Split", len(sizes), value, sizes, axis=axis)

    def build_model(self, outputs: Mapping[str, tuple[Symbol, Sequence[Any]]]) -> ModelProto:
        """Return the model, without unused nodes. `outputs` maps each float32 output's name to its value and shape."""
        graph, names = self._graph, dict[str, str]()
        node_outputs = {name for node in graph.node for name in node.output}
        for name, (value, shape) in outputs.items():
            if value.name in node_outputs and value.name not in names:
                names[value.name] = name
            else:
                graph.node.append(helper.make_node("Identity", [value.name], [name], self._generate_name("identity")))
            graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        for node in graph.node:
            for values in (node.input, node.output):
                values[:] = [names.get(name, name) for name in values]
        self._remove_unused()
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, producer_name="pylstm", ir_version=IR_VERSION, opset_imports=opsets)

    def _remove_unused(self) -> None:
        graph = self._graph
        node_outputs = {name for node in graph.node for name in node.output}
        remove_unused(graph, node_outputs | {tensor.name for tensor in graph.initializer})
        used = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
        for node in graph.node:
            if node.op_type in _RECURRENT_OPERATORS and node.output[0] not in used:
                node.output[0] = ""  # a runtime then need not keep every step's output

    def _get_operand_name(self, operand: Any) -> str:
        return "" if operand is None else (operand if isinstance(operand, Symbol) else self.add_constant(operand)).name

    def _generate_name(self, prefix: str) -> str:
        while True:
            name = f"{prefix}_{self._counts[prefix]}"
            self._counts[prefix] += 1
            if not any(reserved.startswith(name) for reserved in self._reserved_names):
                return name
