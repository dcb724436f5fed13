"""pylstm's kernels against the float64 reference. On the doubles, their real source runs on the emulator."""

import numpy as np
import pytest

import pylstm
from pylstm.engines.gpu import persistent_runner
from pylstm.engines.gpu.backends import CupyBackend
from pylstm.engines.gpu.persistent import CallShape, CellConfig, CellWeights, RowLayout, StatePair, prepare_layer
from tests import models, oracle
from tests.compare import assert_close
from tests.gpu import tilings
from tests.gpu.checks import ACTIVATIONS, ALL_OPTIONS, TOLERANCES, check_call, check_forms, check_gradients, load_on_gpu

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # a failed first-use check must not hide behind cuDNN

LSTM_OPTIONS = {name: value for name, value in ALL_OPTIONS.items() if name not in ("P", "proj_clip", "proj_activation")}
MODELS = {
    "stacked": {"layers": 3},
    "bidirectional": {"layers": 2, "direction": "both"},
    "reverse without biases": {"layers": 2, "direction": "reverse", "biases": 0},
    "gru": {"layers": 2, "direction": "both", "kind": "gru"},
    "lstm options": {"layers": 2, "direction": "both", **LSTM_OPTIONS},
    "coupled": {"coupled": True, "output_activation": "identity"},
    "gru options": {"kind": "gru", "gate_clip": 1.0, "activation": "softsign", "gate_activation": "hard_sigmoid_0.2"},
}


@pytest.fixture(autouse=True)
def _use_default_rule(_force_cudnn, force_engine):
    force_engine("")


@pytest.mark.parametrize("name", tilings.CASES)
def test_each_exchange(cupy, name):
    tilings.check_tiling(tilings.CASES[name])


@pytest.mark.parametrize("multiprocessors", [3, 7])
def test_global_exchange_with_few_resident_groups(machine, multiprocessors):
    """With one resident group, the directions take separate launches. Either way, a group loops over the batch."""
    machine.multiprocessors = multiprocessors
    tilings.check_tiling(tilings.CASES["global-32-slices"])


@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "float32") for name in MODELS), ("stacked", "tf32"), ("gru", "float16"), ("lstm options", "float16")],
)
def test_all_input_forms(cupy, name, precision):
    model = load_on_gpu(models.make_model(3, 5, **MODELS[name]), precision)
    check_forms(model)
    assert model.engine == "persistent"


def test_directions_that_differ(cupy):
    first = pylstm.bidirectional(models.make_cell(3, 5), models.make_cell(3, 9, coupled=True, P=2))
    model = load_on_gpu(pylstm.stack(first, models.make_cell(7, 5, reverse=True, flip_output=True)))
    check_forms(model)
    assert model.engine.startswith("persistent + portable")


def test_trace(cupy):
    model, x = load_on_gpu(models.make_model(3, 5, 2, "both")), models.random_normal(3, 5, 3)
    for layout in ({}, {"lengths": [2, 0, 5]}, {"mask": x[..., 0] > 0}):
        assert_close(model.trace(x, **layout), oracle.trace_reference(model.weights, x, **layout))
    assert_close(model.trace(x[:, :1]), oracle.trace_reference(model.weights, x[:, :1]))


@pytest.mark.parametrize("batch", [(), (6,)])
@pytest.mark.parametrize(
    ("options", "precision"), [({}, "float32"), ({"kind": "gru"}, "float16"), (LSTM_OPTIONS, "tf32")]
)
def test_steps_match_one_call(cupy, options, precision, batch):
    model = load_on_gpu(models.make_model(37, 5, 2, **options), precision)
    x, state, frames = models.random_normal(*batch, 3, 37), None, []
    for t in range(3):
        frame = x[..., t, :] if t == 1 else cupy.asarray(x[..., t, :], model.dtype)  # the general and the fast path
        y, state = model.step(frame, state)
        frames.append(cupy.asnumpy(y))
    assert_close((np.stack(frames, -2), state), oracle.run_reference(model.weights, x), TOLERANCES[precision])


def test_streams(cupy):
    model, x = load_on_gpu(models.make_model(3, 5, 2)), models.random_normal(3, 2, 3)
    pool, expected = model.streams(), oracle.run_reference(model.weights, x)[0]
    assert_close(pool.step([0, 1, 2], x[:, 0]), expected[:, 0])
    assert_close(pool.step([2, 0], x[[2, 0], 1]), expected[[2, 0], 1])


@pytest.mark.parametrize("name", ["bidirectional", "reverse without biases", "gru"])
def test_gradients(cupy, name):
    model = load_on_gpu(models.make_model(3, 5, **MODELS[name]))
    check_gradients(model)
    check_gradients(model, lengths=[7, 0, 2, 5, 1])


@pytest.mark.parametrize("direction", ["reverse", "both"])
def test_chunked_calls(cupy, monkeypatch, direction):
    monkeypatch.setattr(persistent_runner, "MAX_GATE_COUNT", 400)
    check_forms(load_on_gpu(models.make_model(3, 5, 2, direction)), B=6, T=9)


@pytest.mark.parametrize("name", ["cluster", "cluster-tensor-cores"])
def test_nan_stays_in_its_sequence(cupy, name):
    with tilings.force_tiling(*tilings.CASES[name]) as model:
        x = models.random_normal(5, 4, 3)
        x[1, 2, 0] = np.nan
        check_call(model, x, lengths=[2, 4, 1, 4, 3])


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_packed_rows_with_separate_weights(cupy, kind):
    """The layout of torch's PackedSequence, with each direction's W in an array of its own."""
    weights, lengths = models.make_model(3, 5, direction="both", kind=kind), [12, 10, 10, 1]
    plan, x = pylstm.SequencePlan.from_lengths(lengths), models.random_normal(sum(lengths), 3)
    backend = CupyBackend(load_on_gpu(weights).executor.device)
    cells = [CellWeights(*map(cupy.asarray, (c.W, c.R, c.bias, c.recurrent_bias))) for c in weights.cells]
    layer = prepare_layer(backend, CallShape(CellConfig(weights.kind, 5), 3, 2, 4, training=True, packed=True))
    rows, packed_x = RowLayout.from_batch_sizes(backend, plan.batch_sizes), cupy.asarray(plan.to_batch(x))
    y, dx = cupy.empty((len(x), 10), "f4"), cupy.empty(x.shape, "f4")
    state = StatePair(None, [cupy.empty((2, 4, 5), "f4") for _ in weights.kind.state_names])
    tape = layer.forward(backend, cells, packed_x, rows, state, y)
    layer.backward(backend, cells, packed_x, rows, tape, y, state, dx, [CellWeights(None, None)] * 2)
    expected_y, _, backward = pylstm.lstm.Recurrent.from_weights(weights, precision="float64").vjp(x, plan=plan)
    assert_close((y, dx), (plan.to_batch(expected_y), plan.to_batch(backward(expected_y).x)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(cupy, force_engine, activation):
    """All kernels take these from cell.cuh. With open gates and no recurrence, y is the activation of x."""
    force_engine("cudnn")
    W, R, b = np.array([[0], [0], [1], [0]]), np.zeros((4, 1)), np.array([1, 0, 0, 1])
    weights = pylstm.from_arrays(
        W, R, b, gate_activation="identity", activation=activation, output_activation="identity"
    )
    x = np.array([*np.linspace(-8, 8, 33), 0.124, 0.126, 0.25, -1e3, 80, -1e38, np.nan], np.float32)
    expected = oracle.apply_activation(weights.cells[0].activation, x.astype(float))
    assert_close(load_on_gpu(weights)(x[:, None, None], time_major=False)[0][:, 0, 0], expected)


def test_tanh_keeps_relative_accuracy_near_zero(cupy):
    weights = pylstm.from_arrays(np.array([[0], [0], [1], [0]]), np.zeros((4, 1)), np.array([40, 0, 0, 40]))
    x = np.geomspace(1e-20, 1, 41, dtype=np.float32)
    y = load_on_gpu(weights)(x[:, None, None], time_major=False)[0][:, 0, 0]
    np.testing.assert_allclose(y, np.tanh(np.tanh(x.astype(float))), 5e-6)


def test_silu_of_minus_infinity_is_zero(cupy):
    W, R, b = np.array([[0], [0], [1e30], [0]]), np.zeros((4, 1)), np.ones(4)
    y, _ = load_on_gpu(pylstm.from_arrays(W, R, b, activation="silu"))(np.array([[-1e30]], np.float32))
    assert y.tolist() == [[0]]


@pytest.mark.parametrize("precision", TOLERANCES)
def test_fused_gates_with_all_options(cupy, precision):
    model = load_on_gpu(models.make_model(3, 5, 2, "both", **ALL_OPTIONS), precision)
    check_forms(model)
    assert model.engine == "portable"
