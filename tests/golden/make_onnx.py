"""Writes the golden ONNX files of GRUs and of tf2onnx's loops. Each is checked in ONNX Runtime first.

python -m tests.golden.make_onnx from_torch        # with torch and keras
python -m tests.golden.make_onnx from_script       # with torch 2.9, which still has torch.jit.script
python -m tests.golden.make_onnx from_keras        # with tensorflow-cpu, keras, tf-keras and tf2onnx
"""

import io
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from tests.golden.make import X, create_case, sample_uniform


def iterate_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from iterate_nodes(attribute.g)


def save_case(name, package, model, y):
    """Save the model without its doc strings and metadata, which hold the exporter's stack traces."""
    for item in (model, model.graph, *iterate_nodes(model.graph), *model.graph.value_info, *model.graph.initializer):
        item.ClearField("doc_string")
        item.ClearField("metadata_props")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: X})[0], y, atol=1e-6)
    onnx.save(model, create_case(name, package, "model.onnx", ({}, y)) if package else Path(__file__).parent / name)


def from_torch():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    import torch

    class Sequence(torch.nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    class Unrolled(torch.nn.GRUCell):
        def forward(self, x):
            ys = [None]
            for t in range(x.size(1)):
                ys.append(super().forward(x[:, t], ys[-1]))
            return torch.stack(ys[1:], 1)

    torch.manual_seed(0)
    stacked, x = Sequence(5, 3, 2, batch_first=True, bidirectional=True), torch.from_numpy(X)
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/model.onnx"
        for name, module in (("gru", stacked), ("gru_cell", Unrolled(5, 3))):
            for exporter in ("torchscript", "dynamo"):
                torch.onnx.export(module.eval(), (x,), path, dynamo=exporter == "dynamo")
                save_case(f"onnx_{name}_{exporter}", "torch", onnx.load(path), module(x).detach())
        model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.LSTM(2, return_sequences=True)])
        y = model(X).detach()
        model.export(path, format="onnx")
        save_case("refused/keras_on_torch.onnx", None, onnx.load(path), y)


def from_script():
    import torch

    class Loop(torch.nn.Module):
        __constants__ = ("clamps_c", "scales_h", "initial_c")

        def __init__(self, variant):
            super().__init__()
            self.cell, self.initial_c = torch.nn.LSTMCell(5, 6), float(variant == "stored_state")
            self.clamps_c, self.scales_h = variant == "clamped_c", variant == "scaled_h"

        def forward(self, x):
            h, c, ys = torch.zeros(x.size(1), 6), torch.full((x.size(1), 6), self.initial_c), []
            for t in range(x.size(0)):
                h, c = self.cell(x[t], (h / 2 if self.scales_h else h, c))
                c = c.clamp(-0.1, 0.1) if self.clamps_c else c
                ys.append(h)
            return torch.stack(ys)

    torch.manual_seed(0)
    x, options = torch.from_numpy(X), {"input_names": ["x"], "dynamic_axes": {"x": {0: "T", 1: "B"}}, "dynamo": False}
    for variant in ("standard", "stored_state", "clamped_c", "scaled_h"):
        module = Loop(variant)
        torch.onnx.export(torch.jit.script(module), (x,), buffer := io.BytesIO(), **options)
        save_case(f"scripted_loops/{variant}.onnx", None, onnx.load_from_string(buffer.getvalue()), module(x).detach())


def from_keras():
    del os.environ["TF_USE_LEGACY_KERAS"]
    import keras
    import tensorflow as tf
    import tf2onnx
    import tf_keras

    def export_model(name, package, *stack):
        model = package.Sequential([package.Input(X.shape[1:]), *stack])
        model.set_weights([sample_uniform(weight.shape) for weight in model.get_weights()])
        spec = [tf.TensorSpec((None, *X.shape[1:]), name="x")]
        save_case(name, "tf2onnx", tf2onnx.convert.from_function(tf.function(lambda x: model(x)), spec)[0], model(X))

    old, new, sequence_options = tf_keras.layers, keras.layers, {"return_sequences": True}
    both = old.Bidirectional(old.GRU(3, activation="softsign", **sequence_options))
    export_model("tf2onnx_gru", tf_keras, both, old.GRU(2, go_backwards=True, **sequence_options))
    export_model(
        "tf2onnx_gru_dropout_loop", tf_keras, old.GRU(3, reset_after=False, recurrent_dropout=0.2, **sequence_options)
    )
    backwards = new.GRU(3, go_backwards=True, **sequence_options)
    export_model("tf2onnx_gru_loops", keras, backwards, new.GRU(2, reset_after=False, **sequence_options))
    export_model(
        "tf2onnx_relu_loop",
        keras,
        new.LSTM(3, activation="relu", recurrent_activation="hard_sigmoid", **sequence_options),
    )


if __name__ == "__main__":
    globals()[sys.argv[1]]()
