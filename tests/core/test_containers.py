"""Input as users hold it: nested lists, arrays of objects, masked arrays, pandas tables and selected plans."""

import pickle

import numpy as np
import pandas as pd
import pytest

import pylstm
from tests import models, oracle
from tests.compare import assert_close, assert_identical

WEIGHTS = models.make_model(3, 5, 1, "both")
SEQUENCES = [models.random_normal(T, 3) for T in (4, 0, 2)]


@pytest.fixture(scope="module")
def lstm():
    return pylstm.LSTM(WEIGHTS)


def to_object_array(items):
    array = np.empty(len(items), object)
    for k, item in enumerate(items):
        array[k] = item
    return array


@pytest.mark.parametrize(
    "outer", [list, tuple, to_object_array, lambda items: pd.Series(to_object_array(items), index=[7, 3, 5])]
)
@pytest.mark.parametrize("inner", [np.asarray, np.ndarray.tolist, list, pd.DataFrame])
def test_ragged_containers(lstm, outer, inner):
    masks = [np.arange(len(x)) != 1 for x in SEQUENCES]
    x = outer([inner(sequence) for sequence in SEQUENCES])
    assert_identical(lstm(x), lstm(SEQUENCES))
    assert_identical(lstm(x, mask=outer(masks)), lstm(SEQUENCES, mask=masks))


def test_equal_length_object_array_is_ragged_and_nested_list_is_dense(lstm):
    x = models.random_normal(2, 4, 3)
    assert_identical(lstm(to_object_array(x.tolist())), lstm(list(x)))
    assert_identical(lstm(x.tolist()), lstm(x))


def test_rejects_rows_of_unequal_width(lstm):
    with pytest.raises(pylstm.InputError, match="cannot be read"):
        lstm([[1.0, 2, 3], [1.0, 2]])
    with pytest.raises(pylstm.InputError, match=r"x\[1\] is \(1, 2\)"):
        lstm([[[1.0, 2, 3]] * 2, [[1.0, 2]]])


@pytest.mark.parametrize(
    "nest", [lambda x: x, list, lambda x: [x], lambda x: [list(x)], lambda x: [list(r) for r in x]]
)
def test_rejects_masked_entries_at_any_depth(lstm, nest):
    x = np.ma.masked_array(models.random_normal(4, 3), False)
    assert_close(np.reshape(lstm(nest(x))[0], (4, -1)), lstm(x.data)[0], 0)
    x[2, 1] = np.ma.masked
    with pytest.raises(pylstm.InputError, match="masked"):
        lstm(nest(x))


@pytest.mark.parametrize(
    "convert", [lambda t: t, pd.DataFrame.convert_dtypes, lambda t: t.convert_dtypes(dtype_backend="pyarrow")]
)
def test_tables_with_boolean_and_nullable_columns(lstm, convert):
    table = convert(pd.DataFrame({"price": [0.5, -1.25], "open": [True, False], "count": [3, 1]}))
    x = np.array([[0.5, 1, 3], [-1.25, 0, 1]], np.float32)
    assert_identical(lstm(table), lstm(x))
    assert_identical(lstm(table, mask=table["open"]), lstm(x, mask=np.array([True, False])))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.array([1.5, None], "Float64"), "'c' has a missing value in row 1"),
        (pd.array([None, True], "boolean"), "'c' has a missing value in row 0"),
        (["1.5", "2"], "'c' must hold real numbers"),
        (pd.Categorical([1, 2]), "'c' must hold real numbers"),
        (pd.to_datetime([1, 2]), "'c' must hold real numbers"),
    ],
)
def test_error_names_invalid_column(lstm, column, message):
    with pytest.raises(pylstm.InputError, match=message):
        lstm(pd.DataFrame({"a": [1.0, 2], "b": [1.0, 2], "c": column}))


@pytest.mark.parametrize("selection", [[2, 0, 1], [1, 2], slice(None, None, -1)])
@pytest.mark.parametrize("flag", ["mask", "reset"])
def test_mask_and_reset_with_selected_plan(lstm, selection, flag):
    x, flags, offsets = models.random_normal(9, 3), np.arange(9) % 4 != 1, np.array([0, 4, 6, 9])
    y, (h, _) = lstm(x, plan=pylstm.SequencePlan.from_offsets(offsets).select(selection), **{flag: flags})
    for k, rows in enumerate(map(slice, offsets[:-1][selection], offsets[1:][selection])):
        expected_y, (expected_h, _) = oracle.run_reference(WEIGHTS, x[rows], **{flag: flags[rows]})
        assert_close((y[rows], h[:, k]), (expected_y, expected_h), 2e-6)


def test_select_rejects_duplicate_sequences():
    with pytest.raises(pylstm.InputError, match="at most once"):
        pylstm.SequencePlan.from_lengths([2, 2]).select([0, -2])


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_weights_share_no_memory_with_unpickled_arrays(protocol):
    W, R = pickle.loads(pickle.dumps((models.random_normal(400, 30), models.random_normal(400, 100)), protocol))
    weights = pylstm.from_arrays(W, R)
    W[:] = 0
    assert_identical(weights.cells[0].W, models.random_normal(400, 30))


def test_silu_of_minus_infinity_is_zero(engine):
    weights = pylstm.from_arrays(np.array([[-1.0], [1], [1], [-1]]), np.zeros((4, 1)), activation="silu")
    y, (_, c) = engine.load(weights)(np.array([[-np.inf]], np.float32))
    assert (y.item(), c.item()) == (0, 0)
