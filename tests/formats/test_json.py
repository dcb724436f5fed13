"""Weights as nested lists: state dicts in JSON, RTNeural's models and Neural Amp Modeler's."""

import json
import pickle

import numpy as np
import pytest

import pylstm
from tests import models, oracle
from tests.compare import assert_close
from tests.formats.common import assert_rejected, get_entry_names

GRU = models.make_cell(2, 1, kind="gru")
STATE = {name: array.tolist() for name, array in GRU.export("torch").items()}
BIASES = ("bias_ih_l0", "bias_hh_l0")


def to_json(document):
    return json.dumps(document).encode()


@pytest.mark.parametrize("prefix", ["", "rnn."])
@pytest.mark.parametrize(
    ("bias", "reason"),
    [
        ([None, 0.2, 0.9], "not an array of numbers"),
        (["0.1", "0.2", "0.9"], "not an array of numbers"),
        ("[0.1, 0.2, 0.9]", "not an array of numbers"),
        ({"data": [0.1, 0.2, 0.9]}, "not an array of numbers"),
        ([], "not an array of numbers"),
        (0.5, "not an array of numbers"),
        ([0.1, None, 0.9], r"Element \[1\] is None"),
        ([0.1, 0.2, "0.9"], r"Element \[2\] is '0.9'"),
        ([0.1, True, 0.9], r"Element \[1\] is True"),
        ([0.1, [0.2], 0.9], "rows differ in length"),
        ([1, 2, 3], "floating-point"),
    ],
)
def test_rejects_malformed_biases(prefix, bias, reason):
    state = {prefix + name: value for name, value in (STATE | dict.fromkeys(BIASES, bias)).items()}
    assert_rejected(to_json(state), f"bias_ih_l0.*{reason}")


def test_rejects_malformed_optional_weights_in_other_layouts():
    arrays = {name: array.tolist() for name, array in models.make_cell(2, 1, biases=1).export("keras").items()}
    assert_rejected(arrays | {"lstm/lstm_cell/bias": [None] * 4}, "bias.*not an array", assume_defaults=True)
    assert_rejected(pickle.dumps(GRU.export("torch") | dict.fromkeys(BIASES, range(3))), "bias_ih_l0.*not an array")


def test_ignores_values_that_are_not_weights():
    others = {"labels": ["0", "1"], "shape": [None, 2], "bias": True, "weight_decay": 0.1}
    tensors = pylstm.read_tensors(source := to_json(STATE | others | {"dtypes": dict.fromkeys(STATE, "float32")}))
    assert list(tensors) == list(STATE) and get_entry_names(source) == ["gru"]
    assert pylstm.read(to_json(STATE | dict.fromkeys(BIASES))).cells[0].bias is None


def test_reads_zeros_written_as_integers():
    assert pylstm.read(to_json(STATE | {"bias_hh_l0": [0, 0, 0]})).cells[0].recurrent_bias.tolist() == [0, 0, 0]


def to_rtneural_layer(weights, **options):
    """As RTNeural's exporter writes a Keras layer: with the arrays of `get_weights`."""
    arrays = [array.tolist() for array in weights.export("keras").values()]
    shape = [None, None, weights.hidden_size]
    return {"type": str(weights.kind), "activation": "tanh", "shape": shape, "weights": arrays, **options}


def to_rtneural_model(*layers, **options):
    return to_json({"in_shape": [None, None, 5], "layers": layers, **options})


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_rtneural_layer_matches_original(kind):
    weights, x = models.make_cell(5, 4, kind=kind), models.random_normal(2, 3, 5)
    assert_close(pylstm.load(to_rtneural_model(to_rtneural_layer(weights)))(x), oracle.run_reference(weights, x))


def test_rtneural_stacks_only_adjacent_layers_of_one_kind():
    lstm, gru = (to_rtneural_layer(models.make_cell(5, 5, kind=kind), activation="") for kind in ("lstm", "gru"))
    dense = {"type": "dense", "shape": [None, None, 5], "weights": [np.eye(5).tolist(), [0.5] * 5]}
    source = to_rtneural_model(lstm, lstm, gru, dense, gru, in_skip=1)
    assert get_entry_names(source, format="rtneural") == ["lstm_0+lstm_1", "gru_2", "gru_4"]
    assert pylstm.inspect(source)[0].outside == ("gru_2", "dense_3", "gru_4", "in_skip")
    assert pylstm.read_tensors(source)["dense_3/1"].tolist() == [0.5] * 5


def test_rtneural_layer_with_other_activation_requires_option():
    source = to_rtneural_model(to_rtneural_layer(models.make_cell(5, 4), activation="relu"))
    assert_rejected(source, "RTNeural always uses tanh", assume_defaults=True)
    assert pylstm.read(source, activation="relu").options["activation"] == "relu"


def test_rejects_malformed_rtneural_layer():
    layer = to_rtneural_layer(models.make_cell(5, 4, kind="gru"))
    kernel, recurrent_kernel, bias = layer["weights"]
    for weights, reason in [
        ([kernel, recurrent_kernel, bias[0]], r"bias must be \(2, 12\)"),
        ([kernel, recurrent_kernel, [[None] * 12] * 2], "'gru_0/2'.*not an array"),
        ([kernel, recurrent_kernel, bias, bias], "gru_0/3"),
    ]:
        assert_rejected(to_rtneural_model(layer | {"weights": weights}), reason)


def test_error_names_nam_model():
    source = to_json({"version": "0.5.4", "architecture": "LSTM", "config": {}, "weights": [0.5] * 109})
    assert_rejected(source, r"Neural Amp Modeler \(.nam\).*'LSTM'.*read_tensors\(source\)\['weights'\]")
    assert pylstm.read_tensors(source)["weights"].shape == (109,)
