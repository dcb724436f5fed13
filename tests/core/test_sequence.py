"""`SequencePlan`, against a worked example and against its definition written as loops."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pylstm import InputError, SequencePlan
from tests import models
from tests.compare import assert_identical

PLAN = SequencePlan.from_offsets([0, 4, 9, 12])
ROWS = models.random_normal(12, 2)


def test_documented_example():
    assert PLAN.order.tolist() == [1, 0, 2]
    assert PLAN.step_offsets.tolist() == [0, 3, 6, 9, 11, 12]
    assert PLAN.index.tolist() == [4, 0, 9, 5, 1, 10, 6, 2, 11, 7, 3, 8]
    backward = SequencePlan.from_offsets([0, 4, 9, 12], reverse=True)
    assert backward.index.tolist() == [8, 3, 11, 7, 2, 10, 6, 1, 9, 5, 0, 4]
    assert backward.to_sequence(np.arange(12)).tolist() == [10, 7, 4, 1, 11, 9, 6, 3, 0, 8, 5, 2]


def test_sort_is_stable():
    assert SequencePlan.from_lengths([2, 3] * 100).order.tolist() == [*range(1, 200, 2), *range(0, 200, 2)]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.integers(0, 6), max_size=8), st.booleans())
def test_operations_match_definition(lengths, reverse):
    plan, offsets = SequencePlan.from_lengths(lengths, reverse), np.cumsum([0, *lengths])
    visits = [range(offsets[s], offsets[s + 1])[:: -1 if reverse else 1] for s in range(len(lengths))]
    order = sorted(range(len(lengths)), key=lambda s: -lengths[s])
    steps = [[visits[s][t] for s in order if t < lengths[s]] for t in range(max(lengths, default=0))]
    index = [row for step in steps for row in step]
    assert plan.order.tolist() == order
    assert plan.step_offsets.tolist() == np.cumsum([0, *map(len, steps)]).tolist()
    assert plan.index.tolist() == SequencePlan.from_offsets(offsets, reverse).index.tolist() == index

    flat, state = models.random_normal(offsets[-1], 2), models.random_normal(len(lengths), 3)
    batch = plan.to_batch(flat)
    assert_identical(batch, flat[index])
    assert_identical(plan.to_sequence(batch), flat)
    assert_identical([plan.step(batch, t) for t in range(len(steps))], [flat[step] for step in steps])
    assert_identical(plan.sort(state), state[order])
    assert_identical(plan.unsort(state[order]), state)
    assert plan.last(batch).tolist() == [flat[rows[-1]].tolist() if rows else [0, 0] for rows in visits]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int32])
@pytest.mark.parametrize("tail", [(), (3,), (2, 3)], ids=str)
def test_rows_of_any_type_and_shape(dtype, tail):
    flat = (9 * models.random_normal(12, *tail)).astype(dtype)
    assert_identical(PLAN.to_batch(flat), flat[PLAN.index])
    assert_identical(PLAN.to_sequence(flat[PLAN.index]), flat)


def test_out_is_overwritten_or_accumulated():
    for permute in (PLAN.to_batch, PLAN.to_sequence):
        out = np.full_like(ROWS, np.nan)
        assert permute(ROWS, out=out) is out
        assert_identical(out, permute(ROWS))
        assert permute(ROWS, out=out, add=True) is out
        assert_identical(out, 2 * permute(ROWS))


@pytest.mark.parametrize("add", [False, True])
def test_out_may_alias_source(add):
    for permute in (PLAN.to_batch, PLAN.to_sequence):
        rows = ROWS.copy()
        assert_identical(permute(rows, out=rows, add=add), permute(ROWS) + ROWS * add)


def test_step_returns_view():
    batch = np.zeros(12)
    PLAN.step(batch, 3)[...] = 1
    assert np.flatnonzero(batch).tolist() == [9, 10]


def test_plan_is_immutable_and_picklable():
    for plan in (PLAN, pickle.loads(pickle.dumps(PLAN))):
        assert plan.index.tolist() == [4, 0, 9, 5, 1, 10, 6, 2, 11, 7, 3, 8]
        for name in ("order", "step_offsets", "index", "lengths"):
            with pytest.raises(ValueError, match="read-only"):
                getattr(plan, name)[0] = 7
            with pytest.raises(AttributeError):
                setattr(plan, name, None)


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda: SequencePlan.from_lengths([2**62] * 4), "lengths"),
        (lambda: SequencePlan.from_offsets(np.float32([0, 2**24 + 2])), "float32"),
        (lambda: PLAN.to_batch(ROWS[:11]), "12"),
        (lambda: PLAN.to_sequence(np.zeros(13)), "13"),
        (lambda: PLAN.to_batch(ROWS, add=True), "out"),
        (lambda: PLAN.to_batch(ROWS, out=np.zeros((12, 3), np.float32)), "out"),
        (lambda: PLAN.to_sequence(ROWS, out=np.zeros((12, 2), np.int32)), "out"),
        (lambda: PLAN.to_sequence(ROWS, out=np.broadcast_to(ROWS, (12, 2))), "out"),
        (lambda: PLAN.step(ROWS, 5), "5"),
        (lambda: PLAN.step(ROWS, -1), "-1"),
        (lambda: PLAN.sort(ROWS), "state"),
        (lambda: PLAN.unsort(ROWS[:2]), "state"),
        (lambda: PLAN.last(ROWS[:3]), "batch"),
    ],
)
def test_rejects_invalid_arguments(call, word):
    with pytest.raises(InputError, match=word):
        call()
