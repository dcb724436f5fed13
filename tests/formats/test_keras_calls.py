"""What a Keras model records about a recurrent layer beyond its weights: its calls and its dtype policy."""

import numpy as np
import pytest

import pylstm
from tests import oracle
from tests.compare import assert_close
from tests.formats.common import assert_rejected, get_entry_names
from tests.formats.keras_common import X, assert_matches_keras, keras, layers, make_lstm, make_sequential

pytestmark = pytest.mark.filterwarnings("ignore")
MASK = np.array([[True, True, False, False], [True, False, False, False]])


def test_constant_mask_requires_confirmation(save_model):
    x = keras.Input((4, 5), batch_size=2)
    model = keras.Model(x, layers.GRU(3)(x, mask=keras.ops.convert_to_tensor(MASK)))
    assert_rejected(source := save_model(model), "constant mask.*mask=")
    assert_close(pylstm.load(source, assume_defaults=True)(X, mask=MASK)[1][0], model(X))


def test_constant_mask_starts_new_stack():
    x = keras.Input((4, 5), batch_size=2)
    y = make_lstm(3, "b")(make_lstm(3, "a")(x), mask=keras.ops.convert_to_tensor(MASK))
    entries = pylstm.inspect(keras.Model(x, y))
    assert [(entry.name, entry.unconfirmed) for entry in entries] == [("a", ()), ("b", ("mask",))]


@pytest.mark.parametrize("is_nested", [False, True])
def test_layer_applied_to_own_output_requires_confirmation(save_model, is_nested):
    x, layer = keras.Input((None, 5)), make_lstm(5, "twice")
    block = keras.Sequential([keras.Input((None, 5)), layer]) if is_nested else layer
    source = save_model(model := keras.Model(x, block(layers.Dropout(0.5)(block(x)))))
    assert_rejected(source, r"applies it again to its own output.*name=\[")
    assert_matches_keras(source, model, name=["twice", "twice"], assume_defaults=True)


def test_sequential_that_repeats_layer_requires_confirmation():
    layer = make_lstm(5)
    assert_rejected(make_sequential(layer, make_lstm(5), layer), "applies it again", name=layer.name)


def test_layer_shared_by_two_inputs_needs_no_confirmation():
    inputs, layer = [keras.Input((None, 5)) for _ in range(2)], make_lstm(5, "shared")
    (entry,) = pylstm.inspect(keras.Model(inputs, [layer(x) for x in inputs]))
    assert entry.outside == ("shared (called 2 times)",) and not entry.unconfirmed


@pytest.mark.parametrize("encoder", ["GRU", "SimpleRNN"])
def test_second_recurrent_layer_requires_name(encoder):
    model = make_sequential(getattr(layers, encoder)(3, return_sequences=True, name="encoder"), make_lstm(2, "decoder"))
    assert "'encoder'" in assert_rejected(model, "Pass name=")
    assert get_entry_names(model)[-1] == pylstm.read(model, "decoder").name == "decoder"


def test_float64_policy_is_default_precision(save_model):
    layer = make_lstm(3, dtype="float64")
    source = save_model(keras.Sequential([keras.Input((None, 5), dtype="float64"), layer]))
    x = X.astype(np.float64) / 3
    assert_close(pylstm.load(source)(x), oracle.run_reference(pylstm.read(source), x), 1e-12)
    assert pylstm.load(source, precision="float32").precision == "float32"
    assert pylstm.load(make_sequential(make_lstm(3, dtype="mixed_float16"))).precision == "float32"


def test_no_advice_to_read_tensors_of_simple_rnn(save_model):
    source = save_model(make_sequential(layers.SimpleRNN(3)))
    with pytest.raises(pylstm.FormatError, match=r"plain RNN|SimpleRNN") as caught:
        pylstm.load(source)
    assert "read_tensors(" not in str(caught.value) and "load_model" in str(caught.value)
    assert pylstm.load_model(source).predict(X).shape == (len(X), 3)


def test_advice_for_bidirectional_with_go_backwards():
    model = make_sequential(layers.Bidirectional(make_lstm(3, go_backwards=True), backward_layer=make_lstm(3)))
    assert_rejected(model, "Copy its weights to a Bidirectional without that option, and reverse x")
    (copy := make_sequential(layers.Bidirectional(make_lstm(3)))).set_weights(model.get_weights())
    assert_close(pylstm.load(copy)(X[:, ::-1])[0], model(X))
