"""Classifies an initial state: zeros, a stored tensor, a graph input, or the output of other nodes."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common.entries import Assumption
from pylstm.formats.common.tensor_reader import require_float_weights
from pylstm.formats.onnx.axis_reversal import get_reversed_axis
from pylstm.formats.onnx.constants import ConstantEvaluator, NotConstantError, is_stored
from pylstm.formats.onnx.graph import Node, Value, is_input, skip_identities
from pylstm.formats.onnx.operations import DATA_MOVEMENT_OPERATIONS

# Stored; computed by the graph; or zeros unless the caller passes a state.
type InitialState = np.ndarray | Assumption | None


def classify_initial_state(
    value: Value | None, x: Value | None, constants: ConstantEvaluator, continued_states: Container[Value] = ()
) -> InitialState:
    """Classify `value`, one part of the initial state of a layer whose input is x.

    `continued_states` has the final states of other calls with the same weights. Those continue a sequence.
    """
    path_nodes: set[Node] = set()
    origins = [
        origin for origin in trace_data_sources([value], constants, path_nodes) if not _is_zero(origin, constants)
    ]
    if value is None or not origins:
        return None
    if not value.is_data_dependent:
        stored = _evaluate_stored_state(value, constants)
        return stored if stored.any() else None
    if any(get_reversed_axis(node, constants) is not None for node in path_nodes):
        continued_states = ()
    sequence_sources = trace_data_sources([x], constants)
    for origin in origins:
        if origin not in continued_states and (not is_input(origin) or origin.loop or origin in sequence_sources):
            return Assumption(
                f"the caller passes the initial state, which the graph takes from {_describe_value(origin)}"
            )
    return None


def merge_initial_states(initial_states: Sequence[InitialState]) -> InitialState:
    """Return the common initial state of several sequences that use the same weights."""
    if assumptions := [initial for initial in initial_states if isinstance(initial, Assumption)]:
        return assumptions[0]
    if all(np.array_equal(initial, initial_states[0]) for initial in initial_states[1:]):  # type: ignore[arg-type]
        return initial_states[0] if initial_states else None
    return Assumption("the caller passes the initial state, which differs between the graph's uses of these weights")


def trace_data_sources(
    values: Iterable[Value | None], constants: ConstantEvaluator, path_nodes: set[Node] | None = None
) -> list[Value]:
    """Return the values whose elements reach `values` unmodified. The nodes in between are added to `path_nodes`."""
    worklist, visited, sources = list(values), set(), []
    while worklist:
        constants.limiter.count_steps()
        if (value := worklist.pop()) and value not in visited:
            visited.add(value)
            if value.node and (inputs := _get_forwarded_inputs(value.node, value, constants)):
                worklist += inputs
                if path_nodes is not None:
                    path_nodes.add(value.node)
            else:
                sources.append(value)
    return sources


def _get_forwarded_inputs(node: Node, output: Value, constants: ConstantEvaluator) -> list[Value | None]:
    if node.op_type == "Add":
        terms = [term for term in node.inputs if not (term and _is_multiplied_by_zero(term, constants))]
        return terms if len(terms) == 1 else []
    if node.op_type == "If":
        output_index = node.outputs.index(output)
        return list(chain(*(outputs[output_index : output_index + 1] for outputs in node.branches.values())))
    return (
        node.inputs if node.op_type == "Concat" else node.inputs[:1] if node.op_type in DATA_MOVEMENT_OPERATIONS else []
    )


def _is_zero(value: Value, constants: ConstantEvaluator) -> bool:
    if value.node and value.node.op_type == "ConstantOfShape" and (shape := value.node.get_input(0)):
        return not constants.with_bindings({shape: np.array([1])}).evaluate(value).any()
    return not constants.evaluate(value).any() if is_stored(value) else _is_multiplied_by_zero(value, constants)


def _is_multiplied_by_zero(value: Value, constants: ConstantEvaluator) -> bool:
    """A model writes 0 * x for zeros of x's shape, or to keep an input that the exporter would drop as unused."""
    node = skip_identities(value, "Cast").node
    factors = map(skip_identities, node.data_inputs) if node and node.op_type == "Mul" else ()
    return any(is_stored(factor) and _is_zero(factor, constants) for factor in factors)


def _describe_value(value: Value) -> str:
    return f"{value.node.name!r} ({value.node.op_type})" if value.node else repr(value.name)


def _evaluate_stored_state(value: Value, constants: ConstantEvaluator) -> np.ndarray:
    """Evaluate a state that depends only on the input's shape.

    A learned state is usually expanded to a batch size that the graph reads from its input. So it is evaluated with
    every dynamic dimension at 1 and at 2, and must give the same row each time. An export for a static batch size
    already has that many rows, and cannot be expanded to another.
    """
    with suppress(NotConstantError):
        return constants.evaluate_weight(value)
    one, two = (_evaluate_at_size(value, constants, extent) for extent in (1, 2))
    if one is None or one.ndim > 3 or not (two is None or _is_broadcast_of(one, two)):
        raise FormatError(f"The initial state {value.name!r} is stored in the file, but is not one row for any batch.")
    return one


def _evaluate_at_size(value: Value, constants: ConstantEvaluator, unknown_dim_size: int) -> np.ndarray | None:
    try:
        return constants.with_bindings(unknown_dim_size=unknown_dim_size).evaluate_weight(value)
    except FormatError:
        raise
    except ValueError:  # shape mismatch
        return None


def _is_broadcast_of(one: np.ndarray, two: np.ndarray) -> bool:
    return two.size in (one.size, 2 * one.size) and np.array_equal(np.broadcast_to(one, two.shape), two)


def reshape_stored_state(stored: np.ndarray, role: str, D: int, layout: int) -> np.ndarray:
    """Return (D, H) if every sequence has the same state, and otherwise (D, B, H)."""
    if stored.ndim != 3 or stored.shape[layout] != D:
        raise FormatError(f"{role} must have three axes and {D} direction(s), but it is {stored.shape}.")
    stored = require_float_weights(stored).swapaxes(0, layout)
    return stored[:, 0] if (stored == stored[:, :1]).all() else stored
