"""The mapping that `read_tensors` returns."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import numpy as np

from pylstm.formats.common.messages import wrap_parse_errors
from pylstm.formats.common.tensors import Tensors, format_shapes
from pylstm.support.locks import CallLock


class NamedArrays(Mapping[str, np.ndarray]):
    """Read-only arrays by name. Each is read on first access, and cached."""

    def __init__(self, tensors: Tensors, source_name: str, files: ExitStack) -> None:
        self._tensors, self._source_name = tensors, source_name
        self._arrays: dict[str, np.ndarray] = {}
        self._lock = CallLock()  # the tensors of a file share one file position
        weakref.finalize(self, files.close)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._lock.run(self._get_or_load, name)

    def _get_or_load(self, name: str) -> np.ndarray:
        tensor = self._tensors[name]
        with wrap_parse_errors(f"{self._source_name}: Tensor {name!r}"):
            if name not in self._arrays:
                array = tensor.load().view()
                array.flags.writeable = False
                self._arrays[name] = array
            return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"NamedArrays({format_shapes(self._tensors)})"
