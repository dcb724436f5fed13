"""Input of every array type, dtype and layout gives newly allocated results of the same array type."""

import copy

import ml_dtypes
import numpy as np
import pytest

import pylstm
from pylstm.runtime.state import flatten_arrays, map_arrays
from tests import models, oracle
from tests.compare import assert_close, assert_identical, to_numpy

WEIGHTS = models.make_model(3, 5, 2)
both_kinds = pytest.mark.parametrize(
    "weights", [WEIGHTS, models.make_model(3, 5, 2, **models.GRU)], ids=["lstm", "gru"]
)


def make_unaligned(array):
    shifted = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    shifted[...] = array
    return shifted


def make_read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


class Subclass(np.ndarray):
    pass


LAYOUTS = {
    "column-major": np.asfortranarray,
    "every other element": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "every other row": lambda array: np.repeat(array, 2, axis=0)[::2],
    "negative strides": lambda array: np.flip(np.flip(array).copy()),
    "big-endian": lambda array: array.astype(">f4"),
    "float64": np.float64,
    "long double": np.longdouble,
    "unaligned": make_unaligned,
    "read-only": make_read_only,
    "subclass": lambda array: array.view(Subclass),
    "nested lists": np.ndarray.tolist,
}


@pytest.mark.parametrize("name", LAYOUTS)
@both_kinds
def test_any_layout(engine, weights, name):
    lstm, convert, x, state = (
        engine.load(weights),
        LAYOUTS[name],
        models.random_normal(4, 6, 3),
        models.random_state(weights, 4),
    )
    converted = map_arrays(convert, state)
    assert_identical(lstm(convert(x), converted), lstm(x, state))
    assert_identical(lstm.step(convert(x[:, 0].copy()), converted), lstm.step(x[:, 0].copy(), state))
    assert_identical(lstm.step(x[:, 0].copy(), converted), lstm.step(x[:, 0].copy(), state))
    if name != "nested lists":
        assert_identical(lstm([convert(x[0]), x[1, :2]]), lstm([x[0], x[1, :2]]))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int16, np.int64, np.float16, ml_dtypes.bfloat16])
def test_any_real_dtype(engine, dtype):
    lstm, x = engine.load(WEIGHTS), np.abs(2 * models.random_normal(2, 4, 3)).astype(dtype)
    assert_identical(lstm(x), lstm(x.astype(np.float32)))
    assert_identical(lstm(list(x)), lstm(list(x.astype(np.float32))))


def test_broadcast_input_and_state(engine):
    x, state = np.broadcast_to(models.random_normal(3), (4, 6, 3)), (np.broadcast_to(np.float32(0.25), (2, 4, 5)),) * 2
    assert_close(engine.load(WEIGHTS)(x, state), oracle.run_reference(WEIGHTS, x, state))


def test_memory_mapped_input(tmp_path):
    lstm, x = pylstm.LSTM(WEIGHTS), models.random_normal(9, 3)
    np.save(tmp_path / "x.npy", x)
    y, state = lstm(np.load(tmp_path / "x.npy", mmap_mode="r"))
    assert type(y) is np.ndarray
    assert_identical((y, state), lstm(x))


def test_only_list_of_matrices_is_ragged():
    lstm, x = pylstm.LSTM(WEIGHTS), models.random_normal(2, 4, 3)
    assert isinstance(lstm(tuple(x))[0], list)
    assert lstm(x.tolist())[0].shape == (2, 4, 5)
    assert lstm(list(x[0]))[0].shape == (4, 5)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_have_model_dtype_and_input_array_type(engine, precision, dtype):
    lstm, x = engine.load(WEIGHTS, precision=precision), models.random_normal(2, 3, dtype=dtype)
    for inputs in (x, engine.to_device(x)):
        for y, state in (lstm(inputs), lstm.step(inputs), (lstm.trace(inputs)[0][1], lstm.final(inputs))):
            assert {(type(part), part.dtype) for part in (y, *state)} == {(type(inputs), np.dtype(precision))}


def test_float64_input_keeps_full_precision(engine):
    x, state = models.random_normal(2, 4, 3, dtype=np.float64), models.random_state(WEIGHTS, 2, dtype=np.float64)
    lstm = engine.load(WEIGHTS, precision="float64")
    assert_close(lstm(x, state), oracle.run_reference(WEIGHTS, x, state), 1e-13)
    assert_close(lstm(list(x), state), oracle.run_reference(WEIGHTS, list(x), state), 1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "int32"])
@both_kinds
def test_torch_input_gives_torch_output(engine, weights, dtype):
    torch, lstm = pytest.importorskip("torch"), engine.load(weights)
    x = torch.from_numpy(2 * models.random_normal(6, 4, 3)).to(getattr(torch, dtype)).transpose(0, 1)
    state = map_arrays(lambda part: torch.from_numpy(part).requires_grad_(), models.random_state(weights, 4))
    for call, inputs in ((lstm, x), (lstm.step, x[:, 0])):
        y, final = call(inputs, state)
        assert {(type(part), part.dtype) for part in flatten_arrays((y, final))} == {(torch.Tensor, torch.float32)}
        assert_identical((y, final), call(inputs.float().numpy(), to_numpy(state)))
    assert [type(y) for y in lstm([x[0], x[1, :0]])[0]] == [torch.Tensor] * 2


@both_kinds
def test_inputs_are_never_written_and_results_never_reused(engine, weights):
    lstm, x, state = (
        engine.load(weights),
        engine.to_device(models.random_normal(4, 6, 3)),
        models.random_state(weights, 4),
    )
    frame, state = engine.to_device(models.random_normal(4, 3)), map_arrays(engine.to_device, state)
    arrays = [x, frame, state]
    saved = copy.deepcopy(to_numpy(arrays))
    for _ in range(4):
        for call, inputs in ((lstm, x), (lstm.step, frame), (lstm.trace, x), (lstm.final, x)):
            arrays.append(call(inputs, state))
            saved.append(copy.deepcopy(to_numpy(arrays[-1])))
        state = arrays[-3][1]  # the step's
    assert_identical(arrays, saved)


def test_result_arrays_do_not_alias(engine, variant):
    weights = models.make_model(3, 5, **variant)
    lstm, state = engine.load(weights), models.random_state(weights, 1)
    for y, final in (lstm.step(models.random_normal(1, 3), state), lstm(np.empty((1, 0, 3), np.float32), state)):
        parts = flatten_arrays((y, final, state))
        assert not any(np.shares_memory(a, b) for k, a in enumerate(parts) for b in parts[:k])
        assert all(part.flags.writeable for part in parts)
