"""Every gradient of an accelerated module is torch's."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, parametrize, prune

from pylstm.torch import accelerate
from tests.compare import assert_close, assert_identical
from tests.torch.common import (
    CELLS,
    IGNORE_TORCH_WARNINGS,
    INPUT_FORMS,
    LAYERS,
    assert_same_error,
    compute_gradients,
    compute_loss,
    create_inputs,
    create_leaf,
    create_pair,
    flatten_result,
    unroll_cell,
)

pytestmark = IGNORE_TORCH_WARNINGS


@pytest.mark.parametrize("form", INPUT_FORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_results_gradients_and_dropout_masks_match_torch(name, form):
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 2e-5)):
        module, reference, calls = create_pair(LAYERS[name], dtype)
        expected = compute_gradients(reference, form)
        for _ in range(2):  # the second call may skip `forward`
            actual = compute_gradients(module, form)
            assert_close(actual, expected, tolerance)
            assert [part.stride() for part in actual[0]] == [part.stride() for part in expected[0]]
        assert calls == {"pylstm": 2}


@pytest.mark.parametrize("batch", [(4,), ()])
@pytest.mark.parametrize("name", CELLS)
def test_unrolled_cell_matches_torch(name, batch):
    *cells, calls = create_pair(CELLS[name])
    assert_close(*(torch.autograd.grad(*unroll_cell(cell, batch)) for cell in cells), 1e-9)
    assert calls == {"pylstm": 5}


@pytest.mark.parametrize("name", ["lstm", "bidirectional gru"])
def test_passes_gradcheck_and_gradgradcheck(name):
    module, _, calls = create_pair(LAYERS[name])
    leaves, build_arguments = create_inputs(module, "packed")

    def run_module(*inputs):
        return tuple(flatten_result(module(*build_arguments(*inputs))))

    assert torch.autograd.gradcheck(run_module, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(run_module, leaves, fast_mode=True)
    assert list(calls) == ["pylstm"]


@pytest.mark.parametrize("dropout", [0, 1])
def test_dropout_changed_after_a_call_matches_torch(dropout):
    modules = create_pair(LAYERS["gru"])[:2]
    for module in modules:
        compute_gradients(module)
        module.dropout = dropout
    assert_close(*map(compute_gradients, modules), 1e-9)


def test_learned_initial_state_expanded_over_the_batch():
    def differentiate(module):
        h, c = create_leaf(4, 1, 4), create_leaf(4, 1, 7)
        return torch.autograd.grad(compute_loss(module(x, (h.expand(-1, 3, -1), c.expand(-1, 3, -1)))), [h, c])

    x = create_leaf(6, 3, 3)
    assert_close(*map(differentiate, create_pair(LAYERS["projection"])[:2]), 1e-9)


@pytest.mark.parametrize("source", ["input", "state"])
def test_gradient_of_one_argument_with_constant_weights(module_class, source):
    *modules, calls = create_pair(lambda: module_class(3, 5).requires_grad_(False))
    x, last_part = (
        create_leaf(1, 3).requires_grad_(source == "input"),
        create_leaf(1, 5).requires_grad_(source == "state"),
    )
    hx = last_part if "GRU" in module_class.__name__ else (torch.randn(1, 5).double(), last_part)
    assert_close(*[torch.autograd.grad(m(x, hx)[0].sum(), x if source == "input" else last_part) for m in modules])
    assert calls == {"pylstm": 1}


@pytest.mark.parametrize("output_index", [0, 1, 2])
def test_loss_of_one_output_with_some_constant_weights(output_index):
    gradients = []
    for module in create_pair(LAYERS["projection"])[:2]:
        module.weight_ih_l0.requires_grad_(False)
        module.weight_hr_l1_reverse.requires_grad_(False)
        flatten_result(module(create_leaf(6, 4, 3).detach()))[output_index].sum().backward()
        assert module.weight_ih_l0.grad is None
        gradients.append([weight.grad for weight in module.parameters() if weight.requires_grad])
    assert_close(*gradients, 1e-9)


def test_input_gradient_alone_skips_the_weight_gradients(monkeypatch):
    from pylstm.torch.cpu.training import CpuPasses

    requests, backward = [], CpuPasses.backward
    monkeypatch.setattr(CpuPasses, "backward", lambda *a: requests.append(a[-1][-1]) or backward(*a))
    modules, x = create_pair(LAYERS["lstm"])[:2], create_leaf(6, 4, 3)
    assert_close(*(torch.autograd.grad(compute_loss(module(x)), x) for module in modules), 1e-9)
    assert_close(*(torch.autograd.grad(compute_loss(module(x)), module.bias_hh_l0) for module in modules), 1e-9)
    assert requests == [False, True]


def test_gradients_of_non_leaf_weights():
    """As in the inner loop of meta-learning. The second result also has such a weight among its outputs."""

    def differentiate(module):
        weights = {name: 2 * weight for name, weight in module.named_parameters()}
        loss, bias = (
            compute_loss(torch.func.functional_call(module, weights, create_leaf(6, 4, 3))),
            weights["bias_ih_l0"],
        )
        inner = torch.autograd.grad(loss, list(weights.values()), retain_graph=True)
        return inner, torch.autograd.grad([loss, bias], bias, [None, torch.ones_like(bias)])

    assert_close(*map(differentiate, create_pair(LAYERS["lstm"])[:2]), 1e-9)


class RandomParametrization(nn.Module):
    """It has state and draws random numbers, so an extra evaluation changes the result."""

    count = 0

    def forward(self, weight):
        self.count += 1
        return nn.functional.dropout(weight, 0.3) * (1 + self.count / 10)


def tie_biases(module, name):
    setattr(module, name.replace("weight", "bias"), getattr(module, name.replace("weight_hh", "bias_ih")))


def transpose_storage(module, name):
    getattr(module, name).data = getattr(module, name).data.T.contiguous().T


WEIGHT_TRANSFORMS = {
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "pruning": lambda module, name: prune.l1_unstructured(module, name, 0.3),
    "custom": lambda module, name: parametrize.register_parametrization(module, name, RandomParametrization()),
    "tied": tie_biases,
    "transposed": transpose_storage,
}


@pytest.mark.parametrize("transform", WEIGHT_TRANSFORMS)
def test_computed_tied_and_strided_weights(transform):
    def apply_transform(module, name):
        WEIGHT_TRANSFORMS[transform](module.double(), name)
        return module

    module, reference, calls = create_pair(lambda: apply_transform(nn.LSTM(3, 5), "weight_hh_l0"))
    for _ in range(2):
        assert_close(compute_gradients(module), compute_gradients(reference), 1e-9)
    *cells, cell_calls = create_pair(lambda: apply_transform(nn.GRUCell(3, 5), "weight_hh"))
    assert_close(*[torch.manual_seed(2) and torch.autograd.grad(*unroll_cell(cell)) for cell in cells], 1e-9)
    assert (calls, cell_calls) == ({"pylstm": 2}, {"pylstm": 5})


@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_integer_precision_leaves_gradients_to_torch(precision):
    module, reference, calls = create_pair(LAYERS["lstm"], torch.float32, precision=precision)
    assert_identical(compute_gradients(module), compute_gradients(reference))
    assert calls == {"gradients": 1}


def test_single_step_needs_32_rows_by_default(module_class):
    *modules, calls = create_pair(lambda: module_class(3, 5), precision=None)
    for row_count in (31, 32, 31):
        x = create_leaf(1, row_count, 3) if issubclass(module_class, nn.RNNBase) else create_leaf(row_count, 3)
        assert_close(*(torch.autograd.grad(compute_loss(m(x)), [x, *m.parameters()]) for m in modules), 1e-9)
    assert calls == {"too few rows to repay packing": 2, "pylstm": 1}


def test_invalid_arguments_raise_torch_errors():
    module, reference, calls = create_pair(LAYERS["lstm"])
    x, h = create_leaf(6, 4, 3), create_leaf(1, 4, 5)
    cases = [(x.float(),), (x[..., :2],), (x[None],), (x[:0],), (x, (h, h[:, :3])), (x, (h[0], h[0])), (x, (h, None))]
    for arguments in cases:
        module(x)
        assert_same_error(module, reference, *arguments)
    assert calls["pylstm"] == len(cases)


class Forecaster(nn.Module):
    def __init__(self, layer_class=nn.LSTM):
        super().__init__()
        self.rnn, self.head = layer_class(2, 12, 2, batch_first=True, dropout=0.1), nn.Linear(12, 1)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])[:, 0]


def train_model(model, step_count, seed=0):
    torch.manual_seed(seed)
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(step_count):
        x = torch.randn(8, 4, 2)
        loss = nn.functional.mse_loss(model(x), x[:, 0, 0] + x[:, -1, 1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize(("layer_class", "frozen"), [(nn.LSTM, False), (nn.GRU, True)])
def test_training_follows_the_loss_of_torch(layer_class, frozen):
    model = copy.deepcopy(reference := Forecaster(layer_class))
    calls, x = accelerate(model, frozen=frozen).calls["rnn"], torch.randn(40, 4, 2)
    with torch.no_grad():
        model(x)
    losses = train_model(model, 150)
    assert_close(losses, train_model(reference, 150), 1e-3)
    assert losses[-20:].mean() < losses[:20].mean() / 3
    with torch.no_grad():
        assert_close(model.eval()(x), reference.eval()(x), 1e-3)
    assert calls == {"pylstm": 152}


def train_rank(rank, directory):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = copy.deepcopy(reference := Forecaster())
    calls = accelerate(model).calls["rnn"]
    for each in (model, reference):
        train_model(DistributedDataParallel(each), 5, seed=rank)
    assert calls == {"pylstm": 5}
    torch.save([list(each.state_dict().values()) for each in (model, reference)], f"{directory}/{rank}.pt")
    torch.distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_rank, (tmp_path,), 2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_identical(first[0], second[0])
    assert_close(*first, 1e-4)
