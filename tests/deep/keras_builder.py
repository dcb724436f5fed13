"""Seeded random Keras models, in Keras 2 or 3, with a record of each recurrent layer's inputs and output.

Every sequence has WIDTH features, so tensors that are assigned to the wrong layer still fit, and only the output shows
it. A block is a function of (x, other), where `other` is a second sequence. It runs twice: on symbolic tensors to
build the model, and on arrays, layer by layer, to record the calls.
"""

import random
from typing import Any, NamedTuple

import numpy as np

BATCH, STEPS, WIDTH = 2, 5, 4
NAMES = ("lstm", "lstm_1", "lstm_2", "gru", "gru_1", "dense", "rnn", "a", "a_1", "layers", "cell", "forward_a")


class LayerCall(NamedTuple):
    """One call of a recurrent layer."""

    layer: Any
    x: np.ndarray
    state: list | None  # if the model computes it, in Keras's order
    y: np.ndarray


class RandomModel:
    """`model` takes `inputs`. An `exportable` model has no stateful layers, constant states or custom layers."""

    def __init__(self, keras, seed, exportable=False):
        keras.backend.clear_session()
        self.keras, self.layers, self.seed, self.exportable = keras, keras.layers, seed, exportable
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.features, self.recurrent_layers = set(), []
        self._calls, self._reusable, self._all_layers = None, [], []
        self._names = [] if self._draw_bool(0.5) else list(NAMES)
        if self._draw_bool(0.3):
            self.model, self._forward = self._build_sequential(0)
        else:
            self.model, self._forward = self._build_functional(0)
        self.inputs = [self._draw_array(BATCH, STEPS, WIDTH) * 2 for _ in self.model.inputs]
        for weight in self.model.weights:
            if "float" in str(weight.dtype):
                weight.assign(self._draw_array(*weight.shape) + ("variance" in weight.name))
        for layer in self._all_layers:
            if self._draw_bool(0.12):
                layer.trainable = False
                self.features.add("frozen")

    def record_calls(self):
        """Return every `LayerCall`, in order. Stateful layers advance by one call."""
        self._calls = []
        y = self._forward(*(self._to_tensor(x) for x in (self.inputs[0], self.inputs[-1])))
        calls, self._calls = self._calls, None
        if "stateful" not in self.features:
            expected = self.model(self.inputs if self.inputs[1:] else self.inputs[0])
            np.testing.assert_allclose(y, expected, atol=1e-4, rtol=1e-4)
        return calls

    def _build_sequential(self, depth):
        stack = [self._build_single_input_layer(depth) for _ in range(self.random.randint(1, 4))]
        model = self.keras.Sequential([self._create_input(), *(layer for layer, _ in stack)], name=self._draw_name())

        def forward(x, other=None):
            for _, block in stack:
                x = block(x, other)
            return x

        return self._register_layer(model), forward

    def _build_functional(self, depth):
        count = self.random.choice([1, 2])
        blocks = [self._build_block(depth) for _ in range(self.random.randint(1, 4))]
        swap, add = count == 2 and self._draw_bool(0.5), self.layers.Add()

        def forward(x, other=None):
            other = x if count == 1 else other
            x, other = (other, x) if swap else (x, other)
            for block in blocks:
                x = block(x, other)
            return add([x, other]) if count == 2 else x

        inputs = [self._create_input() for _ in range(count)]
        self.features |= {"several inputs"} if count == 2 else set()
        model = self.keras.Model(inputs if count == 2 else inputs[0], forward(*inputs), name=self._draw_name())
        return self._register_layer(model), forward

    def _build_block(self, depth):
        if self._draw_bool(0.55):
            return self._build_single_input_layer(depth)[1]
        if depth < 2 and self._draw_bool(0.35):
            return self._build_nested_block(*self._build_functional(depth + 1))
        builders = [
            self._build_state_block,
            self._build_state_block,
            self._build_repeat_vector_block,
            self._build_residual_block,
        ]
        return self.random.choice(builders + [self._build_custom_block] * (not self.exportable))()

    def _build_single_input_layer(self, depth):
        """A layer of one input, and its block."""
        if self._reusable and self._draw_bool(0.15):
            self.features.add("shared")
            layer, block = self._reusable.pop(self.random.randrange(len(self._reusable)))
            return layer, block
        if depth < 2 and self._draw_bool(0.15):
            model, forward = self._build_sequential(depth + 1)
            return model, self._build_nested_block(model, forward)
        stateful = not self.exportable and self._draw_bool(0.08)
        self.features |= {"stateful"} if stateful else set()
        layer = (
            self._build_recurrent_layer(stateful=stateful)
            if stateful or self._draw_bool(0.6)
            else self._build_other_layer()
        )
        pair = layer, lambda x, other: self._call_layer(layer, x)
        self._reusable += [] if stateful else [pair]
        return pair

    def _build_nested_block(self, model, forward):
        self.features.add("nested")
        takes_both = len(model.inputs) == 2
        return lambda x, other: forward(x, other) if self._calls is not None else model([x, other] if takes_both else x)

    def _build_state_block(self):
        """A layer whose initial state is a constant, an encoder's final state, or a function of its input."""
        state_source = self.random.choice(["encoder", "own input", "bridge"] + ["constant"] * (not self.exportable))
        self.features.add(f"state from {state_source}")
        kind = self.random.choice(["LSTM", "GRU"])
        layer, count = self._build_unidirectional_layer(kind, WIDTH, return_sequences=True), 1 + (kind == "LSTM")
        self.recurrent_layers.append(layer)
        if state_source == "constant":
            values = [self._draw_array(BATCH, WIDTH) for _ in range(count)]
            return lambda x, other: self._call_layer(layer, x, constant=[self._to_tensor(value) for value in values])
        if state_source == "bridge":
            pool, dense = self.layers.GlobalAveragePooling1D(), [self.layers.Dense(WIDTH) for _ in range(count)]
            return lambda x, other: self._call_layer(layer, x, [item(pool(x)) for item in dense])
        self.recurrent_layers.append(
            encoder := self._build_unidirectional_layer(kind, WIDTH, return_sequences=True, return_state=True)
        )

        def block(x, other):
            y, *state = self._call_layer(encoder, other if state_source == "encoder" else x)
            return self._call_layer(layer, x if state_source == "encoder" else y, state)

        return block

    def _build_repeat_vector_block(self):
        self.recurrent_layers.append(
            layer := self._build_unidirectional_layer(self.random.choice(["LSTM", "GRU"]), WIDTH)
        )
        repeat = self.layers.RepeatVector(STEPS)
        return lambda x, other: repeat(self._call_layer(layer, x))

    def _build_residual_block(self):
        layer, add = self._build_recurrent_layer(), self.layers.Add()
        return lambda x, other: add([x, self._call_layer(layer, x)])

    def _build_custom_block(self):
        """A custom layer that reverses time around a recurrent one. Its configuration may include that layer."""
        self.features.add("custom layer")
        inner, key = self._build_recurrent_layer(), self.random.choice(["inner", "layer", None])
        serialize = self.layers.serialize

        class ReversingLayer(self.layers.Layer):
            def __init__(self):
                super().__init__()
                self.inner = inner

            def call(self, x):
                return self.inner(x[:, ::-1])[:, ::-1]

            def get_config(self):
                return {"name": self.name} | ({key: serialize(self.inner)} if key else {})

        custom_layer = ReversingLayer()
        return lambda x, other: custom_layer(x) if self._calls is None else self._call_layer(inner, x[:, ::-1])[:, ::-1]

    def _build_recurrent_layer(self, **options):
        kind, form = (
            self.random.choice(["LSTM", "GRU"]),
            self.random.choice(["single", "single", "bidirectional", "cells"]),
        )
        options["return_sequences"] = True
        if form == "single":
            layer = self._build_unidirectional_layer(kind, WIDTH, **options)
        elif form == "bidirectional":
            merge = self.random.choice(["concat", "sum", "mul", "ave"])
            options |= self._draw_cell_options(kind) | {"units": WIDTH // 2 if merge == "concat" else WIDTH}
            layer_class = getattr(self.layers, kind)
            backward = layer_class(**options, go_backwards=True) if self._draw_bool(0.3) else None
            layer = self.layers.Bidirectional(
                layer_class(**options), merge, backward_layer=backward, name=self._draw_name()
            )
        else:
            shared = self._draw_cell_options(kind)
            layer_class = getattr(self.layers, f"{kind}Cell")
            cells = [self._register_layer(layer_class(WIDTH, **shared)) for _ in range(self.random.randint(1, 3))]
            options |= {"go_backwards": self._draw_bool(0.2), "name": self._draw_name()}
            layer = self.layers.RNN(cells if cells[1:] else cells[0], **options)
        self.recurrent_layers.append(layer)
        return self._register_layer(layer)

    def _build_unidirectional_layer(self, kind, units, **options):
        options |= self._draw_cell_options(kind) | {"go_backwards": self._draw_bool(0.2), "name": self._draw_name()}
        return self._register_layer(getattr(self.layers, kind)(units, **options))

    def _draw_cell_options(self, kind):
        options = {
            "activation": self.random.choice(["tanh", "tanh", "relu", "softsign"]),
            "recurrent_activation": self.random.choice(["sigmoid", "sigmoid", "hard_sigmoid"]),
            "use_bias": self._draw_bool(0.85),
        }
        return options | ({"reset_after": self._draw_bool(0.5)} if kind == "GRU" else {})

    def _build_other_layer(self):
        name, layers = self._draw_name(), self.layers
        builders = [
            lambda: layers.Dense(WIDTH, use_bias=self._draw_bool(0.8), name=name),
            lambda: layers.TimeDistributed(layers.Dense(WIDTH), name=name),
            lambda: layers.BatchNormalization(scale=self._draw_bool(0.7), center=self._draw_bool(0.7), name=name),
            lambda: layers.LayerNormalization(name=name),
            lambda: layers.Dropout(0.5, name=name),
            lambda: layers.Activation(self.random.choice(["linear", "tanh"]), name=name),
        ]
        return self._register_layer(self.random.choice(builders)())

    def _call_layer(self, layer, x, state=None, constant=None):
        initial_state = state or constant
        y = layer(x, initial_state=initial_state) if initial_state else layer(x)
        if self._calls is not None and any(layer is other for other in self.recurrent_layers):
            first = y[0] if isinstance(y, list | tuple) else y
            self._calls.append(
                LayerCall(layer, np.array(x), state and [np.array(item) for item in state], np.array(first))
            )
        return y

    def _draw_name(self):
        """Misleading names. One may occur twice, which Keras allows in different models."""
        if not self._names or self._draw_bool(0.3):
            return None
        name = self.random.choice(self._names)
        if self._draw_bool(0.8):
            self._names.remove(name)
        return name

    def _create_input(self):
        return self.keras.Input((STEPS, WIDTH), batch_size=None if self.exportable else BATCH)

    def _to_tensor(self, array):
        import tensorflow

        return tensorflow.constant(array)

    def _register_layer(self, layer):
        self._all_layers.append(layer)
        return layer

    def _draw_bool(self, probability):
        return self.random.random() < probability

    def _draw_array(self, *shape):
        return self.rng.uniform(-0.6, 0.6, shape).astype(np.float32)


def generate_models(keras, count, first_seed=0, exportable=False):
    """`count` pairs of a seed and its model. A seed is skipped if Keras rejects it, as for a repeated name."""
    seed = first_seed
    while count:
        try:
            generated = RandomModel(keras, seed, exportable)
        except ValueError:
            generated = None
        if generated and generated.recurrent_layers:
            count -= 1
            yield seed, generated
        seed += 1
