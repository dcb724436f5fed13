"""Every option of the cell, alone and in random combinations, at sizes that fill no vector or tile evenly."""

import numpy as np
import pytest

import pylstm
from pylstm.activations import PARAMETER_COUNTS
from tests import models, oracle
from tests.compare import assert_close
from tests.models import GRU, RESET_BEFORE

LSTM_OPTIONS = {
    "no bias": {"biases": 0},
    "one bias": {"biases": 1},
    "forget bias": {"forget_bias": 1.0, "biases": 0},
    "peepholes": {"peepholes": True},
    "narrow projection": {"P": 3},
    "wide projection": {"P": 37},
    "projection clip": {"P": 6, "proj_clip": 0.1},
    "projection activation": {"P": 6, "proj_activation": "tanh"},
    "projection activation, then clip": {"P": 6, "proj_activation": "sigmoid", "proj_clip": 0.52},
    "cell clip": {"cell_clip": 0.3},
    "cell clip before the output peephole": {"cell_clip": 0.3, "peepholes": True},
    "gate clip": {"gate_clip": 0.6},
    "gate clip after peepholes and forget bias": {"gate_clip": 0.6, "peepholes": True, "forget_bias": 0.5},
    "coupled": {"coupled": True},
    "coupled peepholes": {"coupled": True, "peepholes": True, "forget_bias": 2.0},
    "hard sigmoid and relu": {"gate_activation": "hard_sigmoid_0.2", "activation": "relu"},
}
GRU_OPTIONS = {
    f"{form}, {name}": variant | LSTM_OPTIONS.get(name, {})
    for form, variant in (("gru", GRU), ("gru_reset_before", RESET_BEFORE))
    for name in ("plain", "no bias", "one bias", "gate clip", "hard sigmoid and relu")
}
OPTIONS = LSTM_OPTIONS | GRU_OPTIONS
# One of each function. Parameters are unlike any default, and unlike each other.
ACTIVATIONS = [pylstm.Activation(name, *(0.3, 0.45)[:count]) for name, count in PARAMETER_COUNTS.items()]
ACTIVATION_FIELDS = ["gate_activation", "activation", "output_activation", "proj_activation"]


def assert_matches_oracle(engine, weights, lengths, precision="float32"):
    x, state = (
        models.random_normal(len(lengths), max(lengths), weights.input_size),
        models.random_state(weights, len(lengths)),
    )
    lstm = engine.load(weights, precision=precision)
    assert_close(lstm(x, state, lengths=lengths), oracle.run_reference(weights, x, state, lengths=lengths))
    assert_close(lstm.trace(x, state, lengths=lengths), oracle.trace_reference(weights, x, state, lengths=lengths))


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(engine, name, precision):
    assert_matches_oracle(engine, models.make_model(5, 19, 2, "both", **OPTIONS[name]), [4, 2, 5], precision)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.name)
def test_each_activation_in_each_field(engine, activation, precision):
    for field in ACTIVATION_FIELDS:
        options = {"output_activation": "tanh", field: activation}
        assert_matches_oracle(
            engine, models.make_cell(3, 11, P=5, gain=0.5, cell_clip=3, proj_clip=1, **options), [3, 2], precision
        )
    for field in ACTIVATION_FIELDS[:2]:
        for form in (GRU, RESET_BEFORE):
            assert_matches_oracle(
                engine,
                models.make_cell(3, 11, gain=0.5, gate_clip=1.5, **form, **{field: activation}),
                [2, 1],
                precision,
            )


@pytest.mark.parametrize("H", [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 25, 31, 33, 50, 65, 150])
def test_any_size(engine, H):
    for I, B in ((1, 1), (H + 1, 7), (67, 14)):
        assert_matches_oracle(engine, models.make_cell(I, H), [3] * (B - B // 3) + [1] * (B // 3))
    for form in (GRU, RESET_BEFORE):
        assert_matches_oracle(engine, models.make_cell(67, H, **form), [3, 1, 3, 3, 1, 3, 3])


@pytest.mark.parametrize("merge", ["concat", "sum", "mul", "ave"])
def test_each_merge(engine, merge):
    assert_matches_oracle(engine, models.make_model(3, 6, 3, "both", merge=merge), [4, 0, 5])
    assert_matches_oracle(engine, models.make_model(3, 6, 2, "both", merge=merge, **GRU), [4, 0, 5])


def test_directions_that_differ_in_width_and_options(engine):
    lower = pylstm.bidirectional(models.make_cell(3, 5, peepholes=True), models.make_cell(3, 18, activation="softsign"))
    plain = pylstm.bidirectional(models.make_cell(23, 4, biases=0), models.make_cell(23, 7))
    upper = pylstm.bidirectional(models.make_cell(11, 4), models.make_cell(11, 9, P=4), "sum")
    assert_matches_oracle(engine, pylstm.stack(lower, plain, upper), [4, 2, 5])


@pytest.mark.parametrize(
    "changes",
    [
        [{}, {"biases": 0}, {"forget_bias": 1}, {"cell_clip": 0.2}, {}, {"P": 6}, {"coupled": True}, {}],
        [GRU, GRU | {"biases": 0}, RESET_BEFORE, GRU, GRU | {"gate_clip": 0.2}, GRU],
    ],
    ids=["lstm", "gru"],
)
def test_equal_sized_layers_with_different_options(engine, changes):
    assert_matches_oracle(
        engine, pylstm.stack(*(models.make_cell(6, 6, seed=k, **change) for k, change in enumerate(changes))), [4, 2]
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", ">f4"])
def test_weights_stored_in_any_float_type(engine, dtype):
    pytest.importorskip("ml_dtypes")
    assert_matches_oracle(
        engine, models.make_cell(4, 9, P=3, peepholes=True, forget_bias=0.1, dtype=np.dtype(dtype)), [3, 4], "float64"
    )
    assert_matches_oracle(engine, models.make_cell(4, 9, dtype=np.dtype(dtype), **GRU), [3, 4], "float64")


@pytest.mark.parametrize("seed", range(16))
def test_random_stacks(engine, seed):
    rng, choices = np.random.default_rng(seed), list(LSTM_OPTIONS if seed < 12 else GRU_OPTIONS)

    def make_random_cell(I, **fixed):
        options = {key: value for name in rng.choice(choices, 2) for key, value in OPTIONS[name].items()}
        return models.make_cell(I, int(rng.integers(1, 40)), seed=int(rng.integers(99)), **options, **fixed)

    parts = [make_random_cell(int(rng.integers(1, 40)))]
    for direction in rng.integers(4, size=rng.integers(1, 4)):
        I = parts[-1].output_size
        parts.append(
            make_random_cell(I, reverse=direction > 1, flip_output=direction == 3)
            if direction
            else pylstm.bidirectional(make_random_cell(I), make_random_cell(I))
        )
    assert_matches_oracle(engine, pylstm.stack(*parts), rng.integers(0, 7, rng.integers(1, 10)).tolist())


def test_deep_stack(engine):
    assert_matches_oracle(engine, models.make_model(3, 4, 70), [3, 1])
    assert_matches_oracle(engine, models.make_model(3, 4, 35, "both"), [3, 1])
