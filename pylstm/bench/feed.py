"""The inputs of a whole model from a file, and random inputs for an ONNX model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pylstm.datasets.numpy_files import open_arrays
from pylstm.errors import InputError
from pylstm.formats.common.messages import format_names

_BATCH_AXIS = re.compile(r".*batch.*|[bn]", re.IGNORECASE)
_FLOATS = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
INPUT_ADVICE = "Save real inputs with numpy.savez, each under its name, and pass the file with --input."


def read_feed(path: str, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The arrays of a .npz file by name. For a model with one input, a file's only array may have any name."""
    with open_arrays(Path(path)) as arrays:
        feed = {name: array.read_all() for name, array in arrays.items()}
    if len(names) == len(feed) == 1:
        return dict(zip(names, feed.values(), strict=True))
    if missing := [name for name in names if name not in feed]:
        raise InputError(
            f"{path} must contain the model's inputs {format_names(names)}, but lacks {format_names(missing)}."
        )
    return feed


def create_random_feed(
    inputs: Sequence[Any], batch: int, steps: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Standard normal values. A dynamic axis has size `batch` if it has a batch-like name, and otherwise `steps`."""
    feed: dict[str, np.ndarray] = {}
    for value in inputs:
        if value.type not in _FLOATS:
            raise InputError(f"Input {value.name!r} is a {value.type}, but random input must be float. {INPUT_ADVICE}")
        shape = [
            axis if isinstance(axis, int) else batch if _BATCH_AXIS.fullmatch(axis or "") else steps
            for axis in value.shape
        ]
        feed[value.name] = np.array(rng.standard_normal(shape), _FLOATS[value.type])
    return feed
