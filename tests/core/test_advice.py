"""Each piece of advice in an error message resolves that error."""

import numpy as np
import pandas as pd
import pytest

import pylstm
from tests import models, oracle
from tests.compare import assert_close

WEIGHTS, X = models.make_model(3, 4), models.random_normal(2, 5, 3)
GRU_WEIGHTS = models.make_model(3, 4, **models.GRU)
REVERSE_WEIGHTS = models.make_cell(3, 4, reverse=True)
FIXED_BATCH_WEIGHTS = models.make_cell(3, 4, initial_h=models.random_normal(7, 4))
ZERO_STATE = (np.zeros((1, 2, 4)),) * 2
MASKED = np.ma.masked_array(X[0], np.arange(15).reshape(5, 3) == 4)
TABLE = pd.DataFrame({"a": pd.array([1.0, None], "Float64"), "b": [2.0, 2], "c": [3.0, 3]})
LONG_X = np.zeros((2050, 3))


def run(*arguments, weights=WEIGHTS, **keywords):
    return pylstm.load(weights)(*arguments, **keywords)[0]


def run_oracle(*arguments, weights=WEIGHTS, **keywords):
    return oracle.run_reference(weights, *arguments, **keywords)[0]


# The advice: a call that fails with it, the call that follows it, and that call's expected y.
CASES = {
    "Pass time_major=True": (
        lambda: run(X.swapaxes(0, 1), lengths=[5, 2]),
        lambda: run(X.swapaxes(0, 1), lengths=[5, 2], time_major=True).swapaxes(0, 1),
        lambda: run_oracle(X, lengths=[5, 2]),
    ),
    "Pass time_major=False": (
        lambda: run(X, lengths=[5, 2], time_major=True),
        lambda: run(X, lengths=[5, 2], time_major=False),
        lambda: run_oracle(X, lengths=[5, 2]),
    ),
    "Pass offsets=": (
        lambda: run(np.concatenate(X), lengths=[5, 5]),
        lambda: run(np.concatenate(X), offsets=[0, 5, 10]),
        lambda: np.concatenate(run_oracle(X)),
    ),
    "Pass only one": (
        lambda: run(X[0], lengths=[5], offsets=[0, 5]),
        lambda: run(X[0], offsets=[0, 5]),
        lambda: run_oracle(X[0]),
    ),
    "Pass an int dtype": (
        lambda: run(LONG_X, lengths=np.float16([2050])),
        lambda: run(LONG_X, lengths=np.int16([2050]))[:3],
        lambda: run_oracle(LONG_X[:3]),
    ),
    "Pass a state": (
        lambda: run(X, weights=FIXED_BATCH_WEIGHTS),
        lambda: run(X, ZERO_STATE, weights=FIXED_BATCH_WEIGHTS),
        lambda: run_oracle(X, ZERO_STATE, weights=FIXED_BATCH_WEIGHTS),
    ),
    "Fill them; mask= skips whole steps": (
        lambda: run(MASKED),
        lambda: run(MASKED.filled(0), mask=~MASKED.mask.any(axis=1)),
        lambda: run_oracle(X[0], mask=np.arange(5) != 1),
    ),
    "Fill it, or drop the row": (
        lambda: run(TABLE),
        lambda: (run(TABLE.fillna(1))[:1], run(TABLE.dropna())),
        lambda: (run_oracle(np.array([[1, 2, 3]])),) * 2,
    ),
    "Call it on whole sequences": (
        lambda: pylstm.load(REVERSE_WEIGHTS).step(X[0, 0]),
        lambda: run(X[0], weights=REVERSE_WEIGHTS),
        lambda: run_oracle(X[0], weights=REVERSE_WEIGHTS),
    ),
    "call feed": (
        lambda: pylstm.load(WEIGHTS).streams().step(["a"] * 5, X[0]),
        lambda: pylstm.load(WEIGHTS).streams().feed({"a": X[0]})["a"],
        lambda: run_oracle(X[0]),
    ),
    "need pylstm.GRU": (
        lambda: pylstm.LSTM(GRU_WEIGHTS),
        lambda: pylstm.GRU(GRU_WEIGHTS)(X)[0],
        lambda: run_oracle(X, weights=GRU_WEIGHTS),
    ),
    "Try pylstm.load": (
        lambda: pylstm.LSTM(WEIGHTS.export("torch")),
        lambda: pylstm.load(WEIGHTS.export("torch"))(X[0])[0],
        lambda: run_oracle(X[0]),
    ),
    "Pass 'hard_sigmoid_0.2' .* or 'hard_sigmoid_1/6'": (
        lambda: models.make_cell_k(gate_activation="hard_sigmoid"),
        lambda: [
            run(models.K_X[:1], weights=models.make_cell_k(gate_activation=f"hard_sigmoid_{slope}"))
            for slope in ("0.2", "1/6")
        ],
        lambda: np.array([[[0.289831]], [[0.275574]]]),
    ),
}


@pytest.mark.parametrize("advice", CASES)
def test_advice_resolves_error(advice):
    fail, follow_advice, compute_expected = CASES[advice]
    with pytest.raises(pylstm.InputError, match=advice):
        fail()
    assert_close(np.array(follow_advice()), np.array(compute_expected()))


def test_advice_for_packed_sequence():
    torch = pytest.importorskip("torch")
    packed = torch.nn.utils.rnn.pack_sequence([torch.tensor(X[0, :2]), torch.tensor(X[1])], enforce_sorted=False)
    with pytest.raises(pylstm.InputError, match=r"unpack_sequence\(x\)"):
        run(packed)
    assert_close(run(torch.nn.utils.rnn.unpack_sequence(packed)), run_oracle([X[0, :2], X[1]]))


@pytest.mark.parametrize("engine", ["double", "gpu"], indirect=True)
def test_advice_for_gpu_input_to_cpu_model(engine):
    x = engine.to_device(X)
    with pytest.raises(pylstm.InputError, match="device='cuda', or copy x to the host"):
        run(x)
    assert_close((pylstm.load(WEIGHTS, device="cuda")(x)[0], run(x.get())), (run_oracle(X),) * 2)
