"""`pylstm.verify`: it passes what agrees, and names the step and the cause of what does not."""

import numpy as np
import pytest

import pylstm
from pylstm.verification.causes import STORED_ORDERS
from tests import models


def as_function(weights, **layout):
    lstm = pylstm.LSTM(weights, precision="float64")
    return lambda x: lstm(x, **layout)


@pytest.mark.parametrize("options", [{}, {"layers": 2, "direction": "both"}, {"P": 3}, {"biases": 0}], ids=str)
def test_torch_lstm_agrees(options, capsys):
    pytest.importorskip("torch")
    weights = models.make_model(5, 6, **options)
    report = pylstm.verify(pylstm.LSTM(weights), against=models.to_torch_module(weights))
    assert report and report.difference < 1e-5 and report.step is None and report.cause is None
    assert "agrees with torch LSTM" in capsys.readouterr().out
    assert "non-zero state" in str(report) and "final state" in str(report)


def test_disables_dropout_and_restores_training_mode():
    torch = pytest.importorskip("torch")
    module = torch.nn.LSTM(4, 5, 2, dropout=0.5)
    assert pylstm.verify(pylstm.load(module), module, x=torch.randn(9, 2, 4))
    assert module.training and all(parameter.grad is None for parameter in module.parameters())


def test_torch_cell_and_wrapper_module():
    torch = pytest.importorskip("torch")

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.LSTM(4, 5, batch_first=True)

        def forward(self, x):
            return self.rnn(x)

    for module in (torch.nn.LSTMCell(4, 5), Wrapper()):
        assert pylstm.verify(pylstm.load(module), module)
        assert not pylstm.verify(models.make_model(4, 5), module)


@pytest.mark.parametrize("backwards", [False, True])
def test_keras_layers(backwards):
    keras = pytest.importorskip("keras")
    weights = models.make_model(4, 5, biases=1)
    layer = keras.layers.LSTM(5, go_backwards=backwards)
    layer.build((None, None, 4))
    layer.set_weights([weights.cells[0].W.T, weights.cells[0].R.T, weights.cells[0].bias])
    report = pylstm.verify(weights, layer)
    assert report.ok != backwards
    assert not backwards or "go_backwards" in report.cause


def test_keras_model_without_return_sequences():
    keras = pytest.importorskip("keras")
    weights = models.make_model(4, 5, direction="both", biases=1)
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Bidirectional(keras.layers.LSTM(5))])
    model.set_weights([tensor for cell in weights.cells for tensor in (cell.W.T, cell.R.T, cell.bias)])
    assert pylstm.verify(weights, model)
    assert pylstm.verify(weights, model.layers[0])
    assert not pylstm.verify(models.make_model(4, 5, direction="both", seed=1), model)


def test_onnx_runtime_session(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    weights = models.make_model(4, 5, 2, "both")
    weights.save(tmp_path / "m.onnx")
    assert pylstm.verify(weights, onnxruntime.InferenceSession(tmp_path / "m.onnx"))


@pytest.mark.parametrize(
    ("options", "reference_options", "cause"),
    [
        ({}, {"gates": "iofg"}, "gates='iofg'"),
        ({}, {"gates": "ofgi"}, "gates='ofgi'"),
        ({}, {"forget_bias": 1}, "forget_bias=1"),
        ({"forget_bias": 1}, {}, "forget_bias=0"),
        ({"gate_activation": "hard_sigmoid_1/6"}, {"gate_activation": "hard_sigmoid_0.2"}, "hard-sigmoid slope"),
        ({}, {"gate_activation": "hard_sigmoid_1/6"}, "gate_activation='hard_sigmoid_1/6'"),
        ({}, {"activation": "relu"}, "activation='relu'"),
        ({}, {"reverse": True}, "reverse=True"),
        ({"reverse": True}, {}, "reverse=False"),
        ({"reverse": True}, {"reverse": True, "flip_output": True}, "go_backwards"),
        ({"peepholes": True}, {"peepholes": True, "forget_bias": 1}, "forget_bias=1"),
    ],
)
def test_diagnoses_common_causes(options, reference_options, cause):
    report = pylstm.verify(models.make_cell(3, 4, **options), as_function(models.make_cell(3, 4, **reference_options)))
    assert not report and cause in report.cause and "; and" not in report.cause
    assert "DIFFERS" in report.message and f"step {report.step}" in report.message


@pytest.mark.parametrize("order", STORED_ORDERS)
def test_diagnoses_pair_of_causes(order):
    report = pylstm.verify(models.make_cell(3, 4), as_function(models.make_cell(3, 4, gates=order, forget_bias=1)))
    assert f"gates={order!r}" in report.cause and "forget_bias=1" in report.cause


def test_diagnoses_swapped_directions_and_merge():
    a, b = models.make_cell(3, 4), models.make_cell(3, 4, seed=1)
    assert "swapped" in pylstm.verify(pylstm.bidirectional(a, b), as_function(pylstm.bidirectional(b, a))).cause
    reference = as_function(pylstm.bidirectional(a, b, "ave"))
    assert "merge='ave'" in pylstm.verify(pylstm.bidirectional(a, b, "sum"), reference).cause


def test_missing_forget_bias_differs_at_step_1():
    report = pylstm.verify(models.make_cell_k(), as_function(models.make_cell_k(forget_bias=1)), x=models.K_X)
    assert (report.sequence, report.step) == (0, 1)
    reverse = pylstm.verify(
        models.make_cell_k(reverse=True), as_function(models.make_cell_k(forget_bias=1, reverse=True))
    )
    assert reverse.step == 10


@pytest.mark.parametrize("value", [0.01, np.nan])
def test_locates_undiagnosed_mismatch(value):
    weights = models.make_model(3, 4)

    def reference(x):
        y = as_function(weights)(x)[0]
        y[2, 5, 1] += value
        return y

    report = pylstm.verify(weights, reference)
    assert (report.ok, report.sequence, report.step, report.cause) == (False, 2, 5, None)


def test_accepts_each_input_form():
    weights = models.make_model(3, 4, direction="both")
    for x in (
        models.random_normal(6, 3),
        models.random_normal(2, 6, 3),
        [models.random_normal(6, 3), models.random_normal(2, 3)],
    ):
        assert pylstm.verify(weights, as_function(weights), x)
    time_major = as_function(weights, time_major=True)
    assert pylstm.verify(weights, time_major, time_major=True)
    assert "axis order" in pylstm.verify(weights, time_major).cause


def test_diagnoses_quantization_error():
    weights = models.make_model(64, 64)
    lstm = pylstm.LSTM(weights, precision="int8")
    assert pylstm.verify(lstm, as_function(weights))
    assert "rounding of int8" in pylstm.verify(lstm, as_function(weights), tolerance=1e-5).cause


def test_rejects_invalid_arguments():
    weights = models.make_model(3, 4)
    for arguments, message in [
        (("model.pt", print), "lstm must be"),
        ((weights, "model.pt"), "against must be"),
        ((weights, as_function(weights), models.random_normal(6, 2)), r"x must be \(T, 3\)"),
        ((weights, as_function(weights), models.random_normal(0, 3)), "T > 0"),
        ((weights, as_function(models.make_model(3, 5))), "different shapes"),
    ]:
        with pytest.raises(pylstm.InputError, match=message):
            pylstm.verify(*arguments)


def test_rejects_size_mismatch():
    torch = pytest.importorskip("torch")
    with pytest.raises(pylstm.InputError, match="differ in size"):
        pylstm.verify(models.make_model(3, 4), torch.nn.LSTM(3, 4, 2))


def test_torch_grus():
    torch = pytest.importorskip("torch")
    for module in (torch.nn.GRU(4, 5, 2, bidirectional=True), torch.nn.GRUCell(4, 5)):
        assert "non-zero state" in str(report := pylstm.verify(pylstm.load(module), module)) and report
    with pytest.raises(pylstm.InputError, match="differ in kind"):
        pylstm.verify(models.make_model(4, 5), module)


@pytest.mark.parametrize(
    ("reference_options", "causes"),
    [
        ({"reset_after": False}, ["reset_after=False"]),
        ({"gates": "zrn", "reset_after": False}, ["gates='zrn'", "reset_after=False"]),
        ({"activation": "relu"}, ["activation='relu'"]),
    ],
)
def test_diagnoses_common_gru_causes(reference_options, causes):
    report = pylstm.verify(
        models.make_cell(3, 4, kind="gru"), pylstm.GRU(models.make_cell(3, 4, kind="gru", **reference_options))
    )
    assert not report and all(cause in report.cause for cause in causes)


def test_time_major_model_follows_reference_axis_order():
    torch = pytest.importorskip("torch")
    module, x = torch.nn.LSTM(4, 5), torch.randn(9, 2, 4)
    assert pylstm.verify(lstm := pylstm.load(module), module, x)
    assert pylstm.verify(lstm, lambda x: module(x), x, time_major=True)
    assert "axis order" in pylstm.verify(lstm, lambda x: module(x), x).cause
