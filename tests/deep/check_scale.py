"""Input beyond 32-bit counts, and a million calls."""

import contextlib
import sys

import numpy as np
import pytest

import pylstm
from pylstm.engines import PRECISIONS
from pylstm.lstm import Recurrent
from tests import models
from tests.compare import assert_identical
from tests.process import read_process_status, run_isolated


@pytest.mark.parametrize(
    ("direction", "precision", "dtype"),
    [("both", "float32", np.float32), ("forward", "int8", np.float32), ("reverse", "float32", np.int8)],
)
def test_huge_input(direction, precision, dtype):
    """Every element is read. The pages of zeros take no memory."""
    lstm, tail = (
        pylstm.LSTM(models.make_model(1000, 3, 1, direction), precision=precision),
        3 * models.random_normal(9, 1000),
    )
    x = np.zeros((2**31 // 1000 + 5000, 1000), dtype)
    x[-9:] = tail
    y, (h, c) = lstm(x, offsets=[*range(0, len(x) - 9, 100_000), len(x) - 9, len(x)])
    assert_identical((y[-9:], (h[:, -1], c[:, -1])), lstm(tail.astype(dtype)))
    assert_identical(y[:100_000], y[2_000_000:2_100_000])


@pytest.mark.parametrize("time_major", [False, True])
def test_huge_padding(time_major):
    """More than 2^31 rows of x and of y, most of them never touched."""
    lstm, short = pylstm.LSTM(models.make_cell(1, 1, reverse=True)), models.random_normal(1000, 5, 1)
    x = np.zeros((2_200_000, 1000, 1) if time_major else (1000, 2_200_000, 1), np.float32)
    by_sequence = x.swapaxes(0, 1) if time_major else x
    by_sequence[-3:, :5] = short[-3:]
    lengths = [0] * 997 + [5] * 3
    y, state = lstm(x, lengths=lengths, time_major=time_major)
    y = y.swapaxes(0, 1) if time_major else y
    assert_identical((y[:, :5], state), lstm(short, lengths=lengths))


def run_soak_calls(calls):
    """Resident memory, live Python objects and references to float32, after each tenth of the calls."""
    rng, x = np.random.default_rng(0), models.random_normal(40, 60, 50)
    shapes = [(20, 1, "forward"), (9, 2, "both"), ([5, 7], 1, "forward"), (64, 1, "forward")]
    variants = [models.GRU, {}, models.RESET_BEFORE, {}]
    all_weights = [models.make_model(50, *shape, **variant) for shape, variant in zip(shapes, variants, strict=True)]
    lstms = [
        Recurrent.from_weights(weights, precision=precision)
        for weights in all_weights
        for precision in PRECISIONS["cpu"]
    ]

    def run_vjp(lstm, x):
        y, state, backward = lstm.vjp(x)
        backward(y, state)

    call_variants = [
        lambda lstm, x: lstm(x),
        lambda lstm, x: lstm(x.copy()),
        lambda lstm, x: lstm.final(x[0]),
        lambda lstm, x: lstm.trace(x),
        lambda lstm, x: lstm(list(x)),
        lambda lstm, x: lstm(x, lengths=np.arange(len(x)) % x.shape[1]),
        lambda lstm, x: lstm(x, mask=x[..., 0] > -1, reset=x[..., 1] > 1),
        lambda lstm, x: lstm.step(x[:, 0].copy()),  # rejected by bidirectional models
        run_vjp,  # rejected by the integer models, and by one form of GRU
        lambda lstm, x: lstm(x[..., 1:].copy()),  # rejected
    ]
    samples = []
    for _ in range(10):
        sizes = np.exp(rng.random((calls // 10, 2)) ** 3 * np.log([41, 61])).astype(int)
        choices = rng.integers([len(call_variants), len(lstms)], size=sizes.shape)
        for (B, T), (variant_index, model_index) in zip(sizes, choices, strict=True):
            with contextlib.suppress(pylstm.InputError):
                call_variants[variant_index](lstms[model_index], x[:B, :T])
        samples.append((read_process_status("VmRSS"), sys.getallocatedblocks(), sys.getrefcount(np.dtype(np.float32))))
    return samples


def test_soak():
    memory, objects, references = np.array(run_isolated(run_soak_calls, 1_000_000, timeout=3600)).T
    print("MiB after each 100,000 calls:", *np.round(memory / 2**20, 1))
    assert memory[-1] - memory[4] < 1 << 20
    assert objects[-1] - objects[1] < 2000 and abs(references[-1] - references[1]) < 100
