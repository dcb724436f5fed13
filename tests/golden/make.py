"""Writes the golden cases that need TensorFlow, Paddle or Flax, which the tests do not install.

pip install tensorflow-cpu tf-keras tf2onnx paddlepaddle paddle2onnx flax
python tests/golden/make.py tf_keras        # or tf1, paddle_pir, flax

`paddle_program` and `paddle_fused` need paddlepaddle 2.6 and paddle2onnx 1.3.
"""

import json
import os
import re
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np

os.environ["TF_USE_LEGACY_KERAS"] = "1"
RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 4, 5)).astype(np.float32)


def sample_uniform(shape):
    return RNG.uniform(-0.6, 0.6, shape).astype(np.float32)


def create_case(name, package, source, *checks):
    """Describe a case and return the path to save it at. A check is the arguments of `load`, and y."""
    directory = Path(__file__).parent / name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    described = []
    for k, (load, y) in enumerate(checks):
        np.savez(directory / f"expected{k}.npz", x=X, lengths=[4, 4, 4], y=np.asarray(y))
        described.append({"load": load, "expected": f"expected{k}.npz"})
    description = {"framework": f"{package} {version(package)}", "source": source, "checks": described}
    (directory / "case.json").write_text(json.dumps(description, indent=1) + "\n")
    return os.path.normpath(os.path.relpath(directory / source))


def redact_directories(path):
    """Paddle 2 stores a stack trace with each operator. Overwrite its directories, preserving every length."""
    file = Path(path)
    file.write_bytes(re.sub(rb'(?<=File ")[^"]*/', lambda match: b"_" * len(match[0]), file.read_bytes()))


def tf_keras():
    import tensorflow as tf
    import tf2onnx
    import tf_keras as keras
    from tf_keras import layers

    def make_lstm(units, name, **options):
        return layers.LSTM(units, return_sequences=True, name=name, **options)

    def build_model(*stack):
        model = keras.Sequential([keras.Input((None, 5)), *stack])
        model.set_weights([sample_uniform(weight.shape) for weight in model.get_weights()])
        return model

    inner = keras.Sequential(
        [make_lstm(4, "frozen", trainable=False), layers.Dropout(0.5), make_lstm(3, "thawed")], name="inner"
    )
    cells = layers.RNN([layers.LSTMCell(4), layers.LSTMCell(2, activation="relu")], return_sequences=True, name="cells")
    model = build_model(
        layers.Bidirectional(make_lstm(3, "both", recurrent_activation="hard_sigmoid"), "ave"), inner, cells
    )
    model.save(create_case("tfkeras_nested_h5", "tf-keras", "model.h5", ({}, model(X))))
    model.save(create_case("tfkeras_nested_zip", "tf-keras", "model.keras", ({}, model(X))))
    model.save(directory := create_case("tfkeras_savedmodel", "tf-keras", ".", ({}, model(X))), save_traces=False)
    Path(directory, "saved_model.pb").write_bytes(b"")  # most of the size, and never read

    model = build_model(layers.Bidirectional(make_lstm(3, "a"), name="first"), make_lstm(4, "second"))
    model.compile("adam", "mse")
    model.train_on_batch(X, np.zeros((3, 4, 4)))
    both = ({"name": ["first", "second"]}, model(X))
    model.save_weights(create_case("tfkeras_checkpoint", "tf-keras", "ckpt", both))
    model.save_weights(create_case("tfkeras_weights_h5", "tf-keras", "weights.h5", both))

    model = build_model(
        layers.Bidirectional(make_lstm(3, "p")), layers.Dropout(0.5), make_lstm(4, "q"), make_lstm(2, "r")
    )
    path = create_case("tf2onnx_stacked", "tf2onnx", "model.onnx", ({}, model(X)))
    tf2onnx.convert.from_keras(model, [tf.TensorSpec((None, None, 5), tf.float32)], opset=15, output_path=path)


def tf1():
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    cells, x = tf.nn.rnn_cell, tf.constant(X)
    towers = [cells.MultiRNNCell([cells.LSTMCell(4), cells.LSTMCell(3)]) for _ in range(2)]
    outputs, _ = tf.nn.bidirectional_dynamic_rnn(*towers, x, dtype=tf.float32, scope="encoder")
    head = tf.layers.dense(tf.concat(outputs, 2), 4, name="lstm_output")
    tf.train.AdamOptimizer().minimize(tf.reduce_sum(head))
    with tf.Session() as session:
        session.run([variable.assign(sample_uniform(variable.shape)) for variable in tf.global_variables()])
        checks = zip(({"name": "fw"}, {"name": "bw"}), session.run(outputs), strict=True)
        path = create_case("tf1_towers_adam", "tensorflow", ".", *checks)
        tf.train.Saver(save_relative_paths=True).save(session, f"{path}/model.ckpt", 100, write_meta_graph=False)


def paddle_pir(name="paddle3_inference", source="model.json"):
    import paddle

    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.lower, self.upper = paddle.nn.LSTM(5, 3, 2, "bidirect"), paddle.nn.LSTM(6, 4)

        def forward(self, x):
            return self.upper(self.lower(x)[0])[0]

    net = Net()
    net.eval()
    y = net(paddle.to_tensor(X))
    prefix = os.path.splitext(create_case(name, "paddlepaddle", source, ({}, y)))[0]
    paddle.jit.save(paddle.jit.to_static(net, [paddle.static.InputSpec([None, None, 5])], full_graph=True), prefix)
    return prefix, y


def paddle_program():
    prefix, y = paddle_pir("paddle2_inference", "model.pdmodel")
    redact_directories(f"{prefix}.pdmodel")
    import paddle2onnx

    path = create_case("paddle2onnx_stacked", "paddle2onnx", "model.onnx", ({}, y))
    paddle2onnx.export(f"{prefix}.pdmodel", f"{prefix}.pdiparams", path, opset_version=14)


def paddle_fused():
    """What Paddle's inference passes make of fluid's operators: `fusion_lstm`, and `fc` before `lstm`."""
    import paddle
    from paddle import static

    paddle.enable_static()
    block, x = static.default_main_program().global_block(), static.data("x", [None, 5], lod_level=1)

    def add_operator(kind, outputs, attrs, **inputs):
        for slot, shape in inputs.items():
            if isinstance(shape, tuple):
                start = paddle.nn.initializer.Assign(sample_uniform(shape))
                inputs[slot] = static.create_parameter(shape, "float32", f"{kind}.{slot}", default_initializer=start)
        output_variables = {slot: block.create_var(dtype="float32", lod_level=1) for slot in outputs.split()}
        block.append_op(type=kind, inputs=inputs, outputs=output_variables, attrs=attrs)
        return output_variables[outputs.split()[0]]

    scratch = "XX BatchedInput BatchedHidden BatchedCell ReorderedH0 ReorderedC0 CheckedCell"
    y = add_operator("fusion_lstm", f"Hidden Cell {scratch}", {}, X=x, WeightX=(5, 12), WeightH=(3, 12), Bias=(1, 21))
    y = add_operator("fc", "Out", {}, Input=y, W=(3, 16), Bias=(16,))
    options = {"use_peepholes": False, "is_reverse": True}
    y = add_operator("lstm", "Hidden Cell BatchGate BatchCellPreAct", options, Input=y, Weight=(4, 16), Bias=(1, 16))
    (executor := static.Executor(paddle.CPUPlace())).run(static.default_startup_program())
    feed = {"x": paddle.base.create_lod_tensor(X.reshape(12, 5), [[4, 4, 4]], paddle.CPUPlace())}
    expected = np.array(executor.run(feed=feed, fetch_list=[y], return_numpy=False)[0]).reshape(3, 4, 4)
    path = create_case("fluid_fused", "paddlepaddle", "model.pdmodel", ({}, expected))
    static.save_inference_model(os.path.splitext(path)[0], [x], [y], executor)
    redact_directories(path)


def flax():
    import jax
    import optax
    from flax import linen, nnx, serialization
    from flax.training.train_state import TrainState

    model = linen.Bidirectional(linen.RNN(linen.LSTMCell(3)), linen.RNN(linen.OptimizedLSTMCell(3)))
    params = jax.tree.map(lambda p: sample_uniform(p.shape), model.init(jax.random.key(0), X))
    path = create_case("flax_bidir_train_state", "flax", "checkpoint_1", ({}, model.apply(params, X)))
    Path(path).write_bytes(serialization.to_bytes(TrainState.create(apply_fn=None, params=params, tx=optax.adam(1.0))))

    rnns = {"plain": nnx.LSTMCell, "fused": nnx.OptimizedLSTMCell}
    rnns = {name: nnx.RNN(cell(5, 3, rngs=nnx.Rngs(0))) for name, cell in rnns.items()}
    for rnn in rnns.values():
        nnx.update(rnn, jax.tree.map(lambda p: jax.numpy.asarray(sample_uniform(p.shape)), nnx.state(rnn, nnx.Param)))
    path = create_case("flax_nnx", "flax", "params.msgpack", *(({"name": name}, rnn(X)) for name, rnn in rnns.items()))
    tree = {name: nnx.to_pure_dict(nnx.state(rnn, nnx.Param)) for name, rnn in rnns.items()}
    Path(path).write_bytes(serialization.msgpack_serialize(tree))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
