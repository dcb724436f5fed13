"""Fluid's operators. Their gates are g, i, f, o, and their input matrix belongs to a dense layer before them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from pylstm.cell import Cell, Layer, reorder_gates
from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.entries import ParsedLayers
from pylstm.formats.common.tensors import to_shortest_decimal
from pylstm.formats.paddle.parameters import Parameters
from pylstm.formats.paddle.programs import Op, Variable

OPERATORS = ("lstm", "lstmp", "fusion_lstm")
_GATES = "gifo"
_ACTIVATIONS = ("sigmoid", "tanh", "relu", "identity")


class InputProjection(NamedTuple):
    x: Variable | None
    weight: Variable | None = None  # (I, 4H)
    bias: Variable | None = None
    ops: tuple[Op | None, ...] = ()


def find_input_projection(op: Op) -> InputProjection:
    """The dense layer that computes the operator's input, or only that input if there is no linear dense layer."""
    if op.type == "fusion_lstm":
        return InputProjection(op.get_input("X"), op.get_input("WeightX"))
    op_input = op.get_input("Input")
    producer, bias = op_input and op_input.op, None
    if producer and producer.type == "fc" and not producer.attrs.get("activation_type"):
        return InputProjection(
            producer.get_input("Input"), producer.get_input("W"), producer.get_input("Bias"), (producer,)
        )
    if producer and producer.type == "elementwise_add" and _is_leaf(producer.get_input("Y")):
        bias, product = producer.get_input("Y"), producer.get_input("X")
        producer = product and product.op
    if producer and producer.type == "mul" and _is_leaf(producer.get_input("Y")):
        return InputProjection(
            producer.get_input("X"), producer.get_input("Y"), bias, (producer, op_input and op_input.op)
        )
    return InputProjection(op_input)


def read_operator(op: Op, parameters: Parameters) -> ParsedLayers:
    dense = find_input_projection(op)
    R, bias = (
        parameters.read_variable(op.get_input("Weight") or op.get_input("WeightH")).T,
        parameters.read_variable(op.get_input("Bias")).ravel(),
    )
    H, peepholes = len(R) // 4, op.attrs.get("use_peepholes", True)
    if R.ndim != 2 or len(R) % 4 or len(bias) != (7 if peepholes else 4) * H:
        raise FormatError(
            f"With use_peepholes={bool(peepholes)}, a bias of {len(bias)} values does not fit a weight of {R.T.shape}."
        )
    limits.check_limit(
        len(R) ** 2 * R.itemsize * (dense.weight is None), limits.MIN_ALLOCATION_LIMIT, "The size in bytes of W"
    )
    W = parameters.read_variable(dense.weight).T if dense.weight else np.eye(len(R), dtype=R.dtype)
    biases = [parameters.read_variable(dense.bias).ravel(), bias[: 4 * H]] if dense.bias else [bias[: 4 * H]]
    fused: list[Any] = [reorder_gates(tensor, _GATES) for tensor in (W, R, *biases)]
    options: dict[str, Any] = _get_cell_options(op) | {"peepholes": bias[4 * H :].reshape(3, H) if peepholes else None}
    if op.type == "lstmp":
        options |= _get_projection_options(op) | {"projection": parameters.read_variable(op.get_input("ProjWeight")).T}
    assumed = {} if dense.weight else {"input": "4H gate inputs per step: no linear dense layer precedes the operator"}
    return ParsedLayers([Layer((Cell(*fused, **options),))], assumed)


def _is_leaf(variable: Variable | None) -> bool:
    return variable is not None and variable.op is None


def _get_cell_options(op: Op) -> dict[str, Any]:
    return {
        "gate_activation": _get_activation(op, "gate_activation", "sigmoid"),
        "activation": _get_activation(op, "candidate_activation"),
        "output_activation": _get_activation(op, "cell_activation"),
        "reverse": bool(op.attrs.get("is_reverse")),
    }


def _get_projection_options(op: Op) -> dict[str, Any]:
    """For any proj_activation except identity, fluid applies cell_activation. A clip of 0 disables clipping."""
    is_linear = _get_activation(op, "proj_activation") == "identity"
    clips = {key: to_shortest_decimal(op.attrs[key]) for key in ("cell_clip", "proj_clip") if op.attrs.get(key, 0) > 0}
    return clips | {"proj_activation": "identity" if is_linear else _get_activation(op, "cell_activation")}


def _get_activation(op: Op, key: str, default: str = "tanh") -> str:
    name = op.attrs.get(key, default) or "identity"
    if name not in _ACTIVATIONS:
        raise FormatError(f"{key} is {name!r}, but fluid supports only {', '.join(_ACTIVATIONS)}.")
    return name
