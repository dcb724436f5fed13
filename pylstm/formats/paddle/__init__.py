"""Paddle's inference models: fluid's `lstm`, `lstmp` and `fusion_lstm` operators, and the `rnn` of Paddle 2 and 3."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from pylstm.cell import Cell, Layer
from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import SourceFiles
from pylstm.formats.common.entries import Entry, ParsedLayers, SourceItems, SourceTensors, UnsupportedLayer, find_chains
from pylstm.formats.paddle import fluid, programs, states
from pylstm.formats.paddle.parameters import Parameters
from pylstm.formats.paddle.programs import Op, Variable
from pylstm.kind import Kind

_MODES = {"LSTM": Kind.LSTM, "GRU": Kind.GRU}
_FLUID_GRU = "a fluid GRU, which is not supported. Only the GRUs of Paddle 2 and 3 are"
_FLAT_VECTOR = "a flat cuDNN vector. Pass that array of read_tensors(source), with format='cudnn' and its sizes"
_UNSUPPORTED_OPERATORS = dict.fromkeys(("gru", "gru_unit", "fusion_gru"), _FLUID_GRU)
_UNSUPPORTED_OPERATORS |= {"cudnn_lstm": _FLAT_VECTOR, "rnn": "a plain RNN"}
_WEIGHT_SLOTS = ("Weight", "ProjWeight", "Bias")
_OPTIONS = ("mode", "num_layers", "is_bidirec", "is_reverse", "use_peepholes", "_activation", "_clip")
# Operators that only create constants or rearrange values. `outside` omits them.
_CONSTANT_OPERATORS = ("feed", "fetch", "data", "fill", "full", "empty", "shape")
_LAYOUT_OPERATORS = ("slice", "transpose", "assign", "combine", "split", "stack", "cast", "dropout")


def scan_file(path: Path, source_files: SourceFiles) -> SourceItems:
    program = programs.read_program(source_files.open_file(path))
    parameters = Parameters(path, program.parameter_names, source_files)
    yield SourceTensors(parameters.get_tensors())
    kinds = {op: kind for op in program.ops if (kind := _get_kind(op))}
    predecessors = {op: None if states.has_computed_state(op) else _find_predecessor(op) for op in kinds}
    predecessors = {
        op: predecessor if predecessor in kinds and kinds[predecessor] == kinds[op] else None
        for op, predecessor in predecessors.items()
    }
    calls: dict[Any, list[list[Op]]] = defaultdict(list)  # a siamese model calls the same layers several times
    for chain in find_chains(predecessors):
        calls[tuple(map(_get_layer_key, chain))].append(chain)
    for chains in calls.values():
        outside = partial(_list_outside_operators, [op for chain in chains for op in chain], program.ops)
        name, kind = "+".join(map(_get_layer_name, chains[0])), kinds[chains[0][0]]
        yield Entry(name, "paddle", partial(_build_layers, chains, parameters), kind=kind, outside=outside)
    yield from (
        UnsupportedLayer(op.type, _UNSUPPORTED_OPERATORS[op.type])
        for op in program.ops
        if op.type in _UNSUPPORTED_OPERATORS and op not in kinds
    )


def _get_kind(op: Op) -> Kind | None:
    if op.type == "rnn":
        return _MODES.get(op.attrs.get("mode", ""))
    return Kind.LSTM if op.type in fluid.OPERATORS else None


def _get_layer_key(op: Op) -> tuple[Any, ...]:
    """A key that is equal for operators with the same weights and options."""
    dense = () if op.type == "rnn" else fluid.find_input_projection(op)[1:3]
    weights = [
        *dense,
        *(v for slot, variables in op.inputs.items() if slot.startswith(_WEIGHT_SLOTS) for v in variables),
    ]
    return op.type, *weights, *((key, value) for key, value in sorted(op.attrs.items()) if key.endswith(_OPTIONS))


def _list_outside_operators(chain: list[Op], ops: list[Op]) -> list[str]:
    entry_ops = {*chain, *(part for op in chain if op.type != "rnn" for part in fluid.find_input_projection(op).ops)}
    entry_ops |= {op for op in ops if op.type == "scale" and (op.attrs.get("scale"), op.attrs.get("bias")) == (1, 0)}
    counts = Counter(
        op.type for op in ops if op not in entry_ops and not op.type.startswith(_CONSTANT_OPERATORS + _LAYOUT_OPERATORS)
    )
    return [name + f" ({count} times)" * (count > 1) for name, count in counts.items()]


def _get_layer_name(op: Op) -> str:
    weights = op.inputs.get("WeightList") or op.inputs.get("Weight") or op.inputs["WeightH"]
    return weights[0].name.rpartition(".")[0] or weights[0].name


def _find_predecessor(op: Op) -> Op | None:
    """The operator whose output sequence is this one's input."""
    x: Variable | None = op.get_input("Input") if op.type == "rnn" else fluid.find_input_projection(op).x
    is_transposed = False
    for _ in range(limits.MAX_DEPTH):
        if not (x and x.op):
            break
        if x.op.type in ("transpose", "transpose2") and (x.op.attrs.get("axis") or x.op.attrs.get("perm")) == [1, 0, 2]:
            is_transposed = not is_transposed
        elif x.op.type != "dropout" or x.op.attrs.get("dropout_implementation") != "upscale_in_train":
            return (
                x.op
                if x.slot == {"lstmp": "Projection", "rnn": "Out"}.get(x.op.type, "Hidden") and not is_transposed
                else None
            )
        x = x.op.get_input("X")
    return None


def _build_layers(chains: list[list[Op]], parameters: Parameters) -> ParsedLayers:
    for chain in chains:
        for op in chain:
            states.reject_stored_state(op, parameters)
    parsed_ops = [
        _read_rnn_operator(op, parameters) if op.type == "rnn" else fluid.read_operator(op, parameters)
        for op in chains[0]
    ]
    return ParsedLayers([layer for parsed in parsed_ops for layer in parsed.layers], parsed_ops[0].assumed)


def _read_rnn_operator(op: Op, parameters: Parameters) -> ParsedLayers:
    """`WeightList` has each cell's W and R, and then each cell's two biases, in torch's layout."""
    tensors: list[Any] = [parameters.read_variable(variable) for variable in op.inputs["WeightList"]]
    D = 2 if op.attrs["is_bidirec"] else 1
    cell_count = D * op.attrs["num_layers"]
    limits.check_limit(cell_count, limits.MAX_CELLS, "The number of cells")
    if len(tensors) not in (2 * cell_count, 4 * cell_count):
        raise FormatError(
            f"An rnn operator with {cell_count} cell(s) requires {4 * cell_count} tensors, got {len(tensors)}."
        )
    fields = [dict(zip(("W", "R"), tensors[2 * k :], strict=False)) for k in range(cell_count)]
    biases = [
        dict(zip(("bias", "recurrent_bias"), tensors[2 * (cell_count + k) :], strict=False)) for k in range(cell_count)
    ]
    cells = [
        Cell(**fields[k], **biases[k], reverse=k % D == 1, kind=_MODES[op.attrs["mode"]]) for k in range(cell_count)
    ]
    return ParsedLayers([Layer(tuple(cells[k : k + D])) for k in range(0, cell_count, D)])
