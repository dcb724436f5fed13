"""Compares a saved Keras model with the predictions that Keras made from it.

`expected` maps "x", or "x0", "x1" and so on, to the inputs, and "y", or "y0", "y1", to the outputs. A stateful model
also has "again_y" from a second call. A model that accepts any length has "alone0_y", "alone1_y" and so on, for each
sample by itself, where every sequence of an odd-numbered sample is one step shorter.
"""

import re

import numpy as np

import pylstm
from pylstm.models import load_model
from pylstm.verification.onnx_runtime import open_session

TOLERANCE = 2e-5


def assert_equal(actual, expected):
    assert actual.shape == expected.shape
    scale = max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE * scale)


def assert_all_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_equal(actual_array, expected_array)


def get_arrays(expected, prefix):
    return [expected[key] for key in sorted(expected) if re.fullmatch(rf"{prefix}\d*", key)]


def check_predictions(model, expected):
    inputs = get_arrays(expected, "x")
    if get_arrays(expected, "again_y"):
        outputs, state = model.call_flat(inputs, None)
        assert_all_equal(outputs, get_arrays(expected, "y"))
        assert_all_equal(model.call_flat(inputs, state)[0], get_arrays(expected, "again_y"))
        return
    for _ in range(2):  # the second call may take the fast path
        assert_all_equal(model.predict_flat(inputs), get_arrays(expected, "y"))
    if get_arrays(expected, "alone0_y"):
        check_ragged_predictions(model, inputs, expected)


def check_ragged_predictions(model, inputs, expected):
    is_ragged = [spec.shape[0] is None for spec in model.graph.inputs]
    lengths = [x.shape[1] - np.arange(len(x)) % 2 if flag else None for x, flag in zip(inputs, is_ragged, strict=True)]
    lists = [
        x if n is None else [row[:k] for row, k in zip(x, n, strict=True)] for x, n in zip(inputs, lengths, strict=True)
    ]
    from_lists, from_padded = model.predict_flat(lists), model.predict_flat(inputs, lengths)
    for row in range(len(inputs[0])):
        for listed, padded, alone in zip(from_lists, from_padded, get_arrays(expected, f"alone{row}_y"), strict=True):
            assert_equal(listed[row], alone)
            assert_equal(
                padded[row], np.pad(alone, [(0, n - k) for n, k in zip(padded[row].shape, alone.shape, strict=True)])
            )


def check_onnx(model, expected, path):
    is_stateful = bool(get_arrays(expected, "again_y"))
    model.save(path, state=is_stateful)
    session, output_count = open_session(path), len(model.output_names)
    inputs = [x.astype(spec.dtype) for x, spec in zip(get_arrays(expected, "x"), model.graph.inputs, strict=True)]
    names = [value.name for value in session.get_inputs()]
    state = [
        np.zeros((1, len(inputs[0]), value.shape[-1]), np.float32) for value in session.get_inputs()[len(inputs) :]
    ]
    for prefix in ("y", "again_y")[: 1 + is_stateful]:
        results = session.run(None, dict(zip(names, [*inputs, *state], strict=True)))
        assert_all_equal(results[:output_count], get_arrays(expected, prefix))
        state = results[output_count:]


def check_directory(directory, output_directory):
    """Check a model directly and through ONNX, and return a verdict and a reason. A wrong number raises."""
    expected = dict(np.load(directory / "expected.npz"))
    try:
        model = load_model(next(directory.glob("model*")))
        check_predictions(model, expected)
    except (pylstm.FormatError, pylstm.InputError) as error:
        return "rejected", str(error)
    try:
        check_onnx(model, expected, output_directory / "model.onnx")
    except pylstm.FormatError as error:
        return "equal, but rejected as ONNX", str(error)
    return "equal, also as ONNX", ""
