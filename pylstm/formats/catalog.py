"""The uniquely named entries of one open source, and the source's other tensors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property, partial
from itertools import islice

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats import layouts
from pylstm.formats.common.entries import (
    ContainerFormat,
    Entry,
    ParsedLayers,
    SourceItems,
    SourceTensors,
    UnsupportedLayer,
)
from pylstm.formats.common.messages import escape_control_characters, format_names
from pylstm.formats.common.tensors import Tensor, Tensors, format_shapes
from pylstm.kind import Kind

_MAX_OUTSIDE_NAMES = 1000  # per entry
_MAX_UNSUPPORTED_IN_MESSAGE = 8
_OPTIMIZER_STATE = re.compile(
    r"(^|/)(\w*optim\w*|opt_state)/|/(exp_avg|exp_avg_sq|momentum_buffer)$|/(Adam|Adagrad|Momentum|RMSProp)(_\d)?$"
)


class EntryCatalog:
    def __init__(self, items: SourceItems, format: str | None) -> None:
        self.entries: list[Entry] = []
        self._unsupported_layers: list[UnsupportedLayer] = []
        self._tensors: Tensors = {}
        self._loaded_names: set[str] = set()
        self._container_formats: list[str] = []
        self._add_items(items)
        if not self.entries:
            raise FormatError(self._describe_missing_entries())
        self._deduplicate_names()
        if format is not None:
            self._filter_by_format(format)

    def select_entry(self, name: str | None) -> Entry:
        """The entry whose name equals or contains `name`. Without a name, the source's only recurrent layer."""
        unsupported = {layer.name: layer.description for layer in self._unsupported_layers if layer.name}
        matches = [entry for entry in self.entries if entry.name == name]
        if not matches and name in unsupported:
            raise FormatError(f"{name!r} is {unsupported[name]}.")
        substring = _normalize_separators(name or "")
        matches = matches or [entry for entry in self.entries if substring in _normalize_separators(entry.name)]
        if len(matches) == 1 and not (name is None and unsupported):
            return matches[0]
        summary = _summarize_entries(matches or self.entries)
        if name is not None:
            problem = f"matches {summary}. Pass a longer part of the name" if matches else f"matches none of {summary}"
            raise FormatError(f"name={name!r} {problem}.")
        others = f" Also, {self._describe_unsupported_layers()}." if unsupported else ""
        can_stack = len({entry.kind for entry in matches}) < len(matches)
        stacking = ", or a list of names to stack layers of one kind" if can_stack else ""
        raise FormatError(f"The source has {summary}.{others} Pass name= to select an entry{stacking}.")

    def build_entry(self, entry: Entry) -> tuple[ParsedLayers, tuple[str, ...]]:
        """Read an entry's tensors. Also returns the names of the source's modules that the entry does not include."""
        self._loaded_names.clear()
        parsed = entry.build()
        outside = entry.outside() if entry.outside else self._list_unused_modules()
        return parsed, tuple(map(escape_control_characters, islice(outside, _MAX_OUTSIDE_NAMES)))

    def _list_unused_modules(self) -> Iterable[str]:
        used_modules = {_get_module_path(name) for name in self._loaded_names}
        return (name for name in self._module_paths if name not in used_modules) if used_modules else ()

    def _add_items(self, items: SourceItems) -> None:
        for item in items:
            if isinstance(item, SourceTensors):
                self._tensors |= item.tensors
                if item.search:
                    find_entries = item.search if callable(item.search) else layouts.find_entries
                    self._add_items(find_entries(self._track_loads(item.tensors)))
            elif isinstance(item, ContainerFormat):
                self._container_formats.append(item.name)
            elif isinstance(item, Entry):
                self.entries.append(item)
            elif isinstance(item, UnsupportedLayer):
                self._unsupported_layers.append(item)

    def _track_loads(self, tensors: Tensors) -> Tensors:
        return {
            name: tensor._replace(load=partial(self._load_tensor, name, tensor)) for name, tensor in tensors.items()
        }

    def _filter_by_format(self, format: str) -> None:
        """Keep the entries whose layout is `format`, or all of them if `format` names the container."""
        if matching := [entry for entry in self.entries if entry.format == format]:
            self.entries = matching
        elif format not in self._container_formats:
            formats = dict.fromkeys([*(entry.format for entry in self.entries), *self._container_formats])
            actual = " or ".join(map(repr, formats))
            raise FormatError(f"format is {format!r}, but the source's format is {actual}. Omit format to detect it.")

    def _load_tensor(self, name: str, tensor: Tensor) -> np.ndarray:
        self._loaded_names.add(name)
        return tensor.load()

    @cached_property
    def _module_paths(self) -> list[str]:
        """The modules or layers that have tensors, ignoring scalars (step counters, markers) and optimizer state."""
        names = (name for name, tensor in self._tensors.items() if tensor.shape and not _OPTIMIZER_STATE.search(name))
        return list(dict.fromkeys(map(_get_module_path, names)))

    def _deduplicate_names(self) -> None:
        name_counts = Counter[str]()
        for k, entry in sorted(enumerate(self.entries), key=lambda pair: pair[1].kind != Kind.LSTM):
            name_counts[name := escape_control_characters(entry.name) or str(entry.kind)] += 1
            self.entries[k] = entry._replace(name=name if name_counts[name] == 1 else f"{name}#{name_counts[name]}")

    def _describe_unsupported_layers(self) -> str:
        layers = self._unsupported_layers[:_MAX_UNSUPPORTED_IN_MESSAGE]
        return "; ".join(f"{repr(name) if name else 'the source'} is {description}" for name, description in layers)

    def _describe_missing_entries(self) -> str:
        if self._unsupported_layers:
            return f"No LSTM or GRU can be read: {self._describe_unsupported_layers()}."
        contents = f"Its tensors are {format_shapes(self._tensors)}" if self._tensors else "The source has no tensors"
        return f"No LSTM or GRU was recognised. {contents}."


def _summarize_entries(entries: list[Entry]) -> str:
    """For example, "1 GRU and 2 LSTMs: 'a', 'b', 'c'"."""
    counts = Counter(entry.kind.name for entry in entries)
    kinds = " and ".join(f"{count} {kind}{'s' * (count > 1)}" for kind, count in counts.items())
    return f"{kinds}: {format_names(entry.name for entry in entries)}"


def _normalize_separators(name: str) -> str:
    return name.replace("/", ".")


def _get_module_path(name: str) -> str:
    """The module path of "head.weight" is "head". A top-level tensor's path is its own name."""
    return re.sub(r"(?<=.)[./][^./]*$", "", name)
