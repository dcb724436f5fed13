"""GRUs read from and written to Keras files, compared with Keras."""

import pytest

import pylstm
from tests import models, oracle
from tests.compare import assert_close
from tests.formats.common import assert_rejected, assert_same_weights, get_entry_names
from tests.formats.keras_common import X, assert_matches_keras, keras, layers, make_lstm, make_sequential

pytestmark = pytest.mark.filterwarnings("ignore")
parametrize_reset_after = pytest.mark.parametrize("reset_after", [True, False])


def make_gru(units, name=None, **options):
    return layers.GRU(units, return_sequences=True, name=name, **options)


@parametrize_reset_after
def test_all_gru_layer_classes(save_model, reset_after):
    options = {"reset_after": reset_after}
    model = make_sequential(
        layers.Bidirectional(make_gru(3, activation="relu", **options), name="a"),
        make_gru(2, "b", go_backwards=True, use_bias=False, recurrent_activation="hard_sigmoid", **options),
        layers.RNN([layers.GRUCell(3, **options), layers.GRUCell(2)], return_sequences=True, name="c"),
    )
    source = save_model(model)
    assert get_entry_names(source) == ["a+b+c"]
    assert_matches_keras(source, model)


def test_stack_has_one_cell_kind(save_model):
    source = save_model(make_sequential(make_gru(3, "a"), make_gru(3, "b"), make_lstm(3, "c"), make_gru(3, "d")))
    assert get_entry_names(source) == ["a+b", "c", "d"]
    assert_rejected(source, "2 GRUs and 1 LSTM")


@parametrize_reset_after
def test_weights_only_infers_reset_after_from_bias(tmp_path, reset_after):
    path = tmp_path / "m.weights.h5"
    (model := make_sequential(layers.Bidirectional(make_gru(3, reset_after=reset_after)))).save_weights(path)
    assert "reset_after" not in assert_rejected(path, "does not record")
    assert_matches_keras(path, model, assume_defaults=True)
    (model := make_sequential(make_gru(3, reset_after=reset_after, use_bias=False))).save_weights(path)
    assert_rejected(path, "does not record.*reset_after")
    assert_matches_keras(path, model, reset_after=reset_after)


@parametrize_reset_after
@pytest.mark.parametrize("biases", [0, 1, 2])
@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_keras_loads_written_model(tmp_path, suffix, biases, reset_after):
    weights = models.make_model(
        5, [4, 3], direction=["both", "forward"], kind="gru", biases=biases, reset_after=reset_after
    )
    weights.save(path := tmp_path / f"m.{suffix}")
    expected = oracle.run_reference(weights, X)[0]
    assert_close(keras.saving.load_model(path)(X), expected)
    assert_close(pylstm.load(path)(X)[0], expected)
    if biases == 1 + reset_after:
        assert_same_weights(pylstm.read(path), weights)


@parametrize_reset_after
def test_keras_loads_exported_weights(tmp_path, reset_after):
    weights, model = (
        models.make_model(5, 4, kind="gru", reset_after=reset_after),
        make_sequential(make_gru(4, reset_after=reset_after)),
    )
    model.set_weights(list(weights.export("keras").values()))
    assert_close(model(X), oracle.run_reference(weights, X)[0])
    weights.save(path := tmp_path / "m.weights.h5")
    (model := make_sequential(make_gru(4, reset_after=reset_after))).load_weights(path)
    assert_close(model(X), oracle.run_reference(weights, X)[0])


def test_weights_only_rejects_reset_before_without_bias(tmp_path):
    with pytest.raises(pylstm.FormatError, match="reset_after=False"):
        models.make_model(5, 4, kind="gru", biases=0, reset_after=False).save(tmp_path / "m.weights.h5")


@parametrize_reset_after
def test_verify(reset_after):
    layer = make_sequential(layers.Bidirectional(make_gru(3, reset_after=reset_after))).layers[0]
    assert pylstm.verify(pylstm.load(layer), layer, quiet=True)
    assert not pylstm.verify(pylstm.load(layer, activation="relu"), layer, quiet=True)
