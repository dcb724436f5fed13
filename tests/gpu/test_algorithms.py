"""The choice of cuDNN's algorithm, and the fallback when cuDNN rejects one."""

import numpy as np
import pytest

import pylstm
from pylstm.engines.gpu.cudnn import network
from tests import models
from tests.gpu.checks import check_call, check_forms, load_on_gpu, pop_forward_calls


def make_zeros(B, T, I):
    return np.zeros((B, T, I), np.float32)


@pytest.mark.parametrize(
    ("model", "precision", "B", "expected"),
    [
        ({"I": 3, "H": 192}, "float32", 1, "small_h"),
        ({"I": 3, "H": 8, "layers": 2, "direction": "both"}, "float16", 3, "small_h"),
        ({"I": 3, "H": 8}, "bfloat16", 3, "standard"),
        ({"I": 3, "H": 192, "kind": "gru"}, "float32", 1, "small_h"),
        ({"I": 128, "H": 256, "kind": "gru"}, "float16", 8, "standard"),
        ({"I": 3, "H": 193}, "float32", 1, "standard"),
        ({"I": 3, "H": 8}, "float64", 1, "standard"),
        ({"I": 3, "H": 8, "P": 4}, "float32", 1, "standard"),
        ({"I": 128, "H": 256}, "float16", 8, "static"),
        ({"I": 128, "H": 256, "direction": "reverse"}, "float16", 128, "static"),
        ({"I": 128, "H": 256}, "float16", 136, "standard"),
        ({"I": 128, "H": 256}, "float16", 4, "standard"),
        ({"I": 128, "H": 256}, "bfloat16", 8, "standard"),
        ({"I": 120, "H": 256}, "float16", 8, "standard"),
        ({"I": 128, "H": 200}, "float16", 8, "standard"),
        ({"I": 128, "H": 256, "layers": 2}, "float16", 8, "standard"),
        ({"I": 128, "H": 256, "direction": "both"}, "float16", 8, "standard"),
    ],
    ids=str,
)
def test_algorithm_matches_torch_rule(machine, model, precision, B, expected):
    load_on_gpu(models.make_model(**model), precision)(make_zeros(B, 1, model["I"]))
    assert pop_forward_calls(machine, "algorithm", "layout") == [(expected, "time_major")]


@pytest.mark.parametrize(("capability", "multiprocessors"), [("86", 132), ("80", 56), ("75", 132)])
def test_small_gpus_skip_static_algorithm(machine, capability, multiprocessors):
    machine.capability, machine.multiprocessors = capability, multiprocessors
    load_on_gpu(models.make_model(128, 256), "float16")(make_zeros(8, 1, 128))
    assert pop_forward_calls(machine, "algorithm") == ["standard"]


def test_only_unequal_lengths_are_packed(machine):
    lstm = load_on_gpu(models.make_model(3, 5))
    for lengths in ([2, 4, 3], [3, 3, 3], [3, 0, 3]):
        check_call(lstm, models.random_normal(3, 4, 3), lengths=lengths)
    expected = [("standard", "packed", 3), ("small_h", "time_major", 3), ("small_h", "time_major", 2)]
    assert pop_forward_calls(machine, "algorithm", "layout", "batch") == expected


@pytest.mark.parametrize("where", ["workspace", "forward"])
@pytest.mark.parametrize("status", [3000, 3010])
def test_rejected_algorithm_falls_back_and_is_cached(machine, where, status):
    machine.get_status = lambda call: status * (call.name == where and call.algorithm == "small_h" and call.batch == 3)
    lstm = load_on_gpu(models.make_model(3, 5, 2))
    check_call(lstm, models.random_normal(3, 4, 3), models.random_state(lstm.weights, 3))
    assert pop_forward_calls(machine, "algorithm")[-1] == "standard"
    check_call(lstm, models.random_normal(3, 6, 3))
    assert {call.algorithm for call in machine.calls} == {"standard"}
    check_call(lstm, models.random_normal(2, 6, 3))
    assert pop_forward_calls(machine, "algorithm") == ["standard", "small_h"]


def test_rejection_cache_is_bounded(machine, monkeypatch):
    monkeypatch.setattr(network, "_MAX_CACHED_REJECTIONS", 2)
    machine.get_status = lambda call: 3000 * (call.algorithm == "small_h")
    lstm = load_on_gpu(models.make_cell_k())
    for B in (1, 1, 2, 3, 1):
        lstm(make_zeros(B, 1, 1))
    assert [call.batch for call in machine.calls if call.algorithm == "small_h"] == [1, 2, 3, 1]


@pytest.mark.parametrize(("algorithm", "status"), [("small_h", 2000), ("small_h", 5000), ("standard", 3000)])
def test_model_recovers_from_cudnn_error(machine, algorithm, status):
    lstm = load_on_gpu(models.make_model(3, 5), "float32" if algorithm == "small_h" else "float64")
    machine.get_status = lambda call: status * (call.name == "forward")
    with pytest.raises(pylstm.DeviceError, match=rf"cudnnRNNForward failed with \w+ \({status}\)"):
        lstm(make_zeros(2, 2, 3))
    machine.get_status = lambda call: 0
    check_call(lstm, models.random_normal(2, 2, 3))
    assert pop_forward_calls(machine, "algorithm") == [algorithm] * 2


def test_weights_are_packed_per_layout(machine):
    machine.layout_by_algorithm = True
    check_forms(load_on_gpu(models.make_model(3, 5, 2, "both")))
