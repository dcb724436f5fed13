"""Keras 1 stored one tensor per gate, such as `lstm_1/lstm_1_W_i`."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import partial

import numpy as np

from pylstm.formats.common.tensor_reader import TensorReader
from pylstm.formats.common.tensors import Tensor, Tensors
from pylstm.formats.keras import roles
from pylstm.formats.keras.tree import Version

_TENSOR_NAME_PATTERN = re.compile(r"(?P<path>.*/.*)_(?P<key>[WUb](_[ifcozrh])?)(:0)?")


def fuse_gate_tensors(tensors: Tensors, version: Version) -> tuple[Tensors, Version]:
    """Return `tensors` with per-gate tensors concatenated under their Keras 2 names, and the inferred version."""
    matches = {name: match for name in tensors if (match := _TENSOR_NAME_PATTERN.fullmatch(name))}
    cells: dict[str, Tensors] = defaultdict(dict)
    for name, match in matches.items():
        cells[match["path"]][match["key"]] = tensors[name]
    # Other libraries use the fused names W, U and b with other gate orders, so those also require version 1.
    cells = {
        path: cell_tensors
        for path, cell_tensors in cells.items()
        if {"U_f", "U_z"} & cell_tensors.keys() or ("U" in cell_tensors and version[:1] == (1,))
    }
    renamed = {
        name: tensor for name, tensor in tensors.items() if name not in matches or matches[name]["path"] not in cells
    }
    for path, cell_tensors in cells.items():
        gates = "zrh" if "U_z" in cell_tensors else "ifco"
        for letter, role in zip("WUb", roles.CELL_ROLES, strict=True):
            *rows, width = cell_tensors.get(f"{letter}_{gates[1]}", Tensor.make_unreadable("")).shape or (0,)
            concatenated = Tensor(
                (*rows, len(gates) * width), partial(_concatenate_gates, cell_tensors, path, letter, gates)
            )
            renamed[f"{path}/{role}"] = cell_tensors.get(letter, concatenated)
    return renamed, (1,) if cells else version


def _concatenate_gates(tensors: Tensors, path: str, letter: str, gates: str) -> np.ndarray:
    parts = TensorReader(tensors, f"{path}_")
    return np.concatenate([parts.read_tensor(f"{letter}_{gate}") for gate in gates], axis=-1)
