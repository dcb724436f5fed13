"""Formats that store no sizes: the caller passes the format and the sizes. The values are raw bytes or arrays."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pylstm.cell import Layer
from pylstm.errors import FormatError, InputError
from pylstm.formats import anakin, cudnn
from pylstm.formats.common import capabilities
from pylstm.formats.common.byte_ranges import ByteRange
from pylstm.formats.common.entries import Entry, ParsedLayers, SourceItems
from pylstm.formats.common.tensor_reader import TensorReader
from pylstm.formats.common.tensors import Tensors, parse_dtype
from pylstm.formats.torch import writer as torch_writer
from pylstm.kind import Kind, parse_standalone_kind

PARSERS: dict[str, Callable[..., list[Layer]]] = {
    "anakin": anakin.parse_blob,
    "cudnn": cudnn.parse_vector,
    "mxnet": cudnn.parse_vector,
}
_DTYPES = ("float32", "float64", "float16", "bfloat16")
_FLAGS = ("bidirectional", "peepholes", "bias")
_DEFAULT_SIZES = {"num_layers": 1, "bidirectional": False, "peepholes": False}
_ANAKIN_ASSUMPTIONS = {"gate_activation": "sigmoid", "activation": "tanh", "reverse": False}


def validate_sizes(format: str, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `sizes`, and return the keyword arguments of the format's parser."""
    parameter_names = list(inspect.signature(PARSERS[format]).parameters)[1:]
    if missing := [key for key in ("input_size", "hidden_size") if key not in sizes]:
        raise FormatError(f"The {format} format records no sizes. Pass {' and '.join(missing)}.")
    for key, value in sizes.items():
        if key == "dtype":
            _parse_dtype(value)
        elif key == "kind":
            if parse_standalone_kind(value) != Kind.LSTM and format != "cudnn":
                raise FormatError(f"kind='gru' is not supported for the {format} format.")
        elif key not in parameter_names and value != _DEFAULT_SIZES.get(key):
            raise InputError(
                f"The {format} format has no option {key}. It takes {', '.join(parameter_names)} and dtype."
            )
        elif key in _FLAGS and value not in (True, False):
            raise InputError(f"{key} must be True or False, got {value!r}.")
        elif key not in _FLAGS and not (isinstance(value, int | np.integer) and value >= (key != "proj_size")):
            raise InputError(f"{key} must be a positive integer, got {value!r}.")
    types = dict.fromkeys(_FLAGS, bool) | {"kind": Kind}
    return {key: types.get(key, int)(value) for key, value in sizes.items() if key in parameter_names}


def read_raw_tensor(file: ByteRange, dtype: Any) -> Tensors:
    element_type = _parse_dtype(dtype)
    if file.size % element_type.itemsize:
        raise FormatError(f"The file size of {file.size:,} bytes is not a multiple of the item size of {element_type}.")
    return {"": file.as_tensor(element_type.name, [file.size // element_type.itemsize])}


def find_entries(tensors: Tensors, format: str, sizes: Mapping[str, Any]) -> SourceItems:
    """Each flat array is an entry, except that Anakin's bias may be an array of its own."""
    groups = [[name] for name, tensor in tensors.items() if len(tensors) == 1 or len(tensor.shape) == 1]
    if format == "anakin" and len(tensors) == 2:
        groups = [sorted(tensors, key=lambda name: -math.prod(tensors[name].shape))]  # the bias is the smaller
    for names in groups:
        yield Entry(
            names[0], format, partial(_build_layers, tensors, names, format, sizes), kind=sizes.get("kind", Kind.LSTM)
        )


def write_cudnn(layers: Sequence[Layer], path: Path, dtype: Any = None) -> None:
    _write_vector(cudnn.export_vector(layers), path, dtype)


def write_anakin(layers: Sequence[Layer], path: Path, dtype: Any = None) -> None:
    arrays = anakin.export_arrays(layers)
    if path.suffix == ".npz":
        _save_npz(arrays, path, dtype)
    else:
        _write_vector(capabilities.concatenate_flat(list(arrays.values())), path, dtype)


def write_npz(layers: Sequence[Layer], path: Path) -> None:
    """Write a .npz file with torch's tensor names and layout."""
    _save_npz(torch_writer.export_arrays(layers), path, None)


def _build_layers(tensors: Tensors, names: list[str], format: str, sizes: Mapping[str, Any]) -> ParsedLayers:
    arrays = [TensorReader({name: tensors[name]}).read_tensor(name) for name in names]
    if format == "anakin":
        anakin.check_shapes([array.shape for array in arrays], **sizes)
    layers = PARSERS[format](arrays[0] if len(arrays) == 1 else capabilities.concatenate_flat(arrays), **sizes)
    return ParsedLayers(layers, _ANAKIN_ASSUMPTIONS) if format == "anakin" else ParsedLayers(layers, time_major=None)


def _write_vector(values: np.ndarray, path: Path, dtype: Any) -> None:
    """A .npy or .npz file stores its dtype. Any other suffix gets raw bytes of `dtype`, by default float32."""
    if path.suffix == ".npz":
        return _save_npz({"weight": values}, path, dtype)
    with open(path, "wb") as file:
        if path.suffix == ".npy":
            np.save(file, _to_numpy_dtype(values, dtype))
        else:
            file.write(values.astype(_parse_dtype(dtype)).tobytes())


def _save_npz(arrays: Mapping[str, np.ndarray], path: Path, dtype: Any) -> None:
    stored: dict[str, Any] = {name: _to_numpy_dtype(array, dtype) for name, array in arrays.items()}
    with open(path, "wb") as file:  # given a path, NumPy would add a suffix to it
        np.savez(file, **stored)


def _to_numpy_dtype(array: np.ndarray, dtype: Any) -> np.ndarray:
    """NumPy files do not support bfloat16, so convert it to float32, which is exact."""
    array = array if dtype is None else array.astype(_parse_dtype(dtype))
    return array if array.dtype.name in _DTYPES[:3] else array.astype(np.float32)


def _parse_dtype(value: Any) -> np.dtype:
    name = "float32" if value is None else getattr(value, "__name__", str(value))
    if name not in _DTYPES:
        raise InputError(f"dtype is {value!r}, but must be one of {', '.join(_DTYPES)}.")
    return parse_dtype(name)
