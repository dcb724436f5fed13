"""`step`, `final` and `trace`."""

import copy

import numpy as np
import pytest

import pylstm
from pylstm.runtime.state import flatten_arrays, map_arrays
from tests import models, oracle
from tests.compare import assert_close, assert_identical

FORWARD = {
    "plain": models.make_model(3, 9),
    "stack": models.make_model(3, 17, 3),
    "unlike": models.make_model(3, [9, 4]),
    "options": models.make_model(3, 9, 2, P=4, peepholes=True, cell_clip=0.5),
    "gru": models.make_model(3, 17, 2, **models.GRU),
    "gru_reset_before, unlike": models.make_model(3, [9, 4], **models.RESET_BEFORE),
}
TRACED = {
    "stack": FORWARD["stack"],
    "both": models.make_model(3, 5, 2, "both"),
    "mixed": models.make_model(3, [5, 6, 4], direction=["both", "reverse", "both"], merge="ave", P=3),
    "gru": models.make_model(3, 5, 2, "both", **models.GRU),
    "gru_reset_before, unlike": FORWARD["gru_reset_before, unlike"],
}


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("batch", [(), (0,), (1,), (7,)], ids=str)
@pytest.mark.parametrize("name", FORWARD)
def test_steps_equal_oracle(engine, name, batch, reuse):
    lstm, x = engine.load(FORWARD[name]), models.random_normal(*batch, 4, 3)
    expected_y, expected_state = oracle.run_reference(FORWARD[name], x)
    state = out = None
    for t in range(4):
        y, state = lstm.step(engine.to_device(x[..., t, :].copy()), state, out=out)
        assert out is None or y is out[0]
        assert_close(y, expected_y[..., t, :])
        out = (y, state) if reuse else None
    assert_close(state, expected_state)


@pytest.mark.parametrize("batch", [(), (7,)], ids=str)
@pytest.mark.parametrize("name", FORWARD)
def test_out_is_written_and_input_state_is_unchanged(engine, name, batch):
    lstm, frame, state = (
        engine.load(FORWARD[name]),
        models.random_normal(*batch, 3),
        models.random_state(FORWARD[name], *batch),
    )
    before, out = copy.deepcopy(state), lstm.step(2 * frame)
    for argument in (state, None):
        result = lstm.step(frame, argument, out=out)
        assert_identical(out, lstm.step(frame, argument))
        assert_identical(result, out)
    assert_identical(state, before)


def test_out_may_alias_frame(engine, variant):
    weights = models.make_model(20, 20, 2, **variant)
    lstm, frame = engine.load(weights), models.random_normal(9, 20)
    y, state = lstm.step(frame)
    for _ in range(3):
        expected = lstm.step(y.copy(), copy.deepcopy(state))
        assert_identical(lstm.step(y, state, out=(y, state)), expected)


def test_frame_may_alias_output_state(engine, variant):
    lstm = engine.load(models.make_model(20, 20, 2, **variant))
    y, state = lstm.step(models.random_normal(9, 20))
    for view in (entry for part in flatten_arrays(state) for entry in part):
        expected = lstm.step(view.copy(), copy.deepcopy(state))
        assert_identical(lstm.step(view, state, out=(y, state)), expected)


def test_out_may_swap_state_arrays(engine):
    lstm, frame = engine.load(FORWARD["stack"]), models.random_normal(4, 3)
    y, (h, c) = lstm.step(frame)
    expected = lstm.step(frame, (h, c))
    assert_identical(lstm.step(frame, (h, c), out=(y, (c, h))), expected)


@pytest.mark.parametrize("name", ["plain", "gru"])
def test_out_may_be_strided(engine, name):
    lstm, x = engine.load(FORWARD[name]), models.random_normal(2, 4, 3)
    y, state = np.empty((2, 4, lstm.weights.output_size), np.float32), lstm.step(x[:, 0])[1]
    for t in range(4):
        lstm.step(x[:, t].copy(), state if t else None, out=(y[:, t], state))
    assert_close((y, state), oracle.run_reference(FORWARD[name], x))


# Each spoils a step's result, (y, h, c) or (y, h), for use as `out`.
INVALID_OUT_FACTORIES = {
    "plain": [
        lambda y, h, c: y,
        lambda y, h, c: (y, h, c),
        lambda y, h, c: (y, None),
        lambda y, h, c: (y[:1], (h, c)),
        lambda y, h, c: (y.reshape(9, 2), (h, c)),
        lambda y, h, c: (y, (h, c[0])),
        lambda y, h, c: (y, (h, c.astype(np.float64))),
        lambda y, h, c: (y, (h, c.view(np.int32))),
        lambda y, h, c: (y, (h, np.broadcast_to(c, c.shape))),
        lambda y, h, c: (y.tolist(), (h, c)),
        lambda y, h, c: (y, (h, h)),
        lambda y, h, c: (c[0], (h, c)),
    ],
    "gru": [
        lambda y, h: (y, (h, h.copy())),
        lambda y, h: (y, (h,)),
        lambda y, h: (y, h[0]),
        lambda y, h: (y, np.broadcast_to(h, h.shape)),
        lambda y, h: (h[1], h),
    ],
}


@pytest.mark.parametrize("name", INVALID_OUT_FACTORIES)
def test_rejects_invalid_out_without_writing(engine, name):
    lstm, frame = engine.load(FORWARD[name]), models.random_normal(2, 3)
    y, state = lstm.step(frame)
    before = copy.deepcopy((y, state))
    for make_invalid_out in INVALID_OUT_FACTORIES[name]:
        with pytest.raises(pylstm.InputError, match="out"):
            lstm.step(frame, state, out=make_invalid_out(y, *flatten_arrays(state)))
        assert_identical((y, state), before)


@pytest.mark.parametrize("direction", ["reverse", "both", ["forward", "reverse"]], ids=str)
def test_step_requires_forward_model(engine, direction):
    with pytest.raises(pylstm.InputError, match="forward"):
        engine.load(models.make_model(3, 4, direction=direction)).step(models.random_normal(3))


@pytest.mark.parametrize("weights", TRACED.values(), ids=TRACED)
def test_final_and_trace_accept_call_arguments(engine, weights):
    lstm, x, state = engine.load(weights), models.random_normal(3, 5, 3), models.random_state(weights, 3)
    sequences = [x[0, :2], x[1, :0], x[2]]
    for argument, layout in ((x, {}), (x, {"lengths": [2, 0, 5]}), (sequences, {})):
        assert_close(lstm.final(argument, state, **layout), oracle.run_reference(weights, argument, state, **layout)[1])
        assert_close(lstm.trace(argument, state, **layout), oracle.trace_reference(weights, argument, state, **layout))
    flat = [map_arrays(np.concatenate, layer) for layer in oracle.trace_reference(weights, sequences)]
    assert_close(lstm.trace(np.concatenate(sequences), offsets=[0, 2, 2, 7]), flat)
    swapped = [map_arrays(lambda part: part.swapaxes(0, 1), layer) for layer in oracle.trace_reference(weights, x)]
    assert_close(lstm.trace(x.swapaxes(0, 1), time_major=True), swapped)
    assert_close(lstm.final(x.swapaxes(0, 1), time_major=True), oracle.run_reference(weights, x)[1])
    assert_close(lstm.final(x[0]), oracle.run_reference(weights, x[0])[1])
