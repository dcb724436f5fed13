"""`Weights`, its builders, and pickling."""

import copy
import itertools
import pickle

import numpy as np
import pytest

import pylstm
from pylstm import InputError, bidirectional, from_arrays, stack
from tests import models, oracle
from tests.compare import assert_close, assert_identical

W, R, BIAS, X = (
    models.random_normal(12, 2),
    models.random_normal(12, 3),
    models.random_normal(12),
    models.random_normal(5, 2),
)
COMPLEX_LSTM = stack(
    models.make_model(2, 5, 2, "both", merge="mul", P=3, peepholes=True, cell_clip=0.4, activation="leaky_relu:0.1"),
    models.make_cell(3, 4, reverse=True, flip_output=True, coupled=True, initial_c=[1, 2, 3, 4], dtype=np.float16),
)
COMPLEX_GRU = stack(
    models.make_model(2, 5, 1, "both", merge="mul", gate_clip=0.4, activation="leaky_relu:0.1", **models.RESET_BEFORE),
    models.make_cell(5, 4, reverse=True, flip_output=True, initial_h=[1, 2, 3, 4], dtype=np.float16, **models.GRU),
)


def run_weights(weights):
    return pylstm.load(weights)(X)


@pytest.mark.parametrize(
    "gates",
    [*map("".join, [*itertools.permutations("ifgo"), *itertools.permutations("rzn")]), "iofc", "ijfo", "zrh", "ruc"],
)
def test_any_gate_order(gates):
    if len(gates) == 4:
        spellings, options = ["i", "f", "gcj", "o"], {"forget_bias": 1, "peepholes": models.random_normal(3, 3)}
    else:
        spellings, options = ["r", "zu", "nhc"], models.GRU
    tensors = [tensor[: 3 * len(gates)] for tensor in (W, R, BIAS, BIAS / 2)]

    def reorder_blocks(tensor):
        blocks = zip(spellings, np.split(tensor, len(gates)), strict=True)
        by_letter = {letter: block for letters, block in blocks for letter in letters}
        return np.concatenate([by_letter[gate] for gate in gates])

    weights = from_arrays(
        *map(reorder_blocks, tensors[:3]), gates, recurrent_bias=reorder_blocks(tensors[3]), **options
    )
    assert_identical(run_weights(weights), run_weights(from_arrays(*tensors[:3], recurrent_bias=tensors[3], **options)))


def test_output_activation_defaults_to_activation():
    y = run_weights(from_arrays(W, R, activation="relu"))
    assert_identical(y, run_weights(from_arrays(W, R, activation="relu", output_activation="relu")))
    assert not np.allclose(y[0], run_weights(from_arrays(W, R, activation="relu", output_activation="tanh"))[0])


def test_tensors_may_be_lists_views_or_torch_parameters():
    torch, expected = pytest.importorskip("torch"), run_weights(from_arrays(W, R, BIAS))
    assert_identical(run_weights(from_arrays(W.tolist(), np.asfortranarray(R), BIAS.astype(">f4"))), expected)
    assert_identical(
        run_weights(from_arrays(*(torch.nn.Parameter(torch.from_numpy(t)) for t in (W, R, BIAS)))), expected
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_preserves_stored_dtype(dtype):
    assert from_arrays(W.astype(dtype), R.astype(dtype), gates="iofg").cells[0].W.dtype == dtype


def test_weights_are_immutable_and_own_their_tensors():
    source = W.copy()
    weights = from_arrays(source, R)
    source[...] = 0
    for instance in (weights, pickle.loads(pickle.dumps(weights)), copy.deepcopy(weights)):
        assert_identical(instance.cells[0].W, W)
        with pytest.raises(ValueError, match="WRITEABLE"):
            instance.cells[0].W.flags.writeable = True
        with pytest.raises(AttributeError):
            instance.layers = ()
        with pytest.raises(AttributeError):
            instance.cells[0].reverse = True


@pytest.mark.parametrize("made", [{}, {"reverse": True}, {"reverse": True, "flip_output": True}], ids=str)
def test_bw_always_runs_in_reverse(made):
    y, _ = run_weights(bidirectional(models.make_cell(2, 4), from_arrays(W, R, **made)))
    assert_close(y[:, 4:], oracle.run_reference(from_arrays(W, R), X[::-1])[0][::-1])


def test_stack_composes_layers():
    lower, upper = models.make_model(2, 3, 2, "both"), models.make_model(6, 4, 2)
    both = stack(lower, upper)
    assert (both.input_size, both.output_size, len(both.layers)) == (2, 4, 4)
    assert_close(run_weights(both)[0], pylstm.LSTM(upper)(run_weights(lower)[0])[0])


@pytest.mark.parametrize(
    ("weights", "expected"), [(COMPLEX_LSTM, pylstm.LSTM), (COMPLEX_GRU, pylstm.GRU)], ids=["lstm", "gru"]
)
def test_model_exposes_weights_and_settings(weights, expected):
    lstm = pylstm.load(weights, precision="float64", threads=1)
    assert type(lstm) is expected and repr(lstm).startswith(expected.__name__)
    assert (lstm.device, lstm.precision, lstm.dtype) == ("cpu", "float64", np.float64)
    assert lstm.engine in repr(lstm)
    assert_identical(run_weights(lstm.weights), run_weights(weights))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda lstm: pickle.loads(pickle.dumps(lstm))])
@pytest.mark.parametrize("weights", [COMPLEX_LSTM, COMPLEX_GRU], ids=["lstm", "gru"])
def test_pickle_preserves_settings(engine, weights, clone):
    lstm = engine.load(weights, precision="float64")
    expected = lstm(X), lstm.trace(X)
    cloned = clone(lstm)
    assert (cloned.device, cloned.precision, cloned.engine) == (lstm.device, "float64", lstm.engine)
    del lstm
    assert_identical((cloned(X), cloned.trace(X)), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: from_arrays(W.T, R), r"W.*\(2, 12\)"),
        (lambda: from_arrays(W[:9], R[:9]), r"W.*\(9, 2\)"),
        (lambda: from_arrays(W[:, :0], R), r"W.*\(12, 0\)"),
        (lambda: from_arrays(W, R.T), r"R.*\(3, 12\)"),
        (lambda: from_arrays(W, None), "R"),
        (lambda: from_arrays(W, R[:, :2]), r"R.*\(12, 2\)"),
        (lambda: from_arrays(W + 0j, R), "W.*complex"),
        (lambda: from_arrays(W, R, np.zeros(24)), r"\(24,\)"),
        (lambda: from_arrays(W, R, gates="ifg"), "gates.*'ifg'"),
        (lambda: from_arrays(W, R, gates="ifcg"), "gates.*'ifcg'"),
        (lambda: from_arrays(W, R, peepholes=np.zeros(12)), "peepholes"),
        (lambda: from_arrays(W, R[:, :2], projection=np.zeros((3, 2))), "projection"),
        (lambda: from_arrays(W, R, initial_h=np.zeros(4)), r"initial_h.*\(4,\)"),
        (lambda: from_arrays(W, R, forget_bias=np.nan), "forget_bias.*nan"),
        (lambda: from_arrays(W, R, cell_clip=0), "cell_clip.*0"),
        (lambda: from_arrays(W, R, gate_clip=-1), "gate_clip.*-1"),
        (lambda: from_arrays(W, R, proj_clip=1), "proj_clip"),
        (lambda: from_arrays(W, R, reverse="false"), "reverse.*'false'"),
        (lambda: from_arrays(W, R, flip_output=True), "flip_output"),
        (lambda: from_arrays(W, R, activation="gelu"), "activation.*'gelu'.*tanh"),
        (lambda: from_arrays(W, R, activation="leaky_relu"), "activation.*'leaky_relu'"),
        (lambda: from_arrays(W, R, gate_activation="hard_sigmoid"), "hard_sigmoid_0.2.*hard_sigmoid_1/6"),
        (lambda: bidirectional(models.make_cell(2, 3), models.make_cell(4, 3)), "2 and 4"),
        (lambda: bidirectional(models.make_cell(2, 3), models.make_cell(2, 4), "sum"), "sum.*3, 4"),
        (lambda: bidirectional(models.make_cell(2, 3), models.make_cell(2, 3), "max"), "merge.*'max'"),
        (lambda: bidirectional(models.make_cell(2, 3, reverse=True), models.make_cell(2, 3)), "fw"),
        (lambda: bidirectional(models.make_cell(2, 3), models.make_model(2, 3, 2)), "bw"),
        (lambda: stack(), "layer"),
        (lambda: stack([COMPLEX_LSTM]), "list"),
        (lambda: stack(models.make_cell(2, 3), models.make_cell(4, 3)), "3.*4"),
        (lambda: from_arrays(W, R, kind="rnn"), "kind.*'lstm', 'gru'.*'rnn'"),
        (lambda: from_arrays(W, R, reset_after=False), "reset_after.*'lstm'"),
        (lambda: from_arrays(W, R, kind="gru"), r"R must be \(3H, P\)"),
        (lambda: from_arrays(W[:9], R[:9], kind="gru", gates="ifgo"), "gates.*r, z, n.*'ifgo'"),
        (lambda: from_arrays(W[:9], R[:9], kind="gru", reset_after="no"), "reset_after.*'no'"),
        (
            lambda: bidirectional(models.make_cell(2, 3), models.make_cell(2, 3, kind="gru")),
            "one kind.*'lstm' and 'gru'",
        ),
        (lambda: stack(models.make_cell(2, 3, kind="gru"), models.make_cell(3, 3)), "one kind.*'gru'.*'lstm'"),
    ],
)
def test_rejects_invalid_weights(build, message):
    with pytest.raises(InputError, match=message):
        build()


LSTM_ONLY = {
    "peepholes": np.zeros((3, 3)),
    "projection": np.eye(3),
    "initial_c": np.zeros(3),
    "forget_bias": 1,
    "output_activation": "relu",
    "proj_activation": "tanh",
    "cell_clip": 1,
    "proj_clip": 1,
    "coupled": True,
}


@pytest.mark.parametrize("name", LSTM_ONLY)
def test_gru_rejects_lstm_options(name):
    with pytest.raises(InputError, match=f"{name} does not apply.*'gru'"):
        from_arrays(W[:9], R[:9], kind="gru", **{name: LSTM_ONLY[name]})
