"""Seeded random chains of Keras layers, with Keras's own predictions.

    python -m tests.deep.keras_chains keras|tf_keras DIRECTORY COUNT [FIRST_SEED]

Each case is a directory with a saved model and expected.npz. This file needs only NumPy and the Keras that it is given.
"""

import sys
import warnings
from importlib import import_module
from pathlib import Path

import numpy as np

BATCH_SIZE = 5
ACTIVATIONS = "linear relu tanh sigmoid softmax elu selu softplus softsign swish gelu hard_sigmoid mish".split()
ACTIVATIONS += "leaky_relu relu6 celu squareplus soft_shrink sparse_plus silu tanh_shrink sparse_sigmoid".split()
ACTIVATIONS += "hard_silu hard_swish hard_tanh hard_shrink log_softmax log_sigmoid".split()


class RandomSource:
    def __init__(self, keras, seed):
        self.keras, self.layers, self.rng = keras, keras.layers, np.random.default_rng(seed)
        self.is_keras_3 = hasattr(keras, "ops")
        self.filenames = "model.keras", "model.h5", *["model"] * (not self.is_keras_3)
        self.ops = keras.ops if self.is_keras_3 else import_module("tensorflow")
        self.keras_version = tuple(map(int, keras.__version__.split(".")[:2])) if self.is_keras_3 else (2,)

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def draw_flag(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def draw_size(self, low=2, high=6):
        return int(self.rng.integers(low, high + 1))

    def draw_mask(self, T):
        """Masked steps lie at the end, at the start, and anywhere. One sequence has none."""
        scattered = (self.rng.random((2, T)) < 0.6) | (np.arange(T) == 3)
        return np.stack([np.arange(T) < T - 3, np.arange(T) >= 2, *scattered, np.ones(T, bool)])


class ChainGenerator(RandomSource):
    """`shape` is the output shape of the layers so far, for a batch of full length."""

    def __init__(self, keras, seed):
        super().__init__(keras, seed)
        self.input_kind = self.choose("tokens", "masked", "masked", "plain", "plain", "windows", "vector")
        self.is_stateful = self.input_kind in ("masked", "plain") and self.draw_flag(0.15)
        self.has_variable_length = self.input_kind != "vector" and not self.is_stateful and self.draw_flag(0.4)
        T, width = self.draw_size(6, 12), self.draw_size(1, 4)
        self.shape = {"tokens": (T,), "windows": (T, 6, width), "vector": (2 * T,)}.get(self.input_kind, (T, width))
        self.input_shape, self.chain, self.mask_value = self.shape, [], self.choose(0.0, 0.0, -1.5)
        self.shapes = []  # of each layer's input
        self.is_masked = self.input_kind in ("tokens", "masked")

    def add_layer(self, layer):
        self.chain.append(layer)
        self.shapes.append(self.shape)
        self.shape = tuple(layer.compute_output_shape((BATCH_SIZE, *self.shape)))[1:]

    def choose_activation_name(self):
        known = [name for name in ACTIVATIONS if hasattr(self.keras.activations, name)]
        return self.choose(*known, *["sparsemax"] * (self.keras_version >= (3, 16)))

    def choose_axis(self):
        return (
            self.choose(1, [1, 2])
            if len(self.shape) == 2 and not self.has_variable_length and self.draw_flag(0.3)
            else -1
        )

    def create_recurrent(self):
        L, sequences, gru = self.layers, self.draw_flag(0.7), self.draw_flag(0.4)
        cell = {"activation": self.choose("tanh", "tanh", "relu", "softsign"), "use_bias": self.draw_flag(0.9)}
        cell |= {"recurrent_activation": self.choose("sigmoid", "sigmoid", "hard_sigmoid")}
        cell |= {"reset_after": self.draw_flag(0.7)} if gru else {}
        form = self.choose("forward", "forward", "stacked", "backward", "both", "both")
        options = {"return_sequences": sequences, "stateful": self.is_stateful and self.draw_flag(0.8)}
        options |= {"go_backwards": form == "backward", "zero_output_for_mask": self.draw_flag(0.2)}
        if form == "stacked" or self.draw_flag(0.15):
            cells = [
                (L.GRUCell if gru else L.LSTMCell)(self.draw_size(), **cell) for _ in range(1 + (form == "stacked"))
            ]
            layer = L.RNN(cells if form == "stacked" else cells[0], **options)
        else:
            layer = (L.GRU if gru else L.LSTM)(self.draw_size(), **cell, **options)
        merge = self.choose("concat", "concat", "sum", "mul", "ave")
        return L.Bidirectional(layer, merge_mode=merge) if form == "both" else layer

    def create_dense(self):
        layer = self.layers.Dense(self.draw_size(), self.choose_activation_name(), use_bias=self.draw_flag(0.8))
        return self.layers.TimeDistributed(layer) if len(self.shape) > 1 and self.draw_flag(0.4) else layer

    def create_activation(self):
        L = self.layers
        return self.choose(
            lambda: L.Activation(self.choose_activation_name()),
            lambda: L.ReLU(self.choose(None, 0.7, 6), self.choose(0, 0.1), self.choose(0, 0.2)),
            lambda: L.LeakyReLU(0.25),
            lambda: L.ELU(0.7),
            lambda: L.PReLU(
                shared_axes=[1] if len(self.shape) > 1 and (self.has_variable_length or self.draw_flag()) else None
            ),
            lambda: L.Activation("softmax") if self.is_masked else L.Softmax(self.choose_axis()),
            lambda: L.Activation("exponential") if self.is_keras_3 else L.ThresholdedReLU(0.1),
        )()

    def create_identity(self):
        kinds = "Dropout", "GaussianNoise", "GaussianDropout", "AlphaDropout", "ActivityRegularization"
        kind = self.choose(*kinds, "Identity", *["SpatialDropout1D"] * (len(self.shape) == 2))
        return self.layers.Identity() if kind == "Identity" else getattr(self.layers, kind)(0.3)

    def create_normalization(self):
        L, weight_flags, axis = (
            self.layers,
            {"center": self.draw_flag(0.8), "scale": self.draw_flag(0.8)},
            self.choose_axis(),
        )
        statistics = self.rng.uniform(0.5, 2, (2, self.shape[-1])).tolist()
        return self.choose(
            lambda: L.BatchNormalization(axis if isinstance(axis, int) else -1, epsilon=0.01, **weight_flags),
            lambda: L.LayerNormalization(axis, epsilon=0.05, **weight_flags),
            lambda: L.Normalization(self.choose(axis, None), invert=self.draw_flag(0.3)),
            lambda: L.Normalization(mean=statistics[0], variance=statistics[1]),
        )()

    def create_window_layer(self, steps):
        L, size, stride = self.layers, self.draw_size(1, min(steps, 4)), self.choose(1, 1, 2, 3)
        if self.draw_flag():
            return self.choose(L.MaxPooling1D, L.AveragePooling1D)(size, stride, self.choose("valid", "same"))
        padding = self.choose("valid", "same", "causal")
        dilation = self.choose(1, 2) if stride == 1 and (padding != "valid" or 2 * size <= steps) else 1
        groups = 2 if self.shape[-1] % 2 == 0 and dilation == 1 and self.draw_flag(0.2) else 1
        return L.Conv1D(
            4, size, stride, padding, dilation_rate=dilation, groups=groups, activation=self.choose_activation_name()
        )

    def create_time_mixing_layer(self):
        L, (T, width) = self.layers, self.shape
        pooling = self.choose(L.GlobalAveragePooling1D, L.GlobalAveragePooling1D, L.GlobalMaxPooling1D)
        fixed = [L.Flatten, lambda: L.Reshape(self.choose((width, T), (-1, 1)))] * (not self.has_variable_length)
        return self.choose(
            lambda: self.create_window_layer(T),
            lambda: self.create_window_layer(T),
            lambda: pooling(keepdims=self.draw_flag(0.2)),
            *fixed,
        )()

    def build_model(self):
        L = self.layers
        if self.input_kind == "tokens":
            self.add_layer(L.Embedding(9, self.draw_size(), mask_zero=self.draw_flag(0.8)))
        elif self.input_kind == "masked":
            self.add_layer(L.Masking(self.mask_value))
        elif self.input_kind == "vector":
            self.add_layer(L.Reshape((-1, 2)))
        elif self.input_kind == "windows":
            inner = [self.create_window_layer(6), self.choose(L.Flatten, L.GlobalMaxPooling1D, lambda: L.LSTM(3))()]
            if self.draw_flag(0.3) and (self.keras_version >= (3, 16) or not self.is_keras_3):
                inner = [self.keras.Sequential([self.keras.Input(self.shape[1:]), *inner])]
            for layer in inner:
                self.add_layer(L.TimeDistributed(layer))
        for _ in range(self.draw_size(2, 7)):
            stepwise_factories = (
                self.create_dense,
                self.create_dense,
                self.create_activation,
                self.create_identity,
                self.create_normalization,
            )
            if len(self.shape) == 1:
                self.add_layer(self.choose(*stepwise_factories, lambda: L.RepeatVector(self.draw_size()))())
            else:
                self.add_layer(
                    self.choose(
                        *stepwise_factories, *[self.create_recurrent] * 6, *[self.create_time_mixing_layer] * 3
                    )()
                )
        return self.assemble_model()

    def assemble_model(self):
        """Return the layers as a Sequential or a Functional model, with some of them possibly in a nested one."""
        keras, layers = self.keras, list(self.chain)
        if self.draw_flag(0.4):
            start = self.draw_size(0, len(layers) - 1)
            stop = self.draw_size(start + 1, len(layers))
            nested = layers[start:stop]
            functional = self.draw_flag() and not (self.has_variable_length and start)
            layers[start:stop] = [
                self.build_functional(nested, self.shapes[start]) if functional else keras.Sequential(nested)
            ]
        if self.draw_flag():
            model = keras.Sequential([self.create_placeholder(self.input_shape), *layers])
        else:
            model = self.build_functional(layers, self.input_shape)
        randomize_weights(model, self.rng)
        for layer in self.chain:
            if isinstance(layer, self.layers.Normalization):
                layer.finalize_state()
        return model

    def create_placeholder(self, shape):
        dtype = (
            self.choose("int32", "float32") if self.input_kind == "tokens" and shape is self.input_shape else "float32"
        )
        return self.keras.Input(
            (None, *shape[1:]) if self.has_variable_length else shape,
            BATCH_SIZE if self.is_stateful else None,
            dtype=dtype,
        )

    def build_functional(self, layers, shape):
        x = first = self.create_placeholder(shape)
        for layer in layers:
            x = layer(x)
        return self.keras.Model(first, x)

    def create_inputs(self):
        mask = self.draw_mask(self.input_shape[0])
        if self.input_kind == "tokens":
            return [self.rng.integers(1, 9, mask.shape) * mask]
        x = self.rng.standard_normal((BATCH_SIZE, *self.input_shape), np.float32)
        return [np.where(mask[..., None], x, np.float32(self.mask_value)) if self.input_kind == "masked" else x]


def randomize_weights(model, rng):
    for weight in model.weights:
        values = rng.normal(0, 0.5, weight.shape)
        dtype = getattr(weight.dtype, "name", weight.dtype)
        weight.assign(np.array(np.abs(values) + 0.2 if "variance" in weight.name else values, dtype))


def write_case(generator, directory):
    """`tests.whole.cases` describes the names in expected.npz."""
    model, inputs = generator.build_model(), generator.create_inputs()
    to_numpy = generator.ops.convert_to_numpy if generator.is_keras_3 else np.asarray

    def predict(prefix, arrays, index=...):
        arrays = list(map(generator.ops.convert_to_tensor, arrays))
        outputs = model(arrays if len(arrays) > 1 else arrays[0], training=False)
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        return {f"{prefix}{position}": to_numpy(y)[index] for position, y in enumerate(outputs)}

    directory.mkdir(parents=True)
    model.save(directory / generator.choose(*generator.filenames))
    expected = {f"x{position}": x for position, x in enumerate(inputs)} | predict("y", inputs)
    if any(getattr(layer, "stateful", False) for layer in model._flatten_layers()):
        expected |= predict("again_y", inputs)
    elif generator.has_variable_length:
        for row in range(BATCH_SIZE):
            lengths = [
                x.shape[1] - row % 2 * (spec.shape[1] is None) for x, spec in zip(inputs, model.inputs, strict=True)
            ]
            samples = [x[row : row + 1, :length] for x, length in zip(inputs, lengths, strict=True)]
            expected |= predict(f"alone{row}_y", samples, 0)
    np.savez(directory / "expected.npz", **expected)


def main(generator_class, package, directory, count, first_seed=0):
    keras = import_module(package)
    warnings.simplefilter("ignore")
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        try:
            write_case(generator_class(keras, seed), Path(directory, str(seed)))
        except Exception as error:  # a model that this Keras itself cannot build, save or run
            print(f"{seed}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")


if __name__ == "__main__":
    main(ChainGenerator, *sys.argv[1:])
