"""Accuracy where gates saturate, NaN, infinity, denormals and the caller's floating-point environment.

All of it runs on every engine, but for two tests of the modes that the CPU engine sets in its own threads.
"""

import ctypes
import platform
import warnings

import numpy as np
import pytest

import pylstm
from pylstm.kind import Kind
from pylstm.runtime.state import flatten_arrays, map_arrays
from tests import models, oracle
from tests.compare import TOLERANCE, assert_close, assert_identical, select_state
from tests.core.test_options import ACTIVATION_FIELDS, ACTIVATIONS, OPTIONS

# Large enough that every thread has work, by sequences and by cells: (H, B).
THREADED_SHAPES = [(64, 96), (520, 2)]


def make_gate_probe(gate, bias, **options):
    """One cell whose input is the pre-activation of one gate. The other gates are held by `bias`."""
    gates = Kind(options.get("kind", "lstm")).gates
    return pylstm.from_arrays(np.eye(len(gates))[:, [gates.index(gate)]], np.zeros((len(gates), 1)), bias, **options)


def test_saturating_gates_and_large_cells(engine):
    W = models.random_normal(4, 24, 2) * np.float32([8, 1, 8, 8])[:, None, None]
    weights = pylstm.from_arrays(W.reshape(96, 2), 0.1 * models.random_normal(96, 24), np.repeat([2.0, 9, 4, 0], 24))
    x = models.random_normal(150, 2) + 1
    x[::25] *= 4
    ((y, cells),) = oracle.trace_reference(weights, x)
    assert np.abs(cells).max() > 63 and np.abs(x @ weights.cells[0].W.T).max() > 128
    ((actual_y, actual_cells),) = engine.load(weights).trace(x)
    assert np.abs(actual_y - y).max() < 1e-5 and np.abs(actual_cells - cells).max() < 1e-3


def get_tolerance(engine, bound, dtype):
    """A bound of a few ulp on the host. cuDNN documents none for its functions, so a GPU has the usual tolerance."""
    return TOLERANCE[np.dtype(dtype).name] if engine.on_gpu else bound


def assert_sigmoid(backend, function):
    """Near 1, `function` is within 3 ulp of the sigmoid, and reaches exactly 1."""
    dtype = np.float64 if backend.precision == "float64" else np.float32
    z = np.concatenate([np.linspace(3, 45, 20_000), np.geomspace(45, 1e30, 500)]).astype(dtype)
    value, exact = function(z[:, None]).ravel(), 1 / (1 + np.exp(-z.astype(np.longdouble)))
    assert np.abs(value - exact).max() <= get_tolerance(backend, 3 * np.finfo(dtype).epsneg, dtype)
    assert value.max() == 1 and (value[z > (40 if dtype == np.float64 else 20)] == 1).all()


@pytest.mark.parametrize(
    "options", [{}, {"peepholes": np.zeros((3, 1))}, {"cell_clip": 99}], ids=["plain", "p", "clip"]
)
@pytest.mark.parametrize("gate", "ifo")
def test_sigmoid_accuracy_near_one(backend, gate, options):
    """With the other gates at exactly 0 or 1, the new c is i or f, or the new h is o."""
    bias, c = {"i": ([0, 0, 99, 0], 0), "f": ([-99, 0, 0, 0], 1), "o": ([-99, 99, 0, 0], 50)}[gate]
    lstm = backend.load(make_gate_probe(gate, bias, **options))
    assert_sigmoid(backend, lambda z: lstm.step(z, (0 * z[None], np.full_like(z[None], c)))[1][gate != "o"])


@pytest.mark.parametrize("form", [models.GRU, models.RESET_BEFORE], ids=["gru", "gru_reset_before"])
def test_update_gate_accuracy_near_one(backend, form):
    """With n = 0 and h = 1, the new h is z."""
    gru = backend.load(make_gate_probe("z", [0, 0, 0], **form))
    assert_sigmoid(backend, lambda z: gru.step(z, np.ones_like(z[None]))[0])


def test_saturated_gates_preserve_state(backend, variant):
    """An LSTM keeps c where i = 0 and f = 1, and a GRU keeps h where z = 1."""
    lstm = backend.load(
        make_gate_probe("n", [0, 60, 0], **variant) if variant else make_gate_probe("g", [-60, 60, 0, 0])
    )
    initial_state = np.array([[[0.3], [-63.1], [1.0]]], lstm.dtype)
    final = lstm.final(
        models.random_normal(3, 400, 1), initial_state if variant else (0 * initial_state, initial_state)
    )
    assert_identical(flatten_arrays(final)[-1], initial_state)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.name)
def test_each_activation_over_its_range(engine, precision, activation):
    """With i = 1 and c = 0, the new c is the activation itself. So is a GRU's new h, with z = 0."""
    lstm = engine.load(
        make_gate_probe("g", [99, 0, 0, 0], activation=activation, output_activation="tanh"), precision=precision
    )
    gru = engine.load(make_gate_probe("n", [0, -99, 0], activation=activation, **models.GRU), precision=precision)
    size = np.concatenate([np.geomspace(1e-30, 1e30, 600), np.linspace(0, 80, 3001)])
    z = np.concatenate([size, -size]).astype(lstm.dtype)
    z = z[z <= 80] if activation.name == "exponential" else z
    expected = oracle.apply_activation(activation, z.astype(np.float64))
    for value in (lstm.step(z[:, None])[1][1], gru.step(z[:, None])[0]):
        assert_close(value.ravel(), expected, get_tolerance(engine, 8 * np.finfo(lstm.dtype).eps, lstm.dtype))


def test_huge_and_infinite_pre_activations_saturate(backend, variant):
    rows = 60 if variant else 80
    weights = pylstm.from_arrays(
        np.sign(models.random_normal(rows, 1)), 0.01 * models.random_normal(rows, 20), **variant
    )
    lstm = backend.load(weights)
    for size in (100, 1e4, 1e30, 3e38, np.inf):
        x = np.float32(size) * np.float32([[1], [1], [-1], [1], [-1], [-1]])
        assert_close(lstm(x), oracle.run_reference(weights, x))


@pytest.mark.parametrize(
    "name",
    ["peepholes", "narrow projection", "cell clip", "hard sigmoid and relu", "gru, plain", "gru_reset_before, plain"],
)
def test_infinite_feature_does_not_affect_padding_lanes(backend, name):
    """Cells that only fill a vector have zero weights, and 0 * inf must not come back from them as NaN."""
    options = OPTIONS[name] | {"activation": "tanh"}
    weights, x = models.make_model(135, 67, 2, **options), models.random_normal(3, 4, 135)
    x[0, 1, -1], x[1, 0, 0] = np.inf, -np.inf
    expected = oracle.run_reference(weights, x)
    assert np.isfinite(expected[0]).all()
    assert_close(backend.load(weights)(x), expected, TOLERANCE[backend.precision])


def test_large_cell_state_saturates_output(backend):
    weights, c = models.make_cell(2, 4), np.float32([[1e30, -1e30, np.inf, -np.inf]])
    x, state = np.zeros((1, 2), np.float32), (np.zeros_like(c), c)
    assert_close(backend.load(weights)(x, state), oracle.run_reference(weights, x, state))


@pytest.mark.parametrize(
    "name",
    [
        "no bias",
        "gate clip",
        "cell clip",
        "projection clip",
        "hard sigmoid and relu",
        "gru, plain",
        "gru, gate clip",
        "gru_reset_before, hard sigmoid and relu",
    ],
)
def test_nan_propagates_only_within_its_sequence(backend, name):
    weights = models.make_model(71, 67, 2, "both", **OPTIONS[name])
    lstm, x, state = backend.load(weights), models.random_normal(9, 4, 71), models.random_state(weights, 9)
    clean, others = lstm(x, state), np.arange(9) != 4
    for row in (x[4, 2], *(part[2 + k, 4] for k, part in enumerate(flatten_arrays(state)))):
        value, row[-1] = row[-1], np.nan
        (y, final), expected = lstm(x, state), oracle.run_reference(weights, x[4], select_state(state, 4))
        assert_identical(map_arrays(np.isnan, (y[4], select_state(final, 4))), map_arrays(np.isnan, expected))
        assert_identical((y[others], select_state(final, others)), (clean[0][others], select_state(clean[1], others)))
        row[-1] = value


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.name)
def test_activations_propagate_nan(engine, precision, activation):
    for field in ACTIVATION_FIELDS:
        options = dict.fromkeys(ACTIVATION_FIELDS, "identity") | {field: activation}
        cells = [make_gate_probe("o" if field == ACTIVATION_FIELDS[0] else "g", [1] * 4, projection=[[1]], **options)]
        if field in ACTIVATION_FIELDS[:2]:
            cells.append(
                make_gate_probe(
                    "z" if field == ACTIVATION_FIELDS[0] else "n", [1] * 3, **models.GRU, **{field: activation}
                )
            )
        for weights in cells:
            assert np.isnan(engine.load(weights, precision=precision).step(np.float32([[np.nan], [-np.nan]]))[0]).all()


def test_nan_weight_propagates(backend, variant):
    rows, x = 67 * (3 if variant else 4), models.random_normal(3, 70)
    for name in ("W", "R", "b"):
        tensors = {
            "W": models.random_normal(rows, 70) / 9,
            "R": models.random_normal(rows, 67) / 9,
            "b": models.random_normal(rows),
        }
        tensors[name].flat[-1] = np.nan
        weights = pylstm.from_arrays(**tensors, **variant)
        lstm = backend.load(weights)
        for state in (models.random_state(weights), None):
            assert_identical(np.isnan(lstm(x, state)[0]), np.isnan(oracle.run_reference(weights, x, state)[0]))


@pytest.mark.parametrize(("H", "B"), THREADED_SHAPES)
def test_every_thread_flushes_denormals(cpu, precision, variant, H, B):
    """A decaying state never becomes denormal, which is what would slow the arithmetic."""
    rows = H * (3 if variant else 4)
    weights = pylstm.from_arrays(np.ones((rows, 1)), np.zeros((rows, H)), **variant)
    lstm = cpu.load(weights, precision=precision, threads=4)
    tiny = np.full((1, B, H), 16 * np.finfo(lstm.dtype).tiny, lstm.dtype)
    assert not flatten_arrays(lstm.final(np.zeros((B, 12, 1), lstm.dtype), tiny if variant else (0 * tiny, tiny)))[
        -1
    ].any()


def is_flushing_denormals():
    return bool(np.float32(2e-38) / np.float32(4) == 0)


@pytest.mark.parametrize("flush", [False, True])
def test_preserves_caller_denormal_mode(engine, flush):
    torch, lstm, x = pytest.importorskip("torch"), engine.load(models.make_cell(8, 64)), models.random_normal(96, 12, 8)
    try:
        torch.set_flush_denormal(flush)
        for call in (lambda: lstm(x), lambda: lstm.step(x[0])):
            call()
            assert is_flushing_denormals() == flush
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="uses the C library's constants")
@pytest.mark.parametrize(("H", "B"), THREADED_SHAPES)
def test_preserves_and_ignores_caller_rounding_mode(cpu, precision, H, B):
    libm, upward = ctypes.CDLL(None), {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    lstm = cpu.load(models.make_cell(8, H), precision=precision)
    x = models.random_normal(B, 12, 8, dtype=lstm.dtype)
    expected, one, epsilon = lstm(x), 1.0, 1e-30
    try:
        libm.fesetround(upward)
        actual, still_upward = lstm(x), one + epsilon > one
    finally:
        libm.fesetround(0)
    assert still_upward
    assert_identical(actual, expected)


def test_emits_no_floating_point_warning(engine, variant):
    lstm, x = (
        engine.load(models.make_model(2, 5, 2, "both", merge="mul", **variant)),
        models.random_normal(4, 3, 2, dtype=np.float64),
    )
    x[:, 1] = np.array([np.nan, np.inf, 1e300, 1e-300])[:, None]
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        assert np.isfinite(lstm(x)[0][3]).all() and np.isfinite(lstm(list(x))[0][3]).all()
