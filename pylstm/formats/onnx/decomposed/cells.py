"""A decomposed cell as a layer: its weights, its initial state, and the order of its time steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from pylstm.cell import Cell, Layer
from pylstm.errors import FormatError
from pylstm.formats.common import capabilities
from pylstm.formats.common.entries import Assumption, ParsedLayers
from pylstm.formats.onnx.constants import ConstantEvaluator
from pylstm.formats.onnx.decomposed.steps import DecomposedCell, Step
from pylstm.formats.onnx.decomposed.terms import Term
from pylstm.formats.onnx.graph import Node, OnnxGraph, Value, skip_identities
from pylstm.formats.onnx.graph_layer import GraphLayer, LayerPorts
from pylstm.formats.onnx.loop_carried_state import (
    STATE_MODIFIED_MESSAGE,
    modifies_state,
    resolve_initial_state,
    strip_reshapes,
)
from pylstm.formats.onnx.states import (
    classify_initial_state,
    merge_initial_states,
    reshape_stored_state,
    trace_data_sources,
)
from pylstm.formats.onnx.time_steps import UNKNOWN_DIRECTION, match_frame, runs_forward
from pylstm.kind import Kind

_SINGLE_STEPS = "the graph computes single steps, each of which is run from the state of the last"
_FOLDING_ERROR = 1e-6  # the rounding of a sum of two float32 biases
type StepInputs = Mapping[Value, Sequence[Value]]


def find_layers(
    cells: Sequence[DecomposedCell], graph: OnnxGraph, constants: ConstantEvaluator
) -> Iterator[GraphLayer]:
    step_inputs: dict[Value, list[Value]] = {}  # from each step's h to its x, for a cell that another one feeds
    for cell in cells:
        steps = {step.equations.next_state[0]: step for step in (*cell.folded_steps, *cell.steps)}
        step_inputs |= {h: [value for value in step.inputs if value not in steps] for h, step in steps.items()}
    for cell in cells:
        first, ports = cell.steps[0], _get_loop_ports(cell, constants)
        nodes, loop = _get_cell_nodes(cell, constants), first.node.parent
        nodes |= {loop} if ports and loop else set()
        states = (
            [variable.loop_carried[0] for variable in loop.arguments if variable.loop_carried] if ports and loop else []
        )
        build = partial(_parse_layer, cell, ports is not None, step_inputs, graph, constants)
        yield GraphLayer(first.node, first.equations.kind, build, nodes, ports, states)


def _get_cell_nodes(cell: DecomposedCell, constants: ConstantEvaluator) -> set[Node]:
    """Return the nodes of the steps, and the nodes that index each step's frame."""
    nodes: set[Node] = set()
    for step in (*cell.folded_steps, *cell.steps):
        worklist, boundary = [step.equations.next_state[0]], {*step.inputs, step.equations.previous_state}
        while worklist:
            if (value := worklist.pop()) not in boundary and value.node and value.node not in nodes:
                nodes.add(value.node)
                worklist += value.node.data_inputs
        nodes |= {
            value.node for value in map(strip_reshapes, step.inputs) if value.node and match_frame(value, constants)
        }
    return nodes


def _get_loop_ports(cell: DecomposedCell, constants: ConstantEvaluator) -> LayerPorts | None:
    """Match a Loop that reads the cell's x from a sequence in ascending order, and stacks its h as a scan output."""
    step, loop = cell.steps[0], cell.steps[0].node.parent
    if len(cell.steps) > 1 or not loop or loop.op_type != "Loop" or step.equations.previous_state.loop is not loop:
        return None
    frames = (match_frame(value, constants) for value in step.inputs if value.node and value.node.op_type == "Gather")
    frame = next((frame for frame in frames if frame and frame.ascending and frame.axis in (0, 1)), None)
    scan_outputs = list(zip(loop.outputs, loop.branches.get("body", [])[1:], strict=False))[len(loop.arguments[2:]) :]
    y = next(
        (outer for outer, inner in scan_outputs if inner and skip_identities(inner) is step.equations.next_state[0]),
        None,
    )
    return LayerPorts(frame.sequence, frame.axis, y, "TBH") if frame and y else None


def _parse_layer(
    cell: DecomposedCell, has_ports: bool, step_inputs: StepInputs, graph: OnnxGraph, constants: ConstantEvaluator
) -> ParsedLayers:
    last, kind = cell.steps[-1], cell.steps[-1].equations.kind
    if not all(_starts_from_zeros(folded, last, constants) for folded in cell.folded_steps):
        raise FormatError("The exporter folded a nonzero initial state into the first step. Read the checkpoint.")
    inputs = _get_step_inputs(cell, constants)
    input_states = [
        (h, step.equations.previous_state)[: len(kind.state_names)]
        for step, (_, h) in zip(cell.steps, inputs, strict=True)
    ]
    output_states = {step.equations.next_state: x for step, (x, _) in zip(cell.steps, inputs, strict=True)}
    output_states |= {step.equations.next_state: step.inputs[0] for step in cell.folded_steps}
    if modifies_state(input_states, set(output_states), graph, constants):
        raise FormatError(STATE_MODIFIED_MESSAGE)

    transitions = [
        (output_states.get(tuple(map(strip_reshapes, state))), x, state)
        for (x, _), state in zip(inputs, input_states, strict=True)
    ]
    initial_states = [(x, state) for earlier, x, state in transitions if not earlier]
    fields, assumptions = _read_weights(last, *inputs[-1], constants), dict[str, Any]()
    for k, (part, results) in enumerate(zip(kind.state_names, zip(*output_states, strict=True), strict=True)):
        initial = merge_initial_states(
            [resolve_initial_state(state[k], x, results, constants) for x, state in initial_states]
            + [None] * len(cell.folded_steps)
        )
        if isinstance(initial, Assumption):
            assumptions["initial_state"] = initial
        elif initial is not None:
            fields[f"initial_{part}"] = reshape_stored_state(np.atleast_2d(initial)[None], f"initial_{part}", 1, 0)[0]
    if not has_ports:
        pairs = [(earlier, x) if earlier else (x, None) for earlier, x, _ in transitions if earlier or last.node.parent]
        forward = all(runs_forward(x, later, step_inputs, constants) for x, later in pairs[:1] + pairs[-1:])
        assumptions |= {"steps": _SINGLE_STEPS} if forward else {"reverse": UNKNOWN_DIRECTION}
    return ParsedLayers([Layer((Cell(kind=kind, **fields, **last.options),))], assumptions)


def _read_weights(step: Step, x: Value, h: Value, constants: ConstantEvaluator) -> dict[str, Any]:
    """Read W, R and the biases. A bias is the recurrent one if the graph adds it to the product with h."""

    def get_field_name(gate: str, term: Term) -> str:
        if term.data:
            return "W" if term.data is x else "R"
        is_recurrent = bool(term.reset) if gate == "n" and step.options["reset_after"] else term.product_input is h
        return "recurrent_bias" if is_recurrent else "bias"

    gates, blocks = step.equations.kind.gates, dict[str, dict[str, np.ndarray]]()
    H = next(term for term in step.terms[gates[0]] if term.data).read_array(constants).shape[-1]
    for gate in gates:
        for term in step.terms[gate]:
            array, gate_blocks = term.read_array(constants), blocks.setdefault(get_field_name(gate, term), {})
            if not term.data and not (array == array[0]).all():
                raise FormatError(f"The bias {term.stored.name!r} is not the same for every sequence.")
            array = (
                array.T if term.data else np.full(H, array.item(), array.dtype) if array.size == 1 else array[0].ravel()
            )
            gate_blocks[gate] = gate_blocks[gate] + array if gate in gate_blocks else array
    fields = {}
    for field, gate_blocks in blocks.items():
        zeros, dtype = (
            np.zeros_like(next(iter(gate_blocks.values()))),
            capabilities.get_common_dtype(gate_blocks.values()),
        )
        if any(block.shape != zeros.shape for block in gate_blocks.values()):
            raise FormatError(
                f"The gates differ in the shape of {field}: {[block.shape for block in gate_blocks.values()]}."
            )
        fields[field] = np.concatenate([gate_blocks.get(gate, zeros).astype(dtype) for gate in gates])
    return fields


def _starts_from_zeros(folded: Step, later: Step, constants: ConstantEvaluator) -> bool:
    """An exporter may fold the first step's h R into a bias, which is the usual one only if h was zero."""

    def sum_biases(step: Step, gate: str, reset: bool) -> Any:
        bias_terms = (term for term in step.terms[gate] if not term.data and bool(term.reset) == reset)
        return sum(term.read_array(constants).astype(float) for term in bias_terms)

    previous = folded.equations.previous_state
    return (
        not previous.is_data_dependent
        and classify_initial_state(previous, None, constants) is None
        and all(
            np.allclose(sum_biases(folded, gate, reset), sum_biases(later, gate, reset), rtol=0, atol=_FOLDING_ERROR)
            for gate in later.terms
            for reset in (False, True)
        )
    )


def _get_step_inputs(cell: DecomposedCell, constants: ConstantEvaluator) -> list[tuple[Value, Value]]:
    """Return the x and the h of each step."""
    R, step_inputs, outputs = None, [], {step.equations.next_state[0] for step in cell.steps}
    for step in cell.steps[::-1]:
        products = {term.data: term for term in next(iter(step.terms.values())) if term.data}
        matrices = {data: set(constants.get_sources(term.stored)) for data, term in products.items()}
        if step.equations.kind == Kind.GRU:
            h = step.equations.previous_state
        elif len(matches := [data for data in products if matrices[data] == R]) == 1:
            h = matches[0]
        else:
            h = _identify_recurrent_input(step, products, outputs, constants)
        if R not in (None, matrices[h]):
            raise FormatError("The steps of the decomposed cell do not all multiply h by the same matrix.")
        R = matrices[h]
        step_inputs.append((next(data for data in products if data is not h), h))
    return step_inputs[::-1]


def _identify_recurrent_input(
    step: Step, products: Mapping[Value, Term], outputs: set[Value], constants: ConstantEvaluator
) -> Value:
    """Identify which input of an LSTM step is h, by the first rule that matches exactly one of the two."""
    c = trace_data_sources([step.equations.previous_state], constants)
    rules: list[Callable[[Value], object]] = [
        lambda data: len(set(products[data].read_array(constants).shape)) == 1,  # each gate's block is square
        lambda data: strip_reshapes(data) in outputs,  # it is the h of an earlier step
        lambda data: (
            data.loop_carried and strip_reshapes(data.loop_carried[1]) in outputs
        ),  # or of a loop's previous iteration
        lambda data: trace_data_sources([data], constants) == c,  # h and c are slices of one tensor
        lambda data: any(value.name.endswith("weight_hh") for value in constants.get_sources(products[data].stored)),
    ]
    for rule in rules:
        if len(matches := list(filter(rule, products))) == 1:
            return matches[0]
    raise FormatError("The graph has one decomposed LSTM step, and does not show which of its two inputs is h.")
