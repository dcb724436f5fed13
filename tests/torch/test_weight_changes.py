"""Inference runs on a packed copy of the weights, which must follow every change."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from pylstm.torch import accelerate
from tests.compare import assert_close
from tests.torch.common import IGNORE_TORCH_WARNINGS, accelerate_copy, get_recurrent_weight_name

pytestmark = [pytest.mark.usefixtures("no_grad"), IGNORE_TORCH_WARNINGS]
BACKOFF_FACTOR = "pylstm.torch.cpu.weight_cache._REPACK_BACKOFF_FACTOR"


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(BACKOFF_FACTOR, 0)


def step_optimizer(module, **options):
    for weight in module.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.SGD(module.parameters(), 0.1, **options).step()


def replace_parameter(module):
    name, weight = next(module.named_parameters())
    setattr(module, name, nn.Parameter(weight + 1))


def assign_data_twice(module):
    """The second allocation can reuse the original address."""
    weight = next(module.parameters())
    for _ in range(2):
        weight.data = weight.data + 1


def transpose_in_place(module):
    weight = next(module.parameters())
    weight.data = weight.data.view(3, -1).T


def negate_lazily(module):
    weight = next(module.parameters())
    weight.data = torch._neg_view(weight.data)


TRACKED_EDITS = {
    "optimizer": step_optimizer,
    "fused optimizer": lambda m: step_optimizer(m, fused=True),
    "load_state_dict": lambda m: m.load_state_dict({k: -v for k, v in m.state_dict().items()}),
    "assign": lambda m: m.load_state_dict({k: -v for k, v in m.state_dict().items()}, assign=True),
    "in place": lambda m: next(m.parameters()).mul_(2),
    "new data": assign_data_twice,
    "new parameter": replace_parameter,
}
UNTRACKED_EDITS = {
    "through data": lambda m: next(m.parameters()).data.mul_(2),
    "through numpy": lambda m: list(m.parameters())[-1].numpy()[-1:].fill(3),
    "new strides": transpose_in_place,
    "negated view": negate_lazily,
}
EDITS = TRACKED_EDITS | UNTRACKED_EDITS


@pytest.mark.parametrize(("edit", "frozen"), [(e, False) for e in EDITS] + [(e, True) for e in TRACKED_EDITS])
def test_detects_changed_weights(module_class, edit, frozen):
    (module, reference, calls), x = accelerate_copy(module_class(3, 5), frozen=frozen), torch.randn(2, 3)
    before = module(x)
    EDITS[edit](module), EDITS[edit](reference)
    assert_close(module(x), reference(x))
    assert not torch.allclose(module(x)[0], before[0], atol=1e-3)
    assert calls["pylstm"] == (1 if edit == "negated view" else 3)


def test_frozen_skips_the_byte_comparison(module_class):
    (module, reference, _), x = accelerate_copy(module_class(3, 5), frozen=True), torch.randn(2, 3)
    module(x)
    EDITS["through data"](module)
    assert_close(module(x), reference(x))


def test_frozen_detects_load_state_dict_into_inference_tensors(module_class):
    with torch.inference_mode():
        module, reference, x = module_class(3, 5), module_class(3, 5), torch.randn(2, 3)
        calls = accelerate(module, frozen=True).calls[""]
        module(x)
        module.load_state_dict(reference.state_dict())
        assert_close(module(x), reference(x))
    assert calls == {"pylstm": 2}


@pytest.mark.parametrize("frozen", [False, True])
def test_functional_call_uses_the_given_weights(module_class, frozen):
    (module, reference, calls), x = accelerate_copy(module_class(5, 5), frozen=frozen), torch.randn(2, 5)
    for weights in ({}, dict(module_class(5, 5).named_parameters()), {}):
        assert_close(*[torch.func.functional_call(each, weights, x) for each in (module, reference)])
    assert calls == {"pylstm": 3}


def test_compares_every_element():
    module, reference, calls = accelerate_copy(nn.LSTM(2, 2, 2, bidirectional=True, proj_size=1).double())
    x = torch.randn(3, 2).double()
    for weights in zip(module.parameters(), reference.parameters(), strict=True):
        for index in range(weights[0].numel()):
            for weight in weights:
                weight.data.view(-1)[index] += 0.01
            assert_close(module(x), reference(x))
    assert list(calls) == ["pylstm"]


@pytest.mark.parametrize(("precision", "pack_count"), [(None, 3), ("int16", 10)])
def test_backs_off_from_weights_that_keep_changing(module_class, precision, pack_count, monkeypatch):
    monkeypatch.setattr(BACKOFF_FACTOR, 1e9)
    (module, reference, calls), x = accelerate_copy(module_class(3, 5), precision=precision), torch.randn(2, 3)
    for _ in range(10):
        step_optimizer(module), step_optimizer(reference)
        assert_close(module(x), reference(x))
    assert (calls["pylstm"], calls["weights that keep changing"]) == (pack_count, 10 - pack_count)
    monkeypatch.setattr("pylstm.torch.cpu.weight_cache.time.monotonic", lambda: 1e30)
    module(x)
    assert calls["pylstm"] == pack_count + 1


class CountingParametrization(nn.Module):
    """Its result shows how often it has been evaluated."""

    count = 0

    def forward(self, weight):
        self.count += 1
        return weight + self.count / 50


REPARAMETRIZATIONS = {
    "weight norm hook": nn.utils.weight_norm,
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "pruning": lambda module, name: prune.l1_unstructured(module, name, 0.5),
    "stateful": lambda module, name: parametrize.register_parametrization(module, name, CountingParametrization()),
}


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("method", REPARAMETRIZATIONS)
def test_computed_weights_match_torch(module_class, method, frozen):
    (module, reference, calls), x = accelerate_copy(module_class(3, 5), frozen=frozen), torch.randn(2, 3)
    module(x)
    for each in (module, reference):
        torch.manual_seed(1)
        REPARAMETRIZATIONS[method](each, get_recurrent_weight_name(each))
    for _ in range(2):
        assert_close(module(x), reference(x))
        for each in (module, reference):
            list(each.parameters())[-1].add_(0.3)
    if parametrize.is_parametrized(module):
        assert_close(copy.deepcopy(module)(x), copy.deepcopy(reference)(x))
        for each in (module, reference):
            parametrize.remove_parametrizations(each, get_recurrent_weight_name(each))
    assert_close(module(x), reference(x))
    assert calls == {"pylstm": 4}


def test_edited_flat_weights_match_torch():
    """Some weight-drop wrappers write to this list."""
    (module, reference, _), x = accelerate_copy(nn.GRU(3, 5), frozen=True), torch.randn(2, 3)
    module(x)
    for each in (module, reference):
        each._flat_weights[1] = 2 * each.weight_hh_l0
    assert_close(module(x), reference(x))


@pytest.mark.parametrize("is_packed", [True, False])
@pytest.mark.parametrize(
    "attributes", [{"num_layers": 1}, {"num_layers": 3}, {"bias": False}, {"num_layers": 1, "bidirectional": True}]
)
def test_edited_attributes_match_torch(attributes, is_packed):
    (module, reference, _), x = accelerate_copy(nn.LSTM(5, 5, 2).double()), torch.randn(4, 2, 5).double()
    if is_packed:
        module(x)
    vars(module).update(attributes), vars(reference).update(attributes)
    try:
        expected = reference(x)
    except (RuntimeError, IndexError) as error:
        with pytest.raises(type(error)):
            module(x)
    else:
        assert_close(module(x), expected)
