"""Keras 2.2.3 to 2.3.1 pickle a model's .h5 group hierarchy as nested dictionaries, with each array pickled again."""

from __future__ import annotations

import json
from typing import Any

from pylstm.formats.common import limits
from pylstm.formats.common.entries import SourceItems
from pylstm.formats.common.tensors import Tensor, Tensors
from pylstm.formats.containers import pickled_arrays, unpickler
from pylstm.formats.containers.unpickler import PickledDict, PickledList
from pylstm.formats.keras import files


def find_entries(state: PickledDict, limiter: limits.ResourceLimiter) -> SourceItems:
    groups = _PickledGroups(state, limiter)
    config = json.loads(groups.get_string("", "model_config"))
    return files.find_in_groups(groups, config, groups.get_string("", "keras_version"))


class _PickledGroups:
    """Implements the interface of `hdf5.File`."""

    def __init__(self, state: PickledDict, limiter: limits.ResourceLimiter) -> None:
        self.tensors: Tensors = {}
        self.groups: dict[str, dict[str, Any]] = {}
        self._limiter = limiter
        self._add_group(state, "", 0)

    def get_strings(self, group: str, attribute: str) -> list[str]:
        value = self.groups.get(group, {}).get(attribute, PickledList())
        items = value if isinstance(value, PickledList) else [value]
        return [pickled_arrays.to_byte_range(item, self._limiter).read_metadata().decode() for item in items]

    def get_string(self, group: str, attribute: str) -> str:
        return "".join(self.get_strings(group, attribute))

    def _add_group(self, group: PickledDict, path: str, depth: int) -> None:
        limits.check_limit(depth, limits.MAX_DEPTH, "The depth of nesting")
        self.groups[path] = group
        for key, value in group.items():
            self._limiter.count_steps()
            name = f"{path}/{key}".lstrip("/")
            if isinstance(value, PickledDict):
                self._add_group(value, name, depth + 1)
            elif f"_{key}_pickled" in group:
                array = unpickler.load_pickle(pickled_arrays.to_byte_range(value, self._limiter))
                tensor = pickled_arrays.to_tensor(array, self._limiter)
                self.tensors[name] = tensor or Tensor.make_unreadable(f"The pickled value {name!r} is not an array.")
