"""TensorFlow's checkpoints, and the cells of TensorFlow 1."""

import numpy as np
import pytest

import pylstm
from tests import models
from tests.formats.common import GOLDEN, assert_rejected, copy_case, get_entry_names, get_source_path


def make_cell_tensors(scope, I=5, H=4):
    return {f"{scope}/kernel:0": models.random_normal(I + H, 4 * H), f"{scope}/bias:0": models.random_normal(4 * H)}


def test_tensorflow_scopes():
    stack = {}
    for k, direction in [(0, "fw"), (0, "bw"), (1, "fw"), (1, "bw")]:
        stack |= make_cell_tensors(
            f"stack_bidirectional_rnn/cell_{k}/bidirectional_rnn/{direction}/cudnn_compatible_lstm_cell", 5 + 3 * k
        )
    weights = pylstm.read(stack | make_cell_tensors("lstm_output"), assume_defaults=True)
    assert [len(layer.cells) for layer in weights.layers] == [2, 2] and weights.assumptions["forget_bias"] == 0
    assert get_entry_names(make_cell_tensors("rnn/lstm_cell") | make_cell_tensors("rnn/lstm_cell_1")) == [
        "rnn/lstm_cell",
        "rnn/lstm_cell_1",
    ]
    assert_rejected(make_cell_tensors("rnn/layer_norm_basic_lstm_cell"), "other equations")
    assert_rejected(make_cell_tensors("rnn/lstm_cell") | {"rnn/lstm_cell/w_f_diag": np.ones(4)}, "w_i_diag' is missing")
    assert_rejected(make_cell_tensors("rnn/lstm_cell") | {"rnn/lstm_cell/state/gamma": np.ones(4)}, "gamma")
    assert_rejected(make_cell_tensors("rnn/gru_cell/gates"), "a GRU")


@pytest.mark.parametrize(("wrapper", "variable"), [("", "carry_w"), ("output_projection_wrapper/", "kernel")])
def test_tensorflow_layers_in_wrappers_are_not_stacked(wrapper, variable):
    scopes = [f"rnn/multi_rnn_cell/cell_{k}/{wrapper}" for k in range(12)]
    cells = {
        name: tensor for scope in sorted(scopes) for name, tensor in make_cell_tensors(f"{scope}lstm_cell", 4).items()
    }
    cells |= {f"{scope}lstm_cell/bias:0": np.full(16, k, "f") for k, scope in enumerate(scopes)}
    slots = {f"{name[:-2]}/{slot}": -t for name, t in cells.items() for slot in ("Adam", "ExponentialMovingAverage")}
    assert [cell.bias[0] for cell in pylstm.read(cells | slots, assume_defaults=True).cells] == list(range(12))
    assert len(get_entry_names(cells | {scope + variable: models.random_normal(4, 4) for scope in scopes})) == 12


def test_requires_confirmation_of_cell_usage():
    message = assert_rejected(
        get_source_path("tf1_basic_stacked"), "forget_bias.*activation.*cell_clip.*assume_defaults"
    )
    assert "each cell ran once, with no wrapper" in message
    assert len(pylstm.read(get_source_path("tf1_basic_stacked"), forget_bias=0).layers) == 2


def test_directions_may_share_one_cell():
    tensors = make_cell_tensors("bidirectional_rnn/fw/lstm_cell")
    assert_rejected(tensors, "once in each direction")
    forward, backward = pylstm.read(tensors, assume_defaults=True).cells
    assert backward.reverse and np.array_equal(forward.W, backward.W)
    separate_cells = tensors | make_cell_tensors("bidirectional_rnn/bw/other_lstm")
    assert [len(entry.cells) for entry in pylstm.inspect(separate_cells)] == [1, 1]


def test_cell_with_custom_scope_name():
    assert_rejected(make_cell_tensors("rnn/encoder"), "'rnn/encoder' is an LSTMCell")
    assert get_entry_names(make_cell_tensors("rnn/encoder_cell") | make_cell_tensors("rnn/lstm_cell")) == [
        "rnn/encoder_cell",
        "rnn/lstm_cell",
    ]
    assert get_entry_names(make_cell_tensors("rnn/highway") | make_cell_tensors("rnn/lstm_cell")) == ["rnn/lstm_cell"]
    assert_rejected(make_cell_tensors("rnn/dense") | make_cell_tensors("head"), "Its tensors are")


def test_error_names_unsupported_checkpoints():
    assert_rejected(GOLDEN / "refused/tf1_gru.ckpt", "'rnn/gru_cell' is a GRU")
    assert_rejected(GOLDEN / "refused/tf1_format_v1.ckpt", "V1 format.*save it again")


@pytest.mark.parametrize(("case", "prefix"), [("tf1_basic_stacked", "model.ckpt"), ("tfkeras_checkpoint", "ckpt")])
@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_flipped_bit_is_detected_or_has_no_effect(tmp_path, case, prefix, suffix):
    source = copy_case(case, tmp_path) / prefix
    path, expected, caught = source.with_name(prefix + suffix), dict(pylstm.read_tensors(source)), 0
    content = path.read_bytes()
    for position in range(0, len(content), len(content) // 40):
        path.write_bytes(content[:position] + bytes([content[position] ^ 4]) + content[position + 1 :])
        try:
            tensors = dict(pylstm.read_tensors(source))
        except pylstm.FormatError as error:
            caught += "checksum" in str(error)
        else:
            assert tensors.keys() == expected.keys()
            assert all(np.array_equal(tensors[name], expected[name]) for name in expected)
    assert caught > 20
