"""A model whose source may take time first does not guess the axis order of 3-D input."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open

import pylstm
from pylstm.runtime.state import map_arrays
from tests import models, oracle
from tests.compare import assert_close, assert_identical
from tests.formats.common import get_source_path

WEIGHTS = models.make_model(3, 4)
UNKNOWN_ORDER = replace(WEIGHTS, time_major=None)
X = models.random_normal(2, 5, 3)
AMBIGUOUS = r"time_major=True if x is \(time=2, batch=5, input\), or time_major=False if it is \(batch=2, time=5"


@pytest.fixture(params=["__call__", "final", "trace", "vjp"])
def run(request):
    """Calls one method of a model with the given weights."""

    def run_method(weights, *arguments, **keywords):
        result = getattr(pylstm.load(weights), request.param)(*arguments, **keywords)
        return result[:2] if request.param == "vjp" else result

    return run_method


def test_rejects_ambiguous_input(run):
    flags = np.ones(X.shape[:2], bool)  # shaped like x in either order
    for x in (X, X.astype(float), X.tolist()):
        for keywords in ({}, {"mask": flags}, {"reset": flags}, {"state": (None, None)}):
            with pytest.raises(pylstm.InputError, match=AMBIGUOUS):
                run(UNKNOWN_ORDER, x, **keywords)


def test_rejects_square_input_whatever_its_lengths_and_state(run):
    with pytest.raises(pylstm.InputError, match="ambiguous"):
        run(UNKNOWN_ORDER, X[:, :2], models.random_state(WEIGHTS, 2), lengths=[2, 1])


def test_input_without_an_axis_order_needs_no_argument(run):
    for x in (X[0], X[0].tolist(), list(X), X[:1, :1]):
        assert_identical(run(UNKNOWN_ORDER, x), run(WEIGHTS, x))


@pytest.mark.parametrize("time_major", [False, True])
def test_order_is_stated_in_call_or_at_load(run, time_major):
    expected = run(WEIGHTS, X, time_major=time_major)
    assert_identical(run(UNKNOWN_ORDER, X, time_major=time_major), expected)
    assert_identical(run(pylstm.load(UNKNOWN_ORDER, time_major=time_major).weights, X), expected)
    assert_identical(run(pylstm.read(WEIGHTS, time_major=not time_major), X, time_major=time_major), expected)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("hidden_sizes", [4, [4, 6]], ids=str)
def test_lengths_or_state_determines_order(run, variant, hidden_sizes, time_major):
    weights, B = models.make_model(3, hidden_sizes, **variant and models.GRU), X.shape[time_major]
    state = models.random_state(weights, B)
    states = [state, map_arrays(np.ndarray.tolist, state), *([(None, state[1])] if weights.kind == "lstm" else [])]
    for keywords in ({"lengths": [2] * B}, {"lengths": np.ones(B)}, *({"state": state} for state in states)):
        expected = run(weights, X, time_major=time_major, **keywords)
        assert_identical(run(replace(weights, time_major=None), X, **keywords), expected)


def test_stored_initial_state_determines_order(run):
    weights = models.make_cell(3, 4, initial_h=models.random_normal(5, 4))
    assert_identical(run(replace(weights, time_major=None), X), run(weights, X, time_major=True))


@pytest.mark.parametrize(
    ("x", "keywords", "message"),
    [
        (X, {"lengths": [1, 1, 1]}, "lengths must have one entry"),
        (X, {"lengths": [3] * 5}, r"lengths\[0\] is 3, but x has only 2 steps"),
        (X, {"state": models.random_state(WEIGHTS, 3)}, "state's h must be"),
        (X, {"offsets": [0, 2]}, "With offsets"),
        (X[..., :2], {}, "input_size is 3"),
    ],
)
def test_arguments_that_fit_neither_order_get_their_own_error(x, keywords, message):
    with pytest.raises(pylstm.InputError, match=message):
        pylstm.load(UNKNOWN_ORDER)(x, **keywords)


def test_steps_and_streams_do_not_depend_on_order():
    for time_major in (None, True):
        lstm, expected = pylstm.load(replace(WEIGHTS, time_major=time_major)), pylstm.load(WEIGHTS)(X)[0]
        pool = lstm.streams()
        assert_identical((lstm.step(X[:, 0])[0], pool.step([0, 1], X[:, 0])), (expected[:, 0],) * 2)
        assert_identical(pool.feed({1: X[1, 1:]})[1], expected[1, 1:])


@pytest.mark.parametrize(("time_major", "format_version"), [(False, "1"), (True, "3"), (None, "3")])
def test_native_file_and_pickle_keep_order(tmp_path, time_major, format_version):
    weights, path = replace(WEIGHTS, time_major=time_major), tmp_path / "model.safetensors"
    weights.save(path)
    assert safe_open(path, "numpy").metadata()["pylstm_format_version"] == format_version
    assert pylstm.read(path).time_major is time_major
    assert pickle.loads(pickle.dumps(pylstm.load(weights))).weights.time_major is time_major


@pytest.mark.parametrize(("from_time_major", "expected"), [(False, False), (True, None)])
def test_pickle_of_version_0_2_keeps_order(from_time_major, expected):
    weights = pylstm.Weights.__new__(pylstm.Weights)
    weights.__setstate__({"layers": WEIGHTS.layers, "name": "", "assumptions": {}, "from_time_major": from_time_major})
    assert weights.time_major is expected


def test_stack_keeps_order_only_if_all_parts_agree():
    lower, upper = replace(WEIGHTS, time_major=True), models.make_cell(4, 4)
    assert pylstm.stack(lower, replace(upper, time_major=True)).time_major is True
    assert pylstm.stack(lower, upper).time_major is None


@pytest.mark.parametrize(
    ("file_name", "options", "expected"),
    [
        ("model.pt", {}, None),
        ("model.npz", {}, None),
        ("model.params", {}, None),
        ("model.onnx", {}, None),
        ("model.bin", {"format": "cudnn", "input_size": 3, "hidden_size": 4}, None),
        ("model.bin", {"format": "anakin", "input_size": 3, "hidden_size": 4}, False),
        ("model.pdparams", {}, False),
        ("model.keras", {}, False),
    ],
)
def test_default_order_of_each_format(tmp_path, file_name, options, expected):
    WEIGHTS.save(path := tmp_path / file_name, options.get("format"))
    assert pylstm.read(path, assume_defaults=True, **options).time_major is expected
    assert pylstm.inspect(path, time_major=True, **options)[0].time_major is True


@pytest.mark.parametrize(
    ("scope", "expected"), [("rnn/lstm_cell", False), ("lstm_fused_cell", None), ("cudnn_compatible_lstm_cell", None)]
)
def test_default_order_of_tensorflow_cells(scope, expected):
    tensors = {f"{scope}/kernel": models.random_normal(7, 16), f"{scope}/bias": models.random_normal(16)}
    assert pylstm.read(tensors, assume_defaults=True).time_major is expected


def test_state_dict_of_default_torch_module():
    torch = pytest.importorskip("torch")
    module, x = torch.nn.LSTM(3, 4), torch.from_numpy(X)
    with pytest.raises(pylstm.InputError, match=AMBIGUOUS):
        pylstm.load(module.state_dict(), assume_defaults=True)(x)
    assert_close(pylstm.load(module.state_dict(), time_major=True)(x), module(x))
    cell = pylstm.load(torch.nn.LSTMCell(3, 4).state_dict())  # a cell has no time axis
    assert_close(cell(X), oracle.run_reference(cell.weights, X))


def test_verify_uses_order_stated_at_load():
    def run_time_major(x):
        return oracle.run_reference(WEIGHTS, x.swapaxes(0, 1))[0].swapaxes(0, 1)

    assert pylstm.verify(pylstm.load(WEIGHTS, time_major=True), run_time_major, X)


def test_rejects_invalid_time_major():
    with pytest.raises(pylstm.InputError, match=r"time_major.*'false'"):
        pylstm.load(WEIGHTS, time_major="false")


@pytest.mark.parametrize(
    ("case", "expected"), [("onnx_layout1", False), ("tf2onnx_stacked", False), ("onnx_clip_peephole", None)]
)
def test_default_order_of_onnx_graphs(case, expected):
    """A graph is batch first if its node has layout=1, or follows a transposition."""
    assert [entry.time_major for entry in pylstm.inspect(get_source_path(case))] == [expected]
