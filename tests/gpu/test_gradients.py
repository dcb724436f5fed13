"""Gradients through cuDNN: what is particular to it. tests/gradients runs the whole interface on the GPU."""

import pytest

import pylstm
from pylstm import _cudnn
from pylstm.engines.gpu.cudnn import call, splitting
from pylstm.support import cuda
from tests import models
from tests.compare import assert_close
from tests.gpu.checks import check_gradients, load_on_gpu
from tests.gpu.double import cupy as cupy_double

MODELS = {
    "reverse": lambda: models.make_model(3, 5, 2, "reverse"),
    "projected": lambda: models.make_model(3, 6, 1, "both", P=4),
    "gru": lambda: models.make_model(3, 5, 2, "both", kind="gru"),
}


def pop_calls(machine, field="name"):
    """One field of each call that computes, since this was last called."""
    calls, machine.calls = machine.calls, []
    return [getattr(each, field) for each in calls if each.name != "workspace"]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [
        (splitting, "MAX_STEPS", 3),
        (splitting, "MAX_BATCH", 2),
        (splitting, "MAX_ELEMENTS", 200),
        (call, "MAX_WORKSPACE_BYTES", 2000),
    ],
    ids=["steps", "batch", "elements", "workspace"],
)
def test_gradients_across_chunk_boundaries(cupy, monkeypatch, name, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    model = load_on_gpu(MODELS[name](), "float64")
    check_gradients(model)
    check_gradients(model, lengths=[7, 0, 2, 5, 1])


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize(
    ("H", "lengths", "forward", "backward"),
    [
        (128, None, "small_h", "small_h"),
        (129, None, "small_h", "standard"),
        (193, None, "standard", "standard"),
        (5, [2, 1], "standard", "standard"),
    ],
)
def test_each_pass_matches_torch_rule(machine, kind, H, lengths, forward, backward):
    check_gradients(load_on_gpu(models.make_model(3, H, kind=kind)), 2, 2, lengths)
    assert pop_calls(machine, "algorithm") == [forward, backward, backward]


def test_skips_unrequested_gradients(machine):
    lstm = load_on_gpu(models.make_model(3, 5, direction="both"))
    y, _, backward = lstm.vjp(models.random_normal(2, 4, 3))
    backward(y, weights=False), backward(y), lstm(models.random_normal(2, 4, 3))
    assert pop_calls(machine) == ["training", "backward data", "backward data", "backward weights", "forward"]


@pytest.mark.parametrize("where", ["training", "backward data", "backward weights"])
def test_rejection_in_any_pass_falls_back(machine, where):
    machine.get_status = lambda each: 3000 * (each.name == where and each.algorithm == "small_h")
    lstm = load_on_gpu(models.make_model(3, 5))
    check_gradients(lstm)
    machine.calls.clear()
    check_gradients(lstm)
    assert [each.algorithm for each in machine.calls if each.name == where] == ["standard"]


def test_widening_projection_uses_portable_gradients(machine):
    check_gradients(load_on_gpu(models.make_model(3, 4, P=5)))
    assert not pop_calls(machine)


def test_gpu_gradients_need_no_synchronization(machine):
    gru, x = load_on_gpu(MODELS["gru"]()), cuda.get_cupy().asarray(models.random_normal(2, 4, 3))
    gru.vjp(x)  # packs the weights
    machine.counts.clear()
    y, _, backward = gru.vjp(x)
    results = backward(y)
    assert all(map(cuda.is_cupy_array, [results.x, results.state, *results.weights[0].values()]))
    assert not machine.counts["synchronize"]


@pytest.mark.parametrize(
    ("owner", "name", "invalid_operation", "reason"),
    [
        (_cudnn.Rnn, "backward_data", lambda *arguments: None, "kAfterBackwardData"),
        (cupy_double.ndarray, "copy", lambda self: self, "kAfterForward"),
    ],
    ids=["weights before data", "a reserve space used twice"],
)
def test_double_enforces_call_order(machine, monkeypatch, owner, name, invalid_operation, reason):
    y, _, backward = load_on_gpu(models.make_model(3, 5)).vjp(models.random_normal(2, 4, 3))
    monkeypatch.setattr(owner, name, invalid_operation)
    with pytest.raises(pylstm.DeviceError, match=reason):
        backward(y), backward(y)


def test_double_accumulates_weight_gradients(machine, monkeypatch):
    y, _, backward = load_on_gpu(models.make_model(3, 5)).vjp(models.random_normal(2, 4, 3))
    right = backward(y).weights[0]["W"]
    monkeypatch.setattr(cupy_double, "zeros_like", lambda array: cupy_double.ones(array.shape, array.dtype))
    assert_close(backward(y).weights[0]["W"], right + 1)
