"""The oracle itself, against known values and against torch."""

import numpy as np
import pytest

from pylstm.runtime.state import map_arrays
from tests import models, oracle
from tests.compare import assert_close


def test_cell_k():
    ((y, cells),) = oracle.trace_reference(models.make_cell_k(), models.K_X)
    assert_close(y[:, 0], models.K_Y, 1e-6)
    assert_close(cells[:, 0], models.K_C, 1e-6)
    assert_close(oracle.run_reference(models.make_cell_k(reverse=True), models.K_X)[0][:, 0], models.K_REVERSED_Y, 1e-6)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{"P": 3}, models.GRU], ids=["lstm", "gru"])
def test_ragged_stack_equals_torch(options):
    torch = pytest.importorskip("torch")
    weights, lengths = models.make_model(5, 7, 2, "both", **options), [2, 6, 1]
    x, state = models.random_normal(3, 6, 5, dtype=np.float64), models.random_state(weights, 3, dtype=np.float64)
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.from_numpy(x), lengths, True, enforce_sorted=False)
    y, final = models.to_torch_module(weights)(packed, map_arrays(torch.from_numpy, state))
    expected = torch.nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0], final
    assert_close(oracle.run_reference(weights, x, state, lengths=lengths), expected)


def test_activations_equal_torch():
    torch = pytest.importorskip("torch")
    F, x = torch.nn.functional, np.linspace(-9, 9, 145)
    torch_functions = {
        ("sigmoid", 0, 0): torch.sigmoid,
        ("relu6", 0, 0): F.relu6,
        ("softsign", 0, 0): F.softsign,
        ("softplus", 0, 0): F.softplus,
        ("silu", 0, 0): F.silu,
        ("selu", 0, 0): F.selu,
        ("leaky_relu", 0.1, 0): lambda x: F.leaky_relu(x, 0.1),
        ("thresholded_relu", 0.5, 0): lambda x: F.threshold(x, 0.5, 0),
        ("elu", 0.7, 0): lambda x: F.elu(x, 0.7),
        ("hard_sigmoid", 1 / 6, 0.5): F.hardsigmoid,
    }
    for (name, alpha, beta), torch_function in torch_functions.items():
        with np.errstate(divide="ignore"):
            assert_close(oracle.FUNCTIONS[name](x, alpha, beta), torch_function(torch.from_numpy(x)))
