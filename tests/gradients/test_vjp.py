"""`vjp` on every engine: against torch's gradients, and against finite differences of the float64 loop."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import pylstm
from pylstm.cell import Layer
from pylstm.runtime.state import flatten_arrays, map_arrays
from tests import models, oracle
from tests.compare import assert_close, assert_identical, to_numpy
from tests.core.forms import compute_offsets
from tests.gradients.common import flatten_gradients

CELLS = {"lstm": {}, "projection": {"P": 5}, "gru": {"kind": "gru"}}
LENGTHS = [4, 0, 7, 1, 7]


@pytest.fixture(params=CELLS)
def options(request):
    return {**CELLS[request.param], "dtype": np.float64}


def generate_normal(*shape, seed=0):
    return models.random_normal(*shape, seed=seed, dtype=np.float64)


def compute_torch_gradients(weights, x, state, dy, dstate):
    """What `backward` should return for dense, batch-major x."""
    reference_module = models.to_torch_module(weights).requires_grad_()
    x, state = (map_arrays(lambda a: torch.tensor(a, dtype=torch.float64, requires_grad=True), v) for v in (x, state))
    torch.autograd.backward(
        flatten_arrays(reference_module(x, state)), [torch.tensor(a).double() for a in flatten_arrays((dy, dstate))]
    )
    return x.grad, map_arrays(lambda part: part.grad, state), [tensor.grad for tensor in reference_module.parameters()]


@pytest.mark.parametrize(("direction", "layers", "biases"), [("forward", 3, 2), ("both", 2, 2), ("both", 1, 0)])
def test_gradients_match_torch(engine, options, direction, layers, biases):
    weights = models.make_model(3, 19, layers, direction, biases=biases, **options)
    x, dy = generate_normal(4, 6, 3), generate_normal(4, 6, weights.output_size)
    state, dstate = (models.random_state(weights, 4, seed=seed, dtype=np.float64) for seed in (1, 2))
    expected = compute_torch_gradients(weights, x, state, dy, dstate)
    for precision, tolerance in (("float64", 1e-9), ("float32", 2e-5)):
        lstm = engine.load(weights, precision=precision)
        y, last, backward = lstm.vjp(engine.to_device(x), state)
        assert_close((y, last), lstm(x, state))
        assert_close(flatten_gradients(backward(engine.to_device(dy), dstate)), expected, tolerance)


def check_finite_differences(engine, weights, x, state, **layout):
    """Along a random direction in x, in the state and in each tensor, the loss changes as the gradient says."""
    y, final_state, backward = engine.load(weights, precision="float64").vjp(x, state, **layout)
    dy, dstate = (
        generate_normal(*y.shape, seed=5),
        map_arrays(lambda part: generate_normal(*part.shape, seed=6), final_state),
    )
    gradients = backward(np.where(y == 0, np.nan, dy), dstate)  # padding is never read

    def check_direction(gradient, value, run):
        direction = generate_normal(*value.shape, seed=7)
        losses = [
            sum(
                (a * b).sum()
                for a, b in zip(
                    flatten_arrays(run(value + step * direction)), flatten_arrays((dy, dstate)), strict=True
                )
            )
            for step in (1e-6, -1e-6)
        ]
        assert gradient.shape == value.shape
        assert (gradient * direction).sum() == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-6, rel=1e-6)

    def run_with_tensor(cell, name, value):
        layers = [
            replace(L, cells=[replace(c, **{name: value}) if c is cell else c for c in L.cells]) for L in weights.layers
        ]
        return oracle.run_reference(pylstm.Weights(layers), x, state, **layout)

    def run_with_state(part, value):
        return oracle.run_reference(
            weights, x, map_arrays(lambda other: value if other is part else other, state), **layout
        )

    check_direction(gradients.x, x, lambda value: oracle.run_reference(weights, value, state, **layout))
    for gradient, part in (
        zip(flatten_arrays(gradients.state), flatten_arrays(state), strict=True) if state is not None else ()
    ):
        check_direction(gradient, part, lambda value, part=part: run_with_state(part, value))
    for cell, cell_gradients in zip(weights.cells, gradients.weights, strict=True):
        assert list(cell_gradients) == list(cell.tensors)
        for name, tensor in cell.tensors.items():
            check_direction(
                cell_gradients[name], tensor, lambda value, cell=cell, name=name: run_with_tensor(cell, name, value)
            )
    return gradients


def test_masks_resets_and_lengths_in_layers_of_any_width_and_direction(engine, options):
    weights = models.make_model(3, [6, 9, 7], direction=["reverse", "both", "forward"], **options)
    rng = np.random.default_rng(3)
    mask, reset = rng.random((5, 8)) < 0.8, rng.random((5, 8)) < 0.25
    reset[0, 0] = True
    skipped = ~mask | (np.arange(8) >= np.array(LENGTHS)[:, None])
    x = np.where(skipped[..., None], np.nan, generate_normal(5, 8, 3))
    state = models.random_state(weights, 5, dtype=np.float64)
    gradients = check_finite_differences(engine, weights, x, state, lengths=LENGTHS, mask=mask, reset=reset)
    assert not gradients.x[skipped].any()


@pytest.mark.parametrize("merge", ["sum", "mul", "ave"])
def test_merges_and_a_flipped_output(engine, merge):
    flipped = Layer(models.make_cell(4, 6, reverse=True, biases=1, dtype=np.float64).cells, flip_output=True)
    merged = models.make_model(3, 4, 1, "both", merge=merge, dtype=np.float64)
    check_finite_differences(
        engine, pylstm.Weights([*merged.layers, flipped]), generate_normal(5, 8, 3), None, lengths=LENGTHS
    )


def test_directions_of_different_widths(engine):
    weights = pylstm.bidirectional(
        models.make_cell(3, 20, P=4, dtype=np.float64), models.make_cell(3, 6, dtype=np.float64)
    )
    check_finite_differences(
        engine, weights, generate_normal(2, 3, 3), models.random_state(weights, 2, dtype=np.float64)
    )


@pytest.mark.parametrize("passed_parts", ["none", "h", "both"])
def test_a_stored_initial_state_has_a_gradient_only_where_it_is_used(engine, passed_parts):
    cell = replace(
        models.make_cell(3, 4, dtype=np.float64).cells[0], initial_h=generate_normal(4), initial_c=generate_normal(2, 4)
    )
    weights = pylstm.Weights([Layer([cell])])
    h, c = models.random_state(weights, 2, dtype=np.float64)
    if passed_parts != "h":
        check_finite_differences(engine, weights, generate_normal(2, 3, 3), (h, c) if passed_parts == "both" else None)
        return
    y, _, backward = engine.load(weights).vjp(generate_normal(2, 3, 3), (h, None))
    gradients = backward(y)
    assert not gradients.weights[0]["initial_h"].any()
    assert_identical(gradients.weights[0]["initial_c"], gradients.state[1][0])


def test_every_input_form_gives_the_same_gradients_in_its_own_form(engine, options):
    lstm = engine.load(models.make_model(3, 6, 1, "both", **options), precision="float64")
    x, dy = generate_normal(5, 8, 3), generate_normal(5, 8, lstm.weights.output_size)
    xs, dys = ([row[:n] for row, n in zip(block, LENGTHS, strict=True)] for block in (x, dy))
    dx, *other_gradients = flatten_gradients(lstm.vjp(x, lengths=LENGTHS)[2](dy))
    dxs = [row[:n] for row, n in zip(dx, LENGTHS, strict=True)]
    assert_close(flatten_gradients(lstm.vjp(xs)[2](dys)), (dxs, *other_gradients))
    backward = lstm.vjp(np.concatenate(xs), offsets=compute_offsets(xs))[2]
    assert_close(flatten_gradients(backward(np.concatenate(dys))), (np.concatenate(dxs), *other_gradients))
    backward = lstm.vjp(torch.tensor(x).transpose(0, 1), lengths=LENGTHS, time_major=True)[2]
    gradients = flatten_gradients(backward(torch.tensor(dy).transpose(0, 1)))
    assert isinstance(gradients[0], torch.Tensor)
    assert_close(gradients, (dx.swapaxes(0, 1), *other_gradients))
    unbatched = lstm.vjp(xs[2])[2](dys[2])
    assert_close((unbatched.x, unbatched.state), (dxs[2], map_arrays(lambda part: part[:, 2], other_gradients[0])))


def test_backward_is_repeatable_after_arrays_are_overwritten(engine, options):
    weights = models.make_model(3, 6, 2, **options)
    x, state = (
        engine.to_device(generate_normal(2, 5, 3)),
        map_arrays(engine.to_device, models.random_state(weights, 2, dtype=np.float64)),
    )
    y, last, backward = engine.load(weights, precision="float64").vjp(x, state)
    dy, dstate = generate_normal(*y.shape), models.random_state(weights, 2, seed=3)
    first = flatten_gradients(backward(dy, dstate))
    expected = [np.array(to_numpy(array)) for array in flatten_arrays((*first[:2], tuple(first[2])))]
    for array in flatten_arrays((x, state, y, last, *first[:2], tuple(first[2]))):
        array[...] = np.nan
    second = flatten_gradients(backward(dy, dstate))
    assert_identical(flatten_arrays((*second[:2], tuple(second[2]))), expected)


def test_omitted_gradients_are_zero_or_skipped(engine, options):
    weights = models.make_model(3, 6, 2, "both", **options)
    y, last, backward = engine.load(weights).vjp(generate_normal(2, 5, 3))
    complete = backward(np.zeros_like(y), last)
    assert_close(flatten_gradients(backward(None, last)), flatten_gradients(complete))
    only_x, only_weights = backward(None, last, weights=False), backward(None, last, x=False)
    assert only_x.weights is None and only_weights.x is None
    assert_close((only_x.x, *flatten_gradients(only_weights)[1:]), flatten_gradients(complete))


@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 4, 3)])
def test_with_no_steps_the_gradient_of_the_state_passes_through(engine, shape):
    weights = models.make_model(3, 4)
    y, _, backward = engine.load(weights).vjp(np.zeros(shape))
    dstate = models.random_state(weights, shape[0])
    zeros = [np.zeros(tensor.shape) for tensor in weights.cells[0].tensors.values()]
    assert_close(flatten_gradients(backward(y, dstate)), (np.zeros(shape), dstate, zeros))


@pytest.mark.parametrize(
    "option", [{"peepholes": True}, {"activation": "relu"}, {"forget_bias": 1.0}, {"kind": "gru", "reset_after": False}]
)
def test_other_options_are_refused_by_name(engine, option):
    with pytest.raises(pylstm.InputError, match=f"cell 0 has .*{list(option)[-1]}="):
        engine.load(models.make_model(3, 4, **option)).vjp(generate_normal(2, 3))


def test_other_precisions_are_refused_by_name():
    with pytest.raises(pylstm.InputError, match="'int8'"):
        pylstm.LSTM(models.make_model(3, 4), precision="int8").vjp(generate_normal(2, 3))


def test_gradients_of_the_wrong_form_are_refused(engine):
    lstm = engine.load(models.make_model(3, 4))
    with pytest.raises(pylstm.InputError, match=r"dy must be \(2, 5, 4\), like y, but it is \(5, 2, 4\)"):
        lstm.vjp(generate_normal(2, 5, 3))[2](generate_normal(5, 2, 4))
    with pytest.raises(pylstm.InputError, match="dstate must have the form of the state"):
        lstm.vjp(generate_normal(2, 5, 3))[2](None, generate_normal(1, 2, 4))
    with pytest.raises(pylstm.InputError, match="dy must be a list"):
        lstm.vjp([generate_normal(5, 3)])[2](generate_normal(5, 4))
