"""Detects Keras cells among named tensors, for sources without a configuration.

layers/lstm/cell/vars/0              .weights.h5: the path consists of class names and indices
encoder/lstm_cell/kernel:0           .h5 files and TensorFlow checkpoints: the path consists of layer names
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pylstm.activations import SIGMOID, TANH, parse_activation
from pylstm.cell import Cell, Layer
from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.entries import Assumption, Entry, ParsedLayers, RequiredOption, SourceItems, UnsupportedLayer
from pylstm.formats.common.tensor_reader import PrefixIndex, TensorReader, infer_kind, natural_sort_key
from pylstm.formats.common.tensors import Tensors
from pylstm.formats.keras import cells, keras1, recurrent, roles
from pylstm.formats.keras.tree import TF_KERAS_2_2_4, Version
from pylstm.kind import Kind

_CELL_NAME = r"(lstm|gru|simple_rnn)_cell(_\d+)?"
_V3_VARIABLE_PATTERN = re.compile(r"(?P<path>.*/)?vars/(?P<number>\d+)")
_NAMED_VARIABLE_PATTERN = re.compile(r"(?P<path>.*/)?(?P<role>kernel|recurrent_kernel|bias)(_\d+)?(:0)?")
_OPTIMIZER_PATTERN = re.compile(r"(^|/)(optimizer(_weights)?|training(_\d+)?)/")
_STACKED_CELL_PATTERN = re.compile(r"(?P<owner>.*)/(cell/cells|stacked_rnn_cells(_\d+)?)/[^/]+")
_LAYER_CELL_PATTERN = re.compile(rf"(?P<owner>.*)/(cell|{_CELL_NAME})")
_BUILTIN_LAYER_PATTERN = re.compile(r"(.*/)?layers/(lstm|gru)(_\d+)?/cell")
_DIRECTION_PATTERN = re.compile(r"(?P<owner>.+)/(?P<way>forward|backward)_[^/]*")


@dataclass(frozen=True, eq=False)
class _StoredCell:
    """One cell's tensors by role, and any other tensors under the same path."""

    path: str
    tensors: Tensors
    is_v3_layout: bool

    def get_shape(self, role: str) -> tuple[int, ...]:
        return self.tensors[role].shape if role in self.tensors else ()

    @property
    def cell_kind(self) -> Kind:
        shape = self.get_shape("recurrent_kernel")
        return (infer_kind(shape[1], shape[0]) if len(shape) == 2 else None) or Kind.LSTM

    @property
    def unsupported_description(self) -> str | None:
        shape = self.get_shape("recurrent_kernel")
        return "a convolutional LSTM" if len(shape) > 2 else "a plain RNN" if shape[1:] == shape[:1] != () else None

    @property
    def layer_path(self) -> str:
        """The path of the recurrent layer that contains this cell."""
        match = _STACKED_CELL_PATTERN.fullmatch(self.path) or _LAYER_CELL_PATTERN.fullmatch(self.path)
        return match["owner"] if match and not match["owner"].endswith("layers") else self.path

    @property
    def owner_path(self) -> str:
        """The path of the enclosing `Bidirectional`, or `layer_path` if there is none."""
        return match["owner"] if (match := _DIRECTION_PATTERN.fullmatch(self.layer_path)) else self.layer_path

    @property
    def is_backward(self) -> bool:
        return bool((match := _DIRECTION_PATTERN.fullmatch(self.layer_path)) and match["way"] == "backward")

    @property
    def is_standalone(self) -> bool:
        """Whether the cell was saved without an enclosing layer, and so has no direction."""
        return bool(re.fullmatch(rf"|(.*layers/)?{_CELL_NAME}", self.path))


def find_entries(tensors: Tensors, version: Version = (), names: Mapping[str, str] = {}) -> SourceItems:
    """`names` maps a path to its layer name, for files whose paths consist of class names."""
    tensors, version = keras1.fuse_gate_tensors(tensors, version)
    for path, directions in _group_by_layer(_collect_cells(tensors)).items():
        name, stored_cells = (
            names.get(path) or _shorten_path(path),
            [cell for direction in directions for cell in direction],
        )
        if description := next(filter(None, (cell.unsupported_description for cell in stored_cells)), None):
            yield UnsupportedLayer(name, description)
        else:
            yield Entry(name, "keras", partial(_parse_layers, directions, version), (name,), stored_cells[0].cell_kind)


def _collect_cells(tensors: Tensors) -> list[_StoredCell]:
    tensors = {name: tensor for name, tensor in tensors.items() if not _OPTIMIZER_PATTERN.search(name)}
    index, v3_flags = PrefixIndex(tensors), {}
    for name in tensors:
        if (match := _V3_VARIABLE_PATTERN.fullmatch(name)) and _is_v3_cell(match["path"] or "", tensors):
            v3_flags[match["path"] or ""] = True
        elif (match := _NAMED_VARIABLE_PATTERN.fullmatch(name)) and match["role"] == "recurrent_kernel":
            v3_flags[match["path"] or ""] = False
    limits.check_limit(len(v3_flags), limits.MAX_CELLS, "The number of cells")
    stored_cells = [
        _StoredCell(path[:-1], _key_by_role(index.get_by_prefix(path), bool(path)), is_v3_layout)
        for path, is_v3_layout in v3_flags.items()
    ]
    return sorted(stored_cells, key=lambda cell: natural_sort_key(cell.path) if cell.is_v3_layout else [])


def _is_v3_cell(path: str, tensors: Tensors) -> bool:
    """Detect a cell by its path or by its shapes, since a subclassed model may store one under any attribute."""
    kernel_shape, recurrent_shape = (
        tensors[name].shape if name in tensors else () for name in (f"{path}vars/0", f"{path}vars/1")
    )
    has_cell_shapes = (
        len(kernel_shape) == len(recurrent_shape) == 2
        and kernel_shape[1] == recurrent_shape[1]
        and infer_kind(recurrent_shape[1], recurrent_shape[0])
    )
    return bool(has_cell_shapes or re.search(rf"(^|/)(cell|{_CELL_NAME})/$", path))


def _key_by_role(tensors: Tensors, include_others: bool) -> Tensors:
    by_role = {}
    ignored = ("seed_generator", *(f"{role}/" for role in roles.CELL_ROLES))  # the latter are optimizer slots
    for name, tensor in tensors.items():
        if name in ("vars/0", "vars/1", "vars/2"):
            by_role[roles.CELL_ROLES[int(name[-1])]] = tensor
        elif (match := _NAMED_VARIABLE_PATTERN.fullmatch(name)) and not match["path"] and match["role"] not in by_role:
            by_role[match["role"]] = tensor
        elif include_others and not name.startswith(ignored):
            by_role[name] = tensor
    return by_role


def _group_by_layer(stored_cells: list[_StoredCell]) -> dict[str, list[list[_StoredCell]]]:
    """Group cells by layer and then by direction. A cell whose path does not prove its grouping is its own group."""
    layers: dict[str, dict[str, list[_StoredCell]]] = defaultdict(lambda: defaultdict(list))
    for cell in sorted(stored_cells, key=lambda cell: cell.is_backward):
        layers[cell.owner_path][cell.layer_path].append(cell)
    groups: dict[str, list[list[_StoredCell]]] = {}
    for owner, directions in layers.items():
        is_complete = list(directions) == [owner] or [
            direction[0].is_backward for direction in directions.values()
        ] == [False, True]
        if is_complete and all(len(direction) == 1 or _has_known_order(direction) for direction in directions.values()):
            groups[owner] = list(directions.values())
        elif list(directions) in ([f"{owner}/forward_layer"], [f"{owner}/backward_layer"]):
            groups[owner] = [*directions.values(), []]
        else:
            groups |= {cell.path: [[cell]] for direction in directions.values() for cell in direction}
    return groups


def _has_known_order(stack: list[_StoredCell]) -> bool:
    """Only an index suffix orders stacked cells, and only within a class. An .h5 file lists frozen cells last."""
    return len({re.sub(r"_?\d+$", "", cell.path) for cell in stack}) == 1 and "/cell/cells/" in stack[0].path


def _shorten_path(path: str) -> str:
    components = [component for component in path.split("/") if component not in ("layers", "cell")]
    return "/".join(component for index, component in enumerate(components) if component not in components[:index])


def _parse_layers(directions: list[list[_StoredCell]], version: Version) -> ParsedLayers:
    if not all(directions):
        raise FormatError("The tensors of one direction of a Bidirectional are missing.")
    assumptions: dict[str, Any] = {}
    direction_cells = [
        [_build_cell(stored, version, bool(index), assumptions) for stored in direction]
        for index, direction in enumerate(directions)
    ]
    if len(direction_cells) == 2:
        layers, assumptions["merge"] = (
            [recurrent.build_bidirectional_layer(direction_cells[0], direction_cells[1], "concat")],
            "concat",
        )
    else:
        layers = [Layer((cell,)) for cell in direction_cells[0]]
        assumptions |= {} if directions[0][0].is_standalone else {"reverse": False}
    return ParsedLayers(layers, assumptions | _get_assumptions(directions))


def _get_assumptions(directions: list[list[_StoredCell]]) -> dict[str, Assumption]:
    """Return the assumptions that no option sets. Only a .weights.h5 path proves that a layer's class is built in."""
    first_cell, assumptions = directions[0][0], {}
    if not (first_cell.is_v3_layout and _BUILTIN_LAYER_PATTERN.fullmatch(first_cell.path)):
        assumptions["class"] = Assumption(
            f"the layer and its cell are the built-in Keras {first_cell.cell_kind.name}, not subclassed or wrapped"
        )
    if len(directions) == 2:
        assumptions["go_backwards"] = Assumption("the Bidirectional wraps a layer without go_backwards")
    if _STACKED_CELL_PATTERN.fullmatch(first_cell.path):
        assumptions["cells"] = Assumption("no cell occurs twice in the stack")
    return assumptions


def _build_cell(stored: _StoredCell, version: Version, reverse: bool, assumptions: dict[str, Any]) -> Cell:
    """Build the cell with the defaults of `version`, and record each default in `assumptions`."""
    parts = TensorReader(stored.tensors, f"{stored.path}/".lstrip("/"))
    arrays = {role: parts.read_tensor(role) for role in roles.CELL_ROLES if role != "bias" or role in parts}
    parts.require_all_read()
    gate_activation, bias_shape = SIGMOID, stored.get_shape("bias")
    is_cudnn = cells.has_cudnn_layout(stored.get_shape("kernel"), bias_shape)
    if not is_cudnn:
        assumptions |= {
            "activation": "tanh",
            "gate_activation": (default := _get_default_gate_activation(stored, version)),
        }
        gate_activation = (
            SIGMOID if isinstance(default, RequiredOption) else parse_activation(default, "gate_activation")
        )
    gru_options = {"reset_after": is_cudnn or len(bias_shape) == 2} if stored.cell_kind == Kind.GRU else {}
    if gru_options and not bias_shape:  # the default of reset_after changed together with the default gate activation
        gru_options["reset_after"] = assumptions["gate_activation"] == "sigmoid"
        has_default = not isinstance(assumptions["gate_activation"], RequiredOption) and version[:2] != (2, 3)
        required = RequiredOption("The GRU has no bias, whose shape would determine reset_after. Pass reset_after=.")
        assumptions["reset_after"] = gru_options["reset_after"] if has_default else required
    return cells.build_cell(arrays, stored.cell_kind, gate_activation, TANH, reverse=reverse, **gru_options)


def _get_default_gate_activation(cell: _StoredCell, version: Version) -> str | RequiredOption:
    """The default changed in Keras 2.3 and TensorFlow 2.0, but TensorFlow wrote "2.2.4-tf" before and after that."""
    if version and version != TF_KERAS_2_2_4:
        return "hard_sigmoid_0.2" if version < (2, 3) else "sigmoid"
    if cell.is_v3_layout or (not version and re.search(_CELL_NAME, cell.path)):
        return "sigmoid"
    writer = "Keras 2.2.4-tf" if version else "an unknown version of Keras"
    return RequiredOption(
        f"The weights were saved by {writer} without a configuration, so there is no single default. Pass "
        "gate_activation='sigmoid' (TensorFlow 2, Keras 2.3 and later) or gate_activation='hard_sigmoid_0.2' (earlier)."
    )
