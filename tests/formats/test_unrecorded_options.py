"""A file that does not record an option that affects the output is rejected until the caller confirms it."""

import numpy as np
import pytest

import pylstm
from tests import models
from tests.formats.common import CASES, assert_rejected, assert_same_weights, get_source_path

FLAX_SOURCE = get_source_path("flax_bidir_train_state")


def make_flax_cell():
    tree = {f"i{gate}": {"kernel": models.random_normal(5, 4)} for gate in "ifgo"}
    return tree | {
        f"h{gate}": {"kernel": models.random_normal(4, 4), "bias": models.random_normal(4)} for gate in "ifgo"
    }


def test_error_lists_unrecorded_options_and_both_remedies():
    message = assert_rejected(FLAX_SOURCE, "does not record")
    for part in ("gate_activation (by default 'sigmoid')", "'tanh'", "merge", "assume_defaults=True", "name each"):
        assert part in message


def test_one_listed_option_accepts_other_defaults():
    assert_same_weights(pylstm.read(FLAX_SOURCE, activation="tanh"), pylstm.read(FLAX_SOURCE, assume_defaults=True))
    assert pylstm.read(FLAX_SOURCE, activation="relu").assumptions == {
        "gate_activation": "sigmoid",
        "activation": "relu",
        "merge": "concat",
    }


@pytest.mark.parametrize("other", [{"cell_clip": 3}, {"format": "flax"}, {"assume_defaults": False}, {"merge": None}])
def test_unlisted_option_does_not_accept_defaults(other):
    assert_rejected(FLAX_SOURCE, "does not record", **other)


def test_inspect_reports_assumptions_without_confirming_them():
    (entry,) = pylstm.inspect(FLAX_SOURCE)
    assert entry.unconfirmed == ("gate_activation", "activation", "merge") and entry.bidirectional
    assert_rejected(entry, "entry assumes gate_activation")
    assert_same_weights(
        pylstm.read(*pylstm.inspect(FLAX_SOURCE, assume_defaults=True)), pylstm.read(FLAX_SOURCE, assume_defaults=True)
    )


def test_bare_cell_needs_no_direction():
    assert "reverse" not in assert_rejected({"params": make_flax_cell()}, "activation")
    assert "reverse" in assert_rejected({"params": {"LSTMCell_0": make_flax_cell()}}, "activation")
    gluon = {name.removeprefix("l0_"): array for name, array in models.make_cell(5, 4).export("mxnet").items()}
    assert "reverse" not in assert_rejected(gluon, "gate_activation")


def test_paddle_rnn_cell_requires_direction():
    assert_rejected(get_source_path("paddle3_gru"), "reverse", name="backwards")


def test_custom_mxnet_cells_require_confirmation():
    weights = models.make_cell(5, 4)
    arrays = {f"arg:{name}": array for name, array in weights.export("mxnet").items()}
    assert_rejected(arrays, "gates in the order i, f, g, o")
    assert_same_weights(pylstm.read(arrays, assume_defaults=True), weights)


def test_sizes_count_as_listed_options():
    weights = pylstm.read(np.ones(12, "f"), format="anakin", input_size=1, hidden_size=1)
    assert weights.assumptions["activation"] == "tanh"
    assert_rejected(np.ones(12, "f"), "Pass input_size", format="anakin", assume_defaults=True)


def test_assume_defaults_has_no_effect_on_complete_file():
    assert_same_weights(
        pylstm.read(get_source_path("torch_basic"), assume_defaults=True), pylstm.read(get_source_path("torch_basic"))
    )
    with pytest.raises(pylstm.InputError, match="assume_defaults must be"):
        pylstm.read(get_source_path("torch_basic"), assume_defaults="no")


@pytest.mark.parametrize(
    ("case", "matching", "mismatched"),
    [
        ("torch_basic", "torch", "onnx keras mxnet npz safetensors"),
        ("torch_safetensors_bf16", "torch safetensors", "pylstm paddle"),
        ("native_version_1", "pylstm safetensors", "torch"),
        ("tfkeras_savedmodel", "keras tensorflow", "torch"),
        ("onnx_layout1", "onnx", "torch tensorflow"),
        ("mxnet_fused_flat", "mxnet", "torch"),
    ],
)
def test_rejects_mismatched_format(case, matching, mismatched):
    for format in matching.split():
        assert pylstm.read(get_source_path(case), **CASES[case]["checks"][0]["load"], format=format).layers
    for format in mismatched.split():
        assert_rejected(
            get_source_path(case), f"format is '{format}', but .* format is '{matching.split()[0]}'", format=format
        )
