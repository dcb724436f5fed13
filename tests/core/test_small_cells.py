"""Every hidden size up to 70 on the CPU, where the last vector of gates is partly filled.

One sequence through a small cell has its own loop (cpp/cpu/kernel/small_cell.h), which must be bit-identical.
"""

import functools

import numpy as np
import pytest

from tests import models, oracle
from tests.compare import TOLERANCE, assert_close, assert_identical, select_state


@functools.cache
def make_case(variant, I, H, direction="forward", layers=1, T=5):
    weights = models.make_model(I, H, layers, direction, **models.VARIANTS[variant])
    x, state = models.random_normal(2, T, I), models.random_state(weights, 2)
    return weights, x, state, oracle.run_reference(weights, x, state)


def assert_batched_and_unbatched_match(lstm, x, state, expected):
    y, final = lstm(x, state)
    assert_close((y, final), expected, TOLERANCE[lstm.precision])
    assert_identical(lstm(x[1], select_state(state, 1)), (y[1], select_state(final, 1)))
    return y


@pytest.mark.parametrize("variant", models.VARIANTS)
def test_every_hidden_size(cpu, precision, variant):
    # Only large matrices are rounded to integers. Steps of 3 still leave every remainder of a vector of 16.
    I, sizes = (3, range(1, 71)) if precision.startswith("float") else (200, range(25, 71, 3))
    for H in sizes:
        weights, *arguments = make_case(variant, I, H)
        assert_batched_and_unbatched_match(cpu.load(weights, precision=precision), *arguments)


@pytest.mark.parametrize("direction", ["forward", "reverse", "both"])
@pytest.mark.parametrize("variant", ["lstm", "gru"])
def test_long_sequence_with_stacked_layers(cpu, variant, direction):
    for H, threads in ((1, 1), (5, 2), (16, 1), (21, 3), (50, 2)):
        weights, x, state, expected = make_case(variant, 3, H, direction, 2, 210)
        lstm = cpu.load(weights, threads=threads)
        y = assert_batched_and_unbatched_match(lstm, x, state, expected)
        assert_identical(lstm(x, state, lengths=[3, 210])[0][1], y[1])  # alone once the other has ended


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("variant", ["lstm", "gru"])
def test_nan_and_infinity_in_one_sequence(cpu, variant, value):
    """The lanes beyond the last cell hold other gates' values, and nothing may come back from them."""
    for H in (1, 3, 6, 11, 19, 33):
        weights, x, state, _ = make_case(variant, 3, H)
        x = x.copy()
        x[1, 2, 0] = value
        assert_batched_and_unbatched_match(cpu.load(weights), x, state, oracle.run_reference(weights, x, state))
