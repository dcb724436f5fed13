"""Saves random Keras models in every format. Each entry that pylstm finds must match Keras or be rejected.

    python -m tests.deep.keras_readers keras 50 [FIRST_SEED]        # or tf_keras

It also fails if a recurrent layer is in no entry, or if any other layer gets tensors that are not its own. Entries
run in the tests' float64 reference, so this needs no native module and runs under any Python that TensorFlow supports.
"""

import pickle
import sys
import tempfile
import warnings
from collections import Counter
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import tensorflow as tf

import pylstm
from pylstm.formats import reading
from tests import oracle
from tests.deep.keras_builder import generate_models

WEIGHTS_ONLY = ("m.weights.h5", "weights.h5", "checkpoint/m")
SAVE_OPTIONS = {"unzipped": {"zipped": False}, "saved_model": {"save_traces": False}}


def save_model(model, format, directory):
    path = directory / format
    if format == "live":
        return model
    if format == "m.pkl":
        path.write_bytes(pickle.dumps(model))
    elif format in WEIGHTS_ONLY:
        model.save_weights(str(path))
    else:
        model.save(str(path), **SAVE_OPTIONS.get(format, {}))
    return path


def list_formats(keras, seed):
    common = ["live", "m.keras", "m.h5", "m.pkl", "m.weights.h5"]
    if hasattr(keras, "ops"):
        return [*common, "unzipped"]
    return [*common, "weights.h5", "checkpoint/m"] + ["saved_model"] * (seed % 3 == 0)  # which takes seconds


def stores_state(format, source):
    """Whether a stateful layer's current state is in the source. Some versions omit it from a SavedModel."""
    if format != "saved_model":
        return format == "live"
    return any("/states/" in name for name, _ in tf.train.list_variables(str(source / "variables" / "variables")))


def get_directions(layer):
    return [layer.forward_layer, layer.backward_layer] if hasattr(layer, "forward_layer") else [layer]


def get_cells(layer):
    return [cell for direction in get_directions(layer) for cell in getattr(direction.cell, "cells", [direction.cell])]


def get_depth(layer):
    return 1 if hasattr(layer, "forward_layer") else len(get_cells(layer))


def matches_calls(layers, calls):
    """Whether `layers` map the first call's input to each call's output in turn."""
    x, layers = calls[0].x, list(layers)
    if sum(get_depth(call.layer) for call in calls) != len(layers):
        return False
    for call in calls:
        weights = pylstm.Weights([layers.pop(0) for _ in range(get_depth(call.layer))])
        state_sizes = len(weights.kind.state_names), weights.output_size
        if call.state and (len(call.state), call.state[0].shape[1]) != state_sizes:
            return False
        state = call.state and tuple(tensor[None] for tensor in call.state)
        x = oracle.run_reference(weights, x, state[0] if state and weights.kind == "gru" else state)[0]
        actual = x if call.y.ndim == 3 else x[:, -1]
        if actual.shape != call.y.shape or not np.allclose(actual, call.y, rtol=1e-4, atol=2e-5):
            return False
    return True


def check_configured_entry(entry, calls):
    """Return the layers that `entry` matches. A name may belong to several layers, and a layer to several calls."""
    candidates = [[call for call in calls if call.layer.name == name] for name in entry.origin]
    chains = [chain for chain in product(*candidates) if matches_calls(entry.layers, chain)]
    assert chains, f"{entry.name} does not match"
    return [call.layer for chain in chains for call in chain]


def check_weights_only_entry(source, entry, keras, calls):
    """The entry must require confirmation, and must match once it is given the layer's options."""
    assert entry.unconfirmed, f"{entry.name} requires no confirmation"
    kernel = np.sort(entry.cells[0].W, axis=None)
    pairs = ((call, cell) for call in calls for cell in get_cells(call.layer))
    call, cell = next(pair for pair in pairs if np.array_equal(np.sort(pair[1].kernel.numpy(), axis=None), kernel))
    layer, options = call.layer, get_cell_options(keras, cell)
    if len(entry.cells) != len(get_cells(layer)):  # one cell of a stack
        expected = run_from_zero_state(keras.layers.RNN(cell, return_sequences=True), call)
    else:
        options |= {"merge": layer.merge_mode} if hasattr(layer, "forward_layer") else {"reverse": layer.go_backwards}
        expected = call if call.state else run_from_zero_state(layer, call)  # a weights file has no constant state
    weights = pylstm.read(source, name=entry.name, **options)
    assert matches_calls(weights.layers, [expected]), f"{entry.name} does not match"
    return [layer]


def get_cell_options(keras, cell):
    options = {"activation": cell.activation.__name__, "gate_activation": cell.recurrent_activation.__name__}
    if options["gate_activation"] == "hard_sigmoid":
        options["gate_activation"] += "_1/6" if hasattr(keras, "ops") else "_0.2"
    return options | ({"reset_after": cell.reset_after} if hasattr(cell, "reset_after") else {})


def run_from_zero_state(layer, call):
    if getattr(layer, "stateful", False):
        for state in tf.nest.flatten([direction.states for direction in get_directions(layer)]):
            state.assign(np.zeros(state.shape, np.float32))
    y = layer(call.x)
    return call._replace(layer=layer, state=None, y=np.array(y[0] if isinstance(y, list | tuple) else y))


def check_other_layers(source, model, counts):
    live_layers = list(model._flatten_layers())
    with reading.open_keras_model(source) as (root, _):
        for node in root.iter_descendants():
            if node.weight_roles and not node.class_name.endswith("Cell"):
                try:
                    arrays = node.load_arrays()
                except pylstm.FormatError:
                    counts["other layers rejected"] += 1
                    continue
                assert any(
                    all(np.array_equal(getattr(layer, role, None), array) for role, array in arrays.items())
                    for layer in live_layers
                    if (layer.name, type(layer).__name__) == (node.name, node.class_name)
                ), f"{node.name} has another layer's tensors"
                counts["other layers matched"] += 1


def inspect_source(source):
    try:
        return pylstm.inspect(source)
    except pylstm.FormatError as error:
        return [pylstm.formats.EntryInfo((), "all", problem=str(error))]


def check_source(source, format, entries, generated, calls, counts):
    matched_layers = []
    for entry in entries:
        counts["entries rejected" if entry.problem else "entries matched"] += 1
        if entry.problem:
            print(f"    rejected: seed {generated.seed}, {format}: {entry.problem[-200:]}")
        elif format in WEIGHTS_ONLY or "activation" in entry.unconfirmed:
            matched_layers += check_weights_only_entry(source, entry, generated.keras, calls)
        else:
            matched_layers += check_configured_entry(entry, calls)
    missed = [call.layer.name for call in calls if not any(call.layer is layer for layer in matched_layers)]
    assert not missed or any(entry.problem for entry in entries), f"{missed} are in no entry"
    if format not in WEIGHTS_ONLY and entries[0].name != "all":
        check_other_layers(source, generated.model, counts)


def check_model(generated, directory, counts):
    first_calls, sources = generated.record_calls(), {}
    for format in list_formats(generated.keras, generated.seed):
        try:
            sources[format] = save_model(generated.model, format, directory)
        except Exception:  # Keras cannot save every model in every format
            counts["not saved"] += 1
    entries = {format: inspect_source(source) for format, source in sources.items()}
    resumed_calls = generated.record_calls() if "stateful" in generated.features else first_calls
    for format, source in sources.items():
        counts["sources"] += 1
        calls = resumed_calls if stores_state(format, source) else first_calls
        try:
            check_source(source, format, entries[format], generated, calls, counts)
        except (AssertionError, pylstm.Error) as error:
            counts["WRONG"] += 1
            print(f"WRONG: seed {generated.seed}, {format}: {error}", flush=True)


def main(package, count, first_seed=0):
    warnings.simplefilter("ignore")
    keras, counts, features = import_module(package), Counter(), Counter()
    for _, generated in generate_models(keras, int(count), int(first_seed)):
        features.update(generated.features)
        with tempfile.TemporaryDirectory() as directory:
            check_model(generated, Path(directory), counts)
    print(f"{package} {keras.__version__}: {count} models {dict(features)}\n    {dict(counts)}")
    return bool(counts["WRONG"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
