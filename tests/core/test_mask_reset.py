"""Masks and resets, alone and together, in every direction and input form."""

import itertools

import numpy as np
import pytest

import pylstm
from pylstm.runtime.state import map_arrays
from tests import models, oracle
from tests.compare import assert_close, assert_identical
from tests.core.forms import compute_offsets

MODELS = {
    "forward": models.make_model(2, 3, 2),
    "reverse": models.make_model(2, 3, 1, "reverse"),
    "both": models.make_model(2, 3, 2, "both"),
    "mixed": models.make_model(2, [3, 5], direction=["reverse", "both"], merge="mul", P=2),
    "flipped": models.make_cell(2, 3, reverse=True, flip_output=True),
    "gru": models.make_model(2, 3, 2, "both", **models.GRU),
    "gru_reset_before": models.make_model(2, [3, 5], **models.RESET_BEFORE),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_pattern_of_three_steps(engine, name):
    patterns = np.array(list(itertools.product([False, True], repeat=6)))
    mask, reset, weights = patterns[:, :3], patterns[:, 3:], MODELS[name]
    x, state = models.random_normal(64, 3, 2), models.random_state(weights, 64)
    x[~mask] = np.nan
    actual = engine.load(weights)(
        engine.to_device(x), state, mask=engine.to_device(mask), reset=engine.to_device(reset)
    )
    assert_close(actual, oracle.run_reference(weights, x, state, mask=mask, reset=reset))


@pytest.mark.parametrize("keys", [["mask"], ["reset"], ["mask", "reset"]], ids="+".join)
@pytest.mark.parametrize("name", MODELS)
def test_with_each_input_form(engine, name, keys):
    weights, lengths, rng = MODELS[name], [9, 0, 4, 8, 1], np.random.default_rng(1)
    lstm, x, state = engine.load(weights), models.random_normal(5, 9, 2), models.random_state(weights, 5)
    flags = {key: rng.random((5, 9)) < (0.7 if key == "mask" else 0.3) for key in keys}

    def map_flags(function):
        return {key: function(value) for key, value in flags.items()}

    def to_list(block):
        return [row[:length] for row, length in zip(block, lengths, strict=True)]

    def to_flat(block):
        return np.concatenate(to_list(block))

    y, final = oracle.run_reference(weights, x, state, lengths=lengths, **flags)
    assert_close(lstm(x, state, lengths=lengths, **flags), (y, final))
    swapped = lstm(x.swapaxes(0, 1), state, lengths=lengths, time_major=True, **map_flags(np.transpose))
    assert_close(swapped, (y.swapaxes(0, 1), final))
    assert_close(lstm(to_list(x), state, **map_flags(to_list)), (to_list(y), final))
    assert_close(
        lstm(to_flat(x), state, offsets=compute_offsets(to_list(x)), **map_flags(to_flat)), (to_flat(y), final)
    )
    assert_close(lstm.final(x, state, lengths=lengths, **flags), final)
    assert_close(lstm.trace(x, state, **flags), oracle.trace_reference(weights, x, state, **flags))
    first = map_flags(lambda value: value[0])
    assert_close(lstm(x[0], **first), oracle.run_reference(weights, x[0], **first))


def test_initial_state_applies_to_first_processed_segment(engine):
    weights, x = models.make_model(2, 3, 1, "both"), models.random_normal(5, 2)
    lstm, (h, c) = engine.load(weights), models.random_state(weights)
    forward, backward = np.float32([[1], [0]]), np.float32([[0], [1]])
    early, late = lstm(x[:2], (h * forward, c * forward)), lstm(x[2:], (h * backward, c * backward))
    final = tuple(np.stack([late[1][k][0], early[1][k][1]]) for k in (0, 1))
    assert_close(lstm(x, (h, c), reset=np.arange(5) == 2), (np.concatenate([early[0], late[0]]), final))
    assert_close(lstm(x, (h, c), reset=np.arange(5) == 0), lstm(x, (h * backward, c * backward)))


def test_reset_uses_zeros_instead_of_stored_state(engine):
    lstm = engine.load(models.make_cell_k(initial_h=[0.5], initial_c=[2.0]))
    y, _ = lstm(np.concatenate([models.K_X] * 2), reset=np.arange(6) == 3)
    assert_close(y[3:, 0], np.array(models.K_Y), 2e-6)
    assert abs(y[0, 0] - models.K_Y[0]) > 0.1


@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_reset_clears_nan(engine, variant, nonfinite_value):
    weights, x = models.make_model(2, 3, 2, **variant), models.random_normal(6, 2)
    lstm, state = (
        engine.load(weights),
        map_arrays(lambda part: np.full_like(part, nonfinite_value), models.random_state(weights)),
    )
    assert_close(lstm(x, state, reset=np.arange(6) == 0), oracle.run_reference(weights, x))
    x[1] = nonfinite_value
    y, final = lstm(x, state, reset=np.arange(6) == 3)
    assert_close((y[3:], final), oracle.run_reference(weights, x[3:]))


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.int8, np.int64, np.float32])
def test_flags_may_be_zeros_and_ones(convert):
    lstm, x, flags = pylstm.LSTM(MODELS["both"]), models.random_normal(2, 3, 2), np.array([[1, 0, 1], [0, 1, 1]], bool)
    assert_identical(lstm(x, mask=convert(flags), reset=convert(~flags)), lstm(x, mask=flags, reset=~flags))
