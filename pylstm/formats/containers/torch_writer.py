"""Writes a dictionary of tensors as `torch.save` does, with no need for torch."""

from __future__ import annotations

import pickle
import pickletools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pylstm.formats.containers.archive import write_archive
from pylstm.formats.containers.torch import STORAGE_DTYPES

_KINDS = {dtype: kind for kind, dtype in STORAGE_DTYPES.items()}


def write_state_dict(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    stored = [array if array.dtype.name in _KINDS else array.astype(np.float32) for array in arrays.values()]
    items = b"".join(_encode_value(name) + _encode_tensor(str(k), stored[k]) for k, name in enumerate(arrays))
    members = {
        "data.pkl": pickle.PROTO + b"\2" + pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS + pickle.STOP,
        "byteorder": sys.byteorder.encode(),
        "version": b"3\n",
    }
    members |= {f"data/{k}": array.tobytes() for k, array in enumerate(stored)}
    write_archive({f"archive/{name}": data for name, data in members.items()}, path)


def _encode_tensor(key: str, array: np.ndarray) -> bytes:
    """`pickle` cannot reference a function that it cannot import, so emit the opcodes of the call directly."""
    kind = _encode_global("torch", f"{_KINDS[array.dtype.name]}Storage")
    storage = (
        _encode_tuple(_encode_value("storage"), kind, *map(_encode_value, (key, "cpu", array.size))) + pickle.BINPERSID
    )
    strides = (array.shape[1], 1) if array.ndim == 2 else (1,)
    hooks = _encode_global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _encode_tuple(storage, *map(_encode_value, (0, array.shape, strides, False)), hooks)
    return _encode_global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _encode_global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _encode_tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _encode_value(value: Any) -> bytes:
    """The operations that push a simple value: its own pickle, without the memo, the protocol and the stop."""
    return pickletools.optimize(pickle.dumps(value, protocol=2))[2:-1]
