"""The CPU engine's dense layer, which whole models use."""

import numpy as np
import pytest

from pylstm import InputError
from pylstm.engines.cpu import Affine
from tests import models
from tests.compare import assert_close, assert_identical


def make_dense_layer(I, outputs):
    return models.random_normal(outputs, I) / np.float32(I**0.5), models.random_normal(outputs)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("I", [1, 7, 300])
def test_any_size(cpu, dtype, I):
    x = models.random_normal(29, I, dtype=dtype)
    for outputs in (1, 2, 3, 5, 15, 16, 17, 33, 49, 63, 64, 65, 130):
        W, bias = make_dense_layer(I, outputs)
        y = Affine(W, bias, dtype)(x)
        assert y.dtype == dtype
        assert_close(y, x @ W.T.astype(np.float64) + bias)


def test_rows_are_independent_of_batch_and_thread_count(cpu):
    (W, bias), x = make_dense_layer(260, 333), models.random_normal(301, 260)
    y = Affine(W, bias, np.float32, 1)(x)
    x[-1, 0] = y[-1] = np.nan
    for threads in (2, 5):
        affine = Affine(W, bias, np.float32, threads)
        for rows in (1, 2, 7, 13, 301):
            assert_identical(affine(x[:rows]), y[:rows])


@pytest.mark.parametrize("shape", [(), (0,), (4,), (2, 3), (2, 0), (2, 1, 3)], ids=str)
def test_any_leading_axes_layout_and_dtype(shape):
    W, x = make_dense_layer(5, 9)[0], models.random_normal(*shape, 5)
    affine = Affine(np.asfortranarray(W), None, np.float32)
    assert_close(affine(x), x @ W.T)
    for changed in (x.astype(np.float64), x.astype(">f4"), np.asfortranarray(x), np.repeat(x, 2, -1)[..., ::2]):
        assert_identical(affine(changed), affine(x))


@pytest.mark.parametrize("shape", [(), (4,), (5, 4), (2, 10)], ids=str)
def test_rejects_wrong_input_size(shape):
    with pytest.raises(InputError, match=r"must have shape \(\.\.\., 5\)"):
        Affine(*make_dense_layer(5, 9), np.float32)(np.zeros(shape, np.float32))
