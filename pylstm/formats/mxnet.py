"""MXNet: Gluon's tensors, which are torch's under other names, and the flat vector of a fused RNN symbol."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pylstm.cell import Layer
from pylstm.errors import FormatError
from pylstm.formats import cudnn, torch
from pylstm.formats.common.byte_ranges import SourceFiles
from pylstm.formats.common.entries import (
    Assumption,
    Entry,
    ParsedLayers,
    RequiredOption,
    SourceItems,
    SourceTensors,
    UnsupportedLayer,
)
from pylstm.formats.common.tensor_reader import UNSUPPORTED_GRU, TensorReader
from pylstm.formats.common.tensors import Tensors
from pylstm.formats.common.torch_names import WeightName
from pylstm.formats.containers import mxnet as container
from pylstm.formats.torch import writer as torch_writer
from pylstm.kind import Kind

_ROLES = {"i2h_weight": "weight_ih", "h2h_weight": "weight_hh", "h2r_weight": "weight_hr"}
_ROLES |= {"i2h_bias": "bias_ih", "h2h_bias": "bias_hh"}
_NAME = re.compile(
    r"(?P<prefix>.*?)(?:_unfused\.(?P<layer>\d+)\.)?(?:(?<![^._])(?P<side>[lr])(?:_cell\.|(?P<number>\d+)_))?"
    rf"(?P<role>{'|'.join(_ROLES)})"
)
_STATE_CLIP_MESSAGE = (
    "The symbol clips the state, which MXNet applies only on a GPU. Pass cell_clip= (None for no clip)."
)
_BUILTIN_CELLS = Assumption(
    "its cells are MXNet's built-in cells, with gates in the order i, f, g, o (its -symbol.json would show this)"
)
_CELL_DEFAULTS = {"gate_activation": "sigmoid", "activation": "tanh"}
_CANDIDATE_BLOCK = 2  # the index of the candidate among the gate blocks


def find_entries(tensors: Tensors, symbol_shows_cells: bool = False) -> SourceItems:
    """A cell's activations are unknown unless `symbol_shows_cells`. Those of `gluon.rnn.LSTM` are fixed."""
    renamed, assumed = {}, defaultdict[str, dict[str, Any]](dict)
    for name, tensor in tensors.items():
        if name.endswith(tuple(_ROLES)) and (match := _NAME.fullmatch(name.removeprefix("arg:"))):
            layer = match["layer"] or match["number"] or ("0" if match["side"] else "")
            weight = WeightName(_ROLES[match["role"]], int(layer) if layer else None, match["side"] == "r")
            module_prefix = re.sub(r"[._]?$", ".", match["prefix"], count=1).lstrip(".")
            renamed[f"{module_prefix}{weight}"] = tensor
            assumed[module_prefix] |= {} if match["layer"] or match["number"] else _CELL_DEFAULTS
            if name.startswith("arg:") and "lstm" not in module_prefix:  # built-in cells have "lstm" in their names
                assumed[module_prefix]["cells"] = _BUILTIN_CELLS
    other_tensors = {name.removeprefix("arg:"): t for name, t in tensors.items() if not name.endswith(tuple(_ROLES))}
    for entry in (
        torch.find_entries(other_tensors | renamed, "mxnet", candidate_names=renamed, kinds=(Kind.LSTM,))
        if renamed
        else ()
    ):
        yield (
            entry.with_assumptions(assumed[entry.origin[0]])
            if isinstance(entry, Entry) and not symbol_shows_cells
            else entry
        )


def scan_file(path: Path, source_files: SourceFiles) -> SourceItems:
    """Scan a .params file, and its sibling -symbol.json if there is one."""
    yield SourceTensors(
        container.read_tensors(source_files.open_file(path)), partial(_find_with_symbol, path, source_files)
    )


def _find_with_symbol(path: Path, source_files: SourceFiles, stored: Tensors) -> SourceItems:
    symbol = re.sub(r"(-\d+)?\.\w+$", "", path.name) + "-symbol.json"
    has_symbol = source_files.has_file(path.with_name(symbol))
    nodes = json.loads(source_files.open_sibling(path, symbol).read_metadata())["nodes"] if has_symbol else []
    tensors = {name.removeprefix("arg:"): tensor for name, tensor in stored.items()}
    fused = [(node, _get_node_options(node)) for node in nodes if node["op"] == "RNN"]
    required_options = _find_custom_activations(nodes)
    if any(value != "None" for _, options in fused for key, value in options.items() if key.endswith("clip_max")):
        required_options["cell_clip"] = RequiredOption(_STATE_CLIP_MESSAGE)
    symbol_shows_cells = bool(fused) or any(_slices_gates(node, nodes) for node in nodes if _is_slicer(node))
    for entry in (
        *find_entries(stored, symbol_shows_cells),
        *(_make_fused_entry(node, options, nodes, tensors) for node, options in fused),
    ):
        if entry:
            yield entry.with_assumptions(required_options) if isinstance(entry, Entry) else entry
    for name in [name for name in tensors if name.endswith("parameters") and not nodes]:
        yield UnsupportedLayer(name, f"a flat vector, which needs {symbol} beside it, or format='mxnet' and its sizes")


def export_arrays(layers: Sequence[Layer]) -> dict[str, np.ndarray]:
    """Gluon's parameters. The flat vector of the fused operator is `export("cudnn")`."""
    names = {torch_role: mxnet_role for mxnet_role, torch_role in _ROLES.items()}
    parameters = torch_writer.get_parameters(layers, "mxnet", include_biases=True, kinds=(Kind.LSTM,))
    return {f"{'lr'[reverse]}{k}_{names[role]}": tensor for (role, k, reverse), tensor in parameters.items()}


def write_file(layers: Sequence[Layer], path: Path) -> None:
    """Write the parameters under the names that `gluon.rnn.LSTM.load_parameters` expects."""
    direction_pattern = r"\1_cell." * layers[0].bidirectional
    container.write_arrays(
        {re.sub(r"([lr])(\d+)_", rf"_unfused.\2.{direction_pattern}", k): t for k, t in export_arrays(layers).items()},
        path,
    )


def _get_node_options(node: Any) -> Mapping[str, str]:
    return {**node.get("param", {}), **node.get("attr", {}), **node.get("attrs", {})}


def _find_custom_activations(nodes: list[Any]) -> dict[str, RequiredOption]:
    """An unrolled cell slices its gates and applies an activation to each. A non-standard one must be passed."""
    required_options = {}
    for node in nodes:
        source, block = (nodes[node["inputs"][0][0]], node["inputs"][0][1]) if node["inputs"] else (node, 0)
        if not _is_slicer(source):
            continue
        function = _get_node_options(node).get("act_type", node["op"])
        if function == "tanh" and block != _CANDIDATE_BLOCK:
            raise FormatError(
                f"The symbol has the candidate in block {block} of the gates, and MXNet's built-in cells have it in "
                f"block {_CANDIDATE_BLOCK}. Build this LSTM with pylstm.from_arrays, giving gates=."
            )
        option = "activation" if block == _CANDIDATE_BLOCK else "gate_activation"
        if function != _CELL_DEFAULTS[option] and _slices_gates(source, nodes):
            required_options[option] = RequiredOption(
                f"The symbol applies {function} to block {block} of the gates. Pass {option}=."
            )
    return required_options


def _slices_gates(slicer: Any, nodes: list[Any]) -> bool:
    """Whether `slicer` splits the sum of two dense layers, as opposed to a sequence of four steps."""
    terms = [nodes[term[0]] for sum_input in slicer["inputs"] for term in nodes[sum_input[0]]["inputs"]]
    return [term["op"] for term in terms] == ["FullyConnected"] * 2


def _is_slicer(node: Any) -> bool:
    return node["op"] == "SliceChannel" and _get_node_options(node).get("num_outputs") == "4"


def _make_fused_entry(
    node: Any, options: Mapping[str, str], nodes: list[Any], tensors: Tensors
) -> Entry | UnsupportedLayer | None:
    vector = nodes[node["inputs"][1][0]]
    if options["mode"] != "lstm":
        return UnsupportedLayer(node["name"], UNSUPPORTED_GRU if options["mode"] == "gru" else "a plain RNN")
    if vector["op"] != "null":  # Gluon's export concatenates named tensors, which `find_entries` reads
        return None
    return Entry(node["name"], "mxnet", partial(_build_fused_layers, node, options, nodes, tensors))


def _build_fused_layers(node: Any, options: Mapping[str, str], nodes: list[Any], tensors: Tensors) -> ParsedLayers:
    reader = TensorReader(tensors)
    vector, *states = (nodes[source[0]]["name"] for source in node["inputs"][1:4])
    if any(reader.read_tensor(state).any() for state in states if state in reader):
        raise FormatError(f"The initial state {states[0]!r} is learned, which is not supported for MXNet files.")
    values = reader.read_tensor(vector)
    sizes: dict[str, Any] = {
        "hidden_size": int(options["state_size"]),
        "num_layers": int(options["num_layers"]),
        "bidirectional": options.get("bidirectional", "False").lower() in ("true", "1"),
        "proj_size": int(options.get("projection_size", "None").replace("None", "0")),
    }
    return ParsedLayers(
        cudnn.parse_vector(values, cudnn.infer_input_size(values.size, **sizes), **sizes), time_major=None
    )
