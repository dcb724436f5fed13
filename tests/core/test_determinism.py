"""A sequence's result is bit-identical at any batch size, chunk length and thread count.

Only the CPU engine promises this: BLAS and cuDNN choose the order of a sum by the shape.
"""

import functools

import numpy as np
import pytest

from tests import models, oracle
from tests.compare import TOLERANCE, assert_close, assert_identical, select_state
from tests.models import GRU, RESET_BEFORE

# Each selects a different parallel strategy: (I, H, layers, direction), options, B and T.
SHAPES = {
    "tiny and long": ((1, 5, 1, "forward"), {}, 3, 1500),
    "many sequences": ((20, 50, 2, "forward"), {}, 61, 24),
    "two directions": ((70, 100, 2, "both"), {}, 2, 40),
    "both directions, many sequences": ((33, 40, 1, "both"), {"merge": "sum"}, 37, 20),
    "deep, one sequence": ((40, 130, 3, "forward"), {}, 1, 150),
    "wide input": ((1100, 24, 1, "reverse"), {}, 9, 30),
    "weights beyond a cache": ((300, 530, 1, "forward"), {}, 2, 9),
    "the same, with a batch": ((300, 530, 1, "forward"), {}, 27, 3),
    "every option": ((90, 410, 2, "forward"), {"P": 150, "peepholes": True, "cell_clip": 1, "proj_clip": 0.5}, 3, 12),
    "other activations": ((30, 75, 1, "both"), {"gate_activation": "hard_sigmoid_0.2", "activation": "elu:1"}, 15, 25),
    "gru, many sequences": ((33, 70, 2, "both"), GRU, 29, 8),
    "gru, deep, one sequence": ((40, 130, 3, "forward"), GRU, 1, 110),
    "gru beyond a cache": ((40, 530, 1, "forward"), GRU, 2, 6),
    "gru_reset_before, wide": ((40, 410, 2, "forward"), RESET_BEFORE | {"gate_clip": 2}, 3, 8),
}


@functools.cache
def make_case(name):
    sizes, options, B, T = SHAPES[name]
    weights, lengths = models.make_model(*sizes, **options), np.random.default_rng(0).integers(T // 2, T + 1, B)
    sequences = [models.random_normal(length, sizes[0], seed=k) for k, length in enumerate([*lengths[1:], T])]
    state = models.random_state(weights, B)
    return weights, sequences, state, oracle.run_reference(weights, sequences, state)


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_equals_oracle(engine, name):
    weights, sequences, state, expected = make_case(name)
    assert_close(engine.load(weights)(sequences, state), expected)


@pytest.mark.parametrize("name", SHAPES)
def test_identical_at_any_thread_count(cpu, precision, name):
    weights, sequences, state, expected = make_case(name)
    single = cpu.load(weights, precision=precision, threads=1)(sequences, state)
    assert_close(single, expected, TOLERANCE[precision])
    for threads in (2, 3, 8):
        lstm = cpu.load(weights, precision=precision, threads=threads)
        assert_identical(lstm(sequences, state), single)
    assert_identical(lstm.final(sequences, state), single[1])
    last_layer = lstm.trace(sequences, state)[-1]
    assert_identical(last_layer[0] if weights.kind == "lstm" else last_layer, single[0])


@pytest.mark.parametrize("name", SHAPES)
def test_identical_unbatched_or_chunked(cpu, precision, name):
    weights, sequences, state, _ = make_case(name)
    lstm = cpu.load(weights, precision=precision)
    y, final = lstm(sequences, state)
    for k in {0, len(y) // 2, len(y) - 1}:
        assert_identical(lstm(sequences[k], select_state(state, k)), (y[k], select_state(final, k)))
    if any(cell.reverse for cell in weights.cells):
        return
    first, state = lstm.step(np.stack([x[0] for x in sequences]).astype(lstm.dtype), state)
    middle, state = lstm([x[1:-2] for x in sequences], state)
    last, state = lstm([x[max(len(x) - 2, 1) :] for x in sequences], state)
    assert_identical(([np.vstack(parts) for parts in zip(first, middle, last, strict=True)], state), (y, final))


@pytest.mark.parametrize(
    ("H", "options"), [(3, {}), (16, {}), (67, {}), (141, {"P": 85, "peepholes": True}), (67, GRU), (83, RESET_BEFORE)]
)
def test_identical_in_every_tile_row(cpu, precision, H, options):
    """Batches of 1 to 26 put a sequence in each row of each tile, whole or partial."""
    lstm = cpu.load(models.make_model(71, H, 2, **options), precision=precision)
    x = models.random_normal(26, 3, 71, dtype=lstm.dtype)
    y, final = lstm(x)
    for B in range(1, 27):
        assert_identical(lstm(x[-B:]), (y[-B:], select_state(final, slice(-B, None))))
        state = None
        for t in range(3):
            frame, state = lstm.step(x[:B, t].copy(), state)
        assert_identical((frame, state), (y[:B, -1], select_state(final, slice(B))))


def test_identical_at_every_chunk_length(cpu, precision, variant):
    lstm, x = cpu.load(models.make_model(71, 67, 2, **variant), precision=precision), models.random_normal(700, 71)
    y, final = lstm(x)
    state, parts = None, []
    for chunk in np.split(x, np.cumsum(np.arange(1, 30))):
        part, state = lstm(chunk, state)
        parts.append(part)
    assert_identical((np.concatenate(parts), state), (y, final))


def test_reverse_cell_equals_forward_cell_on_reversed_input(cpu, precision, variant):
    x = models.random_normal(5, 30, 71)
    y, state = cpu.load(models.make_cell(71, 67, **variant), precision=precision)(x[:, ::-1])
    assert_identical(
        cpu.load(models.make_cell(71, 67, reverse=True, **variant), precision=precision)(x), (y[:, ::-1], state)
    )
