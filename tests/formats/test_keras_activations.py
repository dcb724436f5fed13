"""A Keras activation is identified by its module, its name and the version that saved it."""

import json
import zipfile

import numpy as np
import pytest

import pylstm
from pylstm.formats.keras.activations import resolve_function
from pylstm.formats.keras.tree import parse_version
from tests import models
from tests.formats.common import assert_rejected, make_zip


def serialize_function(module, name):
    return {"module": module, "class_name": "function", "config": name}


@pytest.mark.parametrize(
    ("value", "version", "expected"),
    [
        ("gelu", "3.16.0", "gelu"),
        (serialize_function("keras.ops", "gelu"), "3.16.0", "gelu_approximate"),
        (serialize_function("keras.src.ops.nn", "gelu"), "3.16.0", "gelu_approximate"),
        (serialize_function("tensorflow.python.ops.nn_ops", "gelu"), "3.16.0", "gelu"),
        (serialize_function(None, "gelu"), "3.16.0", None),
        (serialize_function("builtins", "hard_sigmoid"), "2.15.0", None),
        (serialize_function("keras.src.applications.mobilenet_v3", "hard_sigmoid"), "2.15.0", None),
        (serialize_function("tensorflow.python.ops.nn_ops", "leaky_relu"), "2", "leaky_relu"),
        ("hard_sigmoid", "2.15.0", "hard_sigmoid_0.2"),
        ("hard_swish", "3.0.0", "hard_silu"),
        ("hard_swish", "2.15.0", None),
        ("swish", "2.2.4-tf", None),
        ("swish", "2.3.0-tf", "silu"),
        ("swish", "2.3.1", None),
        ("gelu", "2.3.0-tf", None),
        ("gelu", "2.4.0", "gelu"),
        ("leaky_relu", "2.5.0", None),
        ("leaky_relu", "2.6.0", "leaky_relu"),
        ("mish", "2.12.0", None),
        ("selu", "1.2.2", None),
        (None, "1.2.2", "linear"),
    ],
)
def test_resolves_function(value, version, expected):
    assert resolve_function(value, parse_version(version)) == expected


@pytest.mark.filterwarnings("ignore")
def test_keras_ops_resolve_to_same_name_only_if_outputs_are_equal():
    from tests.formats.keras_common import keras

    x, version = keras.ops.convert_to_tensor(3 * models.random_normal(5, 8)), parse_version(keras.__version__)
    names = {name for name in dir(keras.activations) if name[0] != "_" and hasattr(keras.ops, name)} - {"threshold"}
    assert {"gelu", "leaky_relu", "swish"} <= names
    for name in names:
        functions = getattr(keras.activations, name), getattr(keras.ops, name)
        first, second = (resolve_function(keras.activations.serialize(function), version) for function in functions)
        outputs = (keras.ops.convert_to_numpy(function(x)) for function in functions)
        assert second and (first == second) == np.allclose(*outputs, atol=1e-6), name


@pytest.mark.parametrize("activation", ["silu", "leaky_relu:0.2"])
def test_function_missing_from_saving_version_must_be_passed(tmp_path, activation):
    pytest.importorskip("h5py")
    models.make_cell(5, 4, activation=activation).save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    source = make_zip(members | {"metadata.json": json.dumps({"keras_version": "2.3.1"})})
    assert_rejected(source, "user-defined function .* Keras 2.3 did not have.*activation=", assume_defaults=True)
    assert pylstm.read(source, activation="leaky_relu:0.3").cells[0].activation.alpha == 0.3
