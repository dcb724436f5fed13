"""Regression tests with known values, for bugs that users of other LSTM libraries report."""

import numpy as np
import pytest

import pylstm
from tests import models
from tests.compare import assert_close, assert_identical, to_numpy
from tests.models import K_C, K_REVERSED_Y, K_X, K_Y, make_cell_k


def to_column(values):
    return np.array(values, np.float32)[..., None]


def assert_known_values(actual, values):
    assert_close(np.ravel(to_numpy(actual)), np.ravel(values), 2e-6)


def test_cell_k(engine):
    lstm = engine.load(make_cell_k())
    y, (h, c) = lstm(K_X)
    assert_known_values(y, K_Y)
    assert_known_values([h, c], [K_Y[-1], K_C[-1]])
    assert_known_values(lstm.trace(K_X)[0], [K_Y, K_C])


def test_one_sequence_is_reversed(engine):
    lstm = engine.load(make_cell_k(reverse=True))
    for y, (h, _) in (lstm(K_X), lstm(K_X[None]), lstm(K_X, offsets=[0, 3]), lstm([K_X])):
        assert_known_values(y, K_REVERSED_Y)
        assert_known_values(h, K_REVERSED_Y[0])


def test_call_is_independent_of_previous_plan(engine):
    weights = models.make_model(3, 5, 2, "both")
    lstm, x = engine.load(weights), models.random_normal(3, 3)
    lstm(models.random_normal(9, 3), offsets=[0, 2, 8, 9])
    for _ in range(2):
        assert_identical(lstm(x, offsets=[0, 1, 2, 3]), engine.load(weights)(x, offsets=[0, 1, 2, 3]))


def test_empty_sequence_keeps_state(engine):
    state = to_column([[0, 0.5]]), to_column([[0, -0.7]])
    y, (h, c) = engine.load(make_cell_k())(np.stack([K_X, K_X]), state, lengths=[3, 0])
    assert_known_values(y, [K_Y, [0, 0, 0]])
    assert_known_values([h, c], [K_Y[-1], 0.5, K_C[-1], -0.7])


def test_final_state_is_in_input_order(engine):
    state = to_column([[0.1, 0.2, 0.3]]), to_column([[-1, 0, 1]])
    _, (h, _) = engine.load(make_cell_k())(np.stack([K_X] * 3), state, lengths=[1, 3, 2])
    assert_known_values(h, [-0.049088, 0.672915, 0.637882])


def test_output_keeps_padded_length(engine):
    y, _ = engine.load(make_cell_k())(np.ones((2, 5, 1), np.float32), lengths=[3, 2])
    assert y.shape == (2, 5, 1)


@pytest.mark.parametrize("lengths", [[3], [2.5, 1], [4, 2], [3, -1]])
def test_rejects_invalid_lengths(engine, lengths):
    with pytest.raises(pylstm.InputError, match="lengths"):
        engine.load(make_cell_k())(np.ones((2, 3, 1), np.float32), lengths=lengths)


@pytest.mark.parametrize("padding", [0, 9, np.nan])
def test_reverse_direction_ignores_padding(engine, padding):
    y, _ = engine.load(pylstm.bidirectional(make_cell_k(), make_cell_k()))(to_column([[1, 2, padding]]), lengths=[2])
    assert_known_values(y[0].T, [[*K_Y[:2], 0], [0.498632, 0.418495, 0]])


def test_mask_with_left_padding_and_gaps(engine):
    y, (h, _) = engine.load(make_cell_k())(
        to_column([[0, 1, 2], [1, 0, 2]]), mask=np.array([[0, 1, 1], [1, 0, 1]], bool)
    )
    assert_known_values(y, [[0, K_Y[0], K_Y[1]], [K_Y[0], 0, K_Y[1]]])
    assert_known_values(h, [0.546308, 0.546308])


def test_reset_inside_sequence(engine):
    y, _ = engine.load(make_cell_k())(to_column([1, 2, 1, 2]), reset=np.arange(4) == 2)
    assert_known_values(y, K_Y[:2] * 2)


def test_nan_propagates_only_within_its_sequence(engine):
    y, _ = engine.load(make_cell_k())(to_column([[1, np.nan, 3], [1, 2, 3]]))
    assert_known_values(y, [[K_Y[0], np.nan, np.nan], K_Y])


@pytest.mark.parametrize("reverse", [False, True])
def test_sequence_longer_than_cudnn_limit(engine, reverse):
    if engine.name == "portable":
        pytest.skip("70,000 steps of array operations take seconds; test_driver covers its chunks")
    lstm, x = engine.load(make_cell_k(reverse=reverse)), np.ones((70_001, 1), np.float32)
    y, state = lstm(x[1:])
    assert_known_values(state, [0.612905, 1.692155])
    assert_known_values(y[[0, -1]], [0.612905, K_Y[0]] if reverse else [K_Y[0], 0.612905])
    assert_known_values(lstm(x, offsets=[0, 1, 70_001])[1], [K_Y[0], 0.612905, K_C[0], 1.692155])


def test_forget_bias_option(engine):
    assert_known_values(engine.load(make_cell_k(b=(0.1, -0.4, -0.1, 0.2), forget_bias=1))(K_X)[0], K_Y)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("hard_sigmoid_0.2", [0.289831, 0.508232, 0.640553]), ("hard_sigmoid_1/6", [0.275574, 0.472642, 0.589127])],
)
def test_hard_sigmoid_slopes(engine, name, expected):
    assert_known_values(engine.load(make_cell_k(gate_activation=name))(K_X)[0], expected)
