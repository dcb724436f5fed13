"""What the tests of ONNX graphs share."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

import pylstm
from tests import models
from tests.compare import assert_close

ort = pytest.importorskip("onnxruntime")
X = models.random_normal(4, 3, 5)
W, R, B = models.random_normal(1, 24, 5) / 2, models.random_normal(1, 24, 6) / 2, models.random_normal(1, 48) / 2


def make_value_info(name, element=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, element, shape)


def make_lstm_node(*inputs, out="y", **attributes):
    return make_node("LSTM", inputs or ["x", "W", "R", "B"], [out, f"{out}_h"], **{"hidden_size": 6, **attributes})


def make_graph_writer(tmp_path):
    """Writes a model from x to y, with W, R, B and any other arrays as initializers."""

    def write_graph(*nodes, functions=(), shape=None, **arrays):
        stored = [
            numpy_helper.from_array(np.asarray(a), name) for name, a in {"W": W, "R": R, "B": B, **arrays}.items()
        ]
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("custom", 1)]
        body = helper.make_graph(nodes, "g", [make_value_info("x", shape=shape)], [make_value_info("y")], stored)
        onnx.save(
            helper.make_model(body, opset_imports=opsets, functions=functions, ir_version=10), tmp_path / "m.onnx"
        )
        return tmp_path / "m.onnx"

    return write_graph


def run_onnxruntime(path, x=X):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = ort.InferenceSession(str(path), options)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def assert_matches_onnxruntime(path, tolerance=None, **arguments):
    y = pylstm.load(path, **arguments)(X, time_major=True)[0]
    assert_close(y, run_onnxruntime(path).reshape(y.shape), tolerance)


def export_cell(tmp_path, size, forward, *examples, **options):
    torch = pytest.importorskip("torch")
    net = type("Net", (torch.nn.Module,), {"forward": forward})()
    net.cell = torch.nn.LSTMCell(5, size, **options)
    torch.onnx.export(net, tuple(map(torch.from_numpy, examples)), tmp_path / "cell.onnx", dynamo=False)
    return onnx.load(tmp_path / "cell.onnx"), pylstm.read(net)
