"""Paddle's `nn.LSTM` and `nn.GRU`. They have torch's names and layout, and store each tensor again under its cell.

The projection exists only under the cell, as `weight_ho`, and is the transpose of torch's.
"""

from __future__ import annotations

import pickle
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pylstm.cell import Layer
from pylstm.errors import FormatError
from pylstm.formats import torch
from pylstm.formats.common.entries import Entry, SourceItems
from pylstm.formats.common.tensors import PADDLE_NAME_TABLE, Tensor, Tensors, parse_dtype
from pylstm.formats.common.torch_names import WeightName
from pylstm.formats.torch import writer as torch_writer

_CELL_TENSOR = re.compile(
    r"(?P<prefix>.*?[./])??(?:(?P<layer>\d+)\.)?(?P<cell>cell|cell_fw|cell_bw)\.(?P<role>weight_(ih|hh|ho)|bias_(ih|hh))"
)


def is_paddle(tensors: Tensors) -> bool:
    """Whether a tensor name shows Paddle's per-cell copy, its projection or its name table."""
    for name in tensors:
        match = _CELL_TENSOR.fullmatch(name)
        if name.endswith(("weight_ho", PADDLE_NAME_TABLE)) or (
            match and match["layer"] and _get_torch_name(match) in tensors
        ):
            return True
    return False


def decode_tensors(tensors: Tensors) -> Tensors:
    """Remove the name table, and decode uint16 as bfloat16, which Paddle stores that way."""
    return {
        name: t._replace(load=partial(_decode_tensor, t))
        for name, t in tensors.items()
        if not name.endswith(PADDLE_NAME_TABLE)
    }


def find_entries(tensors: Tensors) -> SourceItems:
    renamed = decode_tensors(tensors)
    for name in list(renamed):
        torch_name, match = name.replace("weight_ho", "weight_hr"), _CELL_TENSOR.fullmatch(name)
        if match and match["layer"] and f"{match['prefix'] or ''}weight_ih_l0" in tensors:
            torch_name = _get_torch_name(match)
        elif match and match["cell"] != "cell":  # nn.BiRNN
            torch_name = name[: match.start("cell")] + str(WeightName(match["role"], 0, match["cell"] == "cell_bw"))
        if torch_name != name:
            tensor = renamed.pop(name).transpose_lazily() if name.endswith("weight_ho") else renamed.pop(name)
            torch_name = torch_name.replace("weight_ho", "weight_hr")
            renamed[torch_name] = renamed.get(torch_name, tensor)._replace(
                load=partial(_load_matching_copies, renamed.get(torch_name), tensor, name)
            )
    for entry in torch.find_entries(renamed, "paddle"):
        if isinstance(entry, Entry) and f".{entry.name}".endswith(".cell"):  # of nn.RNN, which may run in reverse
            entry = entry.with_assumptions({"reverse": False})
        yield entry


def export_arrays(layers: Sequence[Layer]) -> dict[str, np.ndarray]:
    """The state dict of a Paddle layer. Absent biases are zeros: Paddle's CPU kernel crashes without them."""
    arrays = {}
    for name, tensor in torch_writer.get_parameters(layers, "paddle", include_biases=True).items():
        role, k, reverse = name
        cell = ("cell_bw" if reverse else "cell_fw") if layers[0].bidirectional else "cell"
        if role == "weight_hr":
            arrays[f"{k}.{cell}.weight_ho"] = tensor.T.copy()
        else:
            arrays[str(name)] = arrays[f"{k}.{cell}.{role}"] = tensor
    return arrays


def write_file(layers: Sequence[Layer], path: Path) -> None:
    arrays = {name: _encode_array(array) for name, array in export_arrays(layers).items()}
    with open(path, "wb") as file:
        _Pickler(file, protocol=4).dump({**arrays, PADDLE_NAME_TABLE: {name: name for name in arrays}})


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy 2 would reference a module that does not exist in NumPy 1, which Paddle 2 requires."""
        return (np.ndarray, ((0,),), value.__reduce__()[2]) if isinstance(value, np.ndarray) else NotImplemented


def _encode_array(array: np.ndarray) -> np.ndarray:
    if array.dtype.name == "bfloat16":
        return array.view(np.uint16)
    return array if array.itemsize > 1 else array.astype(np.float32)


def _decode_tensor(tensor: Tensor) -> np.ndarray:
    array = tensor.load()
    return array.view(parse_dtype("bfloat16")) if array.dtype == np.uint16 else array


def _get_torch_name(match: re.Match[str]) -> str:
    return (match["prefix"] or "") + str(WeightName(match["role"], int(match["layer"]), match["cell"] == "cell_bw"))


def _load_matching_copies(layer_copy: Tensor | None, cell_copy: Tensor, name: str) -> np.ndarray:
    array = cell_copy.load()
    if layer_copy and (layer_copy.shape != cell_copy.shape or layer_copy.load().tobytes() != array.tobytes()):
        raise FormatError(f"Paddle stores each tensor twice, but the copy {name!r} differs.")
    return array
