"""Identifies the transformation between a layer's Y and the next layer's input, or a graph output.

Each exporter emits different Transpose, Reshape, Squeeze, Split and Concat nodes there. Instead of matching patterns,
a random probe Y is evaluated through them, and the result is compared with each possible merge. The probe runs at two
sizes, since constant indices, such as a Gather's, can equal the identity at one size.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pylstm.formats.common import limits
from pylstm.formats.onnx.axis_reversal import get_reversed_axis, get_slices
from pylstm.formats.onnx.constants import ConstantEvaluator, is_stored
from pylstm.formats.onnx.graph import Node, Value, get_attributes, is_lossless_cast
from pylstm.formats.onnx.graph_layer import LayerPorts
from pylstm.formats.onnx.operations import DATA_MOVEMENT_OPERATIONS

_PROBE_SIZES = (3, 4), (5, 6)  # T and B, unless the file declares smaller static sizes
# The operators allowed in a connection. Any other could pass the probe and still change larger or finer values.
_EXACT_OPERATORS = DATA_MOVEMENT_OPERATIONS.keys() - {"Cast", "CastLike"} | {"Concat", "Add", "Mul", "Div"}


class Connection(NamedTuple):
    merge: str = "concat"
    reverses_time: bool = False
    nodes: frozenset[Node] = frozenset()  # the nodes that implement it


def trace_source(result: Value, outputs: Container[Value | None]) -> tuple[Value | None, frozenset[Node]]:
    """Return the one data-dependent value that `result` rearranges or merges, if any, and the nodes between them.

    The search stops at the layer `outputs`.
    """
    worklist, sources, nodes = [result], set(), set[Node]()
    while worklist and len(nodes) <= limits.MAX_DEPTH:
        node = (value := worklist.pop()).node
        if node is None or value in outputs or not (node.op_type in _EXACT_OPERATORS or is_lossless_cast(node)):
            sources.add(value)
        elif node not in nodes:
            nodes.add(node)
            worklist += [
                v for v in node.data_inputs[: 1 if node.op_type == "ReverseSequence" else None] if v.is_data_dependent
            ]
    return sources.pop() if len(sources) == 1 and not worklist else None, frozenset(nodes)


def match_connection(
    ports: LayerPorts, result: Value, time_axes: Sequence[int], constants: ConstantEvaluator
) -> Connection | None:
    """Match `result`, with time on one of `time_axes`, to the layer's output. Return None if it is anything else."""
    source, nodes = trace_source(result, [ports.y])
    if source is not ports.y:
        return None
    try:
        small, large = (_match_at_size(size, ports, result, nodes, time_axes, constants) for size in _PROBE_SIZES)
    except Exception:  # the nodes do more than rearrange Y, or the layer is invalid, which parsing it reports
        return None
    if small is None or small != large:
        return None
    if small.reverses_time and ports.is_ragged and not any(node.op_type == "ReverseSequence" for node in nodes):
        return None  # reversing the padded axis does not reverse each sequence
    return small._replace(nodes=nodes)


def _match_at_size(
    size: tuple[int, int],
    ports: LayerPorts,
    result: Value,
    nodes: frozenset[Node],
    axes: Sequence[int],
    constants: ConstantEvaluator,
) -> Connection | None:
    y, actual = _run_probe(ports, result, nodes, constants, *size)
    first, last = y[:, 0], y[:, -1]
    merged = {"concat": first} | ({"ave": first / 2} if ports.is_sum else {})
    if y.shape[1] == 2:
        merged = {"concat": np.concatenate([first, last], -1), "sum": first + last, "mul": first * last}
        merged["ave"] = merged["sum"] / 2
    matches = (
        Connection(merge, reverses_time)
        for reverses_time in (False, True)
        for merge, expected in merged.items()
        for axis in axes
        if np.array_equal(actual, (expected[::-1] if reverses_time else expected).swapaxes(0, axis))
    )
    return next(matches, None)


def _run_probe(
    ports: LayerPorts, result: Value, nodes: frozenset[Node], constants: ConstantEvaluator, T: int, B: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a probe Y, as (T, D, B, H), and the `result` that the graph computes from it."""
    D, H = len(ports.directions) if "D" in ports.y_axes else 1, ports.hidden_size or T + B
    limits.check_limit(H * H, limits.MAX_TENSOR_BYTES, "The size of R")
    static_shape = _get_static_shape(ports.x, constants)
    fixed_T, fixed_B = static_shape[:2][:: -1 if ports.time_axis else 1] if len(static_shape) == 3 else (0, 0)
    T = min(fixed_T, T) if fixed_T > 0 else T
    B = T if fixed_B == fixed_T > 0 else 1 if fixed_B == 1 else B  # equal only if the real ones are
    constants.reserve_array((T, D, B, H), "a probe output")
    # Odd multiples of 1/16: their sums and products are exact in any float type.
    y = np.random.default_rng(0).integers(-8, 8, (T, D, B, H), np.int8) / np.float32(8) + np.float32(1 / 16)
    bindings = _get_probe_shapes(nodes, {fixed_T: T, fixed_B: B, 0: 0, -1: -1}, constants)
    probe_arrays = (
        np.einsum(f"TDBH->{ports.y_axes}", y),
        np.zeros((T, B, 0)).swapaxes(0, ports.time_axis),
        np.full(B, T),
    )
    bindings |= {
        value: array for value, array in zip((ports.y, ports.x, ports.lengths), probe_arrays, strict=True) if value
    }
    reversals = {
        node: partial(np.flip, axis=k) for node in nodes if (k := get_reversed_axis(node, constants)) is not None
    }
    evaluator = constants.with_bindings(bindings, node_overrides=reversals)
    if any(_crops_larger_input(node, evaluator) for node in nodes - reversals.keys()):
        raise ValueError("a Slice would crop a longer sequence or a larger batch")
    return y, evaluator.evaluate(result)


def _crops_larger_input(node: Node, evaluator: ConstantEvaluator) -> bool:
    """Whether a Slice keeps a whole axis only because the probe is small, as y[-10:] does."""
    if node.op_type != "Slice" or not node.inputs[0]:
        return False
    input_shape, output_shape = evaluator.evaluate(node.inputs[0]).shape, evaluator.evaluate(node.outputs[0]).shape
    return any(
        input_shape[axis] == output_shape[axis] and any(abs(bound or 0) > 1 for bound in (part.start, part.stop))
        for axis, part in (get_slices(node, evaluator) or {}).items()
    )


def _get_static_shape(x: Value | None, constants: ConstantEvaluator) -> Sequence[int]:
    """Return the shape of x as declared in the file or implied by a Reshape. A size below 1 is dynamic."""
    if x is None or x.shape or x.node is None:
        return x.shape if x else ()
    if x.node.op_type == "Reshape" and (shape := x.node.get_input(1)) and is_stored(shape):
        return _get_dimensions(shape, constants)
    if x.node.op_type == "Identity" or get_reversed_axis(x.node, constants) is not None:
        return _get_static_shape(x.node.get_input(0), constants)
    inner = _get_static_shape(x.node.get_input(0), constants) if x.node.op_type == "Transpose" else ()
    return [inner[axis] for axis in get_attributes(x.node.proto)["perm"]] if inner else ()


def _get_probe_shapes(
    nodes: frozenset[Node], sizes: dict[int, int], constants: ConstantEvaluator
) -> dict[Value, np.ndarray]:
    """A graph exported for a static T and B has them in its Reshape nodes. Substitute the probe's sizes."""
    shapes = {}
    for node in nodes:
        if node.op_type == "Reshape" and (shape := node.get_input(1)) and is_stored(shape):
            stored = _get_dimensions(shape, constants)
            shapes[shape] = np.array([*(sizes.get(size, size) for size in stored[:2]), *stored[2:]])
    return shapes


def _get_dimensions(shape: Value, constants: ConstantEvaluator) -> list[int]:
    return constants.evaluate(shape)[:5].tolist()  # Y has four axes, so a fifth size is enough to fail the probe
