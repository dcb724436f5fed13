"""The input forms, state and batching of a model with sample input."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import pylstm
from pylstm.models.operations.linear import Embedding
from pylstm.models.operations.recurrence import Recurrence
from pylstm.models.operations.shapes import Reduce, Repeat, Reshape
from pylstm.models.operations.windows import Convolution, Pooling, Window
from tests import models
from tests.models import random_normal
from tests.whole.cases import assert_equal
from tests.whole.graphs import LENGTHS, make_chain, make_dense, make_recurrence, make_sequences

BACKWARDS = models.make_cell(3, 4, reverse=True, flip_output=True).layers
CONVOLUTION = Convolution("convolution", (Window(3, 2, "same"),), random_normal(3, 3, 3), random_normal(3))
CAUSAL_CHAINS = {
    "every step": (make_recurrence(3, 4), make_recurrence(4, 5, kind="gru"), make_dense(5, 2)),
    "last step": (make_recurrence(3, 4), make_recurrence(4, 5, sequences=False), make_dense(5, 2)),
    "masked": ("masking", make_recurrence(3, 4, is_masked=True), make_dense(4, 2)),
    "decoder": (
        make_recurrence(3, 4, sequences=False),
        "new axis",
        Repeat("repeat", 1, 2),
        make_recurrence(4, 5, "both"),
    ),
}
NON_CAUSAL_CHAINS = {
    "bidirectional": (make_recurrence(3, 4, "both", sequences=False),),
    "backwards": ("masking", Recurrence("backwards", BACKWARDS, True, is_masked=True)),
    "maximum": (make_recurrence(3, 4), Reduce("pooling", "max", (1,))),
    "average": ("masking", make_recurrence(3, 4, is_masked=True), Reduce("pooling", "mean", (1,))),
    "convolution": (CONVOLUTION, make_recurrence(3, 4)),
    "pooling": (make_recurrence(3, 4), Pooling("pooling", (Window(2, 2, "valid"),), True)),
}
CHAINS = CAUSAL_CHAINS | NON_CAUSAL_CHAINS


@pytest.mark.parametrize("engine", ["portable", "double", "gpu"], indirect=True)
@pytest.mark.parametrize("name", CHAINS)
def test_ragged_batch_equals_single_sequences(engine, batch_limit, name):
    model, x = make_chain(*CHAINS[name], device=engine.device), make_sequences()
    assert_equal(model.predict(x), np.concatenate([model.predict(sample[None]) for sample in x]))
    truncated = [sequence[:n].copy() for sequence, n in zip(x, LENGTHS, strict=True)]
    x[np.arange(9) >= np.array(LENGTHS)[:, None]] = np.nan
    listed, padded = model.predict(truncated), model.predict(engine.to_device(x), lengths=LENGTHS)
    assert isinstance(listed, list) == (name in ("every step", "masked", "backwards", "convolution", "pooling"))
    for sequence, from_list, from_padded in zip(
        truncated, listed, padded.get() if engine.on_gpu else padded, strict=True
    ):
        alone = model.predict(sequence[None])[0]
        assert_equal(from_list, alone)
        assert_equal(from_padded[: len(alone)], alone)
        assert not from_padded[len(alone) :].any()


@pytest.mark.parametrize("engine", ["portable", "double", "gpu"], indirect=True)
@pytest.mark.parametrize("name", CAUSAL_CHAINS)
def test_chunked_calls_equal_one_call(engine, batch_limit, name):
    model, x, state, chunks = make_chain(*CAUSAL_CHAINS[name], device=engine.device), make_sequences(), None, []
    for chunk in np.split(x, [4, 5], axis=1):
        y, state = model(chunk, state)
        chunks.append(y)
    assert_equal(np.concatenate(chunks, 1) if name in ("every step", "masked") else y, model.predict(x))
    assert len(state) == len(model.graph.recurrences) and state[0][0].shape == (1, len(x), 4)


def test_bidirectional_repeats_output_at_masked_steps():
    """As a Bidirectional did before Keras 2.4."""
    layer, x = make_recurrence(3, 4, "both", is_masked=True), make_sequences()[3:4]
    y = make_chain("masking", layer).predict(x)[0]
    unmasked = pylstm.LSTM(pylstm.Weights(layer.layers))(np.delete(x[0], [4, 5], axis=0))[0]
    assert_equal(y[:, :4], unmasked[[0, 1, 2, 3, 3, 3, 4, 5, 6], :4])
    assert_equal(y[:, 4:], unmasked[[0, 1, 2, 3, 4, 4, 4, 5, 6], 4:])


@pytest.mark.parametrize("name", [*CAUSAL_CHAINS, "bidirectional", "backwards"])
def test_empty_sequence(name):
    model, x = make_chain(*CHAINS[name]), make_sequences()
    empty, full = model.predict([x[0, :0], x[1]])
    assert_equal(empty, model.predict(x[:1, :0])[0])
    assert_equal(full, model.predict(x)[1])


def test_rejects_ragged_output_without_leading_time_axis():
    with pytest.raises(pylstm.InputError, match="all lengths must be equal"):
        make_chain(Reshape("reshape", (3, -1)), shape=(None, 3)).predict([random_normal(4, 3), random_normal(1, 3)])


def test_state_of_ragged_batch(batch_limit):
    model, x = make_chain(*CAUSAL_CHAINS["last step"]), make_sequences()
    state = model(x, lengths=LENGTHS)[1]
    assert_equal(model([sequence[n:] for sequence, n in zip(x, LENGTHS, strict=True)], state)[0], model.predict(x))


def test_call_does_not_modify_input_or_state():
    model, x = make_chain(make_recurrence(3, 4, sequences=False)), make_sequences()
    y, state = model(x)
    original = np.array(state)
    y[:] = 0
    model(x, state)
    np.testing.assert_array_equal(state, original)
    np.testing.assert_array_equal(x, make_sequences())


@pytest.mark.parametrize("name", NON_CAUSAL_CHAINS)
def test_rejects_state_for_non_causal_model(name):
    model = make_chain(*NON_CAUSAL_CHAINS[name])
    y, state = model(make_sequences())
    assert_equal(y, model.predict(make_sequences()))
    with pytest.raises(pylstm.InputError, match="depends on other time steps"):
        model(make_sequences(), state)


def test_rejects_malformed_state(batch_limit):
    model, x = make_chain(*CAUSAL_CHAINS["every step"]), make_sequences()
    state = model(x)[1]
    with pytest.raises(pylstm.InputError, match="each of the 2 recurrent layers"):
        model(x, state[:1])
    with pytest.raises(pylstm.InputError, match=r"\(1, 6, 4\)"):
        model(x[:5], state)


def test_predict_rejects_stateful_model():
    with pytest.raises(pylstm.InputError, match=r"model\(x, state\)"):
        make_chain(make_recurrence(3, 4, is_stateful=True)).predict(make_sequences())


def test_equivalent_input_forms():
    torch = pytest.importorskip("torch")
    model, x = make_chain(make_recurrence(1, 4, sequences=False), shape=(9, 1)), random_normal(2, 9, 1)
    y = model.predict(x)
    for equivalent in (x[..., 0], x[..., None], [x], x.tolist(), list(x), np.asfortranarray(x), x.astype(">f8")):
        assert_equal(model.predict(equivalent), y)
    assert_equal(model.predict(torch.from_numpy(x)).numpy(), y)
    assert model.predict(x[:0]).shape == model.predict([]).shape == (0, 4)


@pytest.mark.parametrize(
    ("x", "lengths", "message"),
    [
        (np.ones((9, 1)), None, r"x\[None\]"),
        (np.ones((2, 9, 2)), None, r"must be \(batch, 9, 1\)"),
        (np.ones((2, 8, 1)), None, "'dense' requires a last axis of size 36"),
        ([np.ones((9, 1)), np.ones((9, 2))], None, r"x\[1\] must be"),
        ([np.ones((9, 1))] * 2, [9, 9], "omit lengths"),
        (np.ones((2, 9, 1)), [9], "an entry for each"),
        (np.ones((2, 9, 1)), [9, 10], "only 9 steps"),
        (np.ones((2, 9, 1)), [9, 8], "'dense' requires a last axis of size 36"),
        (np.ones((2, 9, 1), complex), None, "real numbers"),
        (np.ma.masked_equal(np.ones((2, 9, 1)), 1), None, "masked"),
        (np.float32(1), None, "must be"),
    ],
)
def test_invalid_input_error_messages(x, lengths, message):
    model = make_chain(make_recurrence(1, 4), Reshape("flatten", (-1,)), make_dense(36, 2), shape=(9, 1))
    model.predict(np.ones((2, 9, 1)))
    with pytest.raises(pylstm.InputError, match=message):
        model.predict(x, lengths=lengths)


def test_validates_token_ids():
    model = make_chain(
        Embedding("embedding", random_normal(5, 3)), make_recurrence(3, 4, sequences=False), shape=(None,)
    )
    assert_equal(model.predict([[1, 4], [2]]), model.predict(np.array([[1.0, 4.0], [2.0, -1.0]]), lengths=[2, 1]))
    for invalid in (5, -1, 1.5, np.nan):
        with pytest.raises(pylstm.InputError, match="token ids from 0 to 4"):
            model.predict(np.array([[1, invalid]]))


def test_sliding_windows_are_copied_per_batch():
    model, series = (
        make_chain(make_recurrence(1, 2, sequences=False), make_dense(2, 1), shape=(100, 1)),
        random_normal(150_000).astype(float),
    )
    windows = sliding_window_view(series, 100)
    tracemalloc.start()
    try:
        y = model.predict(windows)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < windows.size * 4 / 5
    assert_equal(y[::997], model.predict(windows[::997].copy()))


def test_concurrent_predictions():
    model, inputs = make_chain(*CAUSAL_CHAINS["masked"]), [make_sequences()[k:] for k in range(5)] * 8
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(model.predict, inputs), strict=True):
            np.testing.assert_array_equal(y, model.predict(x))


def test_rejects_unbatched_window():
    forecaster, window = make_chain(make_recurrence(1, 4, sequences=False), shape=(9, 1)), random_normal(9, 1)
    for x in (window, list(window), window.tolist()):
        with pytest.raises(pylstm.InputError, match="For one sample"):
            forecaster.predict(x)
    assert forecaster.predict(window[None]).shape == (1, 4)  # as the error advises
    assert forecaster.predict([window[0], window[:2, 0]]).shape == (2, 4)


def test_predict_accepts_keras_keywords():
    model, x = make_chain(*CAUSAL_CHAINS["last step"]), random_normal(5, 9, 3)
    np.testing.assert_array_equal(model.predict(x, batch_size=2, verbose=0), model.predict(x))
