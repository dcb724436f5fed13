"""torch's dynamically quantized modules, accelerated, against the float model that their integers represent."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import pylstm
from tests.compare import assert_close
from tests.torch.common import IGNORE_TORCH_WARNINGS, accelerate_copy, flatten_result

pytestmark = [pytest.mark.usefixtures("no_grad"), IGNORE_TORCH_WARNINGS]


def quantize_module(module, dtype=torch.qint8):
    """Return the quantized module, and give `module` the dequantized weights."""
    quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(module), dtype=dtype)[0]
    for name, matrix in quantized.get_weight().items():
        getattr(module, name).copy_(matrix.dequantize())
    return quantized


def create_input(module_class, width, batch_size=2):
    return (
        torch.randn(12, batch_size, width) if issubclass(module_class, nn.RNNBase) else torch.randn(batch_size, width)
    )


def compute_rms_error(actual, expected):
    return float((flatten_result(actual)[0] - flatten_result(expected)[0]).square().mean().sqrt())


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("has_heavy_tails", [False, True])
def test_int8_is_at_least_as_accurate_as_torch(module_class, has_heavy_tails, batch_size):
    exact, x = module_class(128, 128), create_input(module_class, 128, batch_size).tanh()
    for weight in exact.parameters() if has_heavy_tails else ():
        weight.mul_(torch.empty_like(weight).exponential_())
    module, reference, calls = accelerate_copy(quantize_module(exact))
    assert 1e-6 < compute_rms_error(module(x), exact(x)) <= compute_rms_error(reference(x), exact(x))
    assert calls == {"pylstm": 1}


@pytest.mark.parametrize(("dtype", "precision"), [(torch.qint8, "float32"), (torch.float16, None)])
@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU])
def test_layers_accept_every_input_form(layer_class, dtype, precision):
    exact, x = layer_class(64, 64, 2, bidirectional=True, batch_first=True), torch.randn(3, 4, 64)
    module, reference, calls = accelerate_copy(quantize_module(exact, dtype), precision=precision)
    state, packed = exact(x)[1], pack_padded_sequence(x, [1, 4, 2], batch_first=True, enforce_sorted=False)
    assert_close(module(x, state), exact(x, state))
    assert module(x)[0].stride() == reference(x)[0].stride()
    assert_close(flatten_result(module(packed, state)), flatten_result(exact(packed, state)))
    assert calls == {"pylstm": 3}


def test_follows_weight_changes_and_pickling(module_class):
    first, second, x = module_class(3, 5), module_class(3, 5), create_input(module_class, 3)
    module, _, _ = accelerate_copy(quantize_module(first))
    assert_close(module(x), first(x))
    module.load_state_dict(quantize_module(second).state_dict())
    assert_close(module(x), second(x))
    name, bias = next(iter(module.get_bias().items()))
    bias.add_(1), getattr(second, name).add_(1)
    assert_close(module(x), second(x))
    assert_close(pickle.loads(pickle.dumps(module))(x), second(x))
    with pytest.raises((RuntimeError, IndexError)):  # torch accepts no unbatched input here
        module(x[0])


def test_enable_covers_quantized_modules(module_class):
    exact, x = module_class(3, 5), create_input(module_class, 3)
    module = quantize_module(exact)
    with pylstm.torch.enable() as report:
        actual = module(x)
    assert_close(actual, exact(x))
    assert report.calls == {f"{module_class.__name__}(3, 5)": {"pylstm": 1}}
