"""Comparisons with Keras for models that branch, for layer options, and for the arguments that Keras accepts."""

import pickle

import numpy as np
import pytest

import pylstm
from pylstm.models import load_model
from tests.deep import keras_chains, keras_graphs
from tests.models import random_normal
from tests.whole.cases import assert_all_equal, assert_equal, check_directory, check_predictions
from tests.whole.test_keras import make_functional, make_masked_batch, make_sequential, parametrize_gpu

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_matches_keras(keras, reference, x, path=None):
    """Compare the model in memory, and also through a file if `path` is given."""
    keras_chains.randomize_weights(reference, np.random.default_rng(0))
    expected = [keras.ops.convert_to_numpy(y) for y in keras.tree.flatten(reference(x))]
    if path:
        reference.save(path)
    for source in filter(None, (reference, path)):
        assert_all_equal(keras.tree.flatten(load_model(source).predict(x)), expected)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(keras, seed, tmp_path):
    keras_chains.write_case(keras_graphs.GraphGenerator(keras, seed), tmp_path / "case")
    assert check_directory(tmp_path / "case", tmp_path)[0].startswith("equal")


@parametrize_gpu
def test_random_graphs_on_gpu(keras, engine):
    for seed in range(12, 22):
        generator = keras_graphs.GraphGenerator(keras, seed)
        model, inputs = load_model(generator.build_model()), generator.create_inputs()
        assert_all_equal(model.with_settings(device="cuda").predict_flat(inputs), model.predict_flat(inputs))


def test_tensor_operations(keras, tmp_path):
    ops, matrix = keras.ops, random_normal(3, 2)

    def connect(x):
        return [
            *ops.split(x, 3, axis=2),
            *ops.split(x, [1, 4], axis=1),
            ops.stack([ops.std(x, axis=1), ops.var(x, axis=-2), ops.min(x, axis=1), -(x[:, 0] ** 2)], axis=-1),
            ops.clip(ops.swapaxes(x, 1, 2), -0.5, 0.5)[:, None, ..., 1::2],
            ops.softmax(ops.flip(x, axis=1), axis=1) @ matrix,
            ops.log(ops.sqrt(ops.exp(x) + ops.sigmoid(x))) + ops.ones_like(x) + ops.cast(3 * x, "int32"),
            ops.reshape(ops.maximum(ops.relu(x), 0.1), (-1, 2, 9)),
            ops.cast(ops.logical_not(ops.all(x <= 1, axis=-1)), "float32"),
            ops.sum(x, axis=(1, 2)),
        ]

    assert_matches_keras(keras, make_functional(keras, connect), random_normal(4, 6, 3), tmp_path / "m.keras")


@pytest.mark.parametrize(
    "connect",
    [
        lambda ops, x: x - ops.mean(x, axis=0),
        lambda ops, x: ops.flip(x, axis=0),
        lambda ops, x: ops.transpose(x),
        lambda ops, x: ops.reshape(x, (-1, 3)),
        lambda ops, x: x[:, :3] * x[:, 0],
        lambda ops, x: ops.cumsum(x, axis=1),
    ],
)
def test_rejects_unsupported_or_cross_sample_operation(keras, connect):
    with pytest.raises(pylstm.FormatError, match=r"(?i)layer '\w+'"):
        load_model(make_functional(keras, lambda x: connect(keras.ops, x)))


@pytest.mark.parametrize("filename", ["m.keras", "m.h5"])
def test_two_dimensional_layers(keras, filename, tmp_path):
    L = keras.layers

    def connect(x):
        y = L.TimeDistributed(L.Conv2D(4, (2, 3), (2, 1), "same", groups=2, activation="relu"))(x)
        frame = keras.Sequential(
            [keras.Input(y.shape[2:]), L.AveragePooling2D(2, padding="same"), L.GlobalMaxPooling2D()]
        )
        image = L.MaxPooling2D((1, 2), padding="same")(L.Conv2D(2, 2, dilation_rate=(1, 2))(x[:, 0]))
        return [L.GRU(2)(L.TimeDistributed(frame)(y)), L.GlobalAveragePooling2D()(image)]

    assert_matches_keras(
        keras, make_functional(keras, connect, (3, 5, 7, 2)), random_normal(2, 3, 5, 7, 2), tmp_path / filename
    )


def test_embeddings_and_masks_from_other_values(keras):
    L = keras.layers
    words, features, mask = keras.Input((4, 5), dtype="int32"), keras.Input((4, 2)), keras.Input((4,), dtype="bool")
    sentence = keras.Sequential([keras.Input((5,)), L.Embedding(6, 3, mask_zero=True), L.LSTM(2)])
    y = L.Concatenate()([L.TimeDistributed(sentence)(words), L.Embedding(6, 2)(words[:, :, 0]), features])
    pair_mask = keras.ops.expand_dims(mask, 1)
    outputs = [L.GRU(2)(y, mask=mask), L.MultiHeadAttention(2, 2, output_shape=(2, 3))(y, y, attention_mask=pair_mask)]
    x = [np.random.default_rng(0).integers(6, size=(3, 4, 5)), random_normal(3, 4, 2), random_normal(3, 4) > -0.5]
    assert_matches_keras(keras, reference := keras.Model([words, features, mask], outputs), x)
    with pytest.raises(pylstm.InputError, match="token ids from 0 to 5, but has 6"):
        load_model(reference).predict([x[0] + 1, *x[1:]])


def test_dict_inputs_and_outputs(keras, tmp_path):
    inputs = {"window": keras.Input((6, 3)), "static": keras.Input((2,))}
    y, h = keras.layers.GRU(2, return_state=True, return_sequences=True)(
        inputs["window"], initial_state=inputs["static"]
    )
    reference, x = (
        keras.Model(inputs, {"steps": y, "last": h}),
        {"window": make_masked_batch(), "static": random_normal(3, 2)},
    )
    assert_matches_keras(keras, reference, x, tmp_path / "m.keras")
    model = pickle.loads(pickle.dumps(load_model(tmp_path / "m.keras", compile=False, safe_mode=False)))
    assert model.output_shape == {"steps": (6, 2), "last": (2,)} and model.input_names == ["static", "window"]


def test_predict_on_datasets(keras):
    torch, x = pytest.importorskip("torch"), random_normal(5, 6, 3)

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return x[2 * index : 2 * index + 2], np.zeros(2)

    model = load_model(make_sequential(keras, keras.layers.GRU(2)))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.from_numpy(x), torch.zeros(5)), 2)
    assert_equal(model.predict(Batches()), model.predict(x))
    assert_equal(model.predict(loader, steps=2).numpy(), model.predict(x[:4]))


@pytest.mark.parametrize(
    "connect",
    [
        lambda keras, x: x - 1,
        lambda keras, x: x[:, 1:] > x[:, :-1],
        lambda keras, x: keras.ops.sum(keras.ops.maximum(x, 0), axis=1),
        lambda keras, x: keras.layers.Add()([x, x]),
        lambda keras, x: keras.ops.cast(x * 0.5, "int32") ** 2,
    ],
)
def test_rejects_integer_arithmetic(keras, connect):
    x = keras.Input((4, 2), dtype="uint8")
    with pytest.raises(pylstm.FormatError, match="computes on integers without a cast"):
        load_model(keras.Model(x, connect(keras, x)))


def test_integers_promoted_to_floating_point(keras):
    ops, x = keras.ops, keras.Input((4, 2), dtype="uint8")
    outputs = [ops.cast(x, "float32") - 1, x / 2 - 1, x * 0.5, ops.mean(x, axis=1), ops.cast(x > 3, "float32")]
    assert_matches_keras(keras, keras.Model(x, outputs), np.arange(24, dtype=np.uint8).reshape(3, 4, 2) * 11)


def test_rejects_used_custom_objects(keras):
    reference = make_sequential(keras, keras.layers.LSTM(2), keras.layers.Dense(1, "gelu", name="head"))
    assert load_model(reference, custom_objects={"mse": print, "Attention": print}).output_shape == (1,)
    for name in ("gelu", "LSTM"):
        with pytest.raises(pylstm.FormatError, match=rf"custom_objects\['{name}'\]"):
            load_model(reference, {name: print})


@pytest.mark.parametrize("filename", ["m.keras", "m.h5"])
def test_float64_policy_sets_default_precision(keras, filename, tmp_path):
    """Keras's torch backend subtracts in float32, so the expected values come from inputs that are already scaled."""
    L, x = keras.layers, random_normal(3, 6, 1)
    layers = L.Normalization(mean=1.7e9, variance=100.0, dtype="float64"), L.LSTM(2)
    keras.Sequential([keras.Input((6, 1), dtype="float64"), *layers]).save(tmp_path / filename)
    y = load_model(tmp_path / filename).predict(1.7e9 + 10 * x.astype(np.float64))
    assert_equal(y, keras.ops.convert_to_numpy(layers[1](x)))
    assert y.dtype == np.float64 and load_model(tmp_path / filename, precision="float32").dtype == np.float32


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda keras: keras.layers.Dense(8, keras.ops.gelu),
        lambda keras: keras.layers.Normalization((1, 2), np.arange(3.0)[:, None], np.ones((3, 1))),
        lambda keras: keras.layers.Normalization((1, 2), np.arange(3.0)[None], np.ones((1, 3))),
        lambda keras: keras.layers.Masking([0.0, 1.5, 0.0]),
        lambda keras: keras.layers.PReLU(shared_axes=[-1]),
        lambda keras: keras.layers.Rescaling([1.0, 2.0, 3.0], 0.5),
        lambda keras: keras.layers.SimpleRNN(3, "relu", use_bias=False, return_sequences=True),
        lambda keras: keras.layers.RNN(
            [keras.layers.SimpleRNNCell(2), keras.layers.SimpleRNNCell(3)], return_sequences=True
        ),
    ],
)
def test_layer_options(keras, create_layer, tmp_path):
    x = 3 * random_normal(4, 3, 3)
    x[0, 1], x[1, 2] = (0, 1.5, 0), 0
    reference = make_sequential(keras, create_layer(keras), keras.layers.GlobalAveragePooling1D(), shape=(3, 3))
    assert_matches_keras(keras, reference, x, tmp_path / "m.keras")


def test_rejects_sequential_whose_configuration_omits_a_repeated_layer(keras, tmp_path):
    shared = keras.layers.Dense(4, "tanh")
    reference = make_sequential(keras, keras.layers.LSTM(4), shared, shared, keras.layers.Dense(1))
    assert_matches_keras(keras, reference, make_masked_batch())
    reference.save(tmp_path / "m.keras")
    with pytest.raises(pylstm.FormatError, match="uses a layer more than once"):
        load_model(tmp_path / "m.keras")


def test_step_count_is_enforced_where_keras_does(keras):
    layer, x = keras.layers.LSTM(2), random_normal(2, 7, 3)
    reference, sequential = make_functional(keras, layer), make_sequential(keras, layer)
    expected, model = sequential.predict(x, verbose=0), load_model(reference)
    assert_equal(load_model(sequential).predict(x), expected)
    for y in (model.predict(list(x)), model.predict(x, lengths=[7, 7]), model(x)[0]):  # as the error advises
        assert_equal(y, expected)
    for predictor in (reference, model):
        with pytest.raises(ValueError, match=r"\(2, 7, 3\)"):
            predictor.predict(x, verbose=0)


def test_stateful_bidirectional_continues_as_predict_advises(keras):
    L, x = keras.layers, make_masked_batch()
    layers = L.Conv1D(3, 2), L.Bidirectional(L.LSTM(2, stateful=True))
    reference = keras.Sequential([keras.Input((6, 3), 3), *layers])
    model = load_model(reference)
    with pytest.raises(pylstm.InputError, match=r"model\(x, state\)"):
        model.predict(x)
    check_predictions(model, {"x": x} | {key: reference.predict(x, verbose=0) for key in ("y", "again_y")})


def test_state_tensors_of_stacked_cells(keras):
    L, x = keras.layers, keras.Input((6, 3))
    encoder, decoder = (L.RNN([L.GRUCell(2), L.GRUCell(4)], return_state=True) for _ in range(2))
    _, *state = encoder(x)
    assert_matches_keras(keras, keras.Model(x, list(decoder(x, initial_state=state))), make_masked_batch())
