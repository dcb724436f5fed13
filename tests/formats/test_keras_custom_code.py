"""Keras models with user code in or around a recurrent layer, which the configuration may not reveal."""

import json
import zipfile

import pytest

import pylstm
from pylstm.formats.keras import activations, tree
from tests.formats.common import assert_rejected, make_zip
from tests.formats.keras_common import assert_matches_keras, layers, make_lstm, make_sequential

pytestmark = pytest.mark.filterwarnings("ignore")


class ScaledWrapper(layers.Wrapper):
    def call(self, x):
        return self.layer(2 * x)


class GRUSubclass(layers.GRU):
    pass


def test_custom_wrapper_requires_confirmation(save_model):
    source = save_model(make_sequential(ScaledWrapper(make_lstm(3))))
    assert_rejected(source, "the wrapper '.*Scaled.*' does not change")
    assert pylstm.read(source, assume_defaults=True).hidden_size == 3


def test_read_tensors_advice_works_for_subclass(save_model):
    source = save_model(model := make_sequential(GRUSubclass(3, return_sequences=True)))
    assert_rejected(source, r"read_tensors\(source\)")
    assert_matches_keras(pylstm.read_tensors(source), model, gate_activation="sigmoid")


def test_rejects_replaced_call():
    model = make_sequential(layer := make_lstm(3))
    layer.call = lambda x, **options: x
    assert_rejected(model, "LSTM with a replaced call")


def test_custom_function_with_builtin_name_requires_option():
    def relu(x):
        return x

    model = make_sequential(layer := make_lstm(3))
    config = layer.get_config() | {"activation": "relu"}  # as Keras 2 describes it
    layer.cell.activation, layer.get_config = relu, lambda: config
    assert_rejected(model, "the user-defined function 'relu'")
    assert_matches_keras(model, model, activation="identity")


@pytest.mark.parametrize(
    ("make", "facts"),
    [
        (lambda: make_lstm(3), set()),
        (lambda: GRUSubclass(3), {"class"}),
        (lambda: layers.Bidirectional(make_lstm(3)), {"class", "go_backwards"}),
        (lambda: layers.RNN([layers.LSTMCell(3), layers.LSTMCell(3)]), {"class", "cells"}),
    ],
)
def test_weights_only_reports_unconfirmed_assumptions(make, facts, tmp_path):
    make_sequential(make()).save_weights(path := tmp_path / "m.weights.h5")
    assert set(pylstm.inspect(path)[0].unconfirmed) - {"activation", "gate_activation", "reverse", "merge"} == facts


def test_legacy_backend_hard_sigmoid_has_keras_2_slope():
    function = {"module": "keras._legacy.backend", "class_name": "function", "config": "hard_sigmoid"}
    assert activations.resolve_activation(function, tree.parse_version("3.16.0")) == activations.resolve_activation(
        "hard_sigmoid", (2, 13)
    )


def test_keras_core_hard_sigmoid_has_keras_3_slope(tmp_path):
    (model := make_sequential(make_lstm(3, recurrent_activation="hard_sigmoid"))).save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert_matches_keras(make_zip(members | {"metadata.json": json.dumps({"keras_version": "0.1.7"})}), model)
