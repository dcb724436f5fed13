"""`enable` reaches modules that are built later, and direct calls of the operators."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from pylstm.torch import accelerate, disable, enable
from tests.compare import assert_close
from tests.torch.common import IGNORE_TORCH_WARNINGS, INPUT_FORMS, LAYERS, Tagger, compute_gradients

pytestmark = IGNORE_TORCH_WARNINGS


def test_report_has_one_entry_for_each_kind_and_shape(no_grad):
    x = torch.randn(2, 3)
    with enable() as report:
        modules = [nn.LSTM(3, 5), nn.LSTM(3, 5), nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2), nn.GRUCell(3, 5)]
        actual = [module(x) for module in modules * 2]
    assert_close(actual, [module(x) for module in modules * 2])
    assert report.calls == {
        "LSTM(3, 5)": {"pylstm": 4},
        "LSTM(3, 5, num_layers=2, bidirectional=True, proj_size=2)": {"pylstm": 2},
        "GRUCell(3, 5)": {"pylstm": 2},
    }
    assert "accelerated GRUCell(3, 5) (pylstm: 2)" in str(report) and b"pylstm" not in pickle.dumps(modules)


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_training_matches_torch(form):
    module = LAYERS["stack"]().double()
    with enable() as report:
        actual = compute_gradients(module, form)
    assert_close(actual, compute_gradients(module, form), 1e-9)
    assert list(report.calls.values()) == [{"pylstm": 1}]


def test_plain_call_covers_all_threads_until_disable():
    module, x, report = nn.GRU(3, 5), torch.randn(4, 2, 3), enable()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(module, x).result()
    disable(), disable()
    module(x)
    assert report.calls == {"GRU(3, 5)": {"pylstm": 1}}


def test_innermost_options_apply_and_accelerate_takes_precedence(no_grad):
    module, accelerated, x = nn.GRUCell(200, 200), nn.GRUCell(200, 200), torch.randn(1, 200)
    calls = accelerate(accelerated).calls[""]
    with enable() as outer:
        with enable(frozen=True) as inner:
            module(x), accelerated(x)
        module(x)
    assert inner.calls["GRUCell(200, 200)"] == {"pylstm": 1}
    assert outer.calls["GRUCell(200, 200)"] == calls == {"too few rows to repay the check": 1}


def test_declined_call_is_counted_once(no_grad):
    module, x = nn.GRU(200, 200), torch.randn(1, 1, 200)
    with enable() as report:
        actual = module(x)
    assert_close(actual, module(x))
    assert report.calls == {"GRU(200, 200)": {"too few rows to repay the check": 1}}


def test_deleted_module_releases_its_packed_weights(no_grad):
    with enable() as report:
        (module := nn.LSTM(3, 5))(torch.randn(2, 3))
        accelerator = weakref.ref(report.get_module_accelerator(module))
        del module
        gc.collect()
        assert accelerator() is None


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("scale", [None, 2])
def test_direct_operator_calls_match_torch(mode, scale):
    """Keras calls the operator itself, with weights that it computes for each call."""
    parameters, x, h = list(nn.GRU(3, 5).parameters()), torch.randn(4, 2, 3), torch.randn(1, 2, 5)

    def run_operator():
        with mode():
            weights = [weight * scale if scale else weight for weight in parameters]
            y, final = torch.gru(x, h, weights, True, 1, 0.0, False, False, False)
            packed = torch.gru(x.flatten(0, 1), torch.tensor([2] * 4), h, weights, True, 1, 0.0, False, False)
        return y, final, packed, torch.autograd.grad(y.sum() + packed[1].sum(), parameters) if y.requires_grad else ()

    with enable() as report:
        actual = run_operator()
    assert_close(actual, run_operator())
    assert report.calls == {"GRU(3, 5)": {"pylstm": 2}}


def test_export_records_the_operator_and_the_program_runs_on_pylstm(no_grad):
    model, x = Tagger().eval(), torch.randn(4, 2, 3)
    with enable() as report:
        program = torch.export.export(model, (torch.randn(4, 2, 3),))
        actual = program.module()(x)
    assert "aten.lstm.input" in str(program.graph) and report.calls["LSTM(3, 5)"]["pylstm"] == 1
    assert_close(actual, model(x))


def test_compiled_model_runs_on_pylstm(no_grad):
    torch.compiler.reset()
    model, x = Tagger(nn.GRU).eval(), torch.randn(4, 2, 3)
    with enable() as report:
        compiled = torch.compile(model, backend="eager")
        actual = [compiled(x), compiled(x)]
    assert_close(actual, [model(x)] * 2)
    assert report.calls == {"GRU(3, 5)": {"pylstm": 2}}


def test_second_derivatives_and_vmap_match_torch():
    module, x = nn.GRU(3, 5).double(), torch.randn(4, 2, 3).double().requires_grad_()

    def differentiate():
        (first,) = torch.autograd.grad(module(x)[0].sin().sum(), x, create_graph=True)
        jacobian = torch.func.jacrev(lambda x: module(x)[0])(x)
        return torch.autograd.grad(first.square().sum(), list(module.parameters())), jacobian

    with enable() as report:
        actual = differentiate()
    assert_close(actual, differentiate(), 1e-9)
    assert report.calls == {"GRU(3, 5)": {"pylstm": 1, "tracing": 1}}
