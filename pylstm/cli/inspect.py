"""List the LSTMs and GRUs in a file.

For each entry: its sizes and options, the options that the file does not store, the file's other contents, and
whether cuDNN supports it. For a Keras model, a table of all layers follows.
"""

from __future__ import annotations

import argparse
import json
from typing import Any

from pylstm import formats
from pylstm.cli import _formatting
from pylstm.cli._options import add_read_options, get_read_options, replace_keywords_with_flags
from pylstm.cli._terminal import print_message, print_table
from pylstm.cli._whole_model import can_run_whole_model
from pylstm.errors import FormatError
from pylstm.formats import EntryInfo

_IDENTITY_FIELDS = ("name", "format", "kind", "problem")
_SIZE_FIELDS = ("input_size", "hidden_size", "output_size", "num_layers", "bidirectional")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a model file, directory or checkpoint prefix")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with an object for each LSTM or GRU")
    add_read_options(parser)


def main(arguments: argparse.Namespace) -> int:
    entries, whole_model = _read_file(arguments.file, get_read_options(arguments))
    if arguments.json:
        records = list(map(_to_json_record, entries)) or [{"name": None, "format": "keras"}]
        print(json.dumps([record | {"whole_model": whole_model} for record in records], indent=2, default=str))
        return 0
    for k, entry in enumerate(entries):
        print_message("\n" * bool(k) + entry.name)
        fields = _format_fields(entry, _to_json_record(entry))
        print_table((), [(f"  {label}", value) for label, value in fields.items()])
    if whole_model and whole_model["problem"]:
        print_message(f"\nThe whole model cannot be run. {replace_keywords_with_flags(whole_model['problem'])}")
    elif whole_model:
        print_message("\n" * bool(entries) + "The whole model, for --whole and pylstm.load_model")
        _print_whole_model(whole_model)
    return 0


def _read_file(source: str, read_options: dict[str, Any]) -> tuple[list[EntryInfo], dict[str, Any] | None]:
    """The entries and the whole model. A Keras model may have no entry, as with only SimpleRNN layers."""
    try:
        entries = formats.inspect(source, **read_options)
    except FormatError:
        if not can_run_whole_model(source):
            raise
        return [], _describe_whole_model(source)
    return entries, _describe_whole_model(source) if any(entry.format == "keras" for entry in entries) else None


def _describe_whole_model(source: str) -> dict[str, Any] | None:
    from pylstm.models.keras import is_keras_model, read_graph

    try:
        graph, _ = read_graph(source)
    except FormatError as error:
        return {"problem": str(error)} if is_keras_model(source) else None
    input_shapes = [spec.shape for spec in graph.inputs]
    outputs, layers = (
        zip(graph.outputs, graph.output_shapes, strict=True),
        zip(graph.layers, graph.inbound_names, strict=True),
    )
    return {
        "problem": None,
        "input_shape": input_shapes if len(input_shapes) > 1 else input_shapes[0],
        "inputs": [{"name": spec.name, "shape": spec.shape, "dtype": spec.dtype} for spec in graph.inputs],
        "outputs": [{"name": output.name, "shape": shape} for output, shape in outputs],
        "layers": [layer._asdict() | {"inbound": names} for layer, names in layers],
    }


def _print_whole_model(model: dict[str, Any]) -> None:
    """A layer's inbound layers are shown unless that is just the previous row."""
    format_shape, rows = _formatting.format_batch_shape, list[list[str]]()
    for spec in model["inputs"]:
        rows.append([spec["name"], "input", format_shape(spec["shape"]), spec["dtype"] * (spec["dtype"] != "float32")])
    for layer in model["layers"]:
        shapes = layer["output_shape"] if isinstance(layer["output_shape"], list) else [layer["output_shape"]]
        inbound = "" if list(layer["inbound"]) == [rows[-1][0]] else f"from {', '.join(layer['inbound'])}"
        rows.append([layer["name"], layer["kind"], ", ".join(map(format_shape, shapes)), inbound])
    for k, output in enumerate(model["outputs"] if len(model["outputs"]) > 1 else ()):
        rows.append([f"y_{k}", "output", format_shape(output["shape"]), f"from {output['name']}"])
    print_table((), [(f"  {name}", *fields) for name, *fields in rows])


def _to_json_record(entry: EntryInfo) -> dict[str, Any]:
    from pylstm.engines.gpu import cudnn_obstacle

    if entry.problem:
        return {name: getattr(entry, name) for name in _IDENTITY_FIELDS}
    tensors = [tensor for cell in entry.cells for tensor in cell.tensors.values()]
    obstacle = cudnn_obstacle(entry.layers)
    return {
        name: getattr(entry, name) for name in (*_IDENTITY_FIELDS, *_SIZE_FIELDS, "options", "unconfirmed", "outside")
    } | {
        "layers": [
            {
                "direction": _formatting.format_direction(layer),
                "input_size": layer.input_size,
                "hidden_sizes": [cell.hidden_size for cell in layer.cells],
                "output_size": layer.output_size,
            }
            for layer in entry.layers
        ],
        "parameters": sum(tensor.size for tensor in tensors),
        "dtypes": sorted({tensor.dtype.name for tensor in tensors}),
        "assumptions": dict(entry.assumptions),
        "cudnn": obstacle is None,
        "cudnn_obstacle": obstacle,
    }


def _format_fields(entry: EntryInfo, record: dict[str, Any]) -> dict[str, str]:
    identity = {"kind": entry.kind.name, "format": entry.format}
    if entry.problem:
        return identity | {"unreadable": replace_keywords_with_flags(entry.problem)}
    unconfirmed = {"to confirm": f"{', '.join(entry.unconfirmed)} (by their flags, or --assume-defaults)"}
    return identity | {
        "shape": _formatting.format_layers(entry.layers),
        "output width": str(entry.output_size),
        "parameters": f"{record['parameters']:,} in {' and '.join(record['dtypes'])}",
        "options": _formatting.format_options(entry.options),
        "assumed": _formatting.format_options(entry.assumptions),
        **(unconfirmed if entry.unconfirmed else {}),
        "outside it": _formatting.format_list(entry.outside),
        "cuDNN": "yes" if record["cudnn"] else f"no: {record['cudnn_obstacle']}",
    }
