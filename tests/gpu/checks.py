"""Comparing a model on the GPU with the oracle, in the input forms that take different paths there."""

import numpy as np
import pytest

from pylstm.activations import PARAMETER_COUNTS
from pylstm.lstm import Recurrent
from pylstm.runtime.state import map_arrays
from pylstm.support import cuda
from tests import models, oracle
from tests.compare import assert_close, to_numpy
from tests.gpu import nvidia

# About ten roundings of each type. TF32 keeps as many bits of a factor as float16 does.
TOLERANCES = {"float32": 1e-5, "float64": 1e-12, "tf32": 5e-3, "float16": 5e-3, "bfloat16": 4e-2}

ACTIVATIONS = [":".join([name, *("0.3", "0.6")[:count]]) for name, count in PARAMETER_COUNTS.items()]
ALL_OPTIONS = {"peepholes": True, "gate_clip": 1.5, "cell_clip": 0.8, "forget_bias": 1, "P": 6, "proj_clip": 0.2}
ALL_OPTIONS |= {"gate_activation": "hard_sigmoid_0.2", "activation": "softsign", "proj_activation": "tanh"}


def load_on_gpu(weights, precision="float32", device="cuda"):
    return Recurrent.from_weights(weights, device=device, precision=precision)


def find_real_cupy():
    """The directory that holds real CuPy, or a skip."""
    path = nvidia.find_file("cupy")
    if path is None:
        pytest.skip("needs CuPy: run tests/gpu/nvidia.py")
    return str(path.parent)


def check_call(lstm, x, state=None, *, time_major=False, **layout):
    """Run host (B, T, I) or (T, I) input as CuPy arrays, and compare every result with the oracle's."""
    ordered_x = np.ascontiguousarray(x.swapaxes(0, 1)) if time_major else x
    device_state = None if state is None else map_arrays(lambda part: cuda.get_cupy().asarray(part, lstm.dtype), state)
    y, last = lstm(cuda.get_cupy().asarray(ordered_x, lstm.dtype), device_state, time_major=time_major, **layout)
    assert cuda.is_cupy_array(y) and y.dtype == lstm.dtype
    result = to_numpy(y).swapaxes(0, 1) if time_major else y, last
    assert_close(result, oracle.run_reference(lstm.weights, x, state, **layout), TOLERANCES[lstm.precision])


def check_forms(lstm, B=4, T=6):
    weights = lstm.weights
    x, state = models.random_normal(B, T, weights.input_size), models.random_state(weights, B)
    lengths = np.arange(1, B + 1) * 5 % (T + 1)
    lengths[1] = 0
    padded = np.where(np.arange(T)[:, None] < lengths[:, None, None], x, np.nan)
    check_call(lstm, x[0])
    check_call(lstm, x[1], models.random_state(weights))
    check_call(lstm, x, state)
    check_call(lstm, x, state, time_major=True)
    check_call(lstm, x, state, lengths=[T - 1] * B)
    check_call(lstm, padded, state, lengths=lengths)
    check_call(lstm, padded, state, lengths=lengths, time_major=True)
    check_call(lstm, x, state, mask=x[..., 0] > -0.5, reset=x[..., -1] > 0.5)
    assert_close(lstm.final(x, state), oracle.run_reference(weights, x, state)[1], TOLERANCES[lstm.precision])


def check_gradients(model, B=5, T=7, lengths=None):
    """Compare with the CPU engine in float64, which tests/gradients compares with torch. Padding holds NaN."""
    weights, results = model.weights, []
    x, dy = models.random_normal(B, T, weights.input_size), models.random_normal(B, T, weights.output_size, seed=1)
    if lengths is not None:
        is_padding = np.arange(T) >= np.array(lengths)[:, None]
        x[is_padding] = dy[is_padding] = np.nan
    for candidate in (model, Recurrent.from_weights(weights, precision="float64")):
        y, state, backward = candidate.vjp(x, models.random_state(weights, B), lengths=lengths, time_major=False)
        gradients = backward(dy, models.random_state(weights, B, seed=2))
        results.append((y, state, gradients.x, gradients.state, [list(cell.values()) for cell in gradients.weights]))
    assert_close(*results, 1e-9 if model.dtype == np.float64 else 1e-4)


def pop_forward_calls(machine, *fields):
    """Some fields of each forward call that the double has recorded since this was last called."""
    calls, machine.calls = machine.calls, []
    results = [tuple(getattr(call, field) for field in fields) for call in calls if call.name == "forward"]
    return results if len(fields) > 1 else [value for (value,) in results]
