"""Calls without gradients give torch's results. The first call goes through `forward`, and later ones may skip it."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import pylstm
from pylstm.runtime.state import map_arrays
from tests.compare import assert_close, assert_identical
from tests.torch.common import (
    IGNORE_TORCH_WARNINGS,
    INPUT_FORMS,
    LAYERS,
    ScaledLSTM,
    accelerate_copy,
    assert_same_error,
    create_inputs,
    flatten_result,
    get_recurrent_weight_name,
)

pytestmark = [pytest.mark.usefixtures("no_grad"), IGNORE_TORCH_WARNINGS]


def get_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("layer_class", "options"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"batch_first": True, "bias": False}),
        (nn.LSTM, {"num_layers": 3, "bidirectional": True, "dropout": 0.5}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 2}),
        (nn.LSTM, {"bidirectional": True, "proj_size": 4, "bias": False, "batch_first": True}),
        (nn.GRU, {"bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    ],
)
def test_layers_match_torch_for_every_input_form(layer_class, options, dtype):
    module, reference, calls = accelerate_copy(layer_class(3, 5, **options, dtype=dtype).eval())
    x = torch.randn(4, 4, 6, dtype=dtype)[..., ::2]
    packed = [
        rnn.pack_padded_sequence(x, [4, 2, 2, 1]),
        rnn.pack_padded_sequence(x, [1, 4, 2, 3], enforce_sorted=False),
    ]
    for input in (x, x[:1].contiguous(), x[0], *packed):
        state = map_arrays(torch.randn_like, reference(input)[1])
        for hx in (None, state, list(state) if layer_class is nn.LSTM else state):
            expected, expected_state = reference(input, hx)
            for y, final_state in (module(input=input, hx=hx), module(input, hx)):
                assert type(y) is type(expected) and type(final_state) is type(expected_state)
                assert y.data.dtype == final_state[0].dtype == dtype
                assert_close((y.data, final_state), (expected.data, expected_state))
                assert get_strides(y.data) == get_strides(expected.data)
    assert calls == {"pylstm": 30}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(3,), (1, 3), (4, 3), (0, 3)])
@pytest.mark.parametrize("cell_class", [nn.LSTMCell, nn.GRUCell])
def test_cells_match_torch_for_every_input_form(cell_class, bias, shape):
    module, reference, calls = accelerate_copy(cell_class(3, 5, bias), frozen=True)
    actual = expected = None
    for x in torch.randn(3, *shape):
        actual, expected = module(x, actual), reference(x, expected)
        assert_close(actual, expected)
    assert calls == {"pylstm": 3}


@pytest.mark.parametrize("options", [{"frozen": True}, {"precision": "int8"}, {}])
def test_single_step_of_large_module_runs_on_pylstm_only_with_an_option(module_class, options):
    (module, reference, calls), x = accelerate_copy(module_class(200, 200), **options), torch.randn(1, 200)
    for _ in range(2):
        error = (module(x)[0] - reference(x)[0]).abs().max()
        assert 1e-4 < error < 0.05 if "precision" in options else error < 1e-5
    assert calls == {"pylstm" if options or module_class is nn.LSTM else "too few rows to repay the check": 2}
    module(torch.randn(32, 200))
    assert calls["pylstm"] >= 1


@pytest.mark.parametrize(
    ("module_class", "size", "options", "min_rows"),
    [
        (nn.LSTMCell, 64, {}, 1),
        (nn.LSTMCell, 128, {}, 4),
        (nn.GRUCell, 400, {}, 32),
        (nn.LSTM, 128, {"dtype": torch.float64}, 8),
        (nn.LSTM, 128, {"proj_size": 64}, 4),
    ],
)
def test_row_threshold_grows_with_the_weights(module_class, size, options, min_rows):
    module, reference, calls = accelerate_copy(module_class(size, size, **options))
    for row_count in filter(None, (min_rows, min_rows - 1)):
        x = torch.randn(row_count, size, dtype=options.get("dtype"))
        assert_close(module(x), reference(x))
    assert calls == {"pylstm": 1} | ({"too few rows to repay the check": 1} if min_rows > 1 else {})


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("module_class", [nn.GRU, nn.LSTMCell, nn.GRUCell])
def test_repeated_small_calls_match_torch(module_class, bias):
    module, reference, calls = accelerate_copy(module_class(200, 200, bias=bias))
    x = torch.randn((1, 1, 200) if module_class is nn.GRU else (1, 200))
    state = reference(x)[1] if module_class is nn.GRU else reference(x)
    for arguments in ((x,), (x,), (x, state)):
        assert_identical(module(*arguments), reference(*arguments))
    assert calls == {"too few rows to repay the check": 3}
    for transform in (lambda part: part[..., None], lambda part: part[..., :9], torch.Tensor.double):
        assert_same_error(module, reference, x, map_arrays(transform, state))


def test_cell_accepts_strided_and_negated_arguments():
    module, reference, _ = accelerate_copy(nn.LSTMCell(4, 4))
    x, h, c = torch.randn(3, 4, 4)
    for arguments in ((x.T, (h, c)), (x, (h.T, c[:1].expand(4, 4))), (x, (torch._neg_view(h), c))):
        assert_close(module(*arguments), reference(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", INPUT_FORMS)
@pytest.mark.parametrize("name", ["stack", "gru"])
def test_monte_carlo_dropout_uses_torch_masks(name, form, dtype):
    module, reference, calls = accelerate_copy(LAYERS[name]().to(dtype))
    leaves, build_arguments = create_inputs(module, form)
    results = []
    for each in (module, reference):
        torch.manual_seed(1)
        x, state = build_arguments(*leaves)
        results.append([flatten_result(each(x, state)), flatten_result(each(x)), torch.rand(1)])
    assert_close(*results)
    assert calls == {"pylstm": 2}


def test_report_lists_replaced_and_skipped_modules():
    shared = nn.LSTM(3, 5)
    model = nn.ModuleDict(
        {
            "a": shared,
            "alias": shared,
            "inner": nn.Sequential(nn.LSTMCell(3, 5)),
            "elman": nn.RNN(3, 5),
            "half_lstm": nn.LSTM(3, 5).half(),
            "meta": nn.LSTM(3, 5, device="meta"),
        }
    )
    keys, parameter_ids, text = list(model.state_dict()), list(map(id, model.parameters())), repr(model)
    for _ in range(2):
        report = pylstm.torch.accelerate(model)
        assert (report.replaced, list(report.skipped)) == (["a", "inner.0"], ["elman", "half_lstm", "meta"])
    assert (list(model.state_dict()), list(map(id, model.parameters())), repr(model)) == (keys, parameter_ids, text)
    assert type(shared) is nn.LSTM
    shared(torch.randn(2, 3))
    assert "accelerated a (pylstm: 1)" in str(report) and "skipped half_lstm: its weights are torch.float16" in str(
        report
    )
    pylstm.torch.restore(model)
    shared(torch.randn(2, 3))
    assert report.calls["a"] == {"pylstm": 1} and b"pylstm" not in pickle.dumps(shared)


@pytest.mark.parametrize("precision", ["int4", "float64"])
def test_rejects_unknown_precision(precision):
    with pytest.raises(pylstm.InputError, match="precision"):
        pylstm.torch.accelerate(nn.LSTM(3, 5), precision=precision)
    with pytest.raises(pylstm.InputError, match="precision"):
        pylstm.torch.enable(precision=precision)


def test_follows_dtype_conversions(module_class):
    module, reference, calls = accelerate_copy(module_class(3, 5))
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float32):
        x = torch.randn(2, 3, dtype=dtype)
        y = module.to(dtype)(x)[0]
        assert y.dtype == dtype
        assert_close(y.float(), reference.to(dtype)(x)[0].float())
    assert calls == {"pylstm": 3, "its weights are torch.bfloat16": 1}
    assert module.to("meta")(x.to("meta"))[0].is_meta


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        (torch.ones(2, 4),),
        (torch.ones(2, 2, 2, 3),),
        (torch.ones(0, 2, 3),),
        (torch.ones(()),),
        (torch.ones(2, 3).double(),),
        (torch.ones(2, 3).numpy(),),
        ([torch.ones(2, 3)],),
        (torch.ones(2, 3), (torch.ones(3, 5), torch.ones(3, 5))),
        (torch.ones(1, 3), (torch.ones(1, 5), None)),
        (torch.ones(1, 3), (None, None)),
        (torch.ones(1, 3), (torch.ones(1, 5),)),
        (torch.ones(2, 3), torch.ones(3, 5)),
        (torch.ones(2, 3), None, None),
    ],
)
def test_invalid_arguments_raise_torch_errors(module_class, arguments):
    module, reference, _ = accelerate_copy(module_class(3, 5))
    assert_same_error(module, reference, *arguments)
    module(torch.ones(2, 3))
    assert_same_error(module, reference, *arguments)


@pytest.mark.parametrize("is_grad_enabled", [False, True])
def test_deleted_weight_raises_torch_error(module_class, is_grad_enabled):
    module, reference, _ = accelerate_copy(module_class(3, 5))
    with torch.set_grad_enabled(is_grad_enabled):
        module(x := torch.ones(40, 3))
        for each in (module, reference):
            setattr(each, get_recurrent_weight_name(each), None)
        assert_same_error(module, reference, x)


def test_empty_batch_matches_torch():
    (module, reference, _), x = accelerate_copy(nn.GRU(3, 5)), torch.ones(4, 0, 3)
    assert_close(module(x), reference(x))


def test_arguments_and_weights_stay_resizable(module_class):
    (module, _, calls), x = accelerate_copy(module_class(3, 5)), torch.randn(2, 3)
    module(x)
    assert calls["pylstm"] and all(tensor.untyped_storage().resizable() for tensor in (x, *module.parameters()))


def test_subclass_keeps_its_forward():
    (module, reference, calls), x = accelerate_copy(ScaledLSTM(3, 5)), torch.randn(2, 3)
    for _ in range(2):
        assert_close(module(x), reference(x))
    assert calls == {"pylstm": 2}


OVERRIDES = {
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, arguments: arguments[0] + 1),
    "hook": lambda module: module.register_forward_hook(lambda _, arguments, result: -result[0]),
    "forward": lambda module: setattr(module, "forward", lambda x: type(module).forward(module, -x)),
}


@pytest.mark.parametrize("override", OVERRIDES)
def test_hooks_and_instance_forward_added_after_a_call_run(module_class, override):
    (module, reference, calls), x = accelerate_copy(module_class(3, 5)), torch.randn(2, 3)
    module(x)
    OVERRIDES[override](module), OVERRIDES[override](reference)
    assert_close(module(x), reference(x))
    assert calls == {"pylstm": 2}


def test_global_hook_and_patched_class_forward_run(module_class, monkeypatch):
    (module, reference, _), x = accelerate_copy(module_class(3, 5)), torch.randn(2, 3)
    module(x)
    with nn.modules.module.register_module_forward_pre_hook(lambda _, arguments: -arguments[0]):
        assert_close(module(x), reference(x))
    monkeypatch.setattr(module_class, "forward", lambda self, x: "patched")
    assert module(x) == "patched"


def test_threads_share_a_module():
    module, reference, _ = accelerate_copy(nn.LSTM(32, 64, bidirectional=True).requires_grad_(False))
    batches = torch.randn(8, 20, 8, 32)
    with ThreadPoolExecutor(4) as executor:
        assert_close(list(executor.map(module, batches)), list(map(reference, batches)))


def test_int16_precision_is_used():
    (module, reference, _), x = accelerate_copy(nn.LSTM(128, 128), precision="int16"), torch.randn(9, 128)
    assert 1e-6 < (module(x)[0] - reference(x)[0]).abs().max() < 1e-3
