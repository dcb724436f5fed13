"""Keras 3 models, in memory and in every file format, compared with Keras; and files from older versions."""

import json
import os

import h5py
import numpy as np
import pytest

import pylstm
from pylstm.formats.containers.protobuf import Message, encode_field
from tests import models
from tests.compare import assert_close
from tests.formats.common import (
    GOLDEN,
    assert_rejected,
    assert_same_weights,
    copy_case,
    get_entry_names,
    get_source_path,
)
from tests.formats.keras_common import (
    X,
    assert_matches_keras,
    keras,
    layers,
    make_lstm,
    make_sequential,
    randomize_weights,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def test_nested_models_wrappers_and_dropout_form_one_stack(save_model):
    x = keras.Input((None, 3))
    functional = keras.Model(x, make_lstm(4, "d", use_bias=False)(layers.GaussianNoise(1.0)(x)))
    model = make_sequential(
        layers.Bidirectional(
            make_lstm(3), "mul", backward_layer=make_lstm(3, go_backwards=True, activation="elu"), name="a"
        ),
        layers.TimeDistributed(layers.Dropout(0.5)),
        keras.Sequential(
            [make_lstm(2, "b", go_backwards=True), layers.Dropout(0.5), make_lstm(3, "c", trainable=False)]
        ),
        functional,
        layers.RNN([layers.LSTMCell(2), layers.LSTMCell(3)], return_sequences=True, go_backwards=True, name="e"),
        layers.RNN(layers.LSTMCell(2), return_sequences=True, name="f"),
    )
    source = save_model(model)
    assert get_entry_names(source) == ["a+b+c+d+e+f"]
    assert_matches_keras(source, model)


def test_unconnected_layers_are_separate_entries(save_model):
    x = keras.Input((None, 5))
    y, h, c = make_lstm(5, "encoder", return_state=True)(x)
    decoded = make_lstm(5, "decoder")(y, initial_state=[h, c])
    dense = make_lstm(3, "after_dense")(layers.Dense(5)(decoded))
    forks = [make_lstm(2, name)(dense) for name in ("left", "right")]
    summed = make_lstm(2, "after_sum")(layers.GRU(2, return_sequences=True, name="gru")(forks[0] + forks[1]))
    model = randomize_weights(keras.Model(x, summed))
    source = save_model(model)
    assert get_entry_names(source) == ["encoder", "decoder", "after_dense", "left", "right", "gru", "after_sum"]
    assert np.array_equal(pylstm.read(source, name="right").cells[0].W.T, model.get_layer("right").get_weights()[0])


def test_shared_layers_are_listed_once(save_model):
    a, b, lower, upper = keras.Input((None, 5)), keras.Input((None, 5)), make_lstm(3, "lower"), make_lstm(2, "upper")
    siamese = randomize_weights(keras.Model([a, b], [upper(lower(a)), upper(lower(b))]))
    assert_matches_keras(save_model(siamese), lambda x: upper(lower(x)))
    towers = [keras.Sequential([keras.Input((None, 5)), lower]) for _ in range(2)]
    source = save_model(keras.Model([a, b], [towers[0](a), towers[1](b)]))
    assert len(get_entry_names(source)) == (2 if str(source).endswith(".h5") else 1)  # an .h5 file stores it twice
    assert_matches_keras(source, lower, name="lower")


def test_time_distributed(save_model):
    model = randomize_weights(
        keras.Sequential([keras.Input((3, 4, 5)), layers.TimeDistributed(inner := make_lstm(3, activation="relu"))])
    )
    assert_matches_keras(save_model(model), inner)


@pytest.mark.parametrize(
    "activation",
    [
        *"hard_sigmoid leaky_relu elu selu swish softplus softsign relu6 linear exponential".split(),
        layers.LeakyReLU(0.1),
        layers.ReLU(6.0),
    ],
)
def test_activations(tmp_path, activation):
    (model := make_sequential(make_lstm(3, activation=activation))).save(tmp_path / "m.keras")
    assert_close(pylstm.load(tmp_path / "m.keras")(X[:, :2])[0], model(X[:, :2]))


def test_rejects_unsupported_layers_and_activations(save_model):
    class CustomLSTM(layers.LSTM):
        pass

    def relu(x):
        return x * x

    assert_rejected(save_model(make_sequential(CustomLSTM(3))), "CustomLSTM")
    assert_rejected(save_model(make_sequential(make_lstm(3, activation="gelu"))), "gelu")
    assert_rejected(
        save_model(make_sequential(layers.Bidirectional(make_lstm(3, go_backwards=True), backward_layer=make_lstm(3)))),
        "go_backwards",
    )
    assert_rejected(save_model(make_sequential(layers.SimpleRNN(4))), "is a plain RNN")
    assert_rejected(save_model(keras.Sequential([keras.Input((2, 3, 1)), layers.ConvLSTM1D(2, 1)])), "convolutional")
    if (
        not isinstance(source := save_model(make_sequential(make_lstm(3, activation=relu))), os.PathLike)
        or source.suffix == ".keras"
    ):
        assert_rejected(source, "user-defined function")


def test_subclassed_model(tmp_path):
    class Net(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.encoder, self.head = make_lstm(3, "inner"), layers.Dense(12)

        def call(self, x):
            return self.head(self.encoder(x))

    (model := Net())(X)
    randomize_weights(model).save(tmp_path / "m.keras")
    for source in (model, tmp_path / "m.keras"):
        assert_matches_keras(source, model.encoder, name="inner", assume_defaults=True)
    assert_rejected(tmp_path / "m.keras", "does not record.*activation")


def test_ignores_custom_layers_outside_the_lstm(tmp_path):
    class Odd(layers.Layer):
        def call(self, x):
            return 2 * x

        def get_config(self):
            odd = {"cell": "gru", "layer": 3, "return_sequences": True, "spec": {"class_name": "a", "config": [1]}}
            return {"name": self.name, **odd}

    class Unconfigurable(layers.Layer):
        def __init__(self, argument):
            super().__init__()

        def call(self, x):
            return x

    x, layer = keras.Input((None, 5)), make_lstm(3, activation="relu")
    randomize_weights(keras.Model(x, Odd()(layer(x)))).save(tmp_path / "m.keras")
    assert_matches_keras(tmp_path / "m.keras", layer)
    assert_matches_keras(keras.Model(x, Unconfigurable(object())(layer(x))), layer)


def test_in_memory_layers_and_cells():
    assert_rejected(make_lstm(3), "no weights yet")
    model = make_sequential(layer := layers.RNN(layers.LSTMCell(3, activation="relu"), return_sequences=True))
    assert_matches_keras(layer, model)
    assert_matches_keras(layer.cell, model)


def test_weights_only_file_requires_unrecorded_options(tmp_path):
    model = make_sequential(make_lstm(3, "only", go_backwards=True, recurrent_activation="hard_sigmoid"))
    model.save_weights(path := tmp_path / "m.weights.h5")
    assert_rejected(path, "does not record.*activation.*gate_activation.*reverse.*assume_defaults")
    assumed = pylstm.read(path, assume_defaults=True).assumptions
    assert assumed == {"gate_activation": "sigmoid", "activation": "tanh", "reverse": False}
    assert_matches_keras(path, model, name="only", reverse=True, gate_activation="hard_sigmoid_1/6")
    (tmp_path / "m.json").write_text(model.to_json())
    assert_matches_keras(path, model)


def test_eleven_layers_keep_their_order(tmp_path):
    model = make_sequential(*(make_lstm(2, f"n{20 - index}") for index in range(11)))
    model.save_weights(tmp_path / "m.weights.h5")
    assert_matches_keras(
        tmp_path / "m.weights.h5", model, name=get_entry_names(tmp_path / "m.weights.h5"), assume_defaults=True
    )


def test_unzipped_model_and_sharded_weights(tmp_path):
    model = make_sequential(
        make_lstm(3, activation="relu"), make_lstm(2, dtype="bfloat16", recurrent_initializer="zeros")
    )
    model.save(tmp_path / "directory", zipped=False)
    assert_same_weights(pylstm.read(tmp_path / "directory"), pylstm.read(model))
    model = make_sequential(layers.Bidirectional(make_lstm(8)))
    model.save_weights(tmp_path / "m.weights.json", max_shard_size=2e-6)
    assert_matches_keras(tmp_path / "m.weights.json", model, assume_defaults=True)
    assert_matches_keras(tmp_path / "m_00000.weights.h5", model, assume_defaults=True)


def test_stacked_cells_are_not_joined_across_a_gru(tmp_path):
    model = make_sequential(layers.RNN([layers.LSTMCell(4), layers.GRUCell(4), layers.LSTMCell(4)]))
    model.save_weights(tmp_path / "m.weights.h5")
    assert [entry.num_layers for entry in pylstm.inspect(tmp_path / "m.weights.h5")] == [1, 1, 1]
    assert_rejected(model, "of one kind")


@pytest.mark.parametrize("bridged", [True, False])
def test_state_dependency_splits_stack(save_model, bridged):
    x = keras.Input((None, 5))
    y, *state = make_lstm(4, "a", return_state=True)(x)
    y, state = (y, [layers.Dense(4)(part) for part in state]) if bridged else (layers.Dropout(0.5)(y), state)
    decoded = make_lstm(4, "c")(make_lstm(4, "b")(y, initial_state=state))
    assert get_entry_names(save_model(keras.Model(x, decoded))) == ["a", "b+c"]
    decoded = make_lstm(4, "e")(make_lstm(4, "d")(y), initial_state=state)
    assert get_entry_names(save_model(keras.Model(x, decoded))) == ["a+d", "e"]


def test_mask_does_not_split_stack(save_model):
    words = keras.Input((None,), dtype="int32")
    y = layers.Dropout(0.5)(make_lstm(4, "a")(layers.Embedding(9, 5, mask_zero=True)(words)))
    y = make_lstm(4, "c")(layers.Bidirectional(make_lstm(4), name="b")(y))
    assert get_entry_names(save_model(keras.Model(words, y))) == ["a+b+c"]


def test_default_gate_activation_depends_on_version(tmp_path):
    path = copy_case("keras224_default", tmp_path) / "model.h5"
    for version, gate in {
        "2.2.4": "hard_sigmoid_0.2",
        "2.3.0": "sigmoid",
        "2.10.0": "sigmoid",
        "2.2.4-tf": None,
    }.items():
        with h5py.File(path, "a") as file:
            file.attrs.pop("model_config", None)
            file.attrs["keras_version"] = version
        if gate:
            assert str(pylstm.read(path, assume_defaults=True).cells[0].gate_activation) == gate
    assert_rejected(path, "no single default.*gate_activation")
    assert_same_weights(
        pylstm.read(path, gate_activation="hard_sigmoid_0.2"), pylstm.read(get_source_path("keras224_default"))
    )


def test_saved_model_without_config_requires_options(tmp_path):
    (copy_case("tfkeras_savedmodel", tmp_path) / "keras_metadata.pb").unlink()
    assert_rejected(tmp_path / "tfkeras_savedmodel", "does not record.*activation", name="thawed")
    weights = pylstm.read(tmp_path / "tfkeras_savedmodel", name="thawed", activation="tanh")
    assert_same_weights(weights, pylstm.Weights(pylstm.read(get_source_path("tfkeras_savedmodel")).layers[2:3]))


def test_reads_tensorflow_2_4_config_from_object_graph(tmp_path):
    directory = copy_case("tfkeras_savedmodel", tmp_path)
    described = Message((directory / "keras_metadata.pb").read_bytes()).get_messages(1)
    texts = {node.get_integer(2): node.get_string(5).encode() for node in described}
    objects = (encode_field(4, encode_field(3, texts.get(number, b""))) for number in range(max(texts) + 1))
    nodes = b"".join(encode_field(1, item) for item in objects)
    (directory / "saved_model.pb").write_bytes(b"\x08\x01" + encode_field(2, encode_field(7, nodes)))
    (directory / "keras_metadata.pb").unlink()
    assert_same_weights(pylstm.read(directory), pylstm.read(get_source_path("tfkeras_savedmodel")))


def test_keras_1(tmp_path):
    expected = pylstm.read(get_source_path("keras224_default"))
    cell = expected.cells[0]
    config = {"name": "lstm_1", "output_dim": 7, "inner_activation": "hard_sigmoid", "inner_init": "orthogonal"}
    with h5py.File(path := tmp_path / "old.h5", "w") as file:
        for letter, fused in {"W": cell.W, "U": cell.R, "b": cell.bias}.items():
            for gate, block in zip("ifco", np.split(fused, 4), strict=True):
                file[f"lstm_1/lstm_1_{letter}_{gate}:0"] = block.T
    assert_same_weights(pylstm.read(path, assume_defaults=True), expected)
    model = {"class_name": "Sequential", "config": [{"class_name": "LSTM", "config": config | {"activation": "relu"}}]}
    (tmp_path / "old.json").write_text(json.dumps(model))
    assert_same_weights(pylstm.read(path), pylstm.read(expected, activation="relu"))


@pytest.mark.parametrize("deleted_name", ["kernel:0", "recurrent_kernel:0", "bias:0", ""])
@pytest.mark.parametrize("configured", [True, False])
def test_rejects_missing_tensor(tmp_path, deleted_name, configured):
    with h5py.File(path := copy_case("keras224_default", tmp_path) / "model.h5", "a") as file:
        del file[f"model_weights/a/a/{deleted_name}".rstrip("/")]
        if not configured:
            del file.attrs["model_config"]
    assert_rejected(path, "missing")


@pytest.mark.parametrize("nested", [False, True])
def test_similar_layer_names_are_not_confused(tmp_path, nested):
    pair = [make_lstm(5, "a"), make_lstm(5, "a_1")]
    make_sequential(*([keras.Sequential(pair, name="inner")] if nested else pair)).save(path := tmp_path / "m.h5")
    with h5py.File(path, "a") as file:
        group = file["model_weights/inner" if nested else "model_weights/a"]
        for name in group.attrs["weight_names"][:3]:
            del group[name]
        group.attrs["weight_names"] = list(group.attrs["weight_names"][3:])
    assert_rejected(path, "missing")


@pytest.mark.parametrize("direction", ["forward_layer", "backward_layer"])
def test_rejects_missing_direction(tmp_path, direction):
    with h5py.File(path := copy_case("keras3_bidir_weights_only", tmp_path) / "model.weights.h5", "a") as file:
        del file[f"layers/bidirectional/{direction}"]
    assert_rejected(path, "missing")


def test_rejects_extra_tensors_and_external_links(tmp_path):
    path, cell = (
        copy_case("keras3_bidir_weights_only", tmp_path) / "model.weights.h5",
        "layers/bidirectional/forward_layer/cell",
    )
    with h5py.File(path, "a") as file:
        file[f"{cell}/norm/vars/0"] = np.ones(7)
    assert_rejected(path, "norm/vars/0")
    with h5py.File(path, "a") as file:
        del file[f"{cell}/norm"], file[f"{cell}/vars/2"]
        file[f"{cell}/vars/2"] = h5py.ExternalLink(GOLDEN / "keras224_default/model.h5", "model_weights/a/a/bias:0")
    assert_rejected(path, "external links")
    with h5py.File(path, "a") as file:
        del file[f"{cell}/vars/2"]
        file.create_dataset(f"{cell}/vars/2", (28,), "f4", external=[(GOLDEN / "README.md", 0, 112)])
    assert_rejected(path, "outside the file")


def test_constant_initial_state(save_model):
    x, (h, c) = (
        keras.Input((4, 5), 2),
        (keras.ops.convert_to_tensor(models.random_normal(2, 3, seed=index)) for index in (0, 1)),
    )
    model = randomize_weights(keras.Model(x, make_lstm(2)(make_lstm(3)(x, initial_state=[h, c]))))
    assert_matches_keras(save_model(model), model)


def test_computed_initial_state_requires_confirmation(save_model):
    x = keras.Input((None, 5))
    learned = layers.Embedding(1, 3, name="learned")(keras.ops.zeros_like(x[:, 0, 0], "int32"))
    source = save_model(keras.Model(x, make_lstm(3)(x, initial_state=[learned, learned])))
    assert_rejected(source, "initial state, which the layer 'learned' computes")
    assert pylstm.read(source, assume_defaults=True).cells[0].initial_h is None


def test_in_memory_stateful_layer_keeps_state():
    model = randomize_weights(
        keras.Sequential([keras.Input((4, 5), 2), layers.Bidirectional(make_lstm(3, stateful=True))])
    )
    model(X)
    loaded = pylstm.load(model)
    assert_close(loaded(X)[0], model(X))


def test_rejects_dropout_with_training_true(save_model):
    x = keras.Input((None, 5))
    y = make_lstm(3, "b", dropout=0.5)(layers.Dropout(0.5)(make_lstm(3, "a")(x), training=True), training=True)
    source = save_model(keras.Model(x, y))
    assert get_entry_names(source) == ["a", "b"]
    assert_rejected(source, "training=True", name="b")


def test_in_memory_sequential_with_repeated_layer():
    dense = layers.Dense(5)
    assert get_entry_names(make_sequential(dense, make_lstm(5, "a"), dense, make_lstm(5, "b"))) == ["a", "b"]


def test_rejects_adjacent_config_of_another_model(tmp_path):
    make_sequential(make_lstm(5, "a"), make_lstm(5, "b")).save_weights(path := tmp_path / "m.weights.h5")
    for other in (make_sequential(make_lstm(5, "a")), make_sequential(make_lstm(5, "b"), make_lstm(5, "a"))):
        (tmp_path / "m.json").write_text(other.to_json())
        assert_rejected(path, "cannot be distinguished from another layer's")


def test_renamed_scopes_match_by_order_unless_frozen(tmp_path):
    for trainable in (True, False):
        model = make_sequential(
            keras.Sequential([make_lstm(5, "a", trainable=trainable), make_lstm(5, "a_1")], name="inner")
        )
        model.save(path := tmp_path / "m.h5")
        with h5py.File(path, "a") as file:
            group, renamed = file["model_weights/inner"], []
            for name in group.attrs["weight_names"]:
                renamed.append(f"{name.split('/')[-3]}_1/{name.split('/')[-1]}:0")
                group.move(name, renamed[-1])
            group.attrs["weight_names"] = renamed
        assert_matches_keras(path, model) if trainable else assert_rejected(path, "cannot be distinguished")


def test_reverse_stacked_cells_flip_output_once(tmp_path):
    model = make_sequential(
        layers.RNN([layers.LSTMCell(3), layers.LSTMCell(2)], return_sequences=True, go_backwards=True)
    )
    model.save_weights(tmp_path / "m.weights.h5")
    assert_matches_keras(tmp_path / "m.weights.h5", model, reverse=True)
