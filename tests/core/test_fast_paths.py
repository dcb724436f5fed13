"""Small calls on the CPU skip the general path, and must return just what it would."""

import copy
import itertools

import numpy as np
import pytest

import pylstm
from pylstm.runtime.fast_path import FastPath
from pylstm.runtime.state import flatten_arrays
from tests import models
from tests.compare import assert_identical

SHAPES = [((5,), False), ((5,), True), ((3, 5), False), ((5, 3), True), ((4, 4), True), ((1, 5), False)]


class PathComparison:
    """One model twice: with its fast paths, and without."""

    def __init__(self, weights):
        self.weights, self.fast, self.general = weights, pylstm.load(weights), pylstm.load(weights)
        executor = self.general.executor
        executor.fast_path = FastPath(None, executor.engine, executor.forward_only)

    def forbid_general_path(self):
        self.fast.executor.parse_input = lambda *arguments: pytest.fail("the general path ran")

    def compare(self, x, batch, **arguments):
        for method, state in itertools.product(
            ("__call__", "final"), (None, models.random_state(self.weights, *batch))
        ):
            before = copy.deepcopy(state)
            actual, expected = (getattr(model, method)(x, state, **arguments) for model in (self.fast, self.general))
            assert_identical(actual, expected)
            arrays = [a for part in flatten_arrays(actual) for a in (part if type(part) is list else [part])]
            assert all(type(array) is np.ndarray and array.flags.writeable for array in arrays)
            if state is not None:
                assert_identical(state, before)
                assert not any(np.shares_memory(a, b) for a in arrays for b in flatten_arrays(state))


@pytest.fixture(params=["forward", "reverse", "both"])
def paths(request, variant):
    return PathComparison(models.make_model(2, 6, 2, request.param, **variant))


def generate_inputs():
    """x, its state's batch axis and `time_major`, for unbatched, batch-first and time-major input."""
    for shape, time_major in SHAPES:
        yield models.random_normal(*shape, 2), (shape[time_major],) if len(shape) == 2 else (), time_major


def test_dense_input_and_lengths(paths):
    paths.forbid_general_path()
    for x, batch, time_major in generate_inputs():
        paths.compare(x, batch, time_major=time_major)
        lengths = [2, 4, 1, 4][: batch[0] if batch else 1]
        for convert in (list, np.int32, np.int64, np.float32, np.float64):
            paths.compare(x, batch, time_major=time_major, lengths=convert(lengths))


def test_offsets(paths):
    paths.forbid_general_path()
    for convert in (list, np.int32, np.int64, np.float32, np.float64):
        paths.compare(models.random_normal(9, 2), (3,), offsets=convert([0, 2, 8, 9]))


def test_list_of_sequences(paths):
    paths.forbid_general_path()
    paths.compare(models.random_sequences([2, 6, 1], 2), (3,))


@pytest.mark.parametrize("keys", [["mask"], ["reset"], ["mask", "reset"]], ids="+".join)
def test_masks_and_resets(paths, keys):
    rng = np.random.default_rng(0)
    for density in (0, 0.3, 1):  # these may leave a sequence empty, which is for the general path
        for x, batch, time_major in generate_inputs():
            paths.compare(x, batch, time_major=time_major, **{key: rng.random(x.shape[:-1]) < density for key in keys})
    paths.forbid_general_path()
    for x, batch, time_major in generate_inputs():
        flags = {key: rng.random(x.shape[:-1]) < 0.5 for key in keys}
        if "mask" in flags:
            (flags["mask"] if time_major else flags["mask"].T)[2] = True
        paths.compare(x, batch, time_major=time_major, **flags)


def test_mixed_layer_widths(variant):
    paths = PathComparison(models.make_model(2, [6, 3], **variant))
    for x, batch, time_major in generate_inputs():
        flags = models.random_normal(*x.shape[:-1]) > 0
        for arguments in ({}, {"mask": flags}, {"reset": flags}):
            paths.compare(x, batch, time_major=time_major, **arguments)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [2.5, 1.002, -1, 6, 2**32 + 1, 1e30, np.nan, np.inf])
def test_rejects_invalid_float_length(dtype, length):
    with pytest.raises(pylstm.InputError, match=r"lengths"):
        pylstm.load(models.make_cell(2, 6))(models.random_normal(2, 5, 2), lengths=np.array([3, length], dtype))
