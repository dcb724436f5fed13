"""TorchScript files, which current torch can no longer write. golden/make_torchscript.py made them."""

import numpy as np
import pytest

import pylstm
from tests.compare import assert_close
from tests.formats.common import GOLDEN, assert_rejected, assert_same_weights, get_entry_names

DIRECTORY = GOLDEN / "torchscript"
EXPECTED = dict(np.load(DIRECTORY / "expected.npz"))


def get_path(name):
    return DIRECTORY / f"{name}.pt"


def read_original(name):
    prefix = f"{name}/"
    return pylstm.read({key.removeprefix(prefix): array for key, array in EXPECTED.items() if key.startswith(prefix)})


@pytest.mark.parametrize("name", sorted({key.partition("/")[0] for key in EXPECTED} - {"x"}))
def test_reads_original_tensors_without_confirmation(name):
    assert_same_weights(pylstm.read(get_path(name)), read_original(name))


@pytest.mark.parametrize("method", ["scripted", "traced"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_records_batch_first(method, kind):
    name = f"{method}_{kind}_batch_major"
    assert get_entry_names(get_path(name)) == ["rnn"]
    assert_close(pylstm.load(get_path(name))(EXPECTED["x"])[0], EXPECTED[f"{name}/y"])


@pytest.mark.parametrize(
    "name", [f"{method}_{kind}_time_major" for method in ("scripted", "traced") for kind in ("lstm", "gru")]
)
def test_time_major_module_is_not_run_batch_first(name):
    layer = pylstm.load(get_path(name))
    assert_close(layer(EXPECTED["x"], time_major=True)[0], EXPECTED[f"{name}/y"])
    with pytest.raises(pylstm.InputError, match="time_major"):
        layer(EXPECTED["x"])


def test_trace_of_packed_input_does_not_record_axis_order():
    with pytest.raises(pylstm.InputError, match="time_major"):
        pylstm.load(get_path("traced_packed"))(EXPECTED["x"])


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("hook_traced_lstm", "with the operator mul"),
        ("hook_traced_lstmcell", "with the operator mul"),
        ("hook_traced_grucell", "with the operator tanh"),
        ("hook_scripted_grucell", "halve_output"),
    ],
)
def test_hook_requires_confirmation(name, hook):
    assert_rejected(get_path(name), f"its hook {hook} does not change")
    assert pylstm.read(get_path(name), assume_defaults=True).hidden_size == 2


def test_rejects_module_with_custom_equations():
    assert_rejected(get_path("custom_cell"), "CustomGateCell, whose own forward", assume_defaults=True)
    assert pylstm.read(pylstm.read_tensors(get_path("custom_cell"))).hidden_size == 2


def test_rejects_frozen_module():
    assert_rejected(get_path("frozen"), "a frozen .* before torch.jit.freeze")


@pytest.mark.filterwarnings("ignore")
def test_reads_live_module():
    name = "traced_lstm_batch_major"
    module = pytest.importorskip("torch").jit._serialization.load(get_path(name))
    assert_same_weights(pylstm.read(module), read_original(name))
