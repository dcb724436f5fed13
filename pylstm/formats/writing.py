"""Writes layers to a file, or exports them as another framework's arrays."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pylstm.cell import Layer
from pylstm.errors import FormatError, InputError
from pylstm.formats import anakin, cudnn, flat_vectors, mxnet, native
from pylstm.formats.keras import writer as keras_writer
from pylstm.formats.paddle import layout as paddle
from pylstm.formats.torch import writer as torch_writer
from pylstm.layers import LayerStack
from pylstm.support.files import atomic_write


class FormatWriter(NamedTuple):
    """A writable format. Each function rejects the cell kinds and options that the format does not support."""

    write: Callable[..., None]  # (layers, path, **options)
    export: Callable[[Sequence[Layer]], Any] | None = None
    suffixes: tuple[str, ...] = ()


def _write_onnx(layers: Sequence[Layer], path: Path, lengths: bool = False, state: bool = False) -> None:
    from pylstm.formats.onnx import writer  # imports the onnx package

    writer.write_layers(layers, path, lengths=lengths, state=state)


WRITERS = {
    "pylstm": FormatWriter(native.write_file, None, (".safetensors", ".pylstm")),
    "torch": FormatWriter(torch_writer.write_file, torch_writer.export_arrays, (".pt", ".pth", ".ckpt")),
    "onnx": FormatWriter(_write_onnx, None, (".onnx",)),
    "keras": FormatWriter(keras_writer.write_file, keras_writer.export_arrays, (".keras", ".h5", ".hdf5")),
    "paddle": FormatWriter(paddle.write_file, paddle.export_arrays, (".pdparams",)),
    "mxnet": FormatWriter(mxnet.write_file, mxnet.export_arrays, (".params",)),
    "npz": FormatWriter(flat_vectors.write_npz, None, (".npz",)),
    "cudnn": FormatWriter(flat_vectors.write_cudnn, cudnn.export_vector),
    "anakin": FormatWriter(flat_vectors.write_anakin, anakin.export_arrays),
}
EXPORTERS = {name: target.export for name, target in WRITERS.items() if target.export}
_ALIASES = {"native": "pylstm", "safetensors": "pylstm", "pytorch": "torch"}


def get_target_format(path: str | os.PathLike[str], format: str | None = None) -> str:
    """The format that `save` would write."""
    if format is not None:
        return _resolve_format(format, WRITERS)
    for name, writer in WRITERS.items():
        if Path(path).suffix.lower() in writer.suffixes:
            return name
    suffixes = ", ".join(suffix for writer in WRITERS.values() for suffix in writer.suffixes)
    raise FormatError(
        f"The suffix of {Path(path).name!r} names no format. Use one of {suffixes}, "
        f"or pass format: {', '.join(WRITERS)}."
    )


def save_layers(
    stack: LayerStack, path: str | os.PathLike[str], format: str | None, options: Mapping[str, Any]
) -> None:
    format = get_target_format(path, format)
    write = WRITERS[format].write
    parameter_names = list(inspect.signature(write).parameters)[2:]
    for key in options:
        if key not in parameter_names:
            raise InputError(
                f"The {format} format has no option {key!r}. It takes {', '.join(parameter_names) or 'none'}."
            )
    if "time_major" in parameter_names:  # the format records the axis order
        options = {"time_major": stack.time_major, **options}
    with atomic_write(path) as temporary_path:
        write(stack.layers, temporary_path, **options)


def export_layers(layers: Sequence[Layer], format: str) -> Any:
    return EXPORTERS[_resolve_format(format, EXPORTERS)](layers)


def _resolve_format(format: str, choices: Mapping[str, Any]) -> str:
    name = _ALIASES.get(str(format), str(format))
    if name not in choices:
        raise FormatError(f"format is {format!r}, but must be one of {', '.join(choices)}.")
    return name
