"""TensorFlow 1's cells: one (I + P, 4H) kernel with columns i, g, f, o, and a forget bias that is added at run time."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from pylstm.cell import Cell, Layer, reorder_gates
from pylstm.errors import FormatError
from pylstm.formats.common import capabilities
from pylstm.formats.common.entries import Assumption, Entry, ParsedLayers, SourceItems, UnsupportedLayer
from pylstm.formats.common.tensor_reader import UNSUPPORTED_GRU, PrefixIndex, TensorReader
from pylstm.formats.common.tensors import Tensors

_TENSOR = re.compile(r"(?P<scope>.*)/(kernel|weights|bias|biases)(:0)?")
_STANDARD_CELL = re.compile(r"((basic_|cudnn_compatible_)?lstm(_block|_fused)?_cell|lstm_block_wrapper)(_\d+)?")
_NONSTANDARD_CELL = re.compile(
    r"(layer_norm|coupled|phased|conv|grid|time_freq|weight_norm|indy|g)\w*lstm_?cell(_\d+)?"
)
_RNN_SCOPE = re.compile(r"(rnn|fw|bw|cell_\d+)(_\d+)?")
_TIME_MAJOR_CELL = re.compile(r"cudnn_compatible|lstm_fused_cell|lstm_block_wrapper")  # CudnnLSTM, LSTMBlockFusedCell
_PEEPHOLES = ("w_i_diag", "w_f_diag", "w_o_diag")
_UNSUPPORTED_LAYERS = {
    re.compile(r"(.*)/(gates/(kernel|weights)|w_ru)"): UNSUPPORTED_GRU,
    re.compile(r"(.*basic_rnn_cell(_\d+)?)/(kernel|weights)"): "a plain RNN",
    re.compile(r"(.*opaque_kernel)"): "a flat cuDNN vector, which needs format='cudnn', its name and its sizes",
}
# A checkpoint has only variables. `MultiRNNCell([cell] * 2)` stores one cell, and a `ResidualWrapper` stores nothing.
_SINGLE_USE = Assumption("each cell ran once, with no wrapper")
_SHARED_BY_DIRECTIONS = Assumption(
    "each cell ran once in each direction, with no wrapper: there are no backward variables"
)


class _CellLocation(NamedTuple):
    scope: str
    layer: int
    reverse: bool


def find_entries(tensors: Tensors) -> SourceItems:
    tensors = {name.removesuffix(":0"): tensor for name, tensor in tensors.items()}
    scopes = {match["scope"]: None for name in tensors if (match := _TENSOR.fullmatch(name))}
    scopes = {scope: None for scope in scopes if f"{scope}/recurrent_kernel" not in tensors}  # those are Keras's
    cells = [
        scope
        for scope in scopes
        if _is_cell(scope) or (_has_cell_shapes(scope, tensors) and "cell" in _get_scope_name(scope))
    ]
    index = PrefixIndex(tensors)
    groups: dict[tuple[str, bool], list[_CellLocation]] = defaultdict(list)
    for scope in cells or [scope for scope in scopes if _has_cell_shapes(scope, tensors)]:
        name, has_separate_directions, location = _locate_cell(scope)
        groups[name, has_separate_directions].append(location)
        if (bidirectional_match := re.match(r"(.*bidirectional_rnn(_\d+)?)/fw/", scope)) and not index.get_by_prefix(
            f"{bidirectional_match[1]}/bw/"
        ):
            groups[name, has_separate_directions].append(location._replace(reverse=True))
    for (name, has_separate_directions), locations in groups.items():
        for part_name, part in _split_into_stacks(name, has_separate_directions, locations, index):
            yield Entry(part_name, "tensorflow", partial(_build_layers, index, part))
    for name in tensors:
        yield from (
            UnsupportedLayer(match[1], description)
            for pattern, description in _UNSUPPORTED_LAYERS.items()
            if (match := pattern.fullmatch(name))
        )


def _is_cell(scope: str) -> bool:
    """Whether the scope name identifies an LSTM cell. A dense layer also has a kernel and a bias."""
    parent, last = ["", *scope.split("/")][-2:]
    named = "lstm" in last.lower() and _RNN_SCOPE.fullmatch(parent)
    return bool(_STANDARD_CELL.fullmatch(last) or _NONSTANDARD_CELL.fullmatch(last) or named)


def _has_cell_shapes(scope: str, tensors: Tensors) -> bool:
    """Whether `scope` may be a cell with a custom name: it is inside an RNN scope, and has a cell's shapes."""
    kernel, bias = (tensors[name].shape if name in tensors else () for name in (f"{scope}/kernel", f"{scope}/bias"))
    has_shapes = len(kernel) == 2 and bias == kernel[1:] and kernel[1] % 4 == 0 and kernel[0] > kernel[1] // 4
    is_other_layer = re.search(r"dense|rnn_cell|gru|projection|attention", _get_scope_name(scope))
    return has_shapes and not is_other_layer and bool(_RNN_SCOPE.fullmatch(_get_scope_name(scope.rpartition("/")[0])))


def _get_scope_name(scope: str) -> str:
    return scope.rpartition("/")[2].lower()


def _locate_cell(scope: str) -> tuple[str, bool, _CellLocation]:
    """The stack's name, whether each direction is a separate stack, and the cell's location in it."""
    components = scope.split("/")
    layer_position = max(
        (k for k, component in enumerate(components) if re.fullmatch(r"cell_\d+", component)), default=-1
    )
    direction_position = max((k for k, component in enumerate(components) if component in ("fw", "bw")), default=-1)
    stacked = layer_position > 0 and components[layer_position - 1].startswith(
        ("multi_rnn_cell", "stack_bidirectional_rnn")
    )
    dropped = {direction_position, layer_position, len(components) - 1} if stacked else {direction_position}
    location = _CellLocation(
        scope,
        int(components[layer_position][5:]) if stacked else 0,
        direction_position >= 0 and components[direction_position] == "bw",
    )
    return (
        "/".join(component for k, component in enumerate(components) if k not in dropped),
        stacked and layer_position > direction_position,
        location,
    )


def _split_into_stacks(
    name: str, has_separate_directions: bool, locations: list[_CellLocation], index: PrefixIndex
) -> list[tuple[str, list[_CellLocation]]]:
    """Split cells that do not form one stack: one stack per direction, or cells with other layers between them."""
    layers, directions = (
        sorted({location.layer for location in locations}),
        {location.reverse for location in locations},
    )
    if (
        len(layers) * len(directions) != len(locations)
        or layers != list(range(len(layers)))
        or _is_wrapped(locations, index)
    ):
        return [(location.scope, [location]) for location in locations]
    if has_separate_directions and len(layers) > 1 and len(directions) > 1:
        return [
            (f"{name}/{direction}", [p for p in locations if p.reverse == (direction == "bw")])
            for direction in ("fw", "bw")
        ]
    return [(name, locations)]


def _is_wrapped(locations: list[_CellLocation], index: PrefixIndex) -> bool:
    """Whether a stack's layer has variables outside its cells, as a highway or a projection wrapper does."""
    layers: dict[str, list[str]] = defaultdict(list)
    for location in locations if any(location.layer for location in locations) else ():
        component = f"/cell_{location.layer}/"
        outer, _, inner = location.scope.rpartition(component)
        layers[outer + component].append(f"{inner}/")
    return any(
        not name.startswith(tuple(cells)) for layer, cells in layers.items() for name in index.get_by_prefix(layer)
    )


def _build_layers(index: PrefixIndex, locations: list[_CellLocation]) -> ParsedLayers:
    by_layer: dict[int, list[Cell]] = defaultdict(list)
    for location in sorted(locations, key=lambda location: (location.layer, location.reverse)):
        by_layer[location.layer].append(_read_cell(index, location))
    layers = [Layer(tuple(cells)) for cells in by_layer.values()]
    first = layers[0].cells[0]
    assumed: dict[str, Any] = {"forget_bias": first.forget_bias, "activation": "tanh", "cell_clip": None}
    if first.projection is not None:
        assumed["proj_clip"] = None
    is_reused = any(location.reverse and "bw" not in location.scope.split("/") for location in locations)
    assumed["use"] = _SHARED_BY_DIRECTIONS if is_reused else _SINGLE_USE
    if renamed := [
        location.scope for location in locations if not _STANDARD_CELL.fullmatch(_get_scope_name(location.scope))
    ]:
        assumed["class"] = Assumption(f"{renamed[0]!r} is an LSTMCell or a BasicLSTMCell")
    is_time_major_class = any(_TIME_MAJOR_CELL.search(location.scope) for location in locations)
    return ParsedLayers(layers, assumed, None if is_time_major_class else False)


def _read_cell(index: PrefixIndex, location: _CellLocation) -> Cell:
    cell_type = location.scope.rpartition("/")[2]
    if _NONSTANDARD_CELL.fullmatch(cell_type):
        raise FormatError(f"The cell is a {cell_type}, which has other equations than an LSTM.")
    reader = TensorReader(index.get_by_prefix(f"{location.scope}/"), f"{location.scope}/")
    kernel, bias = ("weights", "biases") if "weights" in reader else ("kernel", "bias")  # renamed in 1.2
    variables = tuple(f"{name}/" for name in (kernel, bias, f"projection/{kernel}", *_PEEPHOLES))
    reader.ignore_tensors(*[name for name in reader.unread if name.startswith(variables)])  # the optimizer's slots
    fused, projection = reader.read_tensor(kernel).T, reader.read_optional(f"projection/{kernel}")
    if fused.ndim != 2 or len(fused) % 4 or fused.shape[1] <= (P := _get_output_size(fused, projection)):
        raise FormatError(f"{reader.prefix + kernel!r} must have shape (I + P, 4H), got {fused.T.shape}.")
    fused, has_peepholes = reorder_gates(fused, "igfo"), any(name in reader for name in _PEEPHOLES)
    cell = Cell(
        fused[:, :-P],
        fused[:, -P:],
        reorder_gates(reader.read_tensor(bias), "igfo"),
        peepholes=capabilities.concatenate_flat([reader.read_tensor(name) for name in _PEEPHOLES]).reshape(3, -1)
        if has_peepholes
        else None,
        projection=None if projection is None else projection.T,
        forget_bias=0 if cell_type.startswith("cudnn_compatible") else 1,
        reverse=location.reverse,
    )
    reader.require_all_read()
    return cell


def _get_output_size(fused: Any, projection: Any) -> int:
    return len(fused) // 4 if projection is None else projection.shape[-1]
