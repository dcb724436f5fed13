"""Writes the golden cases of Keras's GRUs, and the TensorFlow files that must be refused by name.

pip install tensorflow-cpu tf-keras
python -m tests.golden.make_keras gru          # or refused
"""

import sys
from pathlib import Path

from tests.golden.make import X, create_case, sample_uniform


def build_model(keras, *stack):
    model = keras.Sequential([keras.Input((None, 5)), *stack])
    model.set_weights([sample_uniform(weight.shape) for weight in model.get_weights()])
    return model


def build_gru_variants(keras, *more):
    layers, sequence_options = keras.layers, {"return_sequences": True}
    return build_model(
        keras,
        layers.Bidirectional(layers.GRU(3, **sequence_options), "sum", name="both"),
        layers.GRU(
            2,
            reset_after=False,
            recurrent_activation="hard_sigmoid",
            go_backwards=True,
            name="older",
            **sequence_options,
        ),
        *more,
    )


def gru():
    import keras
    import tf_keras
    from tf_keras.src.layers.rnn.cudnn_gru import CuDNNGRU

    model = build_gru_variants(keras)
    model.save(create_case("keras3_gru", "keras", "model.keras", ({}, model(X))))
    cells = [tf_keras.layers.GRUCell(3, activation="relu"), tf_keras.layers.GRUCell(2, use_bias=False)]
    model = build_gru_variants(tf_keras, tf_keras.layers.RNN(cells, return_sequences=True, name="cells"))
    model.save(create_case("tfkeras_gru", "tf-keras", "model.h5", ({}, model(X))))

    model = build_model(keras, keras.layers.GRU(4, reset_after=False, return_sequences=True))
    model.save_weights(create_case("keras3_gru_weights_only", "keras", "model.weights.h5", ({}, model(X))))

    # It runs only on a GPU, so the outputs come from Keras's own conversion of its file to a GRU.
    cudnn, plain = (build_model(tf_keras, kind(4, return_sequences=True)) for kind in (CuDNNGRU, tf_keras.layers.GRU))
    cudnn.save(scratch := Path(__file__).with_name("scratch.h5"))
    plain.load_weights(scratch)
    scratch.replace(create_case("tfkeras_cudnngru", "tf-keras", "model.h5", ({}, plain(X))))


def refused():
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    cells = tf.nn.rnn_cell
    for name, cell, version in ("tf1_gru", cells.GRUCell, 2), ("tf1_format_v1", cells.LSTMCell, 1):
        with tf.Graph().as_default(), tf.Session() as session:
            tf.nn.dynamic_rnn(cell(2), tf.constant(X), dtype=tf.float32)
            session.run(tf.global_variables_initializer())
            (directory := Path(__file__).parent / "refused").mkdir(exist_ok=True)
            saver = tf.train.Saver(write_version=version)
            saver.save(session, str(directory / f"{name}.ckpt"), write_meta_graph=False, write_state=False)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
