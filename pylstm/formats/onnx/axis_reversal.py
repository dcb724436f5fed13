"""Nodes that reverse an axis. Exporters write a reverse layer as a forward layer between two such nodes."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from pylstm.formats.common import limits
from pylstm.formats.onnx.constants import ConstantEvaluator, NotConstantError
from pylstm.formats.onnx.graph import UNBOUNDED_INDEX, Node, Value, get_attributes, is_lossless_cast, skip_identities

_REVERSED = slice(None, None, -1)


def get_slices(node: Node, constants: ConstantEvaluator) -> dict[int, slice] | None:
    """Return the slice for each axis that a Slice node with constant bounds does not keep whole. Unbounded is None."""
    if node.op_type != "Slice":
        return None
    try:
        starts, ends, axes, steps = (
            constants.get_integer_argument(node, name, 1 + k) or []
            for k, name in enumerate(("starts", "ends", "axes", "steps"))
        )
    except NotConstantError:
        return None
    axis_slices = {}
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        forward = step > 0
        open_start = start == 0 or start <= -UNBOUNDED_INDEX if forward else start == -1 or start >= UNBOUNDED_INDEX
        open_end = end >= UNBOUNDED_INDEX if forward else end <= -UNBOUNDED_INDEX
        if not (open_start and open_end and step == 1):
            axis_slices[axis] = slice(None if open_start else start, None if open_end else end, step)
    return axis_slices


def get_reversed_axis(node: Node, constants: ConstantEvaluator) -> int | None:
    """Return the axis that `node` reverses, or None if it does anything else."""
    if (parts := get_slices(node, constants)) and list(parts.values()) == [_REVERSED]:
        return next(iter(parts))
    source, indices = node.get_input(0), node.get_input(1)
    if node.op_type not in ("ReverseSequence", "Gather", "GatherND") or not source or not indices:
        return None
    node_attributes = get_attributes(node.proto)
    axis = node_attributes.get("time_axis" if node.op_type == "ReverseSequence" else "axis", 0)
    try:
        stored = constants.evaluate(indices)
    except NotConstantError:  # the indices depend on the input's shape, or on the sequence lengths
        return axis if node.op_type == "ReverseSequence" or _is_descending_range(indices, constants) else None
    size = source.shape[axis] if -len(source.shape) <= axis < len(source.shape) else 0
    if node.op_type == "ReverseSequence":
        return axis if stored.size and (stored == (size or stored.max())).all() else None
    descending = np.arange(stored.size)[::-1].reshape((-1, 1) if node.op_type == "GatherND" else -1)
    covers_axis = stored.size > 1 and size in (0, stored.size) and not node_attributes.get("batch_dims")
    return axis if covers_axis and np.array_equal(stored, descending) else None


def _is_descending_range(indices: Value, constants: ConstantEvaluator) -> bool:
    """Whether `indices` is a Range that descends to 0 from a start that depends on the input's shape."""
    node = skip_identities(indices, "Cast", "Unsqueeze").node
    if not node or node.op_type != "Range" or indices.is_data_dependent:
        return False
    try:
        return [constants.evaluate(value).item() for value in node.inputs[1:] if value] == [-1, -1]
    except NotConstantError:
        return False


class TimeReversals(NamedTuple):
    nodes: list[Node]
    source: tuple[Value, int]  # the sequence before the reversals and layout changes, and its time axis


def find_time_reversals(
    x: Value, time_axis: int, constants: ConstantEvaluator, ragged: bool = False, stop: Container[Node] = ()
) -> TimeReversals:
    """Find the nodes that reverse the time axis of the 3-D sequence x, searching back through layout changes.

    If the sequences differ in length (`ragged`), reversing the padded axis does not reverse each sequence.
    """
    is_time, reversal_nodes = [axis == time_axis % 3 for axis in range(3)], []
    for _ in range(limits.MAX_DEPTH):
        if (node := x.node) is None or node in stop or (source := node.get_input(0)) is None:
            break
        if (axis := get_reversed_axis(node, constants)) is not None:
            if is_time[axis:][:1] != [True] or (ragged and node.op_type != "ReverseSequence"):
                break
            reversal_nodes.append(node)
        elif any(input_axes := _map_axes_to_input(node, is_time, constants)):
            is_time = input_axes
        else:
            break
        x = source
    return TimeReversals(reversal_nodes, (x, is_time.index(True)))


def _map_axes_to_input(node: Node, axes: list[bool], constants: ConstantEvaluator) -> list[bool]:
    """Map the marked axes of a node's output to its input. The result is empty unless the node only moves axes."""
    if node.op_type in ("Identity", "Dropout") or is_lossless_cast(node):
        return axes
    if node.op_type == "Transpose":
        order = get_attributes(node.proto).get("perm") or range(len(axes))[::-1]
        return [marked for _, marked in sorted(zip(order, axes, strict=False))]
    try:
        changed_axes = (
            constants.get_integer_argument(node, "axes", 1) if node.op_type in ("Squeeze", "Unsqueeze") else None
        )
    except NotConstantError:
        return []
    if not changed_axes:
        return []
    rank = len(axes) + len(changed_axes) * (node.op_type == "Squeeze")
    changed_axes, remaining_axes = [axis % rank for axis in changed_axes], iter(axes)
    if node.op_type == "Squeeze":
        return [axis not in changed_axes and next(remaining_axes, False) for axis in range(rank)]
    return [marked for axis, marked in enumerate(axes) if axis not in changed_axes]
