"""int16 and int8: close to float64, with every row scaled by itself."""

import numpy as np
import pytest

import pylstm
from tests import models, oracle
from tests.compare import assert_close, assert_identical
from tests.core.test_determinism import TOLERANCE
from tests.core.test_options import OPTIONS

pytestmark = pytest.mark.parametrize("precision", ["int16", "int8"])


def assert_matches_oracle(cpu, precision, weights, x, state=None):
    y, final = cpu.load(weights, precision=precision)(x, state)
    assert y.dtype == final[1].dtype == np.float32
    assert_close((y, final), oracle.run_reference(weights, x, state), TOLERANCE[precision])


def test_matmul_is_quantized(cpu, precision):
    """Small matrices stay in float32. This shows that the sizes used below do not."""
    weights, x = models.make_cell(133, 67), models.random_normal(3, 1, 133)
    quantized, exact = cpu.load(weights, precision=precision), cpu.load(weights)
    for arguments in ((x,), (0 * x, models.random_state(weights, 3))):  # W, then R
        assert np.abs(quantized(*arguments)[0] - exact(*arguments)[0]).max() > TOLERANCE[precision] / 500


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(cpu, precision, name):
    weights = models.make_model(133, 67, 2, "both", **OPTIONS[name])
    assert_matches_oracle(cpu, precision, weights, models.random_normal(3, 4, 133), models.random_state(weights, 3))


@pytest.mark.parametrize("size", [1, 5, 17, 57, 63, 64, 65, 66, 97, 127, 130])
def test_any_size(cpu, precision, size):
    assert_matches_oracle(cpu, precision, models.make_model(size, size, 2), models.random_normal(7, 4, size))


@pytest.mark.parametrize("factor", [100, 1e-30, 1e30, 0, np.nan, np.inf])
def test_rows_are_quantized_independently(cpu, precision, factor):
    lstm, x = cpu.load(models.make_cell(64, 128), precision=precision), models.random_normal(8, 20, 64)
    y, others = lstm(x)[0], np.arange(8) != 1
    x[1] *= np.float32(factor)
    assert_identical(lstm(x)[0][others], y[others])


@pytest.mark.parametrize("I", [40, 300])
def test_raw_input_columns_of_very_different_scales(cpu, precision, I):
    """Training gives small features large weights, so every column matters as much as any other."""
    cell, scales = models.make_cell(I, 64).cells[0], np.geomspace(1e-3, 1e3, I, dtype=np.float32)
    assert_matches_oracle(
        cpu, precision, pylstm.from_arrays(cell.W / scales, cell.R, cell.bias), models.random_normal(4, 10, I) * scales
    )


@pytest.mark.parametrize("I", [40, 300])
def test_large_input_column_with_zero_weights(cpu, precision, I):
    cell, x = models.make_cell(I, 64).cells[0], models.random_normal(4, 10, I)
    x[..., 0] = 1e5
    assert_matches_oracle(cpu, precision, pylstm.from_arrays(cell.W * (np.arange(I) > 0), cell.R, cell.bias), x)


@pytest.mark.parametrize("scale", [1e-30, 1e-10, 1e10, 1e30])
def test_uniformly_scaled_input(cpu, precision, scale):
    cell, scale = models.make_cell(200, 64).cells[0], np.float32(scale)
    assert_matches_oracle(
        cpu, precision, pylstm.from_arrays(cell.W / scale, cell.R, cell.bias), models.random_normal(4, 5, 200) * scale
    )


@pytest.mark.parametrize("K", [2, 64, 1023, 4100, 70_000])
@pytest.mark.parametrize("sign", [1, -1])
def test_rows_of_equal_elements_do_not_overflow_the_integer_sum(cpu, precision, K, sign):
    """The worst case: a weight row and an input row that are parallel, with every element at its largest."""
    H = min(K, 130) if K < 5000 else 1
    weights = pylstm.from_arrays(np.full((4 * H, K), 1 / K), np.full((4 * H, H), sign / H))
    assert_matches_oracle(cpu, precision, weights, np.full((7, 3, K), sign, np.float32), (np.ones((1, 7, H)),) * 2)


def test_zero_rows(cpu, precision):
    cell, x = models.make_cell(200, 64).cells[0], models.random_normal(3, 4, 200)
    x[0], x[1, 2] = 0, 0
    nonzero_rows = np.arange(256)[:, None] % 3 > 0
    assert_matches_oracle(
        cpu, precision, pylstm.from_arrays(cell.W * nonzero_rows, cell.R * nonzero_rows, cell.bias), x
    )


def test_state_outside_tanh_range(cpu, precision):
    cell, h = models.make_cell(8, 130).cells[0], 300 * models.random_normal(1, 3, 130)
    assert_matches_oracle(
        cpu, precision, pylstm.from_arrays(cell.W, cell.R / 300), models.random_normal(3, 2, 8), (h, 0 * h)
    )


def test_few_units_depend_on_small_feature(cpu, precision):
    """Most rows of W are ordinary. A few rest on one column that is far smaller than the others."""
    cell, x = models.make_cell(200, 64).cells[0], models.random_normal(4, 5, 200)
    W = cell.W.copy()
    W[128:134, 0], x[..., 0] = 1e4, 1e-4 * x[..., 0]
    assert_matches_oracle(cpu, precision, pylstm.from_arrays(W, cell.R, cell.bias), x)


@pytest.mark.parametrize("pattern", ["one sign", "signs that follow the weights", "a few cells"])
@pytest.mark.parametrize("small", [0.4, 1.4])
def test_correlated_quantization_errors(cpu, precision, pattern, small):
    """One large feature sets the step. The others all err in the direction that the weights add up."""
    I, large, step = 1000, 20, 20 / (255 if precision == "int8" else 32766)
    signs = np.sign(models.random_normal(I)) if "weights" in pattern else np.ones(I)
    W = (0.03 + 0.003 * models.random_normal(256, I)) * signs * (np.arange(I) > 0)
    if pattern == "a few cells":
        W[np.arange(256) % 64 > 0] *= np.sign(models.random_normal(252, I))
    x = np.tile(small * step * signs, (2, 3, 1))
    x[..., 0] = large
    assert_matches_oracle(cpu, precision, pylstm.from_arrays(W, np.zeros((256, 64)), -W @ x[0, 0]), x)


def test_small_same_sign_weights_with_outlier(cpu, precision):
    W = np.full((256, 1000), 0.4 / (127 if precision == "int8" else 32766)) * (
        1 + 0.1 * models.random_normal(256, 1000)
    )
    W[:, 0], x = 1, np.full((2, 3, 1000), 0.4)
    assert_matches_oracle(cpu, precision, pylstm.from_arrays(W, np.zeros((256, 64)), -W @ x[0, 0]), x)
