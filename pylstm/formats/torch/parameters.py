"""The value of a torch parameter that training stored in another form: weight norm, weight drop or pruning."""

from __future__ import annotations

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common import torch_names
from pylstm.formats.common.entries import Assumption
from pylstm.formats.common.tensor_reader import TensorReader
from pylstm.formats.common.tensors import Tensors


def relocate_raw_weights(tensors: Tensors) -> Tensors:
    """fastai stores a weight-dropped tensor's original on the wrapper, whose `module` attribute is the LSTM."""
    moved = {}
    for name, tensor in tensors.items():
        stored = name.endswith("_raw") and torch_names.parse_name(name)
        if stored and f"{stored.prefix}module.weight_ih_l0" in tensors:
            name, tensor = f"{stored.prefix}module.{stored.weight}_raw", tensor._replace(owner=None)
        moved[name] = tensor
    return moved


def resolve_weight_drop(reader: TensorReader, is_called_directly: bool) -> dict[str, Assumption]:
    """Where a module has both NAME and NAME_raw, remove the one that it does not use from `reader`.

    Weight drop overwrites NAME with NAME_raw after dropout. That takes a wrapper or a hook, so a module that
    `is_called_directly` uses NAME. If the values are unrelated, the choice of NAME_raw is returned as an assumption.
    """
    assumptions = {}
    for name in [name for name in reader.unread if f"{name}_raw" in reader and torch_names.parse_name(name)]:
        if is_called_directly:
            reader.ignore_tensors(f"{name}_raw")
        elif not _is_dropout_of(reader.read_tensor(name), reader.unread[f"{name}_raw"].load()):
            assumptions["weight_drop"] = Assumption(
                f"the module uses {name}_raw, as weight drop does, although {name} is not a copy of it (to use {name}, "
                "delete the other from dict(read_tensors(source)) and pass that)"
            )
    return assumptions


def _is_dropout_of(weight: np.ndarray, raw: np.ndarray) -> bool:
    """Whether `weight` equals `raw`, or has some elements set to 0 and all others multiplied by one factor above 1."""
    if weight.shape != raw.shape:
        return False
    tolerance, kept = 1e-5 if weight.itemsize >= 4 else 2e-2, weight != 0
    with np.errstate(all="ignore"):
        scales = weight[kept].astype(np.float64) / raw[kept].astype(np.float64)
    if not scales.size:
        return True
    has_dropped = raw[~kept].any()
    return np.allclose(scales, scales[0], tolerance) and scales[0] >= 1 and bool(scales[0] > 1) == has_dropped


def read_parameter(reader: TensorReader, name: str) -> np.ndarray:
    """The value that the forward pass uses, for any reparametrization."""
    if f"{name}_raw" in reader:  # weight drop
        return reader.read_tensor(f"{name}_raw")
    if f"{name}_orig" in reader and f"{name}_mask" in reader:  # pruning
        original, mask = reader.read_tensor(f"{name}_orig"), reader.read_tensor(f"{name}_mask", require_float=False)
        return original * mask.reshape(original.shape).astype(original.dtype)
    for g, v in (
        (f"{name}_g", f"{name}_v"),
        (f"parametrizations.{name}.original0", f"parametrizations.{name}.original1"),
    ):
        if g in reader:
            return _apply_weight_norm(reader.read_tensor(g), reader.read_tensor(v))
    for stored in (f"{name}_orig", f"parametrizations.{name}.original"):
        if stored in reader:
            raise FormatError(
                f"{reader.prefix + stored!r} is the input of spectral norm or another parametrization, and not the "
                "weight. Pass the live module, or remove the parametrization before saving."
            )
    return reader.read_tensor(name)


def _apply_weight_norm(g: np.ndarray, v: np.ndarray) -> np.ndarray:
    """g * v / |v|, with the norm over the axes on which g has extent 1."""
    if g.ndim and (g.ndim != v.ndim or any(a not in (1, b) for a, b in zip(g.shape, v.shape, strict=True))):
        raise FormatError(f"Weight norm's g has shape {g.shape}, which does not broadcast to v's shape {v.shape}.")
    axes = tuple(axis for axis in range(v.ndim) if not g.ndim or g.shape[axis] == 1)
    weight = v.astype(np.float64)
    with np.errstate(all="ignore"):
        weight *= g.astype(np.float64) / np.sqrt(np.square(weight).sum(axes, keepdims=True))
        return weight.astype(np.float64 if v.dtype == np.float64 else np.float32)
