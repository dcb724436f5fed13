"""The plain RNN cell, which the engines run only for whole models."""

import numpy as np
import pytest

import pylstm
from pylstm.engines.gpu import cudnn_obstacle
from pylstm.lstm import Recurrent
from tests import models, oracle
from tests.compare import TOLERANCE, assert_close, assert_identical, select_state


def test_known_values(engine):
    """h1 = tanh(0.5 + 0.1), and h2 = tanh(1 - 0.3 h1 + 0.1)."""
    cell = pylstm.cell.Cell(np.array([[0.5]]), np.array([[-0.3]]), np.array([0.1]), kind="rnn")
    y, h = engine.load(pylstm.Weights((pylstm.cell.Layer((cell,)),)))(models.K_X[:2])
    assert_close([y, h], [[[0.537050], [0.734709]], [[0.734709]]])


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((3, 5), {}),
        ((130, 131, 2, "both"), {}),
        ((7, [33, 9], 2, "reverse"), {"activation": "relu", "biases": 0}),
        ((7, 16), {"activation": "identity", "gate_clip": 0.5}),
    ],
)
def test_matches_oracle(backend, sizes, options):
    weights = models.make_model(*sizes, kind="rnn", **options)
    rnn, x = backend.load(weights), models.random_normal(5, 9, sizes[0])
    tolerance = TOLERANCE[backend.precision] * (4 if backend.precision == "int8" else 1)  # no gate damps the error
    for state, layout in (
        (None, {"lengths": [9, 0, 4, 1, 9]}),
        (models.random_state(weights, 5), {"mask": x[..., 0] > 0}),
    ):
        assert_close(rnn(x, state, **layout), oracle.run_reference(weights, x, state, **layout), tolerance)


def test_results_are_bitwise_independent_of_batch(cpu, precision):
    rnn, x = cpu.load(models.make_model(120, 125, 2, kind="rnn"), precision=precision), models.random_normal(13, 6, 120)
    y, h = rnn(x)
    for index in (0, 12):
        assert_identical(rnn(x[index]), (y[index], select_state(h, index)))
    assert_identical(rnn.step(x[:, -1].copy(), rnn.final(x[:, :-1])), (y[:, -1], h))


def test_rejected_outside_whole_model(tmp_path):
    weights = models.make_model(3, 5, kind="rnn")
    assert "plain RNN" in cudnn_obstacle(weights.layers)
    for model_class in (pylstm.LSTM, pylstm.GRU):
        with pytest.raises(pylstm.InputError, match="load_model"):
            model_class(weights)
    with pytest.raises(pylstm.InputError, match="plain RNN"):
        Recurrent.from_weights(weights).vjp(models.random_normal(2, 3))
    with pytest.raises(pylstm.FormatError, match="plain RNN"):
        pylstm.load(weights)
    for name in ("model.safetensors", "model.pt"):
        with pytest.raises(pylstm.FormatError, match="RNN"):
            weights.save(tmp_path / name)
    assert not list(tmp_path.iterdir())
