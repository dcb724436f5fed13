"""Saved models, without Keras: on every engine, through ONNX, and pickled."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pylstm
from pylstm.models import load_model
from tests import models
from tests.whole.cases import assert_all_equal, check_onnx, check_predictions, get_arrays

SAVED = Path(__file__).parent / "saved"
NAMES = sorted(path.parent.name for path in SAVED.glob("*/model.keras"))


def load_case(name, **settings):
    return load_model(SAVED / name / "model.keras", **settings), dict(np.load(SAVED / name / "expected.npz"))


@pytest.mark.parametrize("name", NAMES)
def test_equals_keras_on_every_engine(engine, name):
    model, expected = load_case(name, device=engine.device)
    check_predictions(model, expected)
    inputs = get_arrays(expected, "x")
    assert all(type(y) is np.ndarray and y.dtype == np.float32 for y in model.predict_flat(inputs))
    if engine.on_gpu and name != "text_vectorization":
        outputs = model.predict_flat(list(map(engine.to_device, inputs)))
        assert_all_equal([y.get() for y in outputs], get_arrays(expected, "y"))


@pytest.mark.parametrize("engine", ["double", "gpu"], indirect=True)
@pytest.mark.parametrize("name", NAMES)
def test_half_precision_applies_to_the_recurrent_layers(engine, name):
    model, expected = load_case(name, device="cuda", precision="float16")
    for y, expected_y in zip(model.predict_flat(get_arrays(expected, "x")), get_arrays(expected, "y"), strict=True):
        assert y.dtype == np.float32 and 0 < np.abs(y - expected_y).max() < 5e-3


@pytest.mark.parametrize(("precision", "error"), [("float64", 1e-6), ("int16", 2e-3), ("int8", 5e-2)])
def test_precisions(precision, error):
    model, expected = load_case("normalised_gru", precision=precision)
    y = model.predict(expected["x"])
    assert y.dtype == model.dtype == (np.float64 if precision == "float64" else np.float32)
    assert np.abs(y - expected["y"]).max() < error


def test_no_framework_is_imported():
    code = (
        "import sys, numpy, pylstm; pylstm.load_model(sys.argv[1]).predict(numpy.ones((1, 6, 3))); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code, SAVED / "normalised_gru/model.keras"], text=True)
    assert not {"keras", "tensorflow", "torch", "onnx", "onnxruntime"} & set(loaded.split())


def test_onnx_has_real_recurrent_nodes_and_a_dynamic_batch(tmp_path):
    onnx = pytest.importorskip("onnx")
    model, expected = load_case("normalised_gru")
    check_onnx(model, expected, tmp_path / "m.onnx")
    check_onnx(model, {key: array[:1] for key, array in expected.items()}, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    operators = [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    assert operators.count("GRU") == operators.count("LSTM") == 1 and len(operators) < 25


@pytest.mark.parametrize(
    ("name", "target", "message"), [("embedding_masked", "m.onnx", "mask"), ("normalised_gru", "m.pt", "only as ONNX")]
)
def test_failed_export_leaves_no_file(tmp_path, name, target, message):
    with pytest.raises(pylstm.FormatError, match=message):
        load_case(name)[0].save(tmp_path / target)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", NAMES)
def test_pickle_round_trip_names_no_private_class(name):
    model, expected = load_case(name, precision="float64", threads=1)
    copy = pickle.loads(data := pickle.dumps(model))
    assert b"pylstm." not in data
    assert (copy.settings, copy.layers, copy.digest()) == (model.settings, model.layers, model.digest())
    assert (copy.digest() == load_case("normalised_gru")[0].digest()) == (name == "normalised_gru")
    check_predictions(copy, expected)


def test_rejects_source_without_keras_configuration(tmp_path):
    for name in ("m.safetensors", "m.weights.h5"):
        models.make_model(3, 4).save(tmp_path / name)
        with pytest.raises(pylstm.FormatError, match=r"does not record the configuration.*read_tensors"):
            load_model(tmp_path / name)
        assert pylstm.load(tmp_path / name, assume_defaults=True) and len(pylstm.read_tensors(tmp_path / name))
