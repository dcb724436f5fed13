"""The CPU kernels for attention, compared with NumPy."""

import itertools

import numpy as np
import pytest

from pylstm.engines.cpu import AttentionKernels
from pylstm.models.operations.attention import Attention
from pylstm.models.operations.shapes import Reduce
from tests.models import random_normal
from tests.whole.cases import assert_equal
from tests.whole.graphs import LENGTHS, make_model, make_sequences


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_batched_matmul(cpu, dtype):
    for B, M, K, N in ((1, 1, 1, 1), (3, 73, 5, 17), (2, 7, 70, 65), (40, 150, 33, 9), (2, 3, 0, 4)):
        a, b = random_normal(B, M, K, dtype=dtype), random_normal(B, K, N, seed=1, dtype=dtype)
        layouts = [[x, x.swapaxes(1, 2).copy().swapaxes(1, 2), np.repeat(x, 2, axis=2)[..., ::2]] for x in (a, b)]
        for operands in itertools.product(*layouts):
            np.testing.assert_allclose(
                AttentionKernels(2).batched_matmul(*operands), a @ b, rtol=0, atol=300 * np.finfo(dtype).eps
            )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [0.3, -40.0])
def test_fused_attention(cpu, dtype, scale):
    for B, Tq, Tk, heads, D, Dv in ((1, 1, 1, 1, 1, 1), (3, 150, 37, 2, 5, 17), (9, 60, 64, 3, 16, 8)):
        shapes = (Tq, D), (Tk, D), (Tk, Dv)
        arrays = [random_normal(B, T, heads * size, seed=seed, dtype=dtype) for seed, (T, size) in enumerate(shapes)]
        query, key, value = (x.astype(np.float64).reshape(B, x.shape[1], heads, -1) for x in arrays)
        scores = scale * np.einsum("bqhd,bkhd->bhqk", query, key)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        y = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(axis=-1, keepdims=True), value).reshape(B, Tq, -1)
        for average, expected in ((False, y), (True, y.mean(axis=1, keepdims=True))):
            actual = AttentionKernels(2).compute_attention(*arrays, heads, scale, average)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=60 * abs(scale) * np.finfo(dtype).eps)
    arrays[1][0, 5, 0] = np.nan
    is_nan = np.isnan(AttentionKernels().compute_attention(*arrays, heads, scale, False))
    assert is_nan[0, :, :Dv].all() and is_nan.sum() == Tq * Dv


def test_attention_kernels_reject_mismatched_operands():
    a, kernels = np.ones((2, 3, 4), np.float32), AttentionKernels()
    for b in (np.ones((2, 5, 2), np.float32), np.ones((1, 4, 4), np.float32), np.ones((2, 4, 4))):
        with pytest.raises(ValueError, match=r"cannot multiply|must be a contiguous float32"):
            kernels.batched_matmul(a, b)
        with pytest.raises(ValueError, match=r"must have shapes|must be a contiguous float32"):
            kernels.compute_attention(a, b, b, 1, 1.0, False)
    with pytest.raises(ValueError, match="head_count must divide"):
        kernels.compute_attention(a, a, a, 3, 1.0, False)


def test_averaged_attention_of_ragged_batch():
    def connect(builder, x):
        (y,) = builder.add_node(Attention("attention"), x, x, x)
        return builder.add_node(Reduce("mean", "mean", (1,)), y)

    averaged, x = make_model(connect, (None, 3)), make_sequences()
    steps = make_model(lambda builder, x: builder.add_node(Attention("attention"), x, x, x), (None, 3))
    assert_equal(averaged.predict(x), steps.predict(x).mean(axis=1))
    assert_equal(averaged.predict(x, lengths=LENGTHS)[2], steps.predict(x[2:3, :3])[0].mean(axis=0))
