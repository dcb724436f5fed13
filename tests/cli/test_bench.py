"""`pylstm bench`. Nothing here depends on how long anything takes."""

import json

import numpy as np
import pytest

from pylstm.bench.backends import get_installed_peers
from pylstm.bench.results import compute_max_difference
from tests import models


def test_reports_time_and_error_for_each_backend(command):
    models.make_model(20, 24, 2, "both").save("m.safetensors")
    status, out, _ = command("bench", "m.safetensors", "--batch=3", "--steps=9", "--ragged", "--rounds=1", "--json")
    result = json.loads(out)
    assert (status, result["batch"], result["steps"]) == (0, 3, 9)
    bounds = {"pylstm": 1e-5, "pylstm float64": 1e-12, "pylstm int16": 3e-3, "pylstm int8": 0.1}
    bounds |= {peer.name: 1e-5 for peer in get_installed_peers()} | {
        peer.name: 0.3 for peer in get_installed_peers("int8")
    }
    assert result["times"].keys() == bounds.keys()
    assert all(entry["seconds"] > 0 and entry["error"] <= bounds[name] for name, entry in result["times"].items())


def test_skips_unsupported_peer_with_reason(command, monkeypatch):
    pytest.importorskip("onnxruntime")
    peers = [peer for peer in get_installed_peers() if peer.library == "onnxruntime"]
    monkeypatch.setattr("pylstm.bench.backends.get_installed_peers", lambda *_: peers)
    models.make_model(3, 5, P=2).save("m.safetensors")
    np.save("x.npy", models.random_normal(6, 2, 3))
    status, out, _ = command(
        "bench", "m.safetensors", "--input=x.npy", "--time-major", "--precision=float32", "--rounds=1"
    )
    assert status == 0 and "B = 2, T = 6" in out and "pylstm float32" in out
    assert "ONNX Runtime was skipped" in out and "projection" in out and "random" not in out


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((4, 2)), "(T, 3)"),
        (np.ones((0, 3)), "(T, 3)"),
        (np.full((4, 3), np.nan), "finite"),
        (np.array([{}]), ".npy"),
    ],
)
def test_rejects_invalid_input(command, x, message):
    models.make_model(3, 5).save("m.safetensors")
    np.save("x.npy", x)
    status, _, err = command("bench", "m.safetensors", "--input", "x.npy")
    assert status == 1 and message in err and "Unexpected" not in err


def test_whole_onnx_model_with_input_file(command):
    pytest.importorskip("onnxruntime")
    models.make_model(64, 64, 2).save("m.onnx", lengths=True)
    np.savez("feed.npz", x=models.random_normal(9, 2, 64).astype(np.float32), lengths=np.int32([9, 4]))
    status, out, _ = command("bench", "m.onnx", "--whole", "--input=feed.npz", "--rounds=1", "--threads=1", "--json")
    result = json.loads(out)
    assert status == 0 and result["inputs"] == {"x": [9, 2, 64], "lengths": [2]} and 0 < result["share"] <= 1
    assert list(result["calls"].values()) == [1, 1] and set(result["baseline"]["changes"].values()) == {0}
    changes = [result["timings"][precision]["changes"]["y"] for precision in ("float32", "int16", "int8")]
    assert changes[0] < 1e-5 and changes[0] < changes[1] < changes[2] < 0.1
    assert {timing["threads"] for timing in (result["baseline"], *result["timings"].values())} == {1}


def test_whole_onnx_model_with_random_input(command):
    pytest.importorskip("onnxruntime")
    models.make_model(3, 5, kind="gru").save("m.onnx")
    status, out, _ = command("bench", "m.onnx", "--whole", "--batch=2", "--steps=7", "--precision=int8", "--rounds=1")
    assert status == 0 and "x (7, 2, 3)" in out and "pylstm int8" in out and "float32" not in out
    assert "% of ONNX Runtime's time" in out and "replaced: 1, of which 1 ran" in out and "input was random" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["m.onnx"], "'lengths' is a tensor(int32)"),
        (["m.onnx", "--input=short.npz"], "lacks 'lengths'"),
        (["m.onnx", "--input=wide.npz"], "ONNX Runtime rejects"),
        (["m.onnx", "--input=m.onnx"], "cannot be read in NumPy"),
        (["m.onnx", "--ragged"], "cannot be combined"),
        (["m.onnx", "--precision=float64"], "--precision must be"),
        (["short.npz"], "an ONNX model that ONNX Runtime can open"),
    ],
)
def test_whole_rejects_invalid_arguments(command, arguments, message):
    pytest.importorskip("onnxruntime")
    models.make_model(3, 5).save("m.onnx", lengths=True)
    np.savez("short.npz", x=np.ones((2, 1, 3), np.float32))
    np.savez("wide.npz", x=np.ones((2, 1, 4), np.float32), lengths=np.int32([2]))
    status, _, err = command("bench", "--whole", *arguments)
    assert status == 1 and message in err and "Unexpected" not in err


@pytest.mark.parametrize(
    ("actual", "expected", "change"),
    [
        (np.uint8([1, 9]), np.uint8([3, 9]), 2),
        (np.array([np.nan, np.inf, 1]), np.array([np.nan, np.inf, 1.5]), 0.5),
        (np.array([np.nan]), np.array([1.0]), None),
        (np.ones(2), np.ones(3), None),
        (np.array(["a"], object), np.array(["b"], object), None),
        ([{"a": 0.5}], [{"a": 0.25}], 0.25),
    ],
)
def test_max_difference_for_each_output_type(actual, expected, change):
    assert compute_max_difference(actual, expected) == change
