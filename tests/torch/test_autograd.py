"""torch's autograd features work on an accelerated module."""

import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from pylstm.torch import enable
from tests.compare import assert_close, assert_identical
from tests.torch.common import (
    CELLS,
    IGNORE_TORCH_WARNINGS,
    INPUT_FORMS,
    LAYERS,
    compute_gradients,
    compute_loss,
    create_inputs,
    create_leaf,
    create_pair,
    flatten_result,
    unroll_cell,
)

pytestmark = IGNORE_TORCH_WARNINGS


def test_hooks_receive_the_values_of_torch():
    observations = []
    for module in create_pair(LAYERS["bidirectional gru"])[:2]:
        events = []
        module.register_forward_hook(lambda _, arguments, result: (2 * result[0], result[1]))
        module.register_full_backward_hook(lambda _, inputs, outputs, events=events: events.append((inputs, outputs)))
        module.weight_hh_l0.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        module.weight_hh_l0.register_post_accumulate_grad_hook(lambda weight, events=events: events.append(weight.grad))
        observations.append((compute_gradients(module), sorted(events, key=lambda event: isinstance(event, tuple))))
    assert len(observations[0][1]) == 2
    assert_close(*observations, 1e-9)


def test_retain_graph_is_deterministic_and_the_tape_is_freed_without_it():
    module, saved = create_pair(LAYERS["stack"], torch.float32)[0], []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(weakref.ref(t := t.detach().clone())) or t, lambda t: t
    ):
        y = module(create_leaf(4, 6, 3, dtype=torch.float32))[0]
    first = torch.autograd.grad(y.sum(), list(module.parameters()), retain_graph=True)
    assert_identical(torch.autograd.grad(y.sum(), list(module.parameters())), first)
    assert saved and all(reference() is None for reference in saved)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        y.sum().backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("form", ["dense", "packed"])
def test_checkpointing_with_dropout(form, use_reentrant):
    module, reference, calls = create_pair(LAYERS["stack"], torch.float32)
    actual = compute_gradients(module, form, lambda f, *leaves: checkpoint(f, *leaves, use_reentrant=use_reentrant))
    assert_close(actual, compute_gradients(reference, form), 2e-5)
    assert list(calls) == ["pylstm"]


@pytest.mark.parametrize("covered_pass", ["forward", "backward"])
@pytest.mark.parametrize("context", ["dispatch mode", "enable"])
def test_checkpointing_under_a_context_that_covers_one_pass(module_class, context, covered_pass):
    accelerated, reference, _ = create_pair(lambda: module_class(3, 3))
    module, x = reference if context == "enable" else accelerated, create_leaf(40, 3)

    def open_context(current_pass):
        if current_pass != covered_pass:
            return nullcontext()
        return enable() if context == "enable" else FlopCounterMode(display=False)

    def run_twice(module, x):
        return compute_loss(module(flatten_result(module(x))[0]))

    with open_context("forward"):
        loss = checkpoint(run_twice, module, x, use_reentrant=False)
    with open_context("backward"):
        actual = [torch.autograd.grad(loss, list(module.parameters()), retain_graph=True) for _ in range(2)]
    assert_close(actual, [torch.autograd.grad(run_twice(reference, x), list(reference.parameters()))] * 2, 1e-9)


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0"])
def test_modifying_a_saved_weight_between_the_passes_raises(name):
    for module in create_pair(LAYERS["lstm"])[:2]:
        y = module(create_leaf(6, 4, 3))[0]
        getattr(module, name).detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.parametrize("name", ["weight_ih_l0", "bias_hh_l0"])
def test_modifying_an_unsaved_weight_between_the_passes_is_allowed(name):
    modules, losses = create_pair(LAYERS["lstm"])[:2], []
    for module in modules:
        losses.append(compute_loss(module(create_leaf(6, 4, 3).detach())))
        getattr(module, name).detach().mul_(2)
    gradients = [
        torch.autograd.grad(*pair, retain_graph=True)
        for pair in zip(losses, [[*m.parameters()] for m in modules], strict=True)
    ]
    assert_close(*gradients, 1e-9)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):  # this would need the old values
        torch.autograd.grad(losses[0], modules[0].weight_hh_l0, create_graph=True)


REBINDINGS = {
    "data": lambda module: vector_to_parameters(2 * parameters_to_vector(module.parameters()), module.parameters()),
    "float": nn.Module.float,
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("rebinding", REBINDINGS)
def test_rebinding_weight_data_between_the_passes_keeps_the_gradients(module_class, rebinding, create_graph):
    module, reference, _ = create_pair(lambda: module_class(3, 5))
    x = create_leaf(6, 3)
    losses = [compute_loss(each(x)) for each in (module, reference)]
    with torch.no_grad():
        REBINDINGS[rebinding](module)
    assert_close(*(torch.autograd.grad(loss, x, retain_graph=True, create_graph=create_graph) for loss in losses), 1e-9)
    for loss in losses:
        loss.backward()
    assert_close(*([weight.grad for weight in each.parameters()] for each in (module, reference)), 1e-6)


def test_in_place_residual_with_constant_weights(module_class):
    gradients = []
    for module in create_pair(lambda: module_class(3, 3).requires_grad_(False))[:2]:
        leaf = create_leaf(6, 3)
        x = 2 * leaf
        x += flatten_result(module(x))[0]
        gradients.append(compute_penalty_gradients(x.square().sum(), [leaf]))
    assert_close(*gradients, 1e-9)


@pytest.mark.parametrize(("batch_size", "is_trainable"), [(1, False), (4, True)])
def test_in_place_residual_on_batch_first_input(batch_size, is_trainable):
    gradients = []
    for module in create_pair(lambda: nn.GRU(3, 3, batch_first=True).requires_grad_(is_trainable))[:2]:
        leaf = create_leaf(batch_size, 6, 3)
        x = 2 * leaf
        x += module(x)[0]
        gradients.append(torch.autograd.grad(x.square().sum(), leaf))
    assert_close(*gradients, 1e-9)


def test_results_may_be_modified_in_place():
    def run(function, *leaves):
        return [part.relu_() for part in function(*leaves)]

    assert_close(*(compute_gradients(module, run=run) for module in create_pair(LAYERS["gru"])[:2]), 1e-9)


def test_gradients_are_resizable():
    module = create_pair(LAYERS["lstm"])[0]
    leaves, build_arguments = create_inputs(module)
    for gradient in torch.autograd.grad(
        compute_loss(module(*build_arguments(*leaves))), [*leaves, *module.parameters()]
    ):
        assert gradient.resize_(1000).shape == (1000,)


def test_zero_gradient_without_storage():
    def run(function, *leaves):
        y, h, c = function(*leaves)
        return y.sgn(), h.sgn(), c

    assert_close(*(compute_gradients(module, run=run) for module in create_pair(LAYERS["lstm"])[:2]), 1e-9)


def compute_penalty_gradients(loss, leaves):
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    return first, torch.autograd.grad(sum(part.square().sum() for part in first), leaves)


@pytest.mark.parametrize("form", INPUT_FORMS)
@pytest.mark.parametrize("name", ["stack", "projection", "gru"])
def test_second_derivatives(name, form):
    gradients = []
    for module in create_pair(LAYERS[name])[:2]:
        leaves, build_arguments = create_inputs(module, form)
        torch.manual_seed(1)
        loss = compute_loss(module(*build_arguments(*leaves)))
        gradients.append(compute_penalty_gradients(loss, [*leaves, *module.parameters()]))
    assert_close(*gradients, 1e-9)


@pytest.mark.parametrize("name", CELLS)
def test_second_derivatives_where_the_state_depends_on_the_weights(name):
    assert_close(*(compute_penalty_gradients(*unroll_cell(cell)) for cell in create_pair(CELLS[name])[:2]), 1e-9)


def test_torch_func_and_batched_gradients():
    module, reference, calls = create_pair(LAYERS["lstm"])
    x = create_leaf(3, 2, 3)

    def differentiate(module):
        def compute_functional_loss(weights):
            return torch.func.functional_call(module, weights, x)[0].square().sum()

        scaled = {name: 2 * weight for name, weight in module.named_parameters()}
        return (
            list(torch.func.grad(compute_functional_loss)(scaled).values()),
            torch.func.jacfwd(lambda x: module(x)[0])(x),
            torch.autograd.grad(compute_functional_loss(scaled), list(module.parameters())),
            torch.autograd.functional.jacobian(lambda x: module(x)[0], x, vectorize=True),
        )

    assert_close(differentiate(module), differentiate(reference), 1e-9)
    assert calls == {"tracing": 2, "pylstm": 2}


@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU])
def test_per_sample_gradients(layer_class):
    modules, x = create_pair(lambda: layer_class(3, 5, batch_first=True))[:2], create_leaf(4, 6, 3)
    for module in modules:
        module(x)
        call_for_per_sample_grads(module, batch_size=len(x))(x)[0].sum().backward()
    assert_close(*([weight.grad_sample for weight in module.parameters()] for module in modules))


def test_compiled_training_step():
    module, reference, calls = create_pair(LAYERS["lstm"])
    assert_close(torch.compile(compute_gradients, backend="eager")(module), compute_gradients(reference), 1e-9)
    assert calls == {"pylstm": 1}
