"""Describes the recurrent parts of a graph that cannot be read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pylstm.formats.common.entries import UnsupportedLayer
from pylstm.formats.onnx.decomposed.equations import Equations
from pylstm.formats.onnx.graph import Node, OnnxGraph, Value
from pylstm.kind import Kind

_FROM_TENSORFLOW = "which tf2onnx left unconverted. Read the Keras file or the checkpoint that it was exported from"
_TENSORFLOW_OPERATORS = {
    **dict.fromkeys(["CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"], "cuDNN recurrent layer"),
    **dict.fromkeys(["BlockLSTM", "BlockLSTMV2", "LSTMBlockCell"], "fused LSTM"),
    "GRUBlockCell": "fused GRU",
}
_OPERATORS = {
    "RNN": "a plain RNN",
    "AttnLSTM": "an LSTM with attention, which is another operator",
    **{
        op_type: f"a {op_type} node (TensorFlow's {description}), {_FROM_TENSORFLOW}"
        for op_type, description in _TENSORFLOW_OPERATORS.items()
    },
}
_QUANTIZED_OPERATORS = {
    "MatMulInteger",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "QLinearMatMul",
    "QGemm",
}
_MAX_SEARCH_DEPTH = 8  # nodes between a gate and its matrix product


def find_unsupported_layers(
    graph: OnnxGraph, unparsed_steps: Sequence[tuple[Node, Equations]]
) -> Iterator[UnsupportedLayer]:
    """`unparsed_steps` match a cell's equations but have unreadable weights. Each description is reported once."""
    for node in graph.nodes:
        if node.proto.op_type in _OPERATORS:  # in any domain: tf2onnx's option decides that of an unconverted node
            yield UnsupportedLayer(node.name, _OPERATORS[node.proto.op_type])
    names_by_description: dict[str, str] = {}
    for node, equations in unparsed_steps:
        if description := _describe_step(equations):
            names_by_description.setdefault(description, node.name)
    yield from (UnsupportedLayer(name, description) for description, name in names_by_description.items())


def _describe_step(equations: Equations) -> str | None:
    op_types = _get_ancestor_op_types([gate.argument for gate in equations.gates.values()], {equations.previous_state})
    if equations.kind == Kind.GRU and not {"Sigmoid", "HardSigmoid", "Clip", "Max"} & _get_ancestor_op_types(
        [equations.gates["n"].argument], {equations.previous_state}
    ):
        return None  # without a reset gate it is a highway layer, which is not recurrent
    if op_types & _QUANTIZED_OPERATORS:
        return f"a quantised decomposed {equations.kind.name} cell. Read the model from before it was quantised"
    return (
        f"a decomposed {equations.kind.name} cell whose weights cannot be extracted. "
        "Read the file that it was exported from, such as the .keras file or the torch checkpoint"
    )


def _get_ancestor_op_types(values: list[Value], stop: set[Value]) -> set[str]:
    """Return the operator types from `values` back to their matrix products, inclusive."""
    op_types: set[str] = set()
    for _ in range(_MAX_SEARCH_DEPTH):
        nodes = {value.node for value in values if value.node and value not in stop}
        op_types |= {node.op_type for node in nodes}
        values = [
            value
            for node in nodes
            if node.op_type not in {"MatMul", "Gemm", *_QUANTIZED_OPERATORS}
            for value in node.inputs[:2]
            if value
        ]
    return op_types
