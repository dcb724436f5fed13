"""Parsing of lengths and offsets, which may have any numeric dtype and be on the host or the GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from pylstm.errors import InputError
from pylstm.support.arrays import is_float, to_host

_TOLERANCE = 1e-3  # the maximum distance of a floating-point count from an integer
_MAX_COUNT = 2**62  # larger than any array, and leaves headroom for int64 addition


def parse_lengths(value: Any) -> np.ndarray:
    """One length for each sequence, as a new int64 array."""
    lengths = _parse_integers(value, "lengths")
    if lengths.sum(dtype=np.float64) > _MAX_COUNT:
        raise InputError(f"lengths sum to {lengths.sum(dtype=np.float64):.3g} steps, above the maximum of 2**62.")
    return lengths


def parse_offsets(value: Any) -> np.ndarray:
    """The B + 1 boundaries of B sequences, as a new int64 array."""
    offsets = _parse_integers(value, "offsets")
    if not len(offsets) or offsets[0]:
        received = f"offsets[0] is {offsets[0]}" if len(offsets) else "it is empty"
        raise InputError(f"offsets must start at 0, but {received}.")
    decreases = offsets[1:] < offsets[:-1]
    if decreases.any():
        k = decreases.argmax()
        raise InputError(f"offsets must not decrease, but offsets[{k}:{k + 2}] is {offsets[k : k + 2].tolist()}.")
    return offsets


def _parse_integers(value: Any, name: str) -> np.ndarray:
    array = to_host(value, name)
    if array.ndim != 1 or array.dtype.kind == "b":
        raise InputError(f"{name} must be a 1-D array of integers, but it has dtype {array.dtype} and {array.shape}.")
    if is_float(array.dtype):
        array = _round_to_integers(array, name)
    if len(array) and (array[array.argmin()] < 0 or int(array[array.argmax()]) > _MAX_COUNT):  # faster than min and max
        _reject_invalid(array < 0, array, name, "cannot be negative")
        _reject_invalid(array == array.max(), array, name, "must be at most 2**62")
    return array.astype(np.int64)


def _round_to_integers(array: np.ndarray, name: str) -> np.ndarray:
    import ml_dtypes

    values = array.astype(np.float64)
    _reject_invalid(~np.isfinite(values), values, name, "must be an integer")
    rounded = np.rint(values)
    _reject_invalid(np.abs(values - rounded) > _TOLERANCE, values, name, "must be an integer")
    max_exact_integer = 2 ** (ml_dtypes.finfo(array.dtype.type).nmant + 1)
    _reject_invalid(
        rounded > max_exact_integer,
        values,
        name,
        f"{array.dtype.name} represents integers only up to {max_exact_integer}. Pass an int dtype",
    )
    return rounded


def _reject_invalid(invalid: np.ndarray, array: np.ndarray, name: str, rule: str) -> None:
    if invalid.any():
        k = invalid.argmax()
        raise InputError(f"{name}[{k}] is {array[k]}, but {rule}.")
