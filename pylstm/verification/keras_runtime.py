"""Running an LSTM or a GRU in Keras."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from pylstm.cell import Cell
from pylstm.errors import InputError
from pylstm.formats import EntryInfo
from pylstm.formats.common.capabilities import has_bias
from pylstm.kind import Kind
from pylstm.support.arrays import to_host
from pylstm.verification import keras_files
from pylstm.verification.comparison import Runtime, RuntimeUnavailableError, SequenceOutput, State, chain_runtimes
from pylstm.weights import Weights

if not find_spec("tensorflow"):  # Keras's default, without which it cannot be imported
    os.environ.setdefault("KERAS_BACKEND", "jax" if find_spec("jax") else "torch")
import keras

NAME = f"Keras {keras.__version__}"
# The layer arguments that affect the output
SETTINGS = ("units", "activation", "recurrent_activation", "use_bias", "go_backwards", "reset_after")
CLASSES = {Kind.LSTM: keras.layers.LSTM, Kind.GRU: keras.layers.GRU}


def wrap_layer(layer: Any, weights: Weights) -> Runtime | None:
    """The runtime of a live `LSTM`, `GRU` or `Bidirectional`, and None for anything else."""
    directions = _get_directions(layer)
    if not all(type(direction) in CLASSES.values() for direction in directions):
        return None
    if any(type(direction) is not CLASSES[weights.kind] for direction in directions):
        raise InputError(f"The two models differ in kind: lstm is {weights!r}, but against is {layer.name!r}.")
    if not layer.weights:
        raise InputError(f"against is the Keras layer {layer.name!r}, which has no weights yet. Build it first.")
    reference_sizes = [(direction.cell.kernel.shape[0], direction.units) for direction in directions]
    if reference_sizes != [(cell.input_size, cell.hidden_size) for cell in weights.cells]:
        raise InputError(
            f"The two models differ in size: lstm is {weights!r}, but against has (I, H) = {reference_sizes}."
        )
    return _copy_layer(layer)


def load_source(path: Path, entry: EntryInfo) -> Runtime:
    """Stock layers with the file's own settings and arrays. `load_model` would import what the file names."""
    runtimes = []
    for settings, merge, arrays in keras_files.read_layers(path, entry):
        for direction in settings:
            if direction["recurrent_activation"] == "hard_sigmoid_0.2":
                direction["recurrent_activation"] = lambda x: keras.ops.clip(0.2 * x + 0.5, 0, 1)
        runtimes.append(_create_runtime(settings, merge, arrays))
    return chain_runtimes(runtimes, [len(layer.cells) for layer in entry.layers])


def load_target(path: Path, weights: Weights) -> Runtime:
    """The model that Keras loads or, for a weights-only file, default layers with those weights."""
    if path.name.endswith(".weights.h5"):
        model = keras.Sequential([keras.Input((None, weights.input_size))])
        for layer in weights.layers:
            first, *second = map(_create_default_layer, layer.cells)
            model.add(keras.layers.Bidirectional(first, backward_layer=second[0]) if second else first)
        model.load_weights(path)
    elif path.suffix in (".keras", ".h5", ".hdf5"):
        model = keras.saving.load_model(path, compile=False)
    else:
        raise RuntimeUnavailableError("Keras opens no file with that suffix")
    return chain_runtimes(
        [_copy_layer(layer) for layer in model.layers], [len(_get_directions(layer)) for layer in model.layers]
    )


def _create_default_layer(cell: Cell) -> Any:
    settings = {"units": cell.hidden_size, "use_bias": has_bias(cell), "go_backwards": cell.reverse}
    form = {"reset_after": cell.reset_after} if cell.kind == Kind.GRU else {}
    return _create_layer(settings | form, return_sequences=True)


def _create_layer(settings: Mapping[str, Any], **options: Any) -> Any:
    """Only a GRU has `reset_after`."""
    return CLASSES[Kind.GRU if "reset_after" in settings else Kind.LSTM](**settings, **options)


def _get_directions(layer: Any) -> list[Any]:
    return [layer.forward_layer, layer.backward_layer] if isinstance(layer, keras.layers.Bidirectional) else [layer]


def _copy_layer(layer: Any) -> Runtime:
    settings = [
        {key: getattr(direction, key) for key in SETTINGS if hasattr(direction, key)}
        for direction in _get_directions(layer)
    ]
    return _create_runtime(settings, getattr(layer, "merge_mode", None), layer.get_weights())


def _create_runtime(settings: Sequence[Mapping[str, Any]], merge: str | None, arrays: Sequence[np.ndarray]) -> Runtime:
    """A float32 layer that returns every step and its state."""
    forward, *backward = (
        _create_layer(direction, return_sequences=True, return_state=True, dtype="float32") for direction in settings
    )
    layer = keras.layers.Bidirectional(forward, merge or "concat", backward_layer=backward[0]) if backward else forward
    layer.build((None, None, len(arrays[0])))
    layer.set_weights([np.asarray(array, np.float32) for array in arrays])
    return partial(_run_layer, layer)


def _run_layer(layer: Any, x: np.ndarray, state: State | None) -> SequenceOutput:
    assert state is not None
    start = [keras.ops.convert_to_tensor(vector[None]) for pair in zip(*state, strict=True) for vector in pair]
    y, *finals = (to_host(part, "Keras's result")[0] for part in layer(np.array(x[None]), initial_state=start))
    return SequenceOutput(y, tuple(finals[k :: len(state)] for k in range(len(state))))
