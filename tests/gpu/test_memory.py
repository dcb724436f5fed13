"""The workspace: calls are split by the bytes that cuDNN asks for, and again if the GPU runs out."""

import pytest

import pylstm
from pylstm.engines.gpu.cudnn import call
from tests import models
from tests.gpu.checks import check_call, check_forms, load_on_gpu, pop_forward_calls


@pytest.mark.parametrize("direction", ["forward", "reverse", "both"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_all_forms_with_small_workspace(cupy, monkeypatch, kind, direction):
    monkeypatch.setattr(call, "MAX_WORKSPACE_BYTES", 700)
    check_forms(load_on_gpu(models.make_model(3, 5, 2, direction, kind=kind)))


@pytest.mark.parametrize(("direction", "chunks"), [("forward", [(10, 8)] * 4), ("both", [(40, 1)] * 8)])
def test_workspace_size_determines_split(machine, monkeypatch, direction, chunks):
    """The double's small_h takes 320 bytes for each step of each direction."""
    monkeypatch.setattr(call, "MAX_WORKSPACE_BYTES", 80 * 320)
    check_call(load_on_gpu(models.make_model(3, 5, direction=direction)), models.random_normal(8, 40, 3))
    assert (
        pop_forward_calls(machine, "steps", "batch") == chunks
        and max(machine.allocations) < 1.25 * call.MAX_WORKSPACE_BYTES
    )


def test_fixed_workspace_does_not_cause_split(machine, monkeypatch):
    monkeypatch.setattr(call, "MAX_WORKSPACE_BYTES", 50_000)
    check_call(
        load_on_gpu(models.make_model(3, 200)), models.random_normal(2, 4, 3)
    )  # the double's workspace holds 650 KB of weights
    assert pop_forward_calls(machine, "steps", "batch") == [(4, 2)]


def test_workspace_rounding_is_bounded():
    sizes = range(1 << 20, 1 << 22, 4099)
    rounded = [call._round_up_size(size) for size in sizes]
    assert all(size <= each <= size * 1.125 for size, each in zip(sizes, rounded, strict=True))
    assert len(set(rounded)) <= 17


@pytest.mark.parametrize("direction", ["forward", "both"])
@pytest.mark.parametrize("lengths", [None, [40, 3, 0, 39, 40, 17, 40, 40]])
def test_out_of_memory_splits_call(machine, direction, lengths):
    lstm = load_on_gpu(models.make_model(3, 5, direction=direction))
    machine.largest_block = 15_000
    check_call(lstm, models.random_normal(8, 40, 3), models.random_state(lstm.weights, 8), lengths=lengths)
    assert len(pop_forward_calls(machine, "steps")) > 1


def test_out_of_memory_for_one_sequence(machine):
    lstm, x = load_on_gpu(models.make_model(3, 5, direction="both")), models.random_normal(40, 3)
    machine.largest_block = 15_000
    check_call(lstm, x)
    assert pop_forward_calls(machine, "algorithm") == ["standard"]
    machine.largest_block = 5000
    with pytest.raises(pylstm.DeviceError, match=r"too little free memory for even one sequence.*allocating"):
        lstm(x)
