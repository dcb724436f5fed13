"""Lists the entries of a source, selects among them, and builds only the selected ones."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pylstm.cell import check_layer_stack, get_cells
from pylstm.errors import FormatError, InputError
from pylstm.formats import file_readers, layouts, sources
from pylstm.formats.catalog import EntryCatalog
from pylstm.formats.common import limits, read_options
from pylstm.formats.common.byte_ranges import SourceFiles
from pylstm.formats.common.entries import Entry, EntryInfo, SourceItems
from pylstm.formats.common.messages import wrap_parse_errors
from pylstm.formats.common.read_options import ReadOptions
from pylstm.formats.keras.tree import LayerNode
from pylstm.formats.named_arrays import NamedArrays
from pylstm.kind import STANDALONE_KINDS


def inspect_source(source: Any, keywords: Mapping[str, Any]) -> list[EntryInfo]:
    options = read_options.parse_read_options(keywords)
    with open_source(source, options) as (items, _):
        catalog = EntryCatalog(items, options.format)
        entries = [_try_build_entry(catalog, entry, options) for entry in catalog.entries]
        if all(item.problem for item in entries):
            raise FormatError(entries[0].problem)
        return entries


def read_entry(source: Any, name: str | Sequence[str] | None, keywords: Mapping[str, Any]) -> EntryInfo:
    options = read_options.parse_read_options(keywords)
    names: list[Any] = list(name) if isinstance(name, list | tuple) else [name]
    if name is not None and not (names and all(isinstance(part, str) for part in names)):
        raise InputError(f"name must be a string or a non-empty list of strings, got {name!r}.")
    with open_source(source, options) as (items, source_files):
        catalog = EntryCatalog(items, options.format)
        built = [_build_entry(catalog, entry, options) for entry in [catalog.select_entry(part) for part in names]]
        read_options.require_confirmation([assumed for _, assumed in built], options)
        parts = [part for part, _ in built]
        stacked = EntryInfo.from_parts(parts)
        check_layer_stack(stacked.layers)
    origin = tuple(origin_name for part in parts for origin_name in part.origin)
    outside = tuple(item for item in parts[0].outside if all(item in part.outside for part in parts[1:]))
    return replace(
        parts[0], **vars(stacked), origin=origin, outside=outside, unconfirmed=(), files=tuple(source_files.paths)
    )


def read_tensors(source: Any) -> NamedArrays:
    with ExitStack() as stack:
        items, _ = stack.enter_context(open_source(source))
        return NamedArrays(
            layouts.decode_tensors(file_readers.get_tensors(items)), _describe_source(source), stack.pop_all()
        )


@contextmanager
def open_keras_model(source: Any) -> Iterator[tuple[LayerNode | None, Iterable[Path]]]:
    """Yield the layer tree, or None without a Keras configuration, and the paths of the files opened so far."""
    with open_source(source) as (items, source_files):
        parse_model = file_readers.get_keras_model_parser(items)
        yield parse_model() if parse_model else None, source_files.paths


@contextmanager
def open_source(source: Any, options: ReadOptions | None = None) -> Iterator[tuple[SourceItems, SourceFiles]]:
    """Yield the items of the source's reader while its files are open. Errors are prefixed with the source's name."""
    scan = sources.get_scanner(source, options or read_options.parse_read_options({}))
    with wrap_parse_errors(_describe_source(source)), SourceFiles() as source_files:
        yield scan(source_files), source_files


def _describe_source(source: Any) -> str:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else f"The {type(source).__name__}"


def _build_entry(catalog: EntryCatalog, entry: Entry, options: ReadOptions) -> tuple[EntryInfo, Mapping[str, Any]]:
    """The entry with the caller's overrides applied, and the options that its source does not record."""
    with wrap_parse_errors(f"{entry.kind.name} {entry.name!r}"):
        parsed, outside = catalog.build_entry(entry)
        if any(layer.kind not in STANDALONE_KINDS for layer in parsed.layers):
            raise FormatError("The layer is a plain RNN, which runs only inside a whole Keras model (load_model).")
        keras_layer_count = len(entry.origin) if entry.format == "keras" else 0
        layers, assumed, time_major = read_options.apply_overrides(parsed, options.overrides, keras_layer_count)
        limits.check_limit(len(get_cells(layers)), limits.MAX_CELLS, "The number of cells")
        check_layer_stack(layers)
    time_major = time_major if options.time_major is None else options.time_major
    unconfirmed = tuple(read_options.get_unconfirmed(parsed.assumed, options))
    info = EntryInfo(
        tuple(layers), entry.name, assumed, time_major, entry.format, None, entry.origin, outside, unconfirmed
    )
    return info, parsed.assumed


def _try_build_entry(catalog: EntryCatalog, entry: Entry, options: ReadOptions) -> EntryInfo:
    try:
        return _build_entry(catalog, entry, options)[0]
    except FormatError as error:
        return EntryInfo((), entry.name, format=entry.format, problem=str(error), expected_kind=entry.kind)
