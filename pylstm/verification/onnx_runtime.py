"""Running the LSTMs and GRUs of an ONNX file in ONNX Runtime."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, external_data_helper, helper

from pylstm.cell import Layer
from pylstm.formats import EntryInfo
from pylstm.formats.common.byte_ranges import resolve_sibling_path
from pylstm.formats.onnx.graph import Node, OnnxGraph, Value, get_attributes
from pylstm.formats.onnx.operator import FIRST_STATE_INPUT, get_cell_kind, parse_directions
from pylstm.kind import Kind
from pylstm.verification.comparison import Runtime, RuntimeUnavailableError, SequenceOutput, State, chain_runtimes
from pylstm.weights import Weights

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

NAME = f"ONNX Runtime {onnxruntime.__version__}"
WEIGHT_POSITIONS = (1, 2, 3, 7)  # the positions of W, R, B and P among the operator's inputs
_PADDING_VALUE = 9  # large, so that unmasked padding changes the output
PADDING_STEPS = 2  # steps past the end of each sequence, for a model that takes lengths


def load_source(path: Path, entry: EntryInfo) -> Runtime:
    """Each of the entry's own nodes, with its attributes and with the part of the graph that computes its weights."""
    if not entry.origin:
        raise RuntimeUnavailableError("the layer is decomposed into basic operators, and has no recurrent node")
    model = onnx.load(path, format="protobuf", load_external_data=False)
    _load_external_data(model, path)
    nodes = OnnxGraph(model).nodes
    runtimes: list[Runtime] = []
    for output, layer in zip(entry.origin, entry.layers, strict=True):
        matches = [node for node in nodes if get_cell_kind(node.proto) and output in node.proto.output]
        if len(matches) != 1:
            raise RuntimeUnavailableError("node output names are not unique")
        if matches[0].op_type != layer.kind.name:
            raise RuntimeUnavailableError("ONNX Runtime would also quantize the activations")
        is_input_reversed = (
            parse_directions(get_attributes(matches[0].proto))[0] != layer.cells[0].reverse
        )  # the graph flips its input
        runtimes.append(
            partial(_run_node, open_session(_extract_node(matches[0], layer.kind, model)), layer, is_input_reversed)
        )
    return chain_runtimes(runtimes, [len(layer.cells) for layer in entry.layers])


def load_target(path: Path, weights: Weights) -> Runtime:
    """The whole file. If it takes no state, inputs for one are wired to its nodes."""
    model = onnx.load(path, format="protobuf")
    if not any(value.name.startswith("h0") for value in model.graph.input):
        for k, node in enumerate(node for node in model.graph.node if get_cell_kind(node)):
            initial_states = [f"{part}0_{k}" for part in weights.kind.state_names]
            before = [*node.input, *[""] * FIRST_STATE_INPUT][:FIRST_STATE_INPUT]
            node.input[:] = [*before, *initial_states, *node.input[FIRST_STATE_INPUT + len(initial_states) :]]
            model.graph.input.extend(map(_declare_float_tensor, initial_states))
    return partial(_run_file, open_session(model), weights)


def open_session(model: onnx.ModelProto | Path) -> onnxruntime.InferenceSession:
    """A quiet session on one CPU thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    """Inline external tensors. onnx follows no symbolic link, and every file in Hugging Face's cache is one."""
    for tensor in filter(external_data_helper.uses_external_data, model.graph.initializer):
        location = next(entry for entry in tensor.external_data if entry.key == "location")
        directory, location.value = os.path.split(resolve_sibling_path(path, location.value).resolve())
        external_data_helper.load_external_data_for_tensor(tensor, directory)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    onnx.load_external_data_for_model(model, os.fspath(path.parent))


def _declare_float_tensor(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


def _extract_node(node: Node, kind: Kind, model: onnx.ModelProto) -> onnx.ModelProto:
    """A model of `node` in float32 and in layout 0, from x, h0 and c0 to y, h and c. A GRU has no c."""
    initial_states, outputs = [f"{part}0" for part in kind.state_names], ["y", *kind.state_names]
    graph = helper.make_graph(
        [], kind.name, [*map(_declare_float_tensor, ("x", *initial_states))], [*map(_declare_float_tensor, outputs)]
    )
    inputs, names = ["x", "", "", "", "", *initial_states] + [""] * (kind == Kind.LSTM), dict[Value, str]()
    for position in WEIGHT_POSITIONS:
        if value := node.get_input(position):
            inputs[position] = f"weight_{position}"
            cast = helper.make_node(
                "Cast", [_copy_subgraph(value, graph, names)], [inputs[position]], to=TensorProto.FLOAT
            )
            graph.node.append(cast)
    graph.node.append(helper.make_node(kind.name, inputs, outputs))
    graph.node[-1].attribute.extend(a for a in node.proto.attribute if a.name != "layout")
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4))


def _copy_subgraph(value: Value | None, graph: onnx.GraphProto, names: dict[Value, str]) -> str:
    """Copy what computes `value` into `graph`, and return its name there. Nested graphs may repeat names."""
    if value is None or value in names:
        return names[value] if value else ""
    if value.tensor is not None:
        graph.initializer.append(value.tensor)
        graph.initializer[-1].name = names[value] = f"value_{len(names)}"
    elif value.node is None or value.node.branches:
        raise RuntimeUnavailableError("the weights depend on a graph input or a subgraph")
    else:
        inputs = [_copy_subgraph(source, graph, names) for source in value.node.inputs]
        outputs = [names.setdefault(output, f"value_{len(names)}") for output in value.node.outputs]
        graph.node.append(helper.make_node(value.node.proto.op_type, inputs, outputs, domain=value.node.proto.domain))
        graph.node[-1].attribute.extend(value.node.proto.attribute)
    return names[value]


def _stack_single_batch(vectors: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack(vectors)[:, None]


def _run_node(
    session: Any, layer: Layer, is_input_reversed: bool, x: np.ndarray, state: State | None
) -> SequenceOutput:
    assert state is not None
    initial_states = {
        f"{name}0": _stack_single_batch(part) for name, part in zip(layer.kind.state_names, state, strict=True)
    }
    y, *finals = session.run(None, {"x": (x[::-1] if is_input_reversed else x)[:, None].copy(), **initial_states})
    y = y[::-1, :, 0] if layer.flip_output != is_input_reversed else y[:, :, 0]  # (T, D, H)
    merged = {"concat": y.reshape(len(y), -1), "sum": y.sum(axis=1), "mul": y.prod(axis=1), "ave": y.mean(axis=1)}
    return SequenceOutput(merged[layer.merge], tuple(list(final[:, 0]) for final in finals))


def _run_file(session: Any, weights: Weights, x: np.ndarray, state: State | None) -> SequenceOutput:
    assert state is not None
    names = [value.name for value in session.get_inputs()]
    padded = np.pad(x, [(0, PADDING_STEPS * ("lengths" in names)), (0, 0)], constant_values=_PADDING_VALUE)
    feed = {"x": padded[:, None], "lengths": np.array([len(x)], np.int32)}
    ends = np.cumsum([len(layer.cells) for layer in weights.layers])
    for role, part in zip((f"{name}0" for name in weights.kind.state_names), state, strict=True):
        groups = {f"{role}_{k}": part[end - len(weights.layers[k].cells) : end] for k, end in enumerate(ends)}
        feed |= {name: _stack_single_batch(group) for name, group in (groups | {role: part}).items() if name in names}
    y, *finals = session.run(None, {name: feed[name] for name in names})
    parts = ([vector for final in finals[k :: len(state)] for vector in final[:, 0]] for k in range(len(state)))
    return SequenceOutput(y[: len(x), 0], tuple(parts))
