"""int8 weights with one scale per tensor, which AVX2 runs as a dense part plus a sparse residual."""

import numpy as np
import pytest

import pylstm
from pylstm.engines.cpu import machine
from pylstm.engines.cpu.panels import pack_cell
from pylstm.engines.cpu.residual import split_residual
from tests import models
from tests.compare import assert_close, assert_identical, select_state
from tests.native.test_strategies import create_random_strategy, load_with_strategy

SCALE = 2.0**-9


def create_integers(rows, depth, seed=0):
    """Mostly small values, with isolated outliers and with runs of the extreme values."""
    rng = np.random.default_rng([seed, rows, depth])
    integers = np.clip(np.rint(rng.normal(0, 16, (rows, depth))), -128, 127)
    integers[:, 8:10] = 0, 1  # so that every row's scale is detected
    integers[0, :8], integers[9, :8], integers[-1, -3:] = 127, -128, 127
    return integers.astype(np.int8)


def create_per_tensor_weights(I, H, gate_count=4, **options):
    W, R = (create_integers(gate_count * H, depth).astype(np.float32) * SCALE for depth in (I, H))
    return pylstm.from_arrays(W, R, **options)


@pytest.mark.parametrize("depth", [24, 97, 100])
def test_parts_sum_to_matrix_and_cannot_overflow(depth):
    integers = create_integers(64, depth)
    dense, residual = split_residual(integers, 1)
    groups = dense.reshape(64, -1, 2, 2, 2).astype(int)
    assert np.maximum(groups, 0).sum((2, 4)).max() <= 128 and np.minimum(groups, 0).sum((2, 4)).min() >= -128
    assert np.count_nonzero(residual.weights.reshape(-1, 2), axis=1).max() == 1
    total = dense.reshape(8, 8, -1, 4).astype(int)
    vectors = np.repeat(np.arange(8), np.diff(residual.offsets))
    for vector, lane, entry in zip(vectors, residual.lanes, residual.weights.reshape(-1, 8, 4), strict=True):
        total[vector, :, lane] += entry
    np.testing.assert_array_equal(total.reshape(64, -1), np.pad(integers, ((0, 0), (0, -depth % 8))))


def test_rejects_dense_residual():
    assert split_residual(np.full((8, 32), 100, np.int8), 0.3) is None


@pytest.mark.parametrize("I", [100, 105])
def test_product_is_exact_for_extreme_input(cpu, I):
    """Inputs of 0 and 255 steps are quantized exactly, and reach the bound of every int16 sum."""
    identity = {"activation": "identity", "gate_activation": "affine:0:1"}  # one step outputs its candidate's sums
    W = np.tile(create_integers(61, I), (4, 1)).astype(np.float32) * SCALE
    weights, isa = pylstm.from_arrays(W, np.zeros((244, 61), np.float32), **identity), machine.get_instruction_set()
    quantized = pack_cell(weights.cells[0], isa, "int8").W.quantized
    assert (quantized.residual is not None) == isa.supports_residual
    # With neither VNNI nor a residual, these weights need int16, whose input scale does not represent x exactly.
    needs_int16 = isa.pairs_saturate and not isa.supports_residual
    assert quantized.panels.dtype == (np.int16 if needs_int16 else np.int8)
    x = np.vstack([np.ones((1, I)), W[:61] > 0, W[:61] < 0]).astype(np.float32) * 255 / 256
    lstm = cpu.load(weights, precision="int8")
    for row_count in (1, 2, 3, 4, 5, 6, len(x)):
        y = lstm.step(x[:row_count])[0]
        assert_close(y, x[:row_count] @ W[:61].T, 5e-4 if needs_int16 else 1e-5)


@pytest.mark.parametrize("options", [{}, {"gate_count": 3, "kind": "gru", "reset_after": False}])
def test_results_are_bitwise_independent_of_batch_and_strategy(cpu, options):
    weights, x = create_per_tensor_weights(99, 115, **options), models.random_normal(7, 30, 99)
    y, state = cpu.load(weights, precision="int8", threads=1)(x)
    assert_close(y, cpu.load(weights)(x)[0], 0.05)
    rng = np.random.default_rng(0)
    for schedule in range(3):
        lstm = load_with_strategy(weights, "int8", create_random_strategy(rng) | {"schedule": schedule})
        assert_identical(lstm(x), (y, state))
        assert_identical(lstm(x[3]), (y[3], select_state(state, 3)))
