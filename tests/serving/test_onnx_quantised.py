"""Quantised models run in integers, and are no further from their dequantised weights than ONNX Runtime is."""

import logging

import numpy as np
import onnx
import pytest

import pylstm
from pylstm.engines.cpu import get_supported_isas
from pylstm.engines.cpu.machine import InstructionSet
from pylstm.engines.cpu.quantization import quantize_matrix
from tests.serving.common import make_frames
from tests.serving.graphs import make_weights, open_sessions, parse_model

quantization = pytest.importorskip("onnxruntime.quantization")


def compute_rms_error(y, expected):
    return np.sqrt(np.mean(np.square(y - expected)))


TEXT = """g (float[T,N,96] x) => (float[T,2,N,80] y)
    { y = LSTM<hidden_size=80, direction="bidirectional">(x, W, R, B) }"""


@pytest.mark.parametrize("reduce_range", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
def test_quantize_dynamic_model(tmp_path, monkeypatch, caplog, per_channel, reduce_range):
    caplog.set_level(logging.ERROR)
    source, path = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(parse_model(TEXT, make_weights(2, 96, 80)), source)
    quantization.quantize_dynamic(source, path, per_channel=per_channel, reduce_range=reduce_range)
    check_error(path, monkeypatch)


@pytest.mark.parametrize("zero", [128, 100])
def test_unsigned_weights_with_a_zero_point(tmp_path, monkeypatch, zero):
    tensors = make_weights(2, 96, 80) | {"scale": np.float32([0.003, 0.004]), "zero": np.uint8([zero, zero])}
    for name in "WR":
        tensors[name] = np.clip(np.rint(tensors[name].swapaxes(1, 2) / 0.003) + zero, 0, 255).astype(np.uint8)
    text = TEXT.replace("LSTM", "com.microsoft.DynamicQuantizeLSTM")
    onnx.save(
        parse_model(text.replace("B)", 'B, "", "", "", "", scale, zero, scale, zero)'), tensors), tmp_path / "m.onnx"
    )
    check_error(tmp_path / "m.onnx", monkeypatch)


def check_error(path, monkeypatch):
    feed = {"x": make_frames(30, 3, 96)}
    exact = pylstm.load(path, precision="float64")(feed["x"], time_major=True)[0]
    exact = exact.reshape(30, 3, 2, 80).swapaxes(1, 2)

    assert compute_rms_error(open_sessions(path, precision="float32")[0].run(None, feed)[0], exact) < 1e-6
    for isa in get_supported_isas():
        monkeypatch.setenv("PYLSTM_ISA", isa)
        session, reference = open_sessions(path)
        assert (
            1e-6
            < compute_rms_error(session.run(None, feed)[0], exact)
            <= compute_rms_error(reference.run(None, feed)[0], exact)
        ), isa
        assert list(session.calls.values()) == [1]


@pytest.mark.parametrize(
    ("low", "high", "pairs_saturate", "element"),
    [(-128, 127, False, "int8"), (-64, 64, True, "int8"), (-128, 127, True, "int16"), (-90, 165, False, "int16")],
)
def test_quantised_weights_are_not_rounded_again(low, high, pairs_saturate, element):
    rng = np.random.default_rng(0)
    integers = rng.integers(low, high + 1, (200, 99)).astype(np.float32)
    integers[0], integers[1] = 0, np.clip(integers[1], -3, 3)
    matrix = integers * rng.uniform(0.001, 0.1, (200, 1)).astype(np.float32)
    rounded = quantize_matrix(matrix, "int8", InstructionSet("test", 64, 4, pairs_saturate, False))
    assert rounded.panels.dtype == element and rounded.error_per_norm < 1e-3
    np.testing.assert_array_equal(rounded.panels[:, :99], integers)
    np.testing.assert_allclose(rounded.panels[:, :99] * rounded.scales[:, None], matrix, 1e-6)
