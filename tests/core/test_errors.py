"""Bad arguments raise `InputError`, whose message names the argument and what was received."""

import numpy as np
import pytest

import pylstm
from pylstm import SequencePlan
from tests import models
from tests.compare import assert_identical

WEIGHTS = models.make_model(4, 5, 2)
X, FLAT, H = models.random_normal(2, 3, 4), models.random_normal(6, 4), np.zeros((2, 2, 5), np.float32)

# x, the other arguments, and the words that the message must hold.
INVALID_CALLS = [
    (X[..., :3], {}, ["x", "4", "(2, 3, 3)"]),
    (X[0, 0], {}, ["x", "(4,)"]),
    (X[None], {}, ["x", "(1, 2, 3, 4)"]),
    (1.5, {}, ["x", "()"]),
    (None, {}, ["x", "None"]),
    ("speech.wav", {}, ["x", "str"]),
    (X.astype(np.complex64), {}, ["x", "complex64"]),
    (X.astype(str), {}, ["x", "real"]),
    (np.zeros((3, 4), "datetime64[s]"), {}, ["x", "datetime64"]),
    (np.ma.masked_less(X, 0), {}, ["x", "masked"]),
    ([[1, 2, 3, 4], [1, 2]], {}, ["x"]),
    ((row for row in X), {}, ["x", "generator"]),
    ([X[0], X[1, :, :3]], {}, ["x[1]", "(3, 3)"]),
    ([X[0], X[1, 0]], {}, ["x[1]", "(4,)"]),
    ([X[0], None], {}, ["x[1]", "None"]),
    ([X], {}, ["x[0]", "(2, 3, 4)"]),
    (list(X), {"lengths": [3, 3]}, ["list", "lengths"]),
    (X, {"lengths": [3]}, ["lengths", "2", "1"]),
    (X, {"lengths": [1, 2, 2]}, ["lengths", "3", "time_major"]),
    (X, {"lengths": [3, 9]}, ["lengths[1]", "9", "3"]),
    (X, {"lengths": [3, -1]}, ["lengths[1]", "-1"]),
    (X, {"lengths": [2.5, 1]}, ["lengths[0]", "2.5"]),
    (X, {"lengths": [1, 1.002]}, ["lengths[1]", "1.002"]),
    (X, {"lengths": [np.nan, 1]}, ["lengths[0]", "nan"]),
    (X, {"lengths": [1, np.inf]}, ["lengths[1]", "inf"]),
    (X, {"lengths": [1, -1e30]}, ["lengths[1]", "negative"]),
    (X, {"lengths": [1, 2**32 + 1]}, ["lengths[1]", "4294967297"]),
    (X, {"lengths": np.array([1, 2**64 - 1], np.uint64)}, ["lengths[1]", str(2**64 - 1)]),
    (X, {"lengths": [1, 2**70]}, ["lengths"]),
    (X, {"lengths": [[3, 3]]}, ["lengths", "(1, 2)"]),
    (X, {"lengths": 3}, ["lengths"]),
    (X, {"lengths": [True, True]}, ["lengths", "bool"]),
    (X, {"lengths": ["3", "3"]}, ["lengths"]),
    (FLAT, {"lengths": [3, 3]}, ["lengths", "offsets"]),
    (np.zeros((1, 3000, 4)), {"lengths": np.float16([2050])}, ["lengths", "float16", "2050"]),
    (FLAT, {"offsets": []}, ["offsets", "empty"]),
    (FLAT, {"offsets": [1, 6]}, ["offsets", "0", "1"]),
    (FLAT, {"offsets": [0, 4, 2, 6]}, ["offsets", "4", "2"]),
    (FLAT, {"offsets": np.uint8([0, 4, 2, 6])}, ["offsets", "4", "2"]),
    (FLAT, {"offsets": [0, 5]}, ["offsets", "5", "6"]),
    (FLAT, {"offsets": [0, 7]}, ["offsets", "7", "6"]),
    (FLAT, {"offsets": [0, 2.5, 6]}, ["offsets[1]", "2.5"]),
    (X, {"offsets": [0, 2]}, ["offsets", "(2, 3, 4)"]),
    (FLAT, {"offsets": [0, 6], "lengths": [6]}, ["lengths", "offsets"]),
    (FLAT, {"offsets": [0, 6], "plan": SequencePlan.from_lengths([6])}, ["offsets", "plan"]),
    (FLAT, {"plan": [0, 6]}, ["plan", "list"]),
    (FLAT, {"plan": SequencePlan.from_lengths([7])}, ["plan", "7", "6"]),
    (FLAT, {"plan": SequencePlan.from_lengths([6], reverse=True)}, ["plan", "forward"]),
    (X, {"mask": np.ones((3, 2), bool)}, ["mask", "(2, 3)", "(3, 2)"]),
    (X, {"mask": np.ones(3, bool)}, ["mask", "(3,)"]),
    (X, {"mask": np.full((2, 3), 0.5)}, ["mask", "0.5"]),
    (X, {"mask": np.full((2, 3), np.nan)}, ["mask", "nan"]),
    (X, {"reset": np.ones((2, 3, 1), bool)}, ["reset", "(2, 3, 1)"]),
    (X, {"reset": np.full((2, 3), 2)}, ["reset", "2"]),
    (list(X), {"reset": [np.ones(3, bool)]}, ["reset", "2"]),
    (list(X), {"mask": [np.ones(3, bool), np.ones(2, bool)]}, ["mask[1]", "(2,)"]),
    (X, {"state": H}, ["state", "(h, c)"]),
    (X, {"state": (H, H, H)}, ["state", "3"]),
    (X, {"state": [3, 2]}, ["state", "()"]),
    (X, {"state": (H[:1], H)}, ["h", "(2, 2, 5)", "(1, 2, 5)"]),
    (X, {"state": (H, H[:, :1])}, ["c", "(2, 2, 5)", "(2, 1, 5)"]),
    (X, {"state": (H[:, 0], H[:, 0])}, ["h", "(2, 5)"]),
    (X[0], {"state": (H[:, :1], H[:, :1])}, ["h", "(2, 1, 5)"]),
    (X, {"state": (H, H + 0j)}, ["c", "complex"]),
]


def assert_rejected(fragments, function, *arguments, **keywords):
    with pytest.raises(pylstm.InputError) as caught:
        function(*arguments, **keywords)
    assert all(fragment in str(caught.value) for fragment in fragments), f"{fragments} are not all in: {caught.value}"


def test_exception_hierarchy():
    for error, builtin in (("InputError", ValueError), ("FormatError", ValueError), ("DeviceError", RuntimeError)):
        assert issubclass(getattr(pylstm, error), pylstm.Error) and issubclass(getattr(pylstm, error), builtin)


@pytest.mark.parametrize(("x", "arguments", "fragments"), INVALID_CALLS)
def test_rejects_invalid_call(x, arguments, fragments):
    lstm = pylstm.LSTM(WEIGHTS)
    for method in (lstm, lstm.final, lstm.trace):
        assert_rejected(fragments, method, x, **arguments)
    assert_identical(lstm(X), pylstm.LSTM(WEIGHTS)(X))


@pytest.mark.parametrize(
    ("frame", "state", "fragments"),
    [
        (X, None, ["frame", "(2, 3, 4)"]),
        (np.zeros(5, np.float32), None, ["frame", "(5,)"]),
        (np.zeros(8, np.float32), None, ["frame", "(8,)"]),
        (np.zeros((4, 2), np.float32), None, ["frame", "(4, 2)"]),
        (np.zeros((), np.float32), None, ["frame", "()"]),
        (None, None, ["frame", "None"]),
        (FLAT[:3], (H, H), ["h", "(2, 3, 5)"]),
        (FLAT[0], (H, H), ["h", "(2, 2, 5)"]),
        (FLAT[0], (H[:, :1].copy(), H[:, :1].copy()), ["h", "(2, 1, 5)"]),
        (FLAT[:2], (H, H.reshape(2, 5, 2)), ["c", "(2, 5, 2)"]),
        (FLAT[:2], (H,), ["state"]),
        (FLAT[:2], np.stack([H, H]), ["state"]),
    ],
)
def test_rejects_invalid_step(engine, frame, state, fragments):
    assert_rejected(fragments, engine.load(WEIGHTS).step, frame, state)


def test_rejects_invalid_state_for_mixed_widths():
    lstm, valid_part = pylstm.LSTM(models.make_model(4, [5, 3])), (np.zeros((2, 5)), np.zeros((2, 3)))
    assert_rejected(["h", "tuple", "2"], lstm, X, (valid_part[:1], valid_part))
    assert_rejected(["c[1]", "(2, 3)", "(2, 5)"], lstm, X, (valid_part, H))


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize("sizes", [[5], [5, 5], [5, 3], [5, 3, 4]], ids=str)
def test_rejects_state_of_other_cell_kind(engine, sizes, batch):
    """With two layers and two sequences, h and (h, c) are both of length 2."""
    lstm, gru = models.make_model(4, sizes), models.make_model(4, sizes, **models.GRU)
    for weights, other, fragments in ((lstm, gru, ["state", "(h, c)"]), (gru, lstm, ["state", "LSTM", "h alone"])):
        model, state, x = engine.load(weights), models.random_state(other, *batch), models.random_normal(*batch, 3, 4)
        for invalid_state in (state, list(state)) if other is lstm else (state,):
            assert_rejected(fragments, model, x, invalid_state)
            assert_rejected(fragments, model, x, invalid_state, mask=np.ones(x.shape[:-1], bool))
            assert_rejected(fragments, model.step, models.random_normal(*batch, 4), invalid_state)


def test_rejects_weights_of_other_cell_kind():
    assert_rejected(["'gru'", "pylstm.GRU"], pylstm.LSTM, models.make_cell(4, 5, **models.GRU))
    assert_rejected(["'lstm'", "pylstm.LSTM"], pylstm.GRU, WEIGHTS)


@pytest.mark.parametrize(
    ("declaration", "name", "options"),
    [
        ("kinds", "gru", models.GRU),
        ("options", "reset_after", models.RESET_BEFORE),
        ("options", "coupled", {"coupled": True}),
    ],
)
def test_engine_rejects_undeclared_kind_or_option(engine, monkeypatch, declaration, name, options):
    engine_type = type(engine.load(WEIGHTS).executor.engine)
    monkeypatch.setattr(engine_type, declaration, getattr(engine_type, declaration) - {name})
    assert_rejected(["does not support", name], engine.load, models.make_model(4, 5, 2, **options))
    assert_identical(engine.load(WEIGHTS).final(X[:, :0], (H, H)), (H, H))


@pytest.mark.parametrize(
    ("settings", "fragments"),
    [
        ({"device": "gpu"}, ["device", "'gpu'", "cuda"]),
        ({"device": "cuda:-1"}, ["device", "cuda:-1"]),
        ({"device": None}, ["device", "None"]),
        ({"precision": "half"}, ["precision", "'half'", "float32"]),
        ({"precision": "float16"}, ["precision", "float16", "cpu"]),
        ({"precision": "tf32"}, ["precision", "tf32"]),
        ({"precision": "int8", "device": "cuda"}, ["precision", "int8", "cuda"]),
        ({"threads": 0}, ["threads", "0"]),
        ({"threads": -1}, ["threads", "-1"]),
        ({"threads": 1.5}, ["threads", "1.5"]),
        ({"threads": "2"}, ["threads", "'2'"]),
    ],
)
def test_rejects_invalid_settings(settings, fragments):
    assert_rejected(fragments, pylstm.LSTM, WEIGHTS, **settings)


def test_rejects_path_as_weights():
    assert_rejected(["weights", "str", "load"], pylstm.LSTM, "model.onnx")


def test_rejects_unknown_keyword():
    lstm = pylstm.LSTM(WEIGHTS)
    for method in (lstm, lstm.final, lstm.trace):
        with pytest.raises(TypeError, match="lenghts"):
            method(X, lenghts=[1, 1])


def test_unavailable_gpu_raises_device_error():
    with pytest.raises(pylstm.DeviceError, match=r"driver|CuPy|cuDNN|9999"):
        pylstm.LSTM(WEIGHTS, device="cuda:9999")


@pytest.mark.parametrize("engine", ["double", "gpu"], indirect=True)
def test_cpu_model_rejects_gpu_input(engine):
    lstm = pylstm.LSTM(WEIGHTS)
    assert_rejected(["x", "GPU"], lstm, engine.to_device(X))
    assert_rejected(["x[1]", "GPU"], lstm, [X[0], engine.to_device(X[1])])
    assert_rejected(["frame", "GPU"], lstm.step, engine.to_device(FLAT))
    assert_rejected(["h", "GPU"], lstm, X, (engine.to_device(H), H))
