"""One LSTM or GRU node as a `Layer`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto

from pylstm.activations import IDENTITY, PARAMETER_COUNTS, Activation
from pylstm.cell import Cell, Layer, reorder_gates
from pylstm.errors import FormatError
from pylstm.formats.common.tensor_reader import require_float_weights
from pylstm.formats.common.tensors import to_shortest_decimal
from pylstm.formats.onnx.constants import ConstantEvaluator
from pylstm.formats.onnx.graph import Node, Value, get_attributes
from pylstm.formats.onnx.states import reshape_stored_state
from pylstm.kind import Kind

GATE_ORDERS = {Kind.LSTM: "iofg", Kind.GRU: "zrn", Kind.RNN: "h"}  # the order of the row blocks in ONNX
PEEPHOLE_ORDER = [0, 2, 1]  # ONNX has i, o, f where a cell has i, f, o, so this converts either way
# The fields of a cell that a node's `activations` lists for each direction, and their defaults.
DEFAULT_ACTIVATIONS = {
    Kind.LSTM: {"gate_activation": "Sigmoid", "activation": "Tanh", "output_activation": "Tanh"},
    Kind.GRU: {"gate_activation": "Sigmoid", "activation": "Tanh"},
    Kind.RNN: {"activation": "Tanh"},
}
LENGTHS_INPUT, FIRST_STATE_INPUT = 4, 5  # indices into a node's inputs
DIRECTIONS = {b"forward": [False], b"reverse": [True], b"bidirectional": [False, True]}
# Each function's ONNX name, then its default parameters where the standard and ONNX Runtime agree on them.
ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "sigmoid": ("Sigmoid",),
    "tanh": ("Tanh",),
    "relu": ("Relu",),
    "softsign": ("Softsign",),
    "softplus": ("Softplus",),
    "leaky_relu": ("LeakyRelu", 0.01),
    "elu": ("Elu", 1.0),
    "hard_sigmoid": ("HardSigmoid", 0.2, 0.5),
    "thresholded_relu": ("ThresholdedRelu", None),
    "affine": ("Affine", None, None),
    "scaled_tanh": ("ScaledTanh", None, None),
}
_OPERATORS = {("", "LSTM"): Kind.LSTM, ("", "GRU"): Kind.GRU, ("com.microsoft", "DynamicQuantizeLSTM"): Kind.LSTM}
_INPUT_NAMES = "X W R B sequence_lens initial_h initial_c P W_scale W_zero_point R_scale R_zero_point".split()
_ATTRIBUTES = {"activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size", "layout"}
_ATTRIBUTES |= {"output_sequence"}  # before opset 7, whether Y is produced
_FLAG_ATTRIBUTES = {Kind.LSTM: ("input_forget", "coupled"), Kind.GRU: ("linear_before_reset", "reset_after")}
_NO_CLIP = 3e38  # some exporters write the largest float for "no clip"


def get_cell_kind(node: NodeProto) -> Kind | None:
    """Return the kind of cell that `node` runs, or None if it is not a supported recurrent operator."""
    return _OPERATORS.get(("" if node.domain == "ai.onnx" else node.domain, node.op_type))


def get_weight_inputs(node: Node) -> dict[str, Value]:
    """Return a node's inputs by their ONNX names, except the sequence, its lengths and the initial state."""
    named = zip(_INPUT_NAMES, node.inputs, strict=False)
    return {role: value for role, value in named if value and role[0].isupper() and role != "X"}


def read_layer(node: Node, constants: ConstantEvaluator, states: Mapping[str, np.ndarray | None] = {}) -> Layer:
    """Return the layer that `node` computes. `states` has the stored "initial_h" and "initial_c", if any."""
    kind, node_attributes = get_cell_kind(node.proto), get_attributes(node.proto)
    assert kind
    flag_attribute, field = _FLAG_ATTRIBUTES[kind]
    if unknown := sorted(node_attributes.keys() - _ATTRIBUTES - {flag_attribute}):
        raise FormatError(f"The {kind.name} node has unsupported attributes: {', '.join(unknown)}.")
    if kind == Kind.GRU and any(node.inputs[FIRST_STATE_INPUT + 1 :]):
        raise FormatError(
            f"A GRU node has at most {FIRST_STATE_INPUT + 1} inputs, but this one has {len(node.inputs)}."
        )
    directions = parse_directions(node_attributes)
    tensors = _read_weights(node, constants)
    H: Any = node_attributes.get("hidden_size", tensors["R"].shape[-1])
    _check_shapes(tensors, kind, len(directions), H)
    for role, stored in states.items():
        if stored is not None and stored.any():
            tensors[role] = reshape_stored_state(stored, role, len(directions), node_attributes.get("layout", 0))
    functions, clip = _parse_activations(node_attributes, kind, len(directions)), node_attributes.get("clip", np.inf)
    options = {
        "gate_clip": None if clip > _NO_CLIP else to_shortest_decimal(clip),
        field: node_attributes.get(flag_attribute, 0),
    }
    return Layer(
        tuple(
            _build_cell(kind, {role: t[d] for role, t in tensors.items()}, reverse=reverse, **functions[d], **options)
            for d, reverse in enumerate(directions)
        )
    )


def parse_directions(node_attributes: dict[str, Any]) -> list[bool]:
    """Return whether each direction runs in reverse."""
    direction, layout = node_attributes.get("direction", b"forward"), node_attributes.get("layout", 0)
    if direction not in DIRECTIONS or layout not in (0, 1):
        raise FormatError(f"The node has direction={direction!r} and layout={layout!r}, which ONNX does not define.")
    return DIRECTIONS[direction]


def _read_weights(node: Node, constants: ConstantEvaluator) -> dict[str, np.ndarray]:
    inputs = get_weight_inputs(node)

    def read_input(role: str) -> np.ndarray:
        if role not in inputs:
            raise FormatError(f"The {node.op_type} node lacks the required input {role}.")
        return constants.evaluate_weight(inputs[role])

    tensors = {role: read_input(role) for role in ("W", "R", "B", "P") if role in "WR" or role in inputs}
    if node.op_type == "DynamicQuantizeLSTM":  # (D, I, 4H) integers, with (D,) or (D, 4H) scales and zero points
        for role in "WR":
            scale, zero = (
                read_input(f"{role}_{part}").reshape(len(tensors[role]), -1, 1) for part in ("scale", "zero_point")
            )
            tensors[role] = (tensors[role].transpose(0, 2, 1).astype(np.float32) - zero) * scale
    return {role: require_float_weights(tensor) for role, tensor in tensors.items()}


def _check_shapes(tensors: dict[str, np.ndarray], kind: Kind, D: int, H: int) -> None:
    rows = len(kind.gates) * H
    shapes = {"W": (D, rows, *tensors["W"].shape[2:3]), "R": (D, rows, H), "B": (D, 2 * rows), "P": (D, 3 * H)}
    for role, tensor in tensors.items():
        if tensor.shape != shapes[role]:
            raise FormatError(
                f"With hidden_size={H} and {D} direction(s), {role} must be {shapes[role]}, but it is {tensor.shape}."
                + " (An LSTM with a projection has no valid ONNX form: load its checkpoint.)" * (kind == Kind.LSTM)
            )


def _parse_activations(node_attributes: dict[str, Any], kind: Kind, D: int) -> list[dict[str, Activation]]:
    """Return each direction's activations. Only functions with parameters consume entries of the alphas and betas."""
    fields = DEFAULT_ACTIVATIONS[kind]
    names = [name.decode() for name in node_attributes.get("activations", ())] or [*fields.values()] * D
    if len(names) != len(fields) * D:
        raise FormatError(
            f"The node needs {len(fields) * D} activations, {len(fields)} for each direction, but has {len(names)}."
        )
    queues = [
        map(to_shortest_decimal, node_attributes.get(f"activation_{parameter}", ())) for parameter in ("alpha", "beta")
    ]
    names_by_op_type = {op_type.lower(): name for name, (op_type, *_) in ACTIVATIONS.items()}
    functions = []
    for op_type in names:
        if (name := names_by_op_type.get(op_type.lower())) is None:
            raise FormatError(f"The node has the activation {op_type!r}, which ONNX does not define.")
        parameters = [next(queues[k], ACTIVATIONS[name][1 + k]) for k in range(PARAMETER_COUNTS[name])]
        if None in parameters:
            raise FormatError(f"{op_type} needs activation_alpha or activation_beta: runtimes differ on the default.")
        function = Activation(name, *parameters)
        functions.append(IDENTITY if function == Activation("affine", 1, 0) else function)
    return [dict(zip(fields, functions[d * len(fields) :], strict=False)) for d in range(D)]


def _build_cell(kind: Kind, tensors: dict[str, np.ndarray], **options: Any) -> Cell:
    fused = [tensors["W"], tensors["R"], *(np.split(tensors["B"], 2) if "B" in tensors else ())]
    ordered = [reorder_gates(tensor, GATE_ORDERS[kind], kind.gates) for tensor in fused]
    options |= dict(zip(("W", "R", "bias", "recurrent_bias"), ordered, strict=False), kind=kind)
    options |= {role: tensor for role, tensor in tensors.items() if role.startswith("initial") and tensor.any()}
    return Cell(peepholes=tensors["P"].reshape(3, -1)[PEEPHOLE_ORDER] if "P" in tensors else None, **options)
