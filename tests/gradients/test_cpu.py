"""The CPU's backward pass under every parallel strategy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pylstm
from pylstm.engines.cpu.backward_strategy import BackwardStrategy
from pylstm.engines.cpu.strategy import ParallelStrategy, Schedule
from pylstm.engines.portable import PortableEngine
from pylstm.runtime.state import map_arrays
from pylstm.support.arrays import HOST
from tests import models
from tests.compare import assert_close, assert_identical
from tests.gradients.common import flatten_gradients
from tests.native.guard_pages import copy_with_guard_pages
from tests.native.test_strategies import create_random_case, create_random_strategy

CELLS = {"lstm": {}, "projection": {"P": 21}, "gru": {"kind": "gru"}}
TOLERANCE = {"float64": 1e-11, "float32": 5e-5}
LENGTHS = [9, 0, 3, 12, 12, 1, 7, 5, 11]


def create_problem(H, **options):
    weights = models.make_model(18, H, 2, "both", **options)
    x, dy = models.random_normal(9, 12, 18), models.random_normal(9, 12, weights.output_size)
    state, dstate = models.random_state(weights, 9), models.random_state(weights, 9, seed=1)
    return weights, lambda lstm: flatten_gradients(lstm.vjp(x, state, lengths=LENGTHS)[2](dy, dstate))


def load_portable(weights):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pylstm.lstm.create_engine", lambda *_: PortableEngine(HOST, np.dtype(float)))
        return pylstm.lstm.Recurrent.from_weights(weights, precision="float64")


@pytest.mark.parametrize(("cell", "H"), [("lstm", 1), ("gru", 16), *((cell, 70) for cell in CELLS)])
def test_backward_is_correct_and_independent_of_thread_count(cpu, monkeypatch, cell, H):
    weights, compute_gradients = create_problem(H, **CELLS[cell])
    expected = compute_gradients(load_portable(weights))
    for precision, tolerance in TOLERANCE.items():
        lstm = cpu.load(weights, precision=precision, threads=2)
        for group_count, slices, sequences, rows in (
            (1, 1, 48, 192),
            (3, 1, 2, 5),
            (1, 2, 3, 17),
            (2, 3, 48, 1),
            (20, 9, 1, 4),
        ):
            results = []
            for threads in (1, 4):
                split = BackwardStrategy(threads, group_count, slices, sequences, rows, 0, 1.0)
                monkeypatch.setattr(
                    "pylstm.engines.cpu.gradients.select_backward_strategy", lambda *_, split=split: split
                )
                results.append(compute_gradients(lstm))
            assert_close(results[0], expected, tolerance)
            assert_identical(*results)


def check_random_gradients(precision, seed):
    """A random model and input, with both passes under random splits, on arrays that touch inaccessible pages."""
    rng = np.random.default_rng(seed)
    weights, x, state, layout = create_random_case(
        rng, [*CELLS.values(), {"P": 90, "biases": 1}, {"kind": "gru", "biases": 0}]
    )
    arrays = (
        x,
        state,
        models.random_normal(*x.shape[:2], weights.output_size),
        models.random_state(weights, len(x), seed=1),
    )
    x, state, dy, dstate = map_arrays(
        lambda array: copy_with_guard_pages(array.astype(precision), rng.integers(2)), arrays
    )
    expected, results = flatten_gradients(load_portable(weights).vjp(x, state, **layout)[2](dy, dstate)), []
    group_count, slices, sequences, rows = (
        int(rng.choice(n)) for n in ([1, 2, 5], [1, 2, 3, 7], [1, 3, 48], [1, 7, 192])
    )
    for threads in (1, int(rng.integers(2, 8))):
        forward, backward = (
            ParallelStrategy(**create_random_strategy(rng)),
            BackwardStrategy(threads, group_count, slices, sequences, rows, 0, 1.0),
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("pylstm.engines.cpu.gradients._get_training_candidates", lambda *_, split=forward: [split])
            patch.setattr("pylstm.engines.cpu.gradients.select_backward_strategy", lambda *_, split=backward: split)
            lstm = pylstm.lstm.Recurrent.from_weights(weights, precision=precision, threads=threads)
            results.append(flatten_gradients(lstm.vjp(x, state, **layout)[2](dy, dstate)))
    assert_close(results[0], expected, TOLERANCE[precision])
    assert_identical(*results)


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("seed", range(4))
def test_random_models_under_random_splits(cpu, precision, seed):
    check_random_gradients(precision, [seed, *(cpu.name + precision).encode()])


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("B", [1, 9])
def test_every_split_of_the_forward_pass_writes_the_same_tape(cpu, monkeypatch, cell, B):
    weights, x, results = models.make_model(40, 70, 1, "both", **CELLS[cell]), models.random_normal(B, 30, 40), []
    for order in Schedule:
        for threads, slices in ((1, 1), (4, 2)):
            split = ParallelStrategy(threads, slices, order, 4, 12, 0, 1.0)
            monkeypatch.setattr(
                "pylstm.engines.cpu.gradients._get_training_candidates", lambda *_, split=split: [split]
            )
            y, _, backward = cpu.load(weights, threads=4).vjp(x)
            results.append(flatten_gradients(backward(y)))
    assert_identical(results[1:], results[:-1])
    assert_close(results[0], flatten_gradients(load_portable(weights).vjp(x)[2](y)), 1e-4)


@pytest.mark.parametrize("cell", CELLS)
def test_forward_pass_is_bit_identical_to_inference(cpu, cell):
    lstm, x = cpu.load(models.make_model(5, 37, 2, "both", **CELLS[cell])), models.random_normal(9, 12, 5)
    assert_identical(lstm.vjp(x, lengths=LENGTHS)[:2], lstm(x, lengths=LENGTHS))


@pytest.mark.parametrize("cell", CELLS)
def test_concurrent_calls_are_bit_identical(cell):
    weights, compute_gradients = create_problem(200, **CELLS[cell])
    lstm = pylstm.lstm.Recurrent.from_weights(weights, threads=2)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(compute_gradients, [lstm] * 9)
    assert_identical(others, [first] * 8)
    assert_close(first, compute_gradients(load_portable(weights)), 1e-4)


def test_long_gradient_sum_stays_accurate():
    """Added one by one in float32, these 400,000 terms would be off by 0.1%."""
    weights, x = models.make_model(1, 2), np.ones((40, 10_000, 1), np.float32)
    single, double = (
        pylstm.LSTM(weights, precision=p).vjp(x)[2](np.ones((40, 10_000, 2))) for p in ("float32", "float64")
    )
    assert_close(list(single.weights[0].values()), list(double.weights[0].values()), 1e-4)
