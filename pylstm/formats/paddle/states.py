"""Where an operator's initial state comes from: zeros, the caller, the file or other layers."""

from __future__ import annotations

from collections.abc import Iterator

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.paddle.parameters import Parameters
from pylstm.formats.paddle.programs import Op, Variable

_COPY_OPERATORS = ("expand", "tile", "reshape", "unsqueeze", "cast", "assign", "transpose", "slice", "full_with_tensor")
_FILL_OPERATORS, _INPUT_OPERATORS = ("fill", "full"), ("feed", "data")


def has_computed_state(op: Op) -> bool:
    """Whether another operator computes the state. It may depend on a lower layer, so the layers cannot be stacked."""
    return any(
        state.op and state.op.type not in _INPUT_OPERATORS and not _is_fill(state.op)
        for state in _iterate_state_sources(op)
    )


def reject_stored_state(op: Op, parameters: Parameters) -> None:
    for state in _iterate_state_sources(op):
        if not _is_zero(state.op) and not _depends_on_input(state, parameters):
            raise FormatError(f"The initial state {state.name!r} is stored in the program, which is not supported.")


def _iterate_state_sources(op: Op) -> Iterator[Variable]:
    for state in (state for slot in ("H0", "C0", "PreState") for state in op.inputs.get(slot, ())):
        for _ in range(limits.MAX_DEPTH):
            if state.op and state.op.type.startswith(_COPY_OPERATORS):
                state = state.op.get_input("X") or state.op.get_input("Input") or state
        yield state


def _is_fill(op: Op) -> bool:
    return op.type.startswith(_FILL_OPERATORS)


def _is_zero(op: Op | None) -> bool:
    return op is not None and _is_fill(op) and not (op.attrs.get("value") or float(op.attrs.get("str_value") or 0))


def _depends_on_input(state: Variable, parameters: Parameters) -> bool:
    """Whether the values of `state`, and not only its shape, depend on a model input."""
    visited, worklist = set[Op](), [state]
    while worklist:
        op = (variable := worklist.pop()).op
        if op.type in _INPUT_OPERATORS if op else variable not in parameters:
            return True
        if op and op not in visited and not _is_fill(op) and not op.type.startswith("shape"):
            visited.add(op)
            worklist += [item for items in op.inputs.values() for item in items]
    return False
