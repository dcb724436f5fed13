"""Verification of a whole model: against its ONNX export, or against a reference model in this process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pylstm.cell import get_cells
from pylstm.errors import InputError
from pylstm.models import Model, arguments
from pylstm.models.time_axis import TimeAxisAnalysis
from pylstm.verification import black_box
from pylstm.verification.comparison import Difference, SequenceOutput, compare_outputs
from pylstm.verification.example_inputs import create_example_inputs, predict_from_zero_state

SAMPLE_COUNT = 4


def verify_export(model: Model, session: Any, has_state: bool, tolerance: float) -> Difference:
    """Compare ONNX Runtime's `session` with `model`. With `has_state`, both start from a random state."""
    rng = np.random.default_rng(0)
    inputs = create_example_inputs(model, rng, SAMPLE_COUNT)
    initial_state = _create_random_state(model, rng) if has_state else ()
    expected, final_state = model.call_flat(inputs, initial_state) if has_state else (model.predict_flat(inputs), ())
    results = _run_session(session, [*inputs, *(array[None] for array in _flatten_state(model, initial_state))])
    difference = _compare_arrays(results[: len(expected)], expected, tolerance)
    if not has_state:
        return difference
    actual_state = [array[0] for array in results[len(expected) :]]
    return Difference(
        difference.y, _compare_arrays(actual_state, _flatten_state(model, final_state), tolerance).y, None
    )


def compare_with_reference(model: Model, against: Any, x: Any, tolerance: float) -> Difference:
    """Compare every output. `first_mismatch` is (output index, sample index, flat element index)."""
    graph = model.graph
    if x is None:
        inputs = create_example_inputs(model, np.random.default_rng(0), SAMPLE_COUNT)
        x = dict(zip(model.input_names, inputs, strict=True)) if graph.requires_input_names else inputs
        x = inputs[0] if len(inputs) == 1 else x
    inputs = list(arguments.split_inputs(graph, x))
    actual = predict_from_zero_state(model, inputs)
    if black_box.is_session(against):
        expected = _run_session(against, [black_box.to_host_array(array, "x") for array in inputs])
    elif hasattr(against, "get_config") and hasattr(against, "predict"):  # Keras
        expected = _match_outputs(graph.output_structure, against.predict(x, verbose=0))
    elif callable(against):
        expected = _match_outputs(graph.output_structure, against(x))
    else:
        raise InputError(f"against must be a Keras model, a session or a function, got {type(against).__name__}.")
    return _compare_arrays(actual, expected, tolerance)


def _run_session(session: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    names = [onnx_input.name for onnx_input in session.get_inputs()]
    if len(names) != len(inputs):
        raise InputError(f"The session has the inputs {names}, but the model has {len(inputs)}.")
    return session.run(None, dict(zip(names, inputs, strict=True)))


def _match_outputs(structure: Any, result: Any) -> list[Any]:
    """The arrays of a reference's nested `result`, in the order of the model's outputs."""
    outputs, worklist = {}, [(structure, result)]
    while worklist:
        node, value = worklist.pop()
        if isinstance(node, int):
            outputs[node] = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
        elif isinstance(node, dict) and isinstance(value, Mapping) and node.keys() == value.keys():
            worklist += [(node[key], value[key]) for key in node]
        elif not isinstance(node, dict) and isinstance(value, list | tuple) and len(node) == len(value):
            worklist += zip(node, value, strict=True)
        else:
            container = arguments.describe_container(value)
            raise InputError(f"against must return outputs with the structure {structure}, got {container}.")
    return [outputs[index] for index in sorted(outputs)]


def _compare_arrays(actual: Sequence[Any], expected: Sequence[Any], tolerance: float) -> Difference:
    sides = [[black_box.to_host_array(array, "an output") for array in side] for side in (actual, expected)]
    actual_shapes, expected_shapes = ([array.shape for array in side] for side in sides)
    if actual_shapes != expected_shapes:
        raise InputError(f"The two models' outputs have different shapes: {actual_shapes} and {expected_shapes}.")
    actual_rows, expected_rows = ([SequenceOutput(y.reshape(len(y), y[:1].size)) for y in side] for side in sides)
    return compare_outputs(actual_rows, expected_rows, tolerance, backwards=False)


def _create_random_state(model: Model, rng: np.random.Generator) -> list[Any]:
    state: list[Any] = [None] * len(model.graph.recurrences)
    for recurrence in TimeAxisAnalysis(model.graph).assign_state().recurrences:
        if recurrence.state_index is not None:
            sizes = zip(*(cell.state_sizes for cell in get_cells(recurrence.layers)), strict=True)
            parts = [[rng.uniform(-0.5, 0.5, (SAMPLE_COUNT, n)).astype(np.float32) for n in part] for part in sizes]
            state[recurrence.state_index] = parts if len(parts) > 1 else parts[0]
    return state


def _flatten_state(model: Model, state: Any) -> list[np.ndarray]:
    """A model's state in the order of the ONNX file: h and c of each cell in turn."""
    arrays = []
    for recurrence, entry in zip(model.graph.recurrences, state, strict=False):
        if entry is not None:
            parts = entry if len(recurrence.layers[0].kind.state_names) > 1 else [entry]
            arrays += [part for cell in zip(*parts, strict=True) for part in cell]
    return arrays
