"""The packer: bounds-checked strided copies, and regions filled from gate blocks."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pylstm import InputError
from pylstm.packing import StridedLayout, make_gate_region, pack_regions, strided_copy
from tests import models
from tests.compare import assert_identical

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12), st.integers(0, 2)), max_size=3), st.randoms())
def test_copy_matches_definition_or_writes_nothing(axes, random):
    shape, src_strides = [axis[0] for axis in axes], [axis[1] for axis in axes]
    dst_strides, span = [0] * len(axes), 1
    for k in random.sample(range(len(axes)), len(axes)):  # any order of axes, with gaps, but no element written twice
        dst_strides[k] = span + axes[k][2]
        span = dst_strides[k] * max(shape[k], 1)
    src, dst = np.arange(30.0), np.full(40, -1.0)
    moves = {int(np.dot(index, dst_strides)): int(np.dot(index, src_strides)) for index in np.ndindex(*shape)}
    if all(to < len(dst) and source < len(src) for to, source in moves.items()):
        strided_copy(src, src_strides, shape, dst_strides, dst)
    else:
        moves = {}
        with pytest.raises(InputError, match="elements"):
            strided_copy(src, src_strides, shape, dst_strides, dst)
    assert dst.tolist() == [moves.get(k, -1) for k in range(len(dst))]


@pytest.mark.parametrize("dtype", FLOATS)
def test_strides_count_elements_of_strided_array(dtype):
    src, dst = np.arange(12).astype(dtype), np.zeros(12, dtype)
    strided_copy(src[::-2], (3, 1), (2, 3), (1, 2), dst[::2])
    assert dst[::2].tolist() == [11, 5, 9, 3, 7, 1] and not dst[1::2].any()


def test_in_place_transpose():
    flat = np.arange(9.0)
    strided_copy(flat, (3, 1), (3, 3), (1, 3), flat)
    assert flat.tolist() == [0, 3, 6, 1, 4, 7, 2, 5, 8]


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"src": np.ones(5)}, "src"),
        ({"dst": np.zeros(5)}, "dst"),
        ({"src": np.ones((2, 3))}, "flat"),
        ({"src": [1.0] * 6}, "src"),
        ({"src": np.ones(6, np.float32)}, "float32"),
        ({"dst": np.frombuffer(bytes(48))}, "read-only"),
        ({"src_strides": (-3, 1)}, "src_strides"),
        ({"dst_strides": (1,)}, "dst_strides"),
        ({"dst_strides": (3.0, 1)}, "dst_strides"),
        ({"src_strides": np.array([2**61, 1])}, "src"),
        ({"shape": (-2, 3)}, "shape"),
        ({"shape": np.array([2**32 + 1, 3]), "src_strides": np.array([2**32, 1])}, "elements"),
    ],
)
def test_rejects_invalid_copy(change, word):
    valid_arguments = {
        "src": np.ones(6),
        "src_strides": (3, 1),
        "shape": (2, 3),
        "dst_strides": (3, 1),
        "dst": np.zeros(6),
    }
    with pytest.raises(InputError, match=word):
        strided_copy(**valid_arguments | change)
    assert not valid_arguments["dst"].any()


@pytest.mark.parametrize("stored", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_packs_gate_blocks_and_zeroes_padding(dtype, stored):
    W, bias = models.random_normal(12, 5, dtype=stored), models.random_normal(12, dtype=stored)
    regions = [make_gate_region(W, gate, 3, StridedLayout(20 * (3 - gate), (1, 3))) for gate in range(4)]
    regions.append(make_gate_region(bias, 2, 3, StridedLayout(16, (1,))))
    expected = np.zeros((4, 20), dtype)
    expected[:, :15] = W.reshape(4, 3, 5)[::-1].swapaxes(1, 2).reshape(4, 15).astype(dtype)
    expected[0, 16:19] = bias[6:9].astype(dtype)
    assert_identical(pack_regions(regions, np.full(80, np.nan, dtype)), expected.ravel())


@pytest.mark.parametrize("offset", [-15, 6, 20, 10**6])
def test_rejects_out_of_bounds_region(offset):
    with pytest.raises(InputError):
        pack_regions(
            [make_gate_region(models.random_normal(12, 5), 0, 3, StridedLayout(offset, (5, 1)))],
            np.empty(20, np.float32),
        )
