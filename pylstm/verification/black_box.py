"""Running a reference model of unknown structure, as a function from x to y."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from pylstm.errors import InputError
from pylstm.support.arrays import is_array, to_host
from pylstm.verification.comparison import LENGTHS, ComparisonInput, SequenceOutput
from pylstm.weights import Weights


def create_default_input(weights: Weights, time_major: bool) -> np.ndarray:
    B, T = len(LENGTHS), max(LENGTHS)
    shape = (T, B) if time_major else (B, T)
    return np.random.default_rng(0).standard_normal((*shape, weights.input_size), np.float32)


def is_session(model: Any) -> bool:
    return hasattr(model, "get_inputs") and hasattr(model, "run")


def call_model(model: Any, x: Any) -> Any:
    """The model's y: a host array, or a list of them if x is a list."""
    if is_session(model):
        y = model.run(None, {model.get_inputs()[0].name: to_host(x, "x")})[0]
        return np.concatenate(y.swapaxes(0, 1), axis=-1) if y.ndim == 4 else y  # the operator's (T, D, B, H)
    if not callable(model):
        raise InputError(f"against must be a module, a session or a function, got {type(model).__name__}.")
    if (
        "torch" in sys.modules
        and isinstance(model, sys.modules["torch"].nn.Module)
        and not hasattr(model, "get_config")
    ):
        from pylstm.verification import torch_runtime

        result = torch_runtime.call_module(model, x)
    else:
        result = model(x)
    while isinstance(result, tuple | list) and result and not (_is_ragged(x) and _is_ragged(result)):
        result = result[0]
    return [to_host_array(y) for y in result] if _is_ragged(result) else to_host_array(result)


def to_sequences(x: Any, weights: Weights, time_major: bool) -> list[np.ndarray]:
    """x as a list of (T, I) arrays, none of them empty."""
    parts = (
        [to_host_array(part, "x") for part in x] if _is_ragged(x) else _unbatch_array(to_host_array(x, "x"), time_major)
    )
    I = weights.input_size
    if not parts or any(part.ndim != 2 or part.shape[1] != I or not len(part) for part in parts):
        shapes = [part.shape for part in parts] if _is_ragged(x) else to_host_array(x, "x").shape
        raise InputError(f"x must be (T, {I}), a batch of those or a list of them, with T > 0, got {shapes}.")
    return [np.ascontiguousarray(part, np.float32) for part in parts]


def split_by_sequence(
    x: Any, y: Any, weights: Weights, time_major: bool
) -> tuple[ComparisonInput, list[SequenceOutput]]:
    """Split x and y into one input and one output per sequence."""
    xs = to_sequences(x, weights, time_major)
    if isinstance(y, list) or y.ndim < np.ndim(x):  # a list, or only the last step
        ys = list(y if isinstance(y, list) else np.atleast_2d(y))
    else:
        ys = _unbatch_array(y, time_major)
    if len(ys) != len(xs):
        raise InputError(f"x has {len(xs)} sequences, but the reference's y has {len(ys)}. Check time_major.")
    return ComparisonInput(xs, [None] * len(xs)), [SequenceOutput(y) for y in ys]


def _is_ragged(value: Any) -> bool:
    return isinstance(value, list) and all(is_array(part) and part.ndim == 2 for part in value)


def _unbatch_array(array: np.ndarray, time_major: bool) -> list[np.ndarray]:
    return list(array.swapaxes(0, 1) if time_major else array) if array.ndim == 3 else [array]


def to_host_array(value: Any, name: str = "the reference's y") -> np.ndarray:
    return to_host(value.detach() if hasattr(value, "detach") else value, name)
