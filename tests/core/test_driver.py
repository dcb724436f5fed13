"""The driver's chunking, with limits so small that short input is split along every axis."""

import numpy as np
import pytest

import pylstm
from tests import models, oracle
from tests.compare import assert_close
from tests.core.forms import FORMS

MODELS = {
    "forward": models.make_model(3, 5, 2),
    "reverse": models.make_model(3, 5, 2, "reverse", P=2),
    "both": models.make_model(3, 5, 2, "both"),
    "mixed": pylstm.stack(
        models.make_cell(3, 4, reverse=True, flip_output=True),
        models.make_model(4, 6, 1, "both", merge="sum"),
        models.make_cell(6, 2),
    ),
    "gru": pylstm.stack(
        models.make_model(3, 5, 1, "both", **models.GRU), models.make_cell(10, 4, **models.RESET_BEFORE)
    ),
}
LENGTHS = [5, 0, 0, 0, 8, 1, 8, 3]


class LimitedGroup:
    """A group with small limits, which asserts that no chunk exceeds them."""

    def __init__(self, group, max_steps, max_rows):
        self._group, self.max_steps, self.max_rows = group, max_steps, max_rows

    def __getattr__(self, name):
        return getattr(self._group, name)

    def run_chunk(self, x, plan, steps, *arguments):
        chunk = plan.slice_steps(steps)
        assert 0 < chunk.max_length <= self.max_steps and chunk.total_steps <= self.max_rows
        self._group.run_chunk(x, plan, steps, *arguments)


@pytest.fixture(params=[(1, 100), (3, 100), (100, 11), (2, 3)], ids=str)
def limited_engine(request, engine, monkeypatch):
    create_engine = pylstm.lstm.create_engine

    def create_limited_engine(*settings):
        created_engine = create_engine(*settings)
        pack = created_engine.pack_layers
        created_engine.pack_layers = lambda *arguments: LimitedGroup(pack(*arguments), *request.param)
        return created_engine

    with monkeypatch.context() as patch:
        patch.setattr("pylstm.lstm.create_engine", create_limited_engine)
        yield engine


@pytest.mark.parametrize("name", MODELS)
def test_chunking_does_not_change_results(limited_engine, name):
    weights = MODELS[name]
    lstm, state = limited_engine.load(weights), models.random_state(weights, len(LENGTHS))
    sequences = models.random_sequences(LENGTHS, 3)
    expected = oracle.run_reference(weights, sequences, state)
    for form in FORMS:
        assert_close(form(lstm, limited_engine.to_device, sequences, state), expected)
    assert_close(lstm.final(sequences, state), expected[1])
    assert_close(lstm.trace(sequences, state), oracle.trace_reference(weights, sequences, state))
    reset = [np.arange(length) % 5 == 4 for length in LENGTHS]
    assert_close(lstm(sequences, state, reset=reset), oracle.run_reference(weights, sequences, state, reset=reset))


@pytest.mark.parametrize("name", MODELS)
def test_staged_input_conversion(limited_engine, name, monkeypatch):
    monkeypatch.setattr("pylstm.runtime.driver.STAGING_THRESHOLD", 1)
    weights, rng = MODELS[name], np.random.default_rng(0)
    lstm, state = limited_engine.load(weights), models.random_state(weights, 8)
    x, mask, reset = (
        models.random_normal(8, 8, 6, dtype=">f8")[..., ::2],
        rng.random((8, 8)) < 0.7,
        rng.random((8, 8)) < 0.2,
    )
    for layout in ({}, {"lengths": LENGTHS}, {"mask": mask, "reset": reset}):
        y, final = oracle.run_reference(weights, x, state, **layout)
        assert_close(lstm(x, state, **layout), (y, final))
        assert_close(lstm.final(x, state, **layout), final)
    assert_close(lstm.trace(x, state, lengths=LENGTHS), oracle.trace_reference(weights, x, state, lengths=LENGTHS))
    y, final = oracle.run_reference(weights, x, state, lengths=LENGTHS)
    assert_close(lstm(x.swapaxes(0, 1), state, lengths=LENGTHS, time_major=True), (y.swapaxes(0, 1), final))
