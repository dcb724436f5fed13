"""The rule that selects an implementation, the first-use check, and the host cost of a call."""

import pytest

import pylstm
from pylstm.engines.gpu.backends import CupyBackend
from pylstm.engines.gpu.kernels.launch import GpuProperties
from pylstm.engines.gpu.persistent import CallShape, CellConfig, prepare_layer
from pylstm.engines.gpu.persistent.dispatch import choose_kernels
from pylstm.kind import Kind
from pylstm.support import cuda
from tests import models
from tests.gpu.checks import check_call, check_gradients, load_on_gpu, pop_forward_calls

H200, A100 = GpuProperties((9, 0), 132, 227 << 10), GpuProperties((8, 0), 108, 163 << 10)
T4 = GpuProperties((7, 5), 40, 64 << 10)


@pytest.fixture(autouse=True)
def _use_default_rule(machine, force_engine):
    force_engine("")


def describe_choice(gpu, hidden_size, batch, dtype="float32", forced_engine=None, directions=1, **options):
    shape = CallShape(CellConfig(Kind.LSTM, hidden_size, dtype), hidden_size, directions, batch, **options)
    choice = choose_kernels(gpu, shape, forced_engine)
    if choice is None or choice.forward is None:
        return choice and "step"
    return f"{choice.forward.exchange.name.lower()} of {choice.forward.blocks}" + ", mma" * choice.forward.tensor_cores


@pytest.mark.parametrize(
    ("gpu", "hidden_size", "batch", "options", "expected"),
    [
        (H200, 64, 100_000, {}, "block of 1"),
        (H200, 128, 256, {}, "cluster of 8"),
        (H200, 256, 1, {}, "cluster of 16"),
        (H200, 256, 256, {}, "global of 8"),  # fewer waves than clusters
        (H200, 512, 1, {}, "global of 64"),
        (H200, 512, 128, {}, "global of 32"),
        (H200, 512, 129, {}, None),
        (H200, 512, 129, {"forced_engine": "persistent"}, "global of 32"),
        (H200, 512, 129, {"has_cudnn": False}, "global of 32"),
        (H200, 512, 65, {"allow_tf32": True}, None),
        (H200, 1024, 4, {"directions": 2}, "global of 128"),
        (H200, 1025, 1, {"forced_engine": "persistent"}, None),
        (H200, 8, 1, {"forced_engine": "cudnn"}, None),
        (H200, 8, 1, {"dtype": "float64"}, None),
        (H200, 8, 1, {"dtype": "bfloat16"}, None),
        (H200, 256, 8, {"dtype": "float16"}, "cluster of 8, mma"),
        (H200, 768, 16, {"dtype": "float16"}, "global of 24, mma"),
        (H200, 768, 16, {"dtype": "float16", "static_cudnn": True}, None),
        (H200, 1024, 1, {"dtype": "float16"}, None),
        (H200, 128, 64, {"single_step": True}, "step"),
        (H200, 1024, 1024, {"single_step": True}, None),
        (H200, 64, 32, {"training": True}, "block of 1"),
        (H200, 128, 32, {"training": True}, None),
        (H200, 128, 32, {"training": True, "forced_engine": "persistent"}, "cluster of 2"),
        (A100, 256, 1, {}, "global of 16"),
        (A100, 1024, 1, {}, None),
        (T4, 256, 1, {"dtype": "float16"}, "global of 16"),
    ],
    ids=str,
)
def test_selection_rule(gpu, hidden_size, batch, options, expected):
    assert describe_choice(gpu, hidden_size, batch, **options) == expected


def test_engine_name_follows_the_batch(machine):
    machine.capability, machine.multiprocessors = "80", 3
    model = load_on_gpu(models.make_model(3, 65))
    assert model.engine == "persistent" and not machine.counts["compile"]
    for batch, name in [(40, "cuDNN 9.19.0"), (1, "persistent")]:
        check_call(model, models.random_normal(batch, 2, 3))
        assert model.engine == name
    assert machine.counts["compile"] == 1


def test_rejects_unknown_engine_name(force_engine):
    force_engine("persistant")
    with pytest.raises(pylstm.InputError, match=r"PYLSTM_GPU_ENGINE must be .* but it is 'persistant'"):
        load_on_gpu(models.make_cell_k())


@pytest.mark.parametrize(
    ("training", "correct_code", "faulty_code"),
    [
        (False, "h = new_h, c = new_c;", "h = new_h;"),
        (True, "dh += product;", "dh += 0.9f * product;"),
        (False, None, None),
    ],
    ids=["wrong forward", "wrong backward", "failed launch"],
)
def test_faulty_kernel_falls_back_to_cudnn(machine, training, correct_code, faulty_code):
    machine.fails_launches = correct_code is None
    machine.edit_source = lambda source: source.replace(correct_code, faulty_code) if correct_code else source
    model = load_on_gpu(models.make_model(3, 5))
    with pytest.warns(RuntimeWarning, match="LSTM kernel for hidden_size=5 failed its first-use check") as warnings:
        for _ in range(2):
            check_gradients(model) if training else check_call(model, models.random_normal(2, 4, 3))
    assert len(warnings) == 1 and machine.calls


def test_unchecked_kernel_is_not_used_during_capture(machine):
    backend = CupyBackend(load_on_gpu(models.make_cell_k()).executor.device)
    shape, layers = CallShape(CellConfig(Kind.LSTM, 5), 3, 1, 2), []
    for machine.is_capturing in (True, False, True):
        layers.append(prepare_layer(backend, shape))
    assert layers[0] is None and layers[1] is layers[2] is not None


def test_out_of_memory_falls_back_to_split_cudnn_calls(machine):
    model = load_on_gpu(models.make_model(3, 5, 2))
    machine.largest_block = 15_000
    check_call(model, models.random_normal(8, 40, 3), models.random_state(model.weights, 8))
    assert len(pop_forward_calls(machine, "steps")) > 1


@pytest.mark.parametrize(
    ("shape", "direction", "layout", "expected"),
    [
        ((3, 9, 3), "both", {}, {"product": 1, "launch": 1}),
        ((3, 9, 3), "both", {"lengths": [4, 9, 6]}, {"upload": 1, "product": 1, "launch": 1}),
        ((3, 1, 3), "forward", {}, {"launch": 1}),
    ],
    ids=["dense", "padded", "step"],
)
def test_operations_of_a_warm_call(machine, shape, direction, layout, expected):
    model, x = load_on_gpu(models.make_model(3, 5, 1, direction)), cuda.get_cupy().asarray(models.random_normal(*shape))
    for _ in range(2):
        machine.counts.clear()
        model(x, **layout)
    assert +machine.counts == expected


def test_fused_portable_step_is_one_product_and_one_launch(machine, force_engine):
    force_engine("cudnn")
    model, totals = load_on_gpu(models.make_model(3, 5, peepholes=True)), []
    for T in (5, 15):
        machine.counts.clear()
        model(models.random_normal(2, T, 3), lengths=[T, 1])
        totals.append(machine.counts.copy())
    assert totals[1] - totals[0] == {"product": 10, "launch": 10}
