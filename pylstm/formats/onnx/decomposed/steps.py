"""Decomposed cells: torch's `LSTMCell` and `GRUCell`, and the Keras layers that tf2onnx leaves as loops."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pylstm.formats.onnx.constants import ConstantEvaluator, NotConstantError
from pylstm.formats.onnx.decomposed import equations
from pylstm.formats.onnx.decomposed.equations import ActivationCall, Equations, match_gated_product
from pylstm.formats.onnx.decomposed.terms import Term, parse_terms
from pylstm.formats.onnx.graph import Node, OnnxGraph, Value
from pylstm.kind import Kind


class Step(NamedTuple):
    """One step of a standard cell."""

    node: Node  # the producer of h'
    equations: Equations
    terms: dict[str, list[Term]]  # by gate
    inputs: list[Value]  # x and h in either order, or x alone where the exporter has folded h R into a bias
    options: dict[str, Any]  # fields of `Cell`

    def get_stored_tensors(self, constants: ConstantEvaluator, matrices: bool) -> frozenset[Value]:
        """Return the stored tensors that the step's matrices, or else its biases, are computed from."""
        values = {term.stored for terms in self.terms.values() for term in terms if bool(term.data) == matrices}
        return frozenset(source for value in values for source in constants.get_sources(value))


class DecomposedCell(NamedTuple):
    """The steps that use one set of weights, in the file's order."""

    steps: list[Step]
    folded_steps: list[Step]  # first steps, whose product with the initial h the exporter has already computed


def find_cells(
    graph: OnnxGraph, constants: ConstantEvaluator
) -> tuple[list[DecomposedCell], list[tuple[Node, Equations]]]:
    """Return the cells, and the steps that match a cell's equations but whose weights cannot be read."""
    cells: dict[Hashable, DecomposedCell] = {}
    by_matrix: dict[Value, list[tuple[frozenset[Value], DecomposedCell]]] = {}
    folded_steps, unparsed_steps = [], []
    for node in graph.nodes:
        candidates = list(equations.match_equations(node, constants))
        step = next((step for candidate in candidates if (step := _parse_step(node, candidate, constants))), None)
        if step is None:
            unparsed_steps += [(node, candidate) for candidate in candidates[:1]]
        elif len(step.inputs) == 1:
            folded_steps.append(step)
        else:
            matrices = step.get_stored_tensors(constants, matrices=True)
            key = matrices, step.get_stored_tensors(constants, matrices=False), *step.options.values()
            if key not in cells:
                cells[key] = DecomposedCell([], [])
                for matrix in matrices:
                    by_matrix.setdefault(matrix, []).append((matrices, cells[key]))
            cells[key].steps.append(step)
    for step in folded_steps:
        step_matrices = step.get_stored_tensors(constants, matrices=True)
        cells_with_matrix = by_matrix.get(next(iter(step_matrices)), []) if step_matrices else []
        if cell := next((cell for matrices, cell in cells_with_matrix if step_matrices <= matrices), None):
            cell.folded_steps.append(step)
        else:
            unparsed_steps.append((step.node, step.equations))
    return list(cells.values()), unparsed_steps


def _parse_step(node: Node, step_equations: Equations, constants: ConstantEvaluator) -> Step | None:
    gates = dict(step_equations.gates)
    terms = {letter: parse_terms(gate.argument, constants) or [] for letter, gate in gates.items()}
    options: dict[str, Any] = {}
    if step_equations.kind == Kind.GRU:
        equal_constants = (
            term.data
            for term in terms["z"]
            if term.data and _is_same_constant(term.data, step_equations.previous_state, constants)
        )
        step_equations = step_equations._replace(previous_state=next(equal_constants, step_equations.previous_state))
        reset = next(_match_reset_gate(terms["n"], step_equations.previous_state, constants), None)
        if reset is None:
            return None
        gates["r"], terms["n"], options["reset_after"] = reset
        terms["r"] = parse_terms(gates["r"].argument, constants) or []
    elif step_equations.output_activation:
        options["output_activation"] = step_equations.output_activation
    options["activation"] = gates.pop("n" if step_equations.kind == Kind.GRU else "g").function
    functions = {gate.function for gate in gates.values()}
    inputs = [term.data for term in next(iter(terms.values())) if term.data]
    if len(functions) > 1 or len(inputs) not in (1, 2) or not _gates_use_inputs(inputs, terms):
        return None
    if step_equations.kind == Kind.GRU and inputs.count(step_equations.previous_state) != len(inputs) - 1:
        return None
    return Step(node, step_equations, terms, inputs, options | {"gate_activation": functions.pop()})


def _is_same_constant(a: Value, b: Value, constants: ConstantEvaluator) -> bool:
    """An exporter may store the initial h once for each node that uses it."""
    try:
        return (
            not a.is_data_dependent
            and not b.is_data_dependent
            and np.array_equal(constants.evaluate(a), constants.evaluate(b))
        )
    except NotConstantError:
        return False


def _gates_use_inputs(inputs: list[Value], terms: Mapping[str, list[Term]]) -> bool:
    """Whether every gate multiplies each input once and nothing else, and only a GRU's candidate has a reset gate."""
    for letter, gate_terms in terms.items():
        data = [term.data for term in gate_terms if term.data]
        if not len(data) == len(inputs) == len(set(data) & set(inputs)):
            return False
        if letter != "n" and any(term.reset for term in gate_terms):
            return False
    return True


def _match_reset_gate(
    terms: list[Term], h: Value, constants: ConstantEvaluator
) -> Iterator[tuple[ActivationCall, list[Term], bool]]:
    """Yield a GRU's reset gate, its candidate's terms with h substituted for r * h, and its `reset_after`."""
    if gates := {term.reset for term in terms if term.reset}:
        if len(gates) == 1 and all(bool(term.reset) == (term.data is h) for term in terms if term.data):
            yield gates.pop(), terms, True
        return
    for product in terms:
        for gate, other in match_gated_product(product.data, constants) if product.data else ():
            if other is h:
                renamed = {product.data: h}
                yield (
                    gate,
                    [
                        t._replace(
                            data=renamed.get(t.data, t.data),
                            product_input=renamed.get(t.product_input, t.product_input),
                        )
                        for t in terms
                    ],
                    False,
                )
