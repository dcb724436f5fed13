"""Random models in every input form, on every engine, against torch, ONNX Runtime and the oracle."""

import numpy as np
import pytest

import pylstm
from pylstm.runtime.state import map_arrays
from tests import models, oracle
from tests.compare import assert_close, assert_identical
from tests.core.forms import FORMS
from tests.core.onnx_reference import run_in_onnx_runtime
from tests.models import GRU, RESET_BEFORE, random_sequences

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

TORCH_MODELS = {
    "plain": models.make_model(5, 7),
    "no biases": models.make_model(3, 16, 2, biases=0),
    "three layers both ways": models.make_model(6, 9, 3, "both"),
    "projection": models.make_model(4, 18, 2, "both", P=5),
    "gru, no biases": models.make_model(3, 16, 2, biases=0, **GRU),
    "gru both ways": models.make_model(6, 9, 2, "both", **GRU),
}
OTHER_MODELS = {
    "reverse": models.make_model(5, 7, 2, "reverse", biases=1),
    "mixed": models.make_model(3, [6, 17, 4, 4], direction=["both", "reverse", "forward", "both"]),
    "flipped": pylstm.stack(models.make_cell(4, 6, reverse=True, flip_output=True), models.make_cell(6, 5)),
    "summed peepholes": models.make_model(4, 10, 2, "both", merge="sum", peepholes=True),
    "mixed gru": models.make_model(3, [6, 17, 4], direction=["both", "reverse", "forward"], **GRU),
    "gru of both forms": pylstm.stack(
        models.make_model(4, 6, 1, "both", merge="mul", **RESET_BEFORE),
        models.make_cell(6, 6, reverse=True, flip_output=True, **GRU),
    ),
}


def run_in_torch(weights, sequences, state):
    torch = pytest.importorskip("torch")
    packed = torch.nn.utils.rnn.pack_sequence([torch.from_numpy(x).double() for x in sequences], enforce_sorted=False)
    y, state = models.to_torch_module(weights)(packed, map_arrays(lambda part: torch.from_numpy(part).double(), state))
    return torch.nn.utils.rnn.unpack_sequence(y), state


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("name", TORCH_MODELS)
def test_ragged_forms_equal_torch(engine, name, precision):
    weights = TORCH_MODELS[name]
    sequences, state = random_sequences([4, 9, 1, 9, 2, 6, 4], weights.input_size), models.random_state(weights, 7)
    lstm, expected = engine.load(weights, precision=precision), run_in_torch(weights, sequences, state)
    for form in FORMS:
        assert_close(form(lstm, engine.to_device, sequences, state), expected)


@pytest.mark.parametrize("name", TORCH_MODELS)
def test_dense_forms_equal_torch(engine, name):
    torch, weights = pytest.importorskip("torch"), TORCH_MODELS[name]
    lstm, module, x = (
        engine.load(weights),
        models.to_torch_module(weights),
        models.random_normal(4, 6, weights.input_size),
    )
    y, state = module(torch.from_numpy(x).double())
    assert_close(lstm(x), (y, state))
    assert_close(lstm(x.swapaxes(0, 1), time_major=True), (y.swapaxes(0, 1), state))
    for time_major in (False, True):
        assert_close(lstm(x[2], time_major=time_major), module(torch.from_numpy(x[2]).double()))


@pytest.mark.parametrize(
    "options",
    [{}, {"gate_clip": 0.6}, {"gate_activation": "hard_sigmoid_0.2", "activation": "leaky_relu:0.3"}],
    ids=["plain", "clip", "activations"],
)
def test_ragged_forms_equal_onnx_runtime(engine, variant, options):
    weights = models.make_model(5, 19, 1, "both", **variant, **options)
    sequences, state = random_sequences([4, 7, 1, 2], 5), models.random_state(weights, 4)
    lstm, expected = engine.load(weights), run_in_onnx_runtime(weights, sequences, state)
    for form in FORMS:
        assert_close(form(lstm, engine.to_device, sequences, state), expected)


@pytest.mark.parametrize("lengths", [[0, 5, 2, 0, 7, 5], [1, 1, 1], [1, 0, 1], [6], [4, 4], [0, 0]], ids=str)
@pytest.mark.parametrize("name", [*OTHER_MODELS, "projection"])
def test_ragged_forms_equal_oracle(engine, name, lengths):
    weights = (OTHER_MODELS | TORCH_MODELS)[name]
    sequences, state = random_sequences(lengths, weights.input_size), models.random_state(weights, len(lengths))
    lstm, expected = engine.load(weights), oracle.run_reference(weights, sequences, state)
    for form in FORMS:
        assert_close(form(lstm, engine.to_device, sequences, state), expected)


@pytest.mark.parametrize("shape", [(0,), (0, 4), (3, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("name", ["projection", "mixed", "flipped", "gru both ways", "mixed gru"])
def test_empty_time_or_batch_axis(engine, name, shape):
    weights = (OTHER_MODELS | TORCH_MODELS)[name]
    lstm, x = engine.load(weights), np.empty((*shape, weights.input_size), np.float32)
    state, flags = models.random_state(weights, *shape[:-1]), np.ones(shape, bool)
    expected = np.empty((*shape, weights.output_size), np.float32), state
    assert_identical(lstm(x, state), expected)
    assert_identical(lstm(x, state, mask=flags, reset=flags), expected)
    assert_identical(lstm.final(x, state), state)
    assert_close(lstm.trace(x, state), oracle.trace_reference(weights, x, state))
    if len(shape) == 2:
        assert_identical(lstm(x, state, lengths=[0] * shape[0]), expected)
        assert_identical(lstm(x.swapaxes(0, 1), state, time_major=True)[1], state)


def test_empty_list_is_empty_batch(engine, variant):
    weights = models.make_model(3, 4, 2, **variant)
    lstm, state = engine.load(weights), models.random_state(weights, 0)
    assert_identical(lstm([]), ([], state))
    assert_identical(lstm(np.empty((0, 3)), offsets=[0]), (np.empty((0, 4), np.float32), state))


def test_plan_is_reusable_across_models(engine):
    sequences, plan = random_sequences([3, 0, 7], 4), pylstm.SequencePlan.from_lengths([3, 0, 7])
    for weights in [models.make_model(4, 5, 1, direction) for direction in ("forward", "reverse", "both")] * 2:
        y, state = oracle.run_reference(weights, sequences)
        assert_close(engine.load(weights)(np.concatenate(sequences), plan=plan), (np.concatenate(y), state))


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        *(np.dtype(code).type for code in ("i1", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8")),
        lambda values: np.array(values, ">i4"),
        lambda values: np.repeat(values, 2)[::2],
        lambda values: np.array(values) + np.resize([-9e-4, 9e-4], len(values)),
        lambda values: [np.int16(value) for value in values],
        lambda values: np.array(values, pytest.importorskip("ml_dtypes").bfloat16),
        lambda values: pytest.importorskip("torch").tensor(values),
        lambda values: list(pytest.importorskip("torch").tensor(values)),
        lambda values: pytest.importorskip("torch").tensor(values).bfloat16(),
    ],
)
def test_lengths_and_offsets_of_any_numeric_type(convert):
    lstm, x = pylstm.LSTM(models.make_model(2, 3, 1, "both")), models.random_normal(3, 100, 2)
    assert_identical(lstm(x, lengths=convert([0, 100, 90])), lstm(x, lengths=[0, 100, 90]))
    assert_identical(lstm(x[0], offsets=convert([0, 3, 3, 100])), lstm(x[0], offsets=[0, 3, 3, 100]))


def test_lengths_argument_is_copied():
    lengths = np.array([2, 1])
    plan = pylstm.SequencePlan.from_lengths(lengths)
    pylstm.LSTM(models.make_cell(1, 2))(np.ones((2, 2, 1)), lengths=lengths)
    lengths[0] = 9
    assert plan.index.tolist() == [0, 2, 1]
