"""The CUDA backend against torch. Without a GPU, the kernels run on the emulator, on CPU tensors."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pylstm.engines.gpu.kernels.launch import get_gpu
from pylstm.engines.gpu.persistent.selection import ENGINE_VARIABLE
from pylstm.torch import accelerate, enable
from pylstm.torch.accelerator import Accelerator
from pylstm.torch.cuda import dispatch
from pylstm.torch.cuda.backend import TorchBackend
from pylstm.torch.tensors import CPU_PRECISIONS
from tests.compare import assert_close, assert_identical
from tests.gpu import harness
from tests.torch.common import (
    IGNORE_TORCH_WARNINGS,
    INPUT_FORMS,
    assert_same_error,
    compute_gradients,
    compute_loss,
    create_inputs,
    flatten_result,
)

pytestmark = [IGNORE_TORCH_WARNINGS, pytest.mark.filterwarnings("error:pylstm's:RuntimeWarning")]
requires_gpu = pytest.mark.parametrize("device", ["gpu"], indirect=True)
LAYERS = {
    "lstm": lambda: nn.LSTM(3, 5),
    "stack": lambda: nn.LSTM(3, 5, 3, batch_first=True, bidirectional=True, bias=False),
    "gru": lambda: nn.GRU(3, 5, 2, batch_first=True, bidirectional=True),
}


@pytest.fixture(params=["double", "gpu"])
def device(request, monkeypatch):
    monkeypatch.setenv(ENGINE_VARIABLE, "")
    if request.param == "gpu":
        if not torch.cuda.is_available():
            pytest.skip("No GPU: torch.cuda.is_available() is False")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield "cuda"
        return
    with harness.use_doubles():
        backend = TorchBackend(torch.device("cpu"), get_gpu(0))
        backend.get_stream = lambda: 0
        monkeypatch.setattr(dispatch, "get_backend", lambda index: backend)
        monkeypatch.setattr(dispatch, "current_device", lambda: -1)  # the index of the CPU
        monkeypatch.setattr(Accelerator, "_run_call", lambda self, call: dispatch.run_cuda_call(call))
        monkeypatch.setitem(CPU_PRECISIONS, torch.float16, "float16")
        yield "cpu"


def create_pair(reference, device):
    """An accelerated copy on the device, a reference there, and the copy's `calls`."""
    module = copy.deepcopy(reference).to(device)
    return module, reference.to(device), accelerate(module).calls[""]


def run_on_inputs(module, form):
    leaves, build_arguments = create_inputs(module, form)
    x, state = build_arguments(*leaves)
    return flatten_result([module(x, state), module(x)])


@pytest.mark.parametrize("form", INPUT_FORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_inference_matches_torch(device, name, form, no_grad):
    module, reference, calls = create_pair(LAYERS[name](), device)
    actual, expected = run_on_inputs(module, form), run_on_inputs(reference, form)
    assert_close(actual, expected, 5e-5)
    assert [part.stride() for part in actual] == [part.stride() for part in expected]
    assert calls == {"pylstm": 2}


@pytest.mark.parametrize("form", INPUT_FORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_match_torch(device, name, form):
    module, reference, calls = create_pair(LAYERS[name](), device)
    for _ in range(2):
        assert_close(compute_gradients(module, form), compute_gradients(reference, form), 1e-4)
    assert calls == {"pylstm": 2}


def test_single_steps_match_torch(device, module_class, no_grad):
    options = {"num_layers": 2} if issubclass(module_class, nn.RNNBase) else {}
    module, reference, calls = create_pair(module_class(3, 5, **options), device)
    actual = expected = None
    for x in torch.randn(3, *[1] * len(options), 6, 3, device=device):
        actual, expected = (m(x, s and s[1] if options else s) for m, s in ((module, actual), (reference, expected)))
        assert_close(actual, expected, 5e-5)
    assert calls == {"pylstm": 3}


def test_strided_and_unaligned_weights(device):
    module, reference, calls = create_pair(LAYERS["lstm"](), device)
    W, R = module.weight_ih_l0, module.weight_hh_l0
    W.data, R.data = W.data.T.contiguous().T, torch.cat([R.data.new_zeros(1), R.data.flatten()])[1:].view_as(R)
    assert_close(compute_gradients(module), compute_gradients(reference), 1e-4)
    assert calls == {"pylstm": 1}


@pytest.mark.parametrize("output_index", [0, 1, 2])
def test_loss_of_one_output_with_some_constant_weights(device, output_index):
    gradients, x = [], torch.randn(4, 6, 3, device=device)
    for module in create_pair(LAYERS["stack"](), device)[:2]:
        module.weight_ih_l0.requires_grad_(False), module.weight_hh_l1_reverse.requires_grad_(False)
        flatten_result(module(x))[output_index].sum().backward()
        gradients.append([weight.grad for weight in module.parameters() if weight.requires_grad])
    assert_close(*gradients, 1e-4)


def test_dropout_checkpointing_and_second_derivatives_match_torch_without_cudnn(device):
    def differentiate(module):
        torch.manual_seed(1)
        with torch.no_grad():
            sample = module(x)
        loss = compute_loss(checkpoint(module, x, use_reentrant=False))
        first = torch.autograd.grad(loss, list(module.parameters()), retain_graph=True)
        (dx,) = torch.autograd.grad(loss, x, create_graph=True)
        return sample, first, torch.autograd.grad(dx.square().sum(), list(module.parameters()))

    module, reference, calls = create_pair(nn.GRU(3, 5, 2, dropout=0.4), device)
    x = torch.randn(6, 4, 3, device=device, requires_grad=True)
    actual = differentiate(module)
    with torch.backends.cudnn.flags(enabled=False):
        assert_close(actual, differentiate(reference), 1e-4)
    assert list(calls) == ["pylstm"]


@pytest.mark.parametrize(
    ("create_module", "shape", "needs_gradients"),
    [
        (lambda: nn.LSTM(3, 5, proj_size=2), (6, 4, 3), False),
        (lambda: nn.GRU(3, 512), (2, 512, 3), False),
        (lambda: nn.LSTMCell(3, 5), (40, 3), True),
    ],
)
def test_slower_calls_stay_with_torch(device, create_module, shape, needs_gradients):
    (module, reference, calls), x = create_pair(create_module(), device), torch.randn(shape, device=device)
    with torch.set_grad_enabled(needs_gradients):
        assert_identical([module(x), module(x)], [reference(x)] * 2)
    assert calls == {"no faster GPU kernel": 2}


def test_invalid_arguments_raise_torch_errors(device, no_grad):
    module, reference, _ = create_pair(LAYERS["lstm"](), device)
    x, h = torch.randn(6, 4, 3, device=device), torch.randn(1, 4, 5, device=device)
    cases = [(x.double(),), (x[..., :2],), (x[:0],), (x, (h, h[:, :3])), (x, (h, h.double()))]
    for arguments in cases + [(x.cpu(),), (x, (h, h.cpu()))] * x.is_cuda:
        module(x)
        assert_same_error(module, reference, *arguments)


@requires_gpu
@pytest.mark.parametrize("form", ["dense", "packed"])
@pytest.mark.parametrize("hidden_size", [50, 128, 256, 512])
@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU])
def test_wide_layers_match_torch(device, layer_class, hidden_size, form, monkeypatch):
    monkeypatch.setenv(ENGINE_VARIABLE, "persistent")
    module, reference, calls = create_pair(layer_class(7, hidden_size, 2, bidirectional=True), device)
    assert_close(compute_gradients(module, form), compute_gradients(reference, form), 5e-4)
    assert calls == {"pylstm": 1}


def test_float16_inference_matches_torch(device, no_grad):
    module, reference, calls = create_pair(nn.LSTM(8, 128 if device == "cuda" else 5, 2).half(), device)
    assert_close(run_on_inputs(module, "dense"), run_on_inputs(reference, "dense"), 5e-3)
    assert calls == {"pylstm": 2}


def test_autocast_computes_in_the_dtype_of_the_weights(device):
    (module, reference, calls), x = create_pair(LAYERS["lstm"](), device), torch.randn(6, 4, 3, device=device).half()
    with torch.autocast(device, torch.float16):
        actual = module(x)[0]
    expected = reference(x.float())[0]
    assert_close(actual.float(), expected, 1e-3)
    results = (actual, module), (expected, reference)
    assert_close(*(torch.autograd.grad(y.sum(), list(each.parameters())) for y, each in results), 1e-4)
    assert calls == {"pylstm": 1}


@requires_gpu
@pytest.mark.parametrize("form", ["dense", "packed"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_returns_the_dtypes_of_torch(device, dtype, form):
    def run(function, x, *state):
        with torch.autocast("cuda", dtype):
            results = function(x.to(dtype), *state)
        dtypes.append([part.dtype for part in results])
        return [part.float() for part in results]

    (module, reference, calls), dtypes = create_pair(LAYERS["stack"](), device), []
    assert_close(compute_gradients(module, form, run), compute_gradients(reference, form, run), 5e-2)
    assert dtypes[0] == dtypes[1] and calls == {"pylstm": 1}


@requires_gpu
def test_runs_on_the_current_stream(device):
    module, reference, _ = create_pair(LAYERS["gru"](), device)
    expected, stream = compute_gradients(reference, "packed"), torch.cuda.Stream()
    compute_gradients(module, "packed")
    stream.wait_stream(torch.cuda.current_stream())

    def run_after_delay(function, x, *state):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would read the copy before it is written
        return function(x + 0, *state)

    with torch.cuda.stream(stream):
        actual = compute_gradients(module, "packed", run_after_delay)
    stream.synchronize()
    assert_close(actual, expected, 1e-4)


@requires_gpu
@pytest.mark.parametrize("hidden_size", [5, 128, 512])
def test_cuda_graph_replays_with_new_inputs_and_weights(device, hidden_size, no_grad):
    module, reference, calls = create_pair(nn.LSTM(3, hidden_size), device)
    x, graph = torch.randn(6, 4, 3, device=device), torch.cuda.CUDAGraph()
    module(x)
    with torch.cuda.graph(graph):
        actual = module(x)
    for _ in range(2):
        x.normal_(), module.weight_hh_l0.mul_(0.5), reference.weight_hh_l0.mul_(0.5)
        graph.replay()
        assert_close(actual, reference(x), 5e-5)
    assert calls == {"pylstm": 2}


@requires_gpu
def test_graphed_training_step_matches_torch(device):
    module, reference, calls = create_pair(LAYERS["gru"](), device)
    graphed = torch.cuda.make_graphed_callables(module, (torch.randn(4, 6, 3, device=device),))
    x = torch.randn(4, 6, 3, device=device)
    assert_close(*(torch.autograd.grad(compute_loss(m(x)), list(m.parameters())) for m in (graphed, reference)), 1e-4)
    assert list(calls) == ["pylstm"]


@requires_gpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_enable_covers_modules_direct_calls_and_the_default_device(device, mode):
    module, x = nn.GRU(3, 5).to(device), torch.randn(6, 4, 3, device=device)

    def run():
        with mode():
            direct = torch.gru(x, x.new_zeros(1, 4, 5), list(module.parameters()), True, 1, 0.0, True, False, False)
            with torch.device(device):
                return direct, module(x)

    with enable() as report:
        actual = run()
    assert_close(actual, run(), 5e-5)
    assert report.calls == {"GRU(3, 5)": {"pylstm": 2}}
