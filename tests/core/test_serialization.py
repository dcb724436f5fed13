"""Pickles hold versioned data, and name only `pylstm.from_serialized`."""

import io
import pickle

import numpy as np
import pytest

import pylstm
from tests import models
from tests.compare import assert_identical

WEIGHTS = models.make_model(2, 3, 2, "both", activation="leaky_relu:0.1", peepholes=True)
OBJECTS = {
    "LSTM": lambda: pylstm.LSTM(WEIGHTS, precision="float64", threads=1),
    "GRU": lambda: pylstm.GRU(models.make_model(2, 3, **models.RESET_BEFORE)),
    "Weights": lambda: WEIGHTS,
    "Layer": lambda: WEIGHTS.layers[0],
    "Cell": lambda: WEIGHTS.cells[1],
    "Activation": lambda: WEIGHTS.cells[0].activation,
    "SequencePlan": lambda: pylstm.SequencePlan.from_lengths([2, 0, 3], reverse=True),
}


class RecordingUnpickler(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.globals = set()

    def find_class(self, module, name):
        self.globals.add(f"{module}.{name}")
        return super().find_class(module, name)


class UserLSTM(pylstm.LSTM):
    pass


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("type_name", OBJECTS)
def test_pickle_names_only_the_public_constructor(type_name, protocol):
    original = OBJECTS[type_name]()
    unpickler = RecordingUnpickler(pickle.dumps(original, protocol))
    loaded = unpickler.load()
    assert {name for name in unpickler.globals if "pylstm" in name} == {"pylstm.from_serialized"}
    assert type(loaded) is type(original) and repr(loaded) == repr(original)
    assert original.__reduce__()[1][0] == type_name


def test_version_1_field_names():
    """These names are a stored format. A change needs a new version and a migration."""
    build, W, R = pylstm.from_serialized, models.random_normal(8, 3), models.random_normal(8, 2)
    activation = build("Activation", 1, {"name": "elu", "alpha": 0.5, "beta": 0.0})
    cell = build("Cell", 1, {"R": R, "W": W, "activation": activation, "kind": "lstm", "reverse": True})
    layer = build("Layer", 1, {"cells": (cell,), "merge": "concat", "flip_output": False})
    weights = build("Weights", 1, {"layers": (layer,), "name": "", "assumptions": {}})
    lstm = build("LSTM", 1, {"weights": weights, "device": "cpu", "precision": "float32", "threads": None})
    tables = {"lengths": np.array([4]), "starts": np.array([0]), "kept_rows": None}
    plan = build("SequencePlan", 1, {**tables, "row_count": 4, "stride": 1, "reverse": False})
    expected = pylstm.from_arrays(W, R, activation="elu:0.5", output_activation="tanh", reverse=True)
    x = models.random_normal(4, 3)
    assert_identical(lstm(x, plan=plan), pylstm.LSTM(expected)(x, offsets=[0, 4]))


def test_subclass_keeps_its_type():
    assert type(pickle.loads(pickle.dumps(UserLSTM(WEIGHTS)))) is UserLSTM


@pytest.mark.parametrize(("type_name", "version"), [("Cell", 2), ("Transformer", 1)])
def test_rejects_pickle_from_newer_release(type_name, version):
    with pytest.raises(pylstm.FormatError, match=f"{type_name}.*Upgrade pylstm"):
        pylstm.from_serialized(type_name, version, {})
