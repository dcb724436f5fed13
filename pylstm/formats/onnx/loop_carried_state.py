"""Checks that a cell which runs one step at a time passes its state unmodified from each step to the next."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Sequence
from itertools import chain

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.onnx.constants import ConstantEvaluator
from pylstm.formats.onnx.graph import Node, OnnxGraph, Value, skip_identities
from pylstm.formats.onnx.states import InitialState, classify_initial_state, trace_data_sources

type State = tuple[Value, ...]  # (h, c) or (h,)
STATE_MODIFIED_MESSAGE = (
    "The graph changes the state between steps, as a mask or zoneout does and a standard cell does not. "
    "Read the checkpoint that the model was exported from."
)


def strip_reshapes(value: Value) -> Value:
    return skip_identities(value, "Squeeze", "Unsqueeze")


def depends_on(values: Iterable[Value | None], nodes: Collection[Node], constants: ConstantEvaluator) -> bool:
    """Whether any element of `values` is computed from an output of one of `nodes`."""
    earliest = min(node.order for node in nodes)
    worklist, visited = [value.node for value in values if value], set()
    while worklist:
        constants.limiter.count_steps()
        if (node := worklist.pop()) in nodes:
            return True
        if node and node not in visited and (node.order > earliest or node.branches):
            visited.add(node)
            worklist += [value.node for value in node.data_inputs if value.is_data_dependent]
    return False


def resolve_initial_state(
    state_input: Value | None,
    x: Value | None,
    state_outputs: Sequence[Value],
    constants: ConstantEvaluator,
    continued_states: Container[Value] = (),
) -> InitialState:
    """Like `classify_initial_state`, but a loop may feed `state_input`, which must then be one of `state_outputs`."""
    producers = {value.node for value in state_outputs if value.node}
    for variable in _get_feedback_variables(producers, constants):
        if (
            state_input is None
            or not variable.loop_carried
            or not _reads_variable(state_input, variable, producers, constants)
        ):
            continue
        initial_value, next_value = variable.loop_carried
        if trace_data_sources([state_input], constants) != [variable] or set(state_outputs).isdisjoint(
            trace_data_sources([next_value], constants)
        ):
            raise FormatError(STATE_MODIFIED_MESSAGE)
        initial = classify_initial_state(initial_value, None, constants)
        if not isinstance(initial, np.ndarray):
            return initial
        return constants.with_bindings({variable: initial}).evaluate(state_input)
    return classify_initial_state(state_input, x, constants, continued_states)


def _get_feedback_variables(producers: set[Node], constants: ConstantEvaluator) -> list[Value]:
    """Return the loop-carried variables of the enclosing loops whose next values depend on `producers`."""
    loops: dict[Node, None] = {}
    for node in producers:
        while node.parent:
            loops[node := node.parent] = None
    variables = [variable for loop in loops for variable in loop.arguments]
    return [v for v in variables if v.loop_carried and depends_on([v.loop_carried[1]], producers, constants)]


def _reads_variable(value: Value, variable: Value, producers: set[Node], constants: ConstantEvaluator) -> bool:
    consumers = set(variable.consumers) - producers
    return value is variable or (bool(consumers) and depends_on([value], consumers, constants))


def modifies_state(
    input_states: list[State], output_states: set[State], graph: OnnxGraph, constants: ConstantEvaluator
) -> bool:
    """Each step must take another step's state unmodified, or start a sequence that depends on no step."""
    initial_states = [state for state in input_states if tuple(map(strip_reshapes, state)) not in output_states]
    values = list(chain(*initial_states))
    if depends_on(values, {value.node for value in chain(*output_states) if value.node}, constants):
        return True
    return len(initial_states) == len(input_states) and _modifies_single_step_state(
        values, output_states, graph, constants
    )


def _modifies_single_step_state(
    state_inputs: list[Value], output_states: set[State], graph: OnnxGraph, constants: ConstantEvaluator
) -> bool:
    """A single step is repeated by a Loop or by the caller, so its state input and output must be unmodified.

    Only c shows whether the state is returned: h is also the output, and may feed any other layer.
    """
    if any(value.node and value.is_data_dependent for value in trace_data_sources(state_inputs, constants)):
        return True
    graph_outputs = chain(graph.outputs, *(outputs for node in graph.nodes for outputs in node.branches.values()))
    returned = set(trace_data_sources(graph_outputs, constants))
    return any(
        not returned.issuperset(state) and (c in returned or len(c.consumers) > 1)
        for state in output_states
        for c in state[1:]
    )
