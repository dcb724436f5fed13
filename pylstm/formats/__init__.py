"""Readers and writers for each framework's files. All of them work on tuples of `Layer`.

    sources       dispatches on the type of the source: a path, bytes, a mapping or a live model
    file_readers  dispatches on the file format (`signatures`, `paths`, `unsupported_formats`)
    containers    lists a file's named tensors without reading them
    layouts       matches each framework's tensor names, and creates an `Entry` for each LSTM or GRU
    catalog       selects an entry, and reads its tensors
    reading       applies the caller's options, and raises if an option that affects the output is unknown

Formats that store a graph (ONNX, Keras, Paddle programs) create their own entries.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pylstm.cell import Layer
from pylstm.formats.common.entries import EntryInfo
from pylstm.layers import LayerStack

__all__ = ["EntryInfo", "export", "inspect", "read", "read_tensors", "save"]


# The readers and writers are imported on first use, to keep `import pylstm` fast.


def inspect(source: Any, **options: Any) -> list[EntryInfo]:
    """Every LSTM and GRU in a source. One that cannot be read has a `problem`; if none can, that is a `FormatError`."""
    from pylstm.formats import reading

    return reading.inspect_source(source, options)


def read(source: Any, name: str | Sequence[str] | None = None, **options: Any) -> EntryInfo:
    """One entry, or a stack of several. No other tensor in the source is read."""
    from pylstm.formats import reading

    return reading.read_entry(source, name, options)


def read_tensors(source: Any) -> Mapping[str, np.ndarray]:
    """Every named array of a source, as a read-only mapping. Each is read when it is looked up.

    The source's files stay open for as long as the mapping lives.
    """
    from pylstm.formats import reading

    return reading.read_tensors(source)


def save(stack: LayerStack, path: str | os.PathLike[str], format: str | None = None, **options: Any) -> None:
    """Write a file atomically, in `format` or else in the one that the suffix names."""
    from pylstm.formats import writing

    writing.save_layers(stack, path, format, options)


def export(layers: Sequence[Layer], format: str) -> Any:
    """The arrays in another framework's layout."""
    from pylstm.formats import writing

    return writing.export_layers(layers, format)
