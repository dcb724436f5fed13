"""Replaces a model's LSTM and GRU nodes by pylstm's operator (cpp/onnxruntime), which holds their packed weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from typing import cast

import numpy as np
from onnx import TensorProto, helper

from pylstm import _cpu
from pylstm.engines.cpu.engine import CpuEngine, CpuGroup
from pylstm.engines.cpu.machine import resolve_thread_count
from pylstm.errors import FormatError
from pylstm.formats.common.messages import wrap_parse_errors
from pylstm.formats.onnx.constants import ConstantEvaluator
from pylstm.formats.onnx.decomposed import steps, unsupported
from pylstm.formats.onnx.graph import Node, OnnxGraph, Value, get_attributes, is_input, iterate_ancestors
from pylstm.formats.onnx.operator import get_cell_kind, get_weight_inputs, read_layer
from pylstm.formats.onnx.storage import OnnxFile
from pylstm.formats.onnx.traversal import remove_unused
from pylstm.onnx.functions import inline_functions

DOMAIN, OPERATOR = "pylstm", "Recurrent"
_RUN_TIME_INPUTS = (0, 4, 5, 6)  # X, sequence_lens, initial_h and initial_c. The others are weights.
_OUTPUT_COUNT = 3  # Y, Y_h and Y_c


class ModelRewriter:
    """`replace_nodes` edits one model, and `skipped` has the reason for each recurrent part that it left."""

    def __init__(self, file: OnnxFile, precision: str | None, threads: int) -> None:
        graph = OnnxGraph(file.model)
        if any(node.caller and get_cell_kind(node.proto) for node in graph.nodes):  # each call has its own weights
            file.model = inline_functions(file.model)
            graph = OnnxGraph(file.model)
        self._model, self._precision, self._threads = file.model, precision, resolve_thread_count(max(threads, 0))
        self._constants = ConstantEvaluator(file.read_tensor, file.limiter)
        self._candidates: dict[str, Node] = {}
        self._groups: dict[Hashable, _cpu.Group] = {}
        self.skipped: dict[str, str] = {}
        for node in graph.nodes:
            if get_cell_kind(node.proto):
                self._candidates[self._make_unique_name(node.name)] = node
        for name, description in _describe_other_recurrent_parts(graph, self._constants):
            self.skipped[self._make_unique_name(name)] = f"pylstm does not replace {description}."

    def skip_all(self, reason: str) -> None:
        self.skipped |= dict.fromkeys(self._candidates, reason)

    def skip_overridden(self, find_overridden: Callable[[Collection[str]], set[str]]) -> None:
        """Skip each node whose weights depend on a value that `find_overridden` returns.

        That need not be an initializer in the file: ONNX Runtime turns constants and folded values into initializers.
        """
        dependencies = {
            name: {value.name for value in _iterate_weight_ancestors(node)} - {""}
            for name, node in self._candidates.items()
        }
        value_names = sorted(set().union(*dependencies.values()))
        overridden = find_overridden(value_names) if value_names else set()
        for name in dependencies:
            if dependencies[name] & overridden:
                self.skipped[name] = "The session's options supply initializers that replace the node's weights."

    def replace_nodes(self) -> dict[str, _cpu.OnnxNode]:
        """Replace every eligible node, and return the native nodes, which must live until the session is open."""
        native_nodes, weight_names = {}, set[str]()
        for name, node in self._candidates.items():
            try:
                if name not in self.skipped:
                    native_nodes[name] = self._pack_node(node)
            except FormatError as error:
                self.skipped[name] = str(error).removeprefix(f"Node {node.name!r}: ")
        for name, native in native_nodes.items():
            weight_names.update(value.name for value in _iterate_weight_ancestors(self._candidates[name]))
            _replace_node(self._candidates[name], native)
        if native_nodes:
            remove_unused(self._model.graph, weight_names)
            self._model.opset_import.add(domain=DOMAIN, version=1)
        return native_nodes

    def _make_unique_name(self, name: str) -> str:
        """ONNX lets nodes in different subgraphs share a name."""
        while name in self._candidates or name in self.skipped:
            name += "'"
        return name

    def _pack_node(self, node: Node) -> _cpu.OnnxNode:
        with wrap_parse_errors(f"Node {node.name!r}"):
            _check_replaceable(node)
            key = node.op_type, repr(get_attributes(node.proto)), *get_weight_inputs(node).items()
            if key not in self._groups:  # an unrolled decoder has a node for each step, all with the same weights
                self._groups[key] = self._pack_weights(node)
        return _cpu.OnnxNode(self._groups[key])

    def _pack_weights(self, node: Node) -> _cpu.Group:
        layer = read_layer(node, self._constants.with_bindings())  # a new cache, which is freed with the layer
        if (dtype := layer.cells[0].W.dtype) != np.float32 and not _is_cast_to_float32(get_weight_inputs(node)["W"]):
            raise FormatError(f"The node computes in {dtype}, not in float32.")
        default_precision = "int8" if node.op_type == "DynamicQuantizeLSTM" else "float32"
        engine = CpuEngine(self._precision or default_precision, self._threads)
        engine.validate_layers([layer])
        return cast(CpuGroup, engine.pack_layers([layer], trace=False)).native


def _describe_other_recurrent_parts(graph: OnnxGraph, constants: ConstantEvaluator) -> Iterator[tuple[str, str]]:
    """Yield the name and description ("a plain RNN") of each recurrent part that is not an LSTM or GRU node."""
    cells, unparsed_steps = steps.find_cells(graph, constants)
    for cell in cells:
        yield cell.steps[0].node.name, "a cell that is decomposed into primitive operators"
    for name, description in unsupported.find_unsupported_layers(graph, unparsed_steps):
        yield name, description.partition(". ")[0]


def _iterate_weight_ancestors(node: Node) -> Iterator[Value]:
    return iterate_ancestors(get_weight_inputs(node).values())


def _check_replaceable(node: Node) -> None:
    if node.caller:
        raise FormatError("The node is in a function, and the model's functions cannot be inlined.")
    if get_attributes(node.proto).get("layout"):
        raise FormatError("The node has layout=1.")
    ancestors = iterate_ancestors(node.inputs)
    if not any(value.is_data_dependent or value.overridable or is_input(value) for value in ancestors):
        raise FormatError("The node depends on no input, so ONNX Runtime can constant-fold it.")
    for value in _iterate_weight_ancestors(node):
        if value.overridable:
            raise FormatError(
                f"The weights depend on {value.name!r}, which is also an input that a caller may replace."
            )


def _is_cast_to_float32(value: Value) -> bool:
    node = value.node
    return bool(node and node.op_type == "Cast" and get_attributes(node.proto)["to"] == TensorProto.FLOAT)


def _replace_node(node: Node, native: _cpu.OnnxNode) -> None:
    proto = node.proto
    proto.domain, proto.op_type = DOMAIN, OPERATOR
    proto.input[:] = [proto.input[index] if index < len(proto.input) else "" for index in _RUN_TIME_INPUTS]
    proto.output.extend([""] * (_OUTPUT_COUNT - len(proto.output)))
    proto.ClearField("attribute")
    proto.attribute.append(helper.make_attribute("node", native.id))
    _declare_outputs(node, [native.directions, None, native.hidden_size])


def _declare_outputs(node: Node, state_shape: list[int | None]) -> None:
    """ONNX Runtime infers no shape for a custom operator, and needs ranks to fuse the nodes that follow."""
    assert node.graph is not None
    for value, shape in zip(node.outputs, ([None, *state_shape], state_shape, state_shape), strict=False):
        if value.name:
            declaration = value.declaration or node.graph.value_info.add(name=value.name)
            if not declaration.type.tensor_type.HasField("shape"):
                declaration.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, shape))
