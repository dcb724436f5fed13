"""Matches the equations of one step of a cell against primitive operators.

    LSTM:  c' = F(f) * c + F(i) * G(g)          h' = F(o) * Hact(c')
    GRU:   h' = F(z) * h + (1 - F(z)) * G(n)    or, as torch has it, h' = (h - G(n)) * F(z) + G(n)

Only these exact forms are matched, so a cell with additional terms is not mistaken for a standard one. `terms`
parses the arguments of the gates f, i, g, o, z and n.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

from pylstm.activations import Activation
from pylstm.formats.common.tensors import to_shortest_decimal
from pylstm.formats.onnx.constants import ConstantEvaluator
from pylstm.formats.onnx.graph import Node, Value, get_attributes, skip_identities
from pylstm.formats.onnx.operator import ACTIVATIONS
from pylstm.kind import Kind

_ACTIVATION_OPERATORS = {
    spelling: (name, defaults) for name, (spelling, *defaults) in ACTIVATIONS.items() if None not in defaults
}
_GATE_FUNCTIONS = ("sigmoid", "hard_sigmoid")
_HARD_SIGMOID_NODES = 4  # Keras 2 writes it as a product, a sum, a minimum and a maximum


class ActivationCall(NamedTuple):
    function: Activation
    argument: Value


class Equations(NamedTuple):
    kind: Kind
    gates: dict[str, ActivationCall]  # by gate letter. A GRU's r is part of the argument of n.
    previous_state: Value  # the c of an LSTM, or the h of a GRU
    next_state: tuple[Value, ...]
    output_activation: Activation | None = None


def match_equations(node: Node, constants: ConstantEvaluator) -> Iterator[Equations]:
    """Yield each match in which `node` produces h'."""
    if node.op_type == "Mul" and node.outputs:
        yield from _match_lstm(node.outputs[0], constants)
    elif node.op_type == "Add" and node.outputs:
        yield from _match_gru(node.outputs[0], constants)


def match_gated_product(value: Value, constants: ConstantEvaluator) -> Iterator[tuple[ActivationCall, Value]]:
    """Yield each match of `value` as F(gate) * other."""
    for first, other in _get_commuted_operands(value, "Mul"):
        if (gate := _match_activation(first, constants)) and gate.function.name in _GATE_FUNCTIONS:
            yield gate, other


def _match_lstm(new_h: Value, constants: ConstantEvaluator) -> Iterator[Equations]:
    for o, activated_c in match_gated_product(new_h, constants):
        if not (output := _match_activation(activated_c, constants)):
            continue
        for forget_term, input_term in _get_commuted_operands(output.argument, "Add"):
            for (f, c), (i, candidate) in product(
                match_gated_product(forget_term, constants), match_gated_product(input_term, constants)
            ):
                if g := _match_activation(candidate, constants):
                    gates = {"i": i, "f": f, "g": g, "o": o}
                    yield Equations(Kind.LSTM, gates, c, (new_h, output.argument), output.function)


def _match_gru(new_h: Value, constants: ConstantEvaluator) -> Iterator[Equations]:
    for update_term, candidate_term in _get_commuted_operands(new_h, "Add"):
        for z, other in match_gated_product(update_term, constants):
            pairs = [(h, n) for h, n in _get_operands(other, "Sub") if n is candidate_term]
            for complement, candidate in _get_commuted_operands(candidate_term, "Mul"):
                for one, gate in _get_operands(complement, "Sub"):
                    if _get_scalar(one, constants) == 1 and _match_activation(gate, constants) == z:
                        pairs.append((other, candidate))
            for h, candidate in pairs:
                if n := _match_activation(candidate, constants):
                    yield Equations(Kind.GRU, {"z": z, "n": n}, h, (new_h,))


def _get_operands(value: Value, op: str) -> list[tuple[Value, Value]]:
    """Return the two inputs of the producer of `value`, in a list that is empty unless its type is `op`."""
    node = skip_identities(value).node
    inputs = [skip_identities(item) for item in node.inputs if item] if node and node.op_type == op else []
    return [(inputs[0], inputs[1])] if len(inputs) == 2 else []


def _get_commuted_operands(value: Value, op: str) -> Iterator[tuple[Value, Value]]:
    return (pair for operands in _get_operands(value, op) for pair in permutations(operands, 2))


def _match_activation(value: Value, constants: ConstantEvaluator) -> ActivationCall | None:
    node = value.node
    if node is None or node.op_type not in _ACTIVATION_OPERATORS or not (argument := node.get_input(0)):
        return _match_hard_sigmoid(value, constants)
    (name, defaults), node_attributes = _ACTIVATION_OPERATORS[node.op_type], get_attributes(node.proto)
    parameters = [
        to_shortest_decimal(node_attributes.get(key, default))
        for key, default in zip(("alpha", "beta"), defaults, strict=False)
    ]
    return ActivationCall(Activation(name, *parameters), skip_identities(argument))


def _match_hard_sigmoid(value: Value, constants: ConstantEvaluator) -> ActivationCall | None:
    """Match Keras's decomposed form. The invariant is: result = clip(slope * value + offset, low, high)."""
    slope, offset, low, high = 1.0, 0.0, -math.inf, math.inf
    for _ in range(_HARD_SIGMOID_NODES):
        node = value.node
        if node is None or node.op_type not in ("Mul", "Div", "Add", "Clip", "Min", "Max"):
            break
        inputs = [skip_identities(item) for item in node.inputs if item]
        data, *others = (
            inputs if node.op_type in ("Div", "Clip") else sorted(inputs, key=lambda item: not item.is_data_dependent)
        )
        scalars = [scalar for item in others if (scalar := _get_scalar(item, constants)) is not None]
        if not len(scalars) == len(others) == 1 + (node.op_type == "Clip") or (
            node.op_type in ("Mul", "Div") and scalars[0] <= 0
        ):
            break
        if node.op_type in ("Clip", "Max"):
            low = max(low, slope * scalars[0] + offset)
        if node.op_type in ("Clip", "Min"):
            high = min(high, slope * scalars[-1] + offset)
        offset += slope * scalars[0] if node.op_type == "Add" else 0
        slope *= scalars[0] if node.op_type == "Mul" else 1 / scalars[0] if node.op_type == "Div" else 1
        value = data
    if low != 0 or not math.isclose(high, 1, rel_tol=1e-7) or not max(slope, abs(offset)) < 1e30:
        return None
    return ActivationCall(Activation("hard_sigmoid", to_shortest_decimal(slope), to_shortest_decimal(offset)), value)


def _get_scalar(value: Value, constants: ConstantEvaluator) -> float | None:
    """Return the value of a stored scalar, or None. A larger tensor is not read."""
    node = value.node
    tensor = get_attributes(node.proto).get("value") if node and node.op_type == "Constant" else value.tensor
    if tensor is None or math.prod(tensor.dims) != 1:
        return None
    return float(constants.evaluate(value).item())
