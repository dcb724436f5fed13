"""Reads the tensors of one entry, and checks that all of them are used."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common.entries import UnsupportedLayer
from pylstm.formats.common.messages import format_names, wrap_parse_errors
from pylstm.formats.common.tensors import Tensor, Tensors
from pylstm.kind import STANDALONE_KINDS, Kind
from pylstm.support.arrays import is_float

UNSUPPORTED_GRU = "a GRU, and pylstm does not read GRUs from this format"


class TensorReader:
    """Reads tensors by name, and tracks the unread ones."""

    def __init__(self, tensors: Tensors, prefix: str = "") -> None:
        self.unread, self.prefix = dict(tensors), prefix

    def __contains__(self, name: str) -> bool:
        return name in self.unread

    def read_tensor(self, name: str, require_float: bool = True) -> np.ndarray:
        if name not in self.unread:
            raise FormatError(f"The tensor {self.prefix + name!r} is missing.")
        with wrap_parse_errors(f"Tensor {self.prefix + name!r}"):
            array = self.unread.pop(name).load()
            return require_float_weights(array) if require_float else array

    def read_optional(self, name: str) -> np.ndarray | None:
        return self.read_tensor(name) if name in self else None

    def ignore_tensors(self, *names: str) -> None:
        for name in names:
            self.unread.pop(name, None)

    def require_all_read(self) -> None:
        if self.unread:
            names = format_names(self.prefix + name for name in self.unread)
            raise FormatError(
                f"A standard cell does not have these tensors: {names}. Ignoring them would change the output."
            )


class PrefixIndex:
    """Finds the tensors whose names start with a prefix, by binary search."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self._names = tensors, sorted(tensors)

    def get_by_prefix(self, prefix: str) -> Tensors:
        """The tensors whose names start with `prefix`, keyed by the rest of the name."""
        return dict(self._iterate_prefix(prefix))

    def _iterate_prefix(self, prefix: str) -> Iterator[tuple[str, Tensor]]:
        for k in range(bisect_left(self._names, prefix), len(self._names)):
            if not self._names[k].startswith(prefix):
                return
            yield self._names[k][len(prefix) :], self._tensors[self._names[k]]


def require_float_weights(array: np.ndarray) -> np.ndarray:
    """Integer weights are quantized values, which cannot be used without their scales."""
    if not is_float(array.dtype):
        raise FormatError(f"Weights must be floating-point numbers, got {array.dtype}.")
    return array


def infer_kind(gate_rows: int, width: int) -> Kind | None:
    """The kind of cell whose recurrent matrix, without a projection, is (gate_rows, width)."""
    return next((kind for kind in STANDALONE_KINDS if gate_rows == len(kind.gates) * width), None)


def identify_unsupported_layer(name: str, gate_rows: int, width: int) -> UnsupportedLayer | None:
    """For a layout without GRU support: describe a layer whose recurrent matrix has fewer than four gates."""
    description = {width: "a plain RNN", 3 * width: UNSUPPORTED_GRU}.get(gate_rows)
    return UnsupportedLayer(name, description) if description else None


def natural_sort_key(name: str) -> list[tuple[int, str]]:
    """A sort key under which lstm_2 comes before lstm_10."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]
