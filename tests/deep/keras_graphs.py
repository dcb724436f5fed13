"""Seeded random Keras models that branch, with masks, and with Keras's own predictions.

    python -m tests.deep.keras_graphs keras|tf_keras DIRECTORY COUNT [FIRST_SEED]

The cases have the layout of `keras_chains`. This file needs only NumPy and the Keras that it is given.
"""

import sys

import numpy as np

from tests.deep.keras_chains import BATCH_SIZE, RandomSource, main, randomize_weights

WIDTH = 4  # of most tensors, so that most pairs can be merged


class GraphGenerator(RandomSource):
    """`sequences` and `vectors` have the tensors so far. All sequences have the same length."""

    def __init__(self, keras, seed):
        super().__init__(keras, seed)
        self.step_count, self.has_variable_length = self.draw_size(6, 9), self.draw_flag(0.4)
        self.inputs, self.input_kinds, self.sequences, self.vectors = [], [], [], []
        self.reusable_layers = []

    def build_model(self):
        self.add_input(self.choose("masked", "tokens", "plain"))
        for _ in range(self.draw_size(0, 2)):
            self.add_input(self.choose("masked", "tokens", "plain", "vector"))
        steps = [self.add_recurrent] * 4 + [self.add_merge, self.add_attention, self.add_multi_head_attention] * 2
        steps += [
            self.add_stepwise,
            self.add_concatenation,
            self.add_operation,
            self.add_nested_model,
            self.add_summary,
        ]
        for _ in range(self.draw_size(3, 7)):
            self.choose(*steps)()
        self.add_summary()
        return self.connect_outputs()

    def add_input(self, kind):
        keras, L, T = self.keras, self.layers, None if self.has_variable_length else self.step_count
        x = keras.Input(
            {"tokens": (T,), "vector": (WIDTH,)}.get(kind, (T, WIDTH)), dtype="int32" if kind == "tokens" else None
        )
        self.inputs.append(x)
        self.input_kinds.append(kind)
        x = L.Embedding(9, WIDTH, mask_zero=True)(x) if kind == "tokens" else L.Masking()(x) if kind == "masked" else x
        (self.vectors if kind == "vector" else self.sequences).append(x)

    def choose_sequence(self):
        """Prefer the latest tensor, so that the graph is deep."""
        return self.choose(self.sequences[-1], self.choose(*self.sequences))

    def add_recurrent(self):
        L, sequences, returns_state = self.layers, self.draw_flag(0.7), self.draw_flag(0.4)
        layer_class, form = (
            self.choose(L.LSTM, L.LSTM, L.GRU, L.SimpleRNN),
            self.choose("forward", "forward", "backward", "both"),
        )
        layer = layer_class(
            WIDTH, return_sequences=sequences, return_state=returns_state, go_backwards=form == "backward"
        )
        layer = L.Bidirectional(layer, merge_mode=self.choose("sum", "mul", None)) if form == "both" else layer
        state_count = (1 + (layer_class is L.LSTM)) * (1 + (form == "both"))
        for _ in range(1 + self.draw_flag(0.2)):
            has_state = self.vectors and self.draw_flag()
            arguments = {"initial_state": [self.choose(*self.vectors) for _ in range(state_count)]} if has_state else {}
            self.add_tensors(layer(self.choose_sequence(), **arguments))

    def add_tensors(self, outputs):
        for tensor in outputs if isinstance(outputs, list | tuple) else [outputs]:
            (self.sequences if len(tensor.shape) == 3 else self.vectors).append(tensor)

    def add_stepwise(self):
        L = self.layers
        layer = self.choose(
            lambda: L.Dense(WIDTH, "tanh"),
            lambda: L.TimeDistributed(L.Dense(WIDTH)),
            lambda: L.LayerNormalization(epsilon=0.05),
            lambda: L.Dropout(0.5),
            lambda: L.Rescaling(0.5, offset=0.25),
            lambda: L.Conv1D(WIDTH, 2, padding="causal"),
            lambda: self.choose(*self.reusable_layers or [L.Dense(WIDTH)]),
        )()
        self.reusable_layers.append(layer)
        self.add_tensors(layer(self.choose_sequence()))

    def add_merge(self):
        L = self.layers
        layer_class = self.choose(L.Add, L.Add, L.Subtract, L.Multiply, L.Average, L.Maximum, L.Minimum)
        inputs = [self.choose_sequence() for _ in range(2 if layer_class is L.Subtract else self.draw_size(2, 3))]
        if self.vectors and self.draw_flag(0.2):
            inputs[-1] = self.choose(*self.vectors)
        self.add_tensors(layer_class()(inputs))

    def add_concatenation(self):
        L, inputs = self.layers, [self.choose_sequence(), self.choose_sequence()]
        if self.draw_flag(0.7):
            self.add_tensors(L.Dense(WIDTH)(L.Concatenate()(inputs)))
        else:
            self.add_tensors(L.GRU(WIDTH)(L.Concatenate(axis=1)(inputs)))

    def add_attention(self):
        L, use_scale = self.layers, self.draw_flag()
        layer = self.choose(
            lambda: L.Attention(use_scale, score_mode=self.choose("dot", "concat")),
            lambda: L.AdditiveAttention(use_scale),
        )()
        inputs = [self.choose_sequence() for _ in range(self.draw_size(2, 3))]
        self.add_attention_outputs(layer, [inputs])

    def add_multi_head_attention(self):
        options = {"value_dim": self.choose(None, 2), "use_bias": self.draw_flag(0.8), "dropout": self.choose(0.0, 0.1)}
        if self.keras_version >= (3, 16):
            options |= {"use_gate": self.draw_flag(0.2), "sliding_window": self.choose(None, None, 3)}
        layer = self.layers.MultiHeadAttention(self.draw_size(1, 3), 3, **options)
        self.add_attention_outputs(layer, [self.choose_sequence() for _ in range(self.draw_size(2, 3))])

    def add_attention_outputs(self, layer, arguments):
        returns_scores = not self.has_variable_length and self.draw_flag(0.3)
        outputs = layer(*arguments, use_causal_mask=self.draw_flag(0.3), return_attention_scores=returns_scores)
        self.add_tensors(outputs[0] if returns_scores else outputs)
        if returns_scores:
            self.add_tensors(self.layers.Dense(WIDTH)(self.layers.Flatten()(outputs[1])))

    def add_operation(self):
        ops, a, b = self.ops, self.choose_sequence(), self.choose_sequence()
        mean, maximum = (ops.mean, ops.max) if self.is_keras_3 else (ops.reduce_mean, ops.reduce_max)
        concatenate = ops.concatenate if self.is_keras_3 else ops.concat
        operation = self.choose(
            lambda: a + b,
            lambda: (1.5 - a) * b / 2,
            lambda: ops.tanh(a) * np.arange(WIDTH, dtype=np.float32),
            lambda: ops.flip(a, axis=1) if self.is_keras_3 else a[:, ::-1],
            lambda: a[:, -1, :],
            lambda: a - mean(b, axis=1, keepdims=True),
            lambda: maximum(a, axis=1),
            lambda: concatenate([a[..., :1], ops.abs(b)[:, :, 1:]], axis=-1),
            lambda: ops.where(a > 0.1, a, ops.square(b)),
            lambda: ops.squeeze(ops.expand_dims(a, 2), axis=2),
            lambda: ops.matmul(ops.matmul(a, ops.transpose(b, [0, 2, 1])), b) / 8,
        )
        self.add_tensors(operation())

    def add_nested_model(self):
        keras, L = self.keras, self.layers
        a, b = keras.Input((None, WIDTH)), keras.Input((None, WIDTH))
        model = keras.Model([a, b], [L.Add()([L.Dense(WIDTH)(a), b]), L.GRU(WIDTH)(b)])
        for _ in range(1 + self.draw_flag(0.4)):
            self.add_tensors(model([self.choose_sequence(), self.choose_sequence()]))

    def add_summary(self):
        L, x = self.layers, self.choose_sequence()
        resampling = self.choose(
            lambda: L.Cropping1D((1, 2)), lambda: L.ZeroPadding1D((2, 1)), lambda: L.UpSampling1D(2)
        )
        summarize = self.choose(
            lambda: L.GlobalAveragePooling1D()(x),
            lambda: L.LSTM(WIDTH)(x),
            lambda: L.GRU(WIDTH)(resampling()(x)),
            lambda: L.GlobalMaxPooling1D()(L.Dot((2, 1))([L.Permute((2, 1))(x), self.choose_sequence()])),
            lambda: L.GlobalMaxPooling1D()(L.Dot(1, normalize=True)([x, self.choose_sequence()])),
        )
        self.add_tensors(summarize())

    def connect_outputs(self):
        """Every input feeds an output, since Keras rejects an unused one."""
        L = self.layers
        summaries = [
            x if kind == "vector" else L.GlobalMaxPooling1D()(L.Embedding(9, 2)(x) if kind == "tokens" else x)
            for x, kind in zip(self.inputs, self.input_kinds, strict=True)
        ]
        outputs = [L.Concatenate()([*summaries, *self.vectors[-4:]]), self.sequences[-1]]
        model = self.keras.Model(self.inputs, outputs[: 1 + (outputs[1] is not self.sequences[0])])
        randomize_weights(model, self.rng)
        return model

    def create_inputs(self):
        """Each input has its own masked steps."""
        arrays = []
        for kind in self.input_kinds:
            mask = self.draw_mask(self.step_count)[self.rng.permutation(BATCH_SIZE)]
            x = self.rng.standard_normal((BATCH_SIZE, self.step_count, WIDTH), np.float32)
            tokens = self.rng.integers(1, 9, mask.shape, np.int32) * mask
            arrays.append({"masked": x * mask[..., None], "tokens": tokens, "plain": x, "vector": x[:, 0]}[kind])
        return arrays


if __name__ == "__main__":
    main(GraphGenerator, *sys.argv[1:])
