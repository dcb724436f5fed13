"""Comparison of results: arrays of any library, nested in tuples and lists."""

import numpy as np

from pylstm.runtime.state import map_arrays

TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "int16": 3e-3, "int8": 0.1}  # on the tests' models, by precision
min_float32_tolerance = 0  # tests/gpu/harness.py raises it for the least accurate algorithm of cuDNN


def to_numpy(value):
    """The same nested structure, with NumPy arrays."""
    if isinstance(value, list | tuple):
        return type(value)(to_numpy(item) for item in value)
    if hasattr(value, "detach"):
        return value.detach().cpu().numpy()
    return value.get() if hasattr(value, "get") else value


def select_state(state, sequences):
    """The state of some sequences of a batch."""
    return map_arrays(lambda part: part[:, sequences], state)


def pair_arrays(actual, expected, path="result"):
    """Yield the corresponding arrays of two nested structures, asserting that structures and shapes match."""
    if isinstance(actual, list | tuple):
        assert isinstance(expected, list | tuple) and len(actual) == len(expected), f"{path} is nested differently"
        for k, (left, right) in enumerate(zip(actual, expected, strict=True)):
            yield from pair_arrays(left, right, f"{path}[{k}]")
    else:
        actual, expected = np.asarray(to_numpy(actual)), np.asarray(to_numpy(expected))
        assert actual.shape == expected.shape, f"{path} is {actual.shape}, not {expected.shape}"
        yield actual, expected, path


def assert_close(actual, expected, tolerance=None):
    """Within `tolerance`, absolute or relative, with NaN at the same indices.

    The default is 1e-5, or 1e-12 for float64 results.
    """
    for left, right, path in pair_arrays(actual, expected):
        bound = tolerance or (1e-12 if left.dtype == np.float64 else 1e-5)
        bound = max(bound, min_float32_tolerance) if left.dtype == np.float32 else bound
        np.testing.assert_allclose(left.astype(np.float64), right.astype(np.float64), bound, bound, err_msg=path)


def assert_identical(actual, expected):
    """Equal in dtype and in every value."""
    for left, right, path in pair_arrays(actual, expected):
        assert left.dtype == right.dtype, f"{path} is {left.dtype}, not {right.dtype}"
        if not np.array_equal(left, right, equal_nan=True):
            np.testing.assert_array_equal(left, right, err_msg=path)
