"""Comparisons with in-memory Keras models: activations, random models, masks and unsupported layers."""

import math

import numpy as np
import pytest

import pylstm
from pylstm.models import load_model
from pylstm.models.operations.activations import ACTIVATION_FUNCTIONS
from tests.deep import keras_chains
from tests.models import random_normal
from tests.whole.cases import assert_equal, check_directory, check_onnx, check_predictions

pytestmark = pytest.mark.filterwarnings("ignore")
parametrize_gpu = pytest.mark.parametrize("engine", ["double", "gpu"], indirect=True)


def make_sequential(keras, *layers, shape=(6, 3)):
    return keras.Sequential([keras.Input(shape), *layers])


def make_functional(keras, connect, shape=(6, 3)):
    x = keras.Input(shape)
    return keras.Model(x, connect(x))


def make_masked_batch():
    x = random_normal(3, 6, 3)
    x[0, 4:] = x[1, :2] = x[2, 1:5:2] = 0
    return x


@parametrize_gpu
def test_builtin_activations(keras, engine, tmp_path):
    x = np.concatenate([np.linspace(-9, 9, 145), random_normal(41), [0.5, -0.5, 1, -1, 50, -50]]).astype(np.float32)
    names = keras.src.activations.ALL_OBJECTS_DICT.keys() - {"threshold"}  # it has arguments without defaults
    for name in sorted(names):
        reference, rows = make_sequential(keras, keras.layers.Activation(name), shape=(4,)), x.reshape(-1, 4)
        rows = np.clip(rows, -2, 2) if name == "exponential" else rows
        expected = {"x": rows, "y": keras.ops.convert_to_numpy(reference(rows))}
        for device in ("cpu", engine.device):
            model = load_model(reference, device=device)
            np.testing.assert_allclose(model.predict(rows), expected["y"], 2e-6, 2e-6, err_msg=name)
            assert np.isnan(model.predict(np.full((1, 4), np.nan))).all(), name
        check_onnx(model, expected, tmp_path / "m.onnx")


def test_gelu_is_exact_in_float64():
    x = np.linspace(-10, 10, 2001)
    exact = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x]
    np.testing.assert_allclose(ACTIVATION_FUNCTIONS["gelu"](np, x), exact, rtol=0, atol=1e-14)


@pytest.mark.parametrize("seed", range(12))
def test_random_chains(keras, seed, tmp_path):
    keras_chains.write_case(keras_chains.ChainGenerator(keras, seed), tmp_path / "case")
    assert check_directory(tmp_path / "case", tmp_path)[0].startswith("equal")


@parametrize_gpu
def test_random_chains_on_the_gpu(keras, engine):
    for seed in range(100, 112):
        generator = keras_chains.ChainGenerator(keras, seed)
        reference, (x,) = generator.build_model(), generator.create_inputs()
        assert_equal(load_model(reference, device="cuda")(x)[0], load_model(reference)(x)[0])


@pytest.mark.parametrize("carried", [False, True])
@pytest.mark.parametrize("middle", ["forward", "backward", "both", "distributed"])
def test_carry_masks(keras, middle, carried):
    L = keras.layers
    layer = L.LSTM(4, return_sequences=True, go_backwards=middle == "backward")
    layer = L.Bidirectional(layer) if middle == "both" else layer
    layer = L.TimeDistributed(L.Dense(2)) if middle == "distributed" else layer
    layer.supports_masking = carried  # the one difference between Keras 3.16.0 and the versions before it
    reference = make_sequential(keras, L.Masking(), layer, L.LSTM(2, return_sequences=True))
    check_predictions(
        load_model(reference, carry_masks=carried),
        {"x": make_masked_batch(), "y": reference.predict(make_masked_batch(), verbose=0)},
    )


@pytest.mark.parametrize("version", ["3.16.0", "3.16.1"])
def test_recorded_mask_argument_applies_in_every_version(keras, monkeypatch, version):
    """Earlier versions record the mask as an argument of each layer, and it stays so when the model is saved again."""
    L, x = keras.layers, keras.Input(make_masked_batch().shape[1:])
    masked = L.Masking()(x)
    mask = masked._keras_mask
    reference = keras.Model(x, L.LSTM(2)(L.LSTM(4, return_sequences=True)(masked), mask=mask))
    expected = reference.predict(make_masked_batch(), verbose=0)
    monkeypatch.setattr(keras, "__version__", version)
    assert_equal(load_model(reference).predict(make_masked_batch()), expected)


def test_masks_follow_the_version_that_saved_the_model(keras, monkeypatch):
    L = keras.layers
    reference = make_sequential(keras, L.Masking(), L.LSTM(4, return_sequences=True), L.LSTM(2))
    carried, dropped = (
        load_model(reference, carry_masks=carry).predict(make_masked_batch()) for carry in (True, False)
    )
    assert np.abs(carried - dropped).max() > 1e-3
    for version, expected in {"3.15.1": carried, "3.16.0": dropped}.items():
        monkeypatch.setattr(keras, "__version__", version)
        assert_equal(load_model(reference).predict(make_masked_batch()), expected)
    monkeypatch.setattr(keras, "__version__", "3.16.1")
    with pytest.raises(pylstm.FormatError, match="carry_masks=True"):
        load_model(reference)
    load_model(
        make_sequential(keras, L.Masking(), L.LSTM(4, return_sequences=True), L.Dense(2))
    )  # nothing depends on it


def test_only_stateful_layers_keep_state(keras, tmp_path):
    L = keras.layers
    layers = L.GRU(4, return_sequences=True, stateful=True), L.LSTM(2, return_sequences=True), L.Flatten()
    reference, x = keras.Sequential([keras.Input((6, 3), 3), *layers]), random_normal(3, 6, 3)
    model = load_model(reference)
    expected = {"x": x, "y": reference.predict(x, verbose=0), "again_y": reference.predict(x, verbose=0)}
    check_predictions(model, expected)
    check_onnx(model, expected, tmp_path / "m.onnx")
    assert model(x)[1][1] is None
    with pytest.raises(pylstm.FormatError, match="state=True"):
        model.save(tmp_path / "m.onnx")


def test_model_copies_weights(keras):
    reference = make_sequential(keras, keras.layers.Embedding(4, 3), keras.layers.Dense(2), shape=(2,))
    model = load_model(reference)
    before = model.predict([[1, 2]])
    reference.set_weights([weight + 1 for weight in reference.get_weights()])
    np.testing.assert_array_equal(model.with_settings(threads=1).predict([[1, 2]]), before)


def test_unsupported_layer_error_names_the_layer(keras):
    L = keras.layers

    class Dense(L.Dense):
        pass

    layers = [
        L.Lambda(lambda x: x, name="unsupported"),
        Dense(2, name="unsupported"),
        L.RNN([L.LSTMCell(2), L.GRUCell(2)], name="unsupported"),
        L.Dense(2, lambda x: x, name="unsupported"),
        L.Dense(2, lora_rank=1, name="unsupported"),
        L.LSTM(2, activation="gelu", name="unsupported"),
        L.Conv1D(2, 2, data_format="channels_first", name="unsupported"),
        L.TimeDistributed(L.Masking(name="unsupported")),
    ]
    graphs = [
        lambda x: L.Dropout(0.5, name="unsupported")(x, training=True),
        lambda x: L.Softmax(name="unsupported")(L.Masking()(L.Dense(6)(x))),
    ]
    for reference in [
        *(make_sequential(keras, layer) for layer in layers),
        *(make_functional(keras, connect) for connect in graphs),
    ]:
        with pytest.raises(pylstm.FormatError, match="unsupported"):
            load_model(reference)
