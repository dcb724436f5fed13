"""GRU nodes, read and written, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import pylstm
from pylstm.formats.onnx.writer import build_model
from tests import models
from tests.compare import assert_close
from tests.formats.common import assert_same_weights

ort = pytest.importorskip("onnxruntime")
X = models.random_normal(4, 3, 5)


@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"direction": "both", "layers": 2},
        {"direction": "both", "merge": "sum", "gate_clip": 0.5},
        {"direction": "reverse", "activation": "softsign", "gate_activation": "hard_sigmoid_0.2"},
        {"layers": 2, "initial_h": models.random_normal(6)},
    ],
)
def test_written_gru_matches_and_round_trips(tmp_path, reset_after, options):
    weights = models.make_model(5, 6, kind="gru", reset_after=reset_after, **options)
    (path := tmp_path / "m.onnx").write_bytes(build_model(weights.layers).SerializeToString())
    assert_same_weights(pylstm.read(path), weights)
    y, h = ort.InferenceSession(str(path)).run(None, {"x": X})
    assert_close(pylstm.load(path)(X, time_major=True), (y, h))


def test_lengths_and_state_inputs():
    weights, h0 = models.make_model(5, 6, 2, "both", kind="gru"), models.random_normal(4, 3, 6)
    lengths = np.array([4, 0, 2], np.int32)
    session = ort.InferenceSession(build_model(weights.layers, lengths=True, state=True).SerializeToString())
    y, h = session.run(None, {"x": X, "lengths": lengths, "h0": h0})
    assert_close(pylstm.GRU(weights)(X, h0, lengths=lengths, time_major=True), (y, h))


def test_batch_first_layout_with_a_stored_state():
    W, R, B, h0 = (models.random_normal(*shape) / 2 for shape in [(2, 18, 5), (2, 18, 6), (2, 36), (4, 2, 6)])
    settings = {"hidden_size": 6, "direction": "bidirectional", "linear_before_reset": 1}

    def serialize_model(layout, state):
        node = helper.make_node("GRU", ["x", "W", "R", "B", "", "h0"], ["y"], layout=layout, **settings)
        x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
        stored = map(numpy_helper.from_array, (W, R, B, state), ("W", "R", "B", "h0"))
        graph = helper.make_graph([node], "g", x, y, stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=7).SerializeToString()

    (y,) = ort.InferenceSession(serialize_model(0, h0.swapaxes(0, 1))).run(None, {"x": X.swapaxes(0, 1).copy()})
    assert_close(pylstm.load(serialize_model(1, h0))(X)[0], y.transpose(2, 0, 1, 3).reshape(4, 3, 12))
