"""Determines the order in which a loop or an unrolled graph passes the frames of a sequence to a cell."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from pylstm.formats.common.entries import RequiredOption
from pylstm.formats.onnx.axis_reversal import find_time_reversals, get_slices
from pylstm.formats.onnx.constants import ConstantEvaluator, NotConstantError
from pylstm.formats.onnx.graph import Value, get_attributes, skip_identities

_INDEXING_OPERATORS = ("Gather", "SequenceAt", "Slice", "Split")
_MAX_VISITED_VALUES = 256  # bounds the backward search from a step's input
UNKNOWN_DIRECTION = RequiredOption(
    "The graph runs the cell one step at a time, and the step order is not provably ascending. Pass reverse=True if it "
    "runs from the last step to the first (y is then in the order of x), or reverse=False to order the steps yourself."
)


class Frame(NamedTuple):
    """One index along an axis of a sequence."""

    sequence: Value
    axis: int
    value: Value  # the frame itself
    time_index: int | None  # None where a loop computes it
    ascending: bool = False  # the loop counts 0, 1, 2...


def match_frame(value: Value, constants: ConstantEvaluator) -> Frame | None:
    if value.loop and value.loop.op_type == "Scan" and not value.loop_carried and not value.node:
        return _match_scan_frame(value)
    node = value.node
    if (
        not node
        or node.op_type not in _INDEXING_OPERATORS
        or not (sequence := node.get_input(0))
        or not sequence.is_data_dependent
    ):
        return None
    axis, index = get_attributes(node.proto).get("axis", 0), node.get_input(1)
    if node.op_type == "Split":
        return Frame(sequence, axis, value, node.outputs.index(value))
    try:
        if index and index.is_data_dependent:
            axis = (constants.get_integer_argument(node, "axes", 3) or [0])[0] if node.op_type == "Slice" else axis
            return Frame(sequence, axis, value, None, _is_counter(index, constants))
        if node.op_type != "Slice":
            return (
                Frame(sequence, axis, value, int(stored.item()))
                if index and (stored := constants.evaluate(index)).size == 1
                else None
            )
    except NotConstantError:  # an index such as T - 1 - t
        return Frame(sequence, axis, value, None)
    axis_slices = get_slices(node, constants)
    if axis_slices is None:
        return Frame(sequence, axis, value, None)
    return next(
        (Frame(sequence, axis, value, part.start or 0) for axis, part in axis_slices.items() if part.step == 1), None
    )


def runs_forward(
    x: Value, next_x: Value | None, step_inputs: Mapping[Value, Sequence[Value]], constants: ConstantEvaluator
) -> bool:
    """Whether the graph shows no sign of stepping backwards in time from the step whose input is x.

    `next_x` is the next step's input, or None if a loop repeats this step. `step_inputs` maps each step's output to
    its inputs, for all cells. An input that is not indexed from a sequence has no direction, and counts as forward.
    """
    frames = _find_source_frames(x, step_inputs, constants)
    next_frames = _find_source_frames(next_x, step_inputs, constants) if next_x else {}
    for key, frame in frames.items():
        if next_x is None:
            advances, ascending = frame.time_index is None, frame.ascending
        elif key not in next_frames or next_frames[key].value is frame.value:
            continue
        else:
            indices = frame.time_index, next_frames[key].time_index
            advances, ascending = True, indices[0] is not None and indices[1] is not None and indices[0] <= indices[1]
        if advances and (not ascending or find_time_reversals(frame.sequence, frame.axis, constants).nodes):
            return False
    return True


def _find_source_frames(
    x: Value, step_inputs: Mapping[Value, Sequence[Value]], constants: ConstantEvaluator
) -> dict[tuple[Value, int], Frame]:
    """Return the nearest frame of each sequence that x is computed from."""
    frames: dict[tuple[Value, int], Frame] = {}
    worklist, visited = deque([x]), {x}
    for _ in range(_MAX_VISITED_VALUES):
        if not worklist:
            break
        if frame := match_frame(value := worklist.popleft(), constants):
            frames.setdefault((frame.sequence, frame.axis), frame)
        node = None if value.node and value.node.op_type in ("Loop", "Scan") else value.node  # skip inner loops' frames
        inputs = step_inputs[value] if value in step_inputs else node.data_inputs if node else []
        unvisited = [
            item for item in islice(inputs, _MAX_VISITED_VALUES) if item.is_data_dependent and item not in visited
        ]
        worklist += unvisited
        visited.update(unvisited)
    return frames


def _match_scan_frame(value: Value) -> Frame | None:
    assert value.loop
    node_attributes, negative_index = (
        get_attributes(value.loop.proto),
        value.loop.arguments.index(value) - len(value.loop.arguments),
    )
    axis, backwards = (
        (node_attributes.get(f"scan_input_{key}") or [0] * -negative_index)[negative_index]
        for key in ("axes", "directions")
    )
    sequence = value.loop.inputs[negative_index]
    return Frame(sequence, axis, value, None, not backwards) if sequence else None


def _is_counter(index: Value, constants: ConstantEvaluator) -> bool:
    """Whether `index` is a Loop's iteration number, or a variable that starts at 0 and increments by 1."""
    index = skip_identities(index, "Cast", "Squeeze", "Unsqueeze", "Reshape")
    if not index.loop or not index.loop_carried:
        return bool(index.loop and index.loop.op_type == "Loop" and index is index.loop.arguments[0])
    initial_value, next_value = index.loop_carried
    node = skip_identities(next_value).node
    increments = (
        [value for value in node.data_inputs if skip_identities(value) is not index]
        if node and node.op_type == "Add"
        else []
    )
    return len(increments) == 1 and [constants.evaluate(value).tolist() for value in (initial_value, *increments)] in (
        [0, 1],
        [[0], [1]],
    )
