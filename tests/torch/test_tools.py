"""torch's copies, modes, compilers and exporters treat an accelerated module as they treat any other."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import pylstm
from pylstm.torch import accelerate, enable
from tests.compare import assert_close
from tests.torch.common import IGNORE_TORCH_WARNINGS, ScaledLSTM, Tagger, accelerate_copy

pytestmark = [pytest.mark.usefixtures("no_grad"), IGNORE_TORCH_WARNINGS]


def save_and_load(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), save_and_load])
@pytest.mark.parametrize("module_class", [nn.LSTM, nn.LSTMCell, ScaledLSTM])
def test_copy_is_accelerated_and_independent(module_class, clone, frozen):
    (module, reference, _), x = accelerate_copy(module_class(3, 5), frozen=frozen), torch.randn(2, 3)
    before, duplicate = module(x), clone(module)
    for each in (duplicate, reference):
        next(each.parameters()).data.mul_(2)
    assert_close(duplicate(x), reference(x))
    assert_close(module(x), before)
    assert type(duplicate) is module_class and b"pylstm.torch" not in pickle.dumps(module)
    assert (duplicate._pylstm.calls, duplicate._pylstm.frozen) == ({"pylstm": 1}, frozen)


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_stored_module_loads_accelerated(version):
    module = torch.load(Path(__file__).parents[1] / f"stored_{version}/accelerated.pt", weights_only=False).rnn
    x = torch.randn(40, 4, module.input_size)
    actual = module(x)
    assert type(module) in (nn.LSTM, nn.GRU) and module._pylstm.calls == {"pylstm": 1}
    pylstm.torch.restore(module)
    assert_close(actual, module(x))


def test_accelerated_module_is_a_model_source(tmp_path):
    (module, reference, _), x = accelerate_copy(nn.LSTM(3, 5)), torch.randn(2, 3)
    torch.save(module, tmp_path / "module.pt")
    for source in (module, tmp_path / "module.pt"):
        assert_close(pylstm.load(source)(x), reference(x))


def test_verify_runs_the_reference_on_torch(module_class):
    module, reference, calls = accelerate_copy(module_class(3, 5), precision="float32")
    module(torch.randn(2, 3))
    with enable(precision="float32") as report:
        for against in (module, reference):
            assert pylstm.verify(pylstm.load(module), against).difference < 1e-5
    assert (calls, report.calls) == ({"pylstm": 1}, {})


def test_quantize_dynamic_converts_an_accelerated_model(module_class):
    model, x = Tagger(module_class), torch.randn(4, 2, 3) if issubclass(module_class, nn.RNNBase) else torch.randn(2, 3)
    expected = torch.ao.quantization.quantize_dynamic(model)
    accelerate(model)
    actual = torch.ao.quantization.quantize_dynamic(model)
    assert type(actual.rnn) is type(expected.rnn) is not module_class
    assert_close(actual.rnn(x), expected.rnn(x))


def test_inference_mode_runs_on_pylstm_and_autocast_on_torch(module_class):
    (module, reference, calls), x = accelerate_copy(module_class(3, 5)), torch.randn(2, 3)
    with torch.inference_mode():
        assert_close(module(x + 1), reference(x + 1))
    with torch.autocast("cpu"), torch.backends.mkldnn.flags(enabled=False):
        assert torch.equal(module(x)[0], reference(x)[0])
    assert calls == {"pylstm": 1, "autocast": 1}


class NegatingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_recurrent = function in (torch.lstm, torch.gru, torch.lstm_cell, torch.gru_cell)
        return function(-args[0] if is_recurrent else args[0], *args[1:], **kwargs or {})


def test_function_mode_sees_the_operator_and_default_device_is_ignored(module_class):
    (module, reference, calls), x = accelerate_copy(module_class(3, 5)), torch.randn(2, 3)
    with torch.device("cpu"):
        assert_close(module(x), reference(x))
    with NegatingMode():
        actual = module(x)
    assert_close(actual, reference(-x))
    assert calls == {"pylstm": 1, "tracing": 1}


def test_dispatch_mode_counts_the_same_operations():
    counts = []
    for each in accelerate_copy(nn.GRU(3, 5))[:2]:
        each(torch.randn(4, 2, 3))
        with FlopCounterMode(display=False) as counter:
            each(torch.randn(4, 2, 3))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_forward_mode_gradients_match_torch():
    (module, reference, _), x = accelerate_copy(nn.LSTMCell(3, 5)), torch.randn(2, 3)
    assert_close(*[torch.func.jvp(each, (x,), (x,)) for each in (module, reference)])
    ad = torch.autograd.forward_ad
    with ad.dual_level():
        assert_close(*[ad.unpack_dual(each(ad.make_dual(x, x))[0]).tangent for each in (module, reference)])


CAPTURES = {
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager"),
}
if hasattr(torch.jit, "trace"):  # the torch of a GPU host may still have TorchScript
    CAPTURES |= {"trace": torch.jit.trace, "script": lambda model, x: torch.jit.script(model)}


@pytest.mark.parametrize("capture", CAPTURES)
def test_captured_model_computes_new_inputs(module_class, capture):
    torch.compiler.reset()
    reference = Tagger(module_class).eval()
    accelerate(model := copy.deepcopy(reference))
    model(torch.randn(4, 3))
    captured = CAPTURES[capture](model, torch.randn(4, 3))
    for x in torch.randn(2, 4, 3):
        assert_close(captured(x), reference(x))


def test_compiled_cell_has_no_graph_break():
    (module, reference, _), x = accelerate_copy(nn.LSTMCell(3, 5)), torch.randn(4, 3)
    for each in (module, reference):
        assert_close(torch.compile(nn.Sequential(each), backend="eager", fullgraph=True)(x), reference(x))


def test_compiled_model_runs_on_pylstm_and_detects_changes():
    torch.compiler.reset()
    reference, x = Tagger().eval(), torch.randn(4, 3)
    model = copy.deepcopy(reference)
    calls, compiled = accelerate(model).calls["rnn"], torch.compile(model, backend="aot_eager")
    for _ in range(2):
        assert_close(compiled(x), reference(x))
        for each in (model, reference):
            each.rnn.weight_hh_l0.data.mul_(2)
    assert calls == {"pylstm": 2}
