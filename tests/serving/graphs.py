"""Small ONNX models, written in ONNX's text form, and their two sessions."""

import numpy as np
import onnx
import pytest

import pylstm
from tests.compare import assert_close
from tests.serving.common import make_frames

ort = pytest.importorskip("onnxruntime")
ort.set_default_logger_severity(4)

SIMPLE = "g (float[T,N,3] x) => (float[T,1,N,5] y) { y = LSTM<hidden_size=5>(x, W, R, B) }"


def make_weights(D=1, I=3, H=5, suffix="", gates=4):
    shapes = {"W": (D, gates * H, I), "R": (D, gates * H, H), "B": (D, 2 * gates * H), "P": (D, 3 * H)}
    return {
        name + suffix: make_frames(*shape, seed=k) / np.float32(max(3, H**0.5))
        for k, (name, shape) in enumerate(shapes.items())
    }


def parse_model(text, tensors, ir_version=9):
    header = f'<ir_version: {ir_version}, opset_import: ["" : 17, "com.microsoft" : 1, "ai.onnx.ml" : 1, "own" : 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in tensors.items())
    return model


def make_options(**settings):
    options = ort.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    return options


def open_sessions(model, options=None, **keywords):
    """pylstm's session, and ONNX Runtime's own."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    reference = ort.InferenceSession(source, options)
    return pylstm.onnx.InferenceSession(source, options, **keywords), reference


def assert_sessions_match(model, feed, replaced=1, options=None, calls=None):
    """Run both sessions once, and return pylstm's. By default each replaced node must have run once."""
    session, reference = open_sessions(model, options)
    assert len(session.replaced) == replaced, session.skipped
    assert_close(session.run(None, feed), reference.run(None, feed))
    assert sum(session.calls.values()) == (replaced if calls is None else calls)
    return session
