"""The state: its shape, where it starts, and carrying it from call to call."""

import numpy as np
import pytest

import pylstm
from pylstm.runtime.state import flatten_arrays, map_arrays
from tests import models, oracle
from tests.compare import assert_close, assert_identical, select_state


def test_shapes_follow_torch(engine):
    lstm = engine.load(models.make_model(2, 7, 3, "both", P=4))
    assert [part.shape for part in lstm(models.random_normal(5, 9, 2))[1]] == [(6, 5, 4), (6, 5, 7)]
    assert [part.shape for part in lstm(models.random_normal(1, 9, 2))[1]] == [(6, 1, 4), (6, 1, 7)]
    assert [part.shape for part in lstm(models.random_normal(9, 2))[1]] == [(6, 4), (6, 7)]
    assert [part.shape for part in lstm(models.random_normal(9, 2), offsets=[0, 9])[1]] == [(6, 1, 4), (6, 1, 7)]


def test_gru_state_is_single_array(engine):
    gru = engine.load(models.make_model(2, 7, 3, "both", **models.GRU))
    assert gru(models.random_normal(5, 9, 2))[1].shape == (6, 5, 7)
    assert gru.final(models.random_normal(9, 2)).shape == (6, 7)
    mixed_state = engine.load(models.make_model(2, [3, 5], **models.GRU))(models.random_normal(4, 9, 2))[1]
    assert isinstance(mixed_state, tuple) and [entry.shape for entry in mixed_state] == [(4, 3), (4, 5)]


def test_mixed_widths_give_tuple_state(engine):
    lstm = engine.load(models.make_model(2, [3, 5], direction=["both", "forward"]))
    for batch in ((), (4,)):
        for part in lstm(models.random_normal(*batch, 9, 2))[1]:
            assert isinstance(part, tuple)
            assert [entry.shape for entry in part] == [(*batch, 3), (*batch, 3), (*batch, 5)]


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize("H", [5, [6, 4]], ids=["like", "unlike"])
def test_state_continues_sequence(engine, variant, H, batch):
    weights = models.make_model(2, H, 2, **variant or {"P": 3})
    lstm, x = engine.load(weights), models.random_normal(*batch, 9, 2)
    first_y, state = lstm(x[..., :4, :])
    second_y, state = lstm(x[..., 4:, :], list(state))
    assert_close((np.concatenate([first_y, second_y], axis=-2), state), oracle.run_reference(weights, x))


def test_default_state_is_zeros(engine, variant):
    weights, x = models.make_model(2, 5, 2, "both", **variant), models.random_normal(3, 4, 2)
    lstm = engine.load(weights)
    assert_identical(lstm(x), lstm(x, map_arrays(np.zeros_like, models.random_state(weights, 3))))


def test_default_state_is_stored_initial_state(engine, variant):
    h, c = models.random_normal(5), models.random_normal(5, seed=1)
    stored, lower, upper = np.stack([h, 0 * h]), variant, variant
    if not variant:
        stored, lower, upper = (stored, np.stack([c, h])), {"initial_c": c}, {"initial_c": h}
    weights = pylstm.stack(models.make_cell(2, 5, initial_h=h, **lower), models.make_cell(5, 5, **upper))
    lstm, x = engine.load(weights), models.random_normal(3, 4, 2)
    assert_identical(lstm(x[0]), lstm(x[0], stored))
    assert_identical(lstm.step(x[0, 0]), lstm.step(x[0, 0], stored))
    assert_close(lstm(x, lengths=[2, 0, 4]), oracle.run_reference(weights, x, lengths=[2, 0, 4]))
    zeros = map_arrays(np.zeros_like, models.random_state(weights, 3))
    assert_close(lstm(x, zeros), oracle.run_reference(weights, x, zeros))


def test_stored_state_with_fixed_batch_size(engine, variant):
    weights, x = models.make_cell(2, 5, initial_h=models.random_normal(3, 5), **variant), models.random_normal(3, 4, 2)
    assert_close(engine.load(weights)(x), oracle.run_reference(weights, x))
    with pytest.raises(pylstm.InputError, match=r"3 sequences.*2"):
        engine.load(weights)(x[:2])


def test_empty_sequence_keeps_state_bitwise(engine, variant):
    weights = models.make_model(2, 5, 2, "both", **variant or {"cell_clip": 0.1})
    state = models.random_state(weights, 3)
    for k, part in enumerate(flatten_arrays(state)):
        part[k, 1, :3] = np.nan, np.inf, 1e-42
    _, final = engine.load(weights)(models.random_normal(3, 4, 2), state, lengths=[4, 0, 2])
    assert_identical(select_state(final, 1), select_state(state, 1))
