"""GRUs in torch's, Paddle's and cuDNN's layouts and in the native file."""

import numpy as np
import pytest

import pylstm
from tests import models, oracle
from tests.compare import assert_close, assert_identical
from tests.formats.common import GOLDEN, assert_rejected, assert_same_weights, get_entry_names, get_source_path
from tests.formats.test_sources import make_state_dict

GRU = models.make_model(5, 4, 2, "both", kind="gru")
X = models.random_normal(3, 4, 5)


@pytest.mark.parametrize("suffix", ["safetensors", "pt", "pdparams", "npz"])
def test_round_trip_is_bit_exact(tmp_path, suffix):
    GRU.save(path := tmp_path / f"m.{suffix}")
    assert_same_weights(pylstm.read(path), GRU)
    assert isinstance(pylstm.load(path, "gru"), pylstm.GRU)


@pytest.mark.parametrize("biases", [0, 1, 2])
def test_torch_runs_saved_file(tmp_path, biases):
    torch = pytest.importorskip("torch")
    (weights := models.make_model(5, 4, 2, "both", kind="gru", biases=biases)).save(tmp_path / "m.pt")
    module = torch.nn.GRU(5, 4, 2, bool(biases), True, bidirectional=True)
    module.load_state_dict(torch.load(tmp_path / "m.pt", weights_only=True))
    assert_close(module(torch.from_numpy(X)), oracle.run_reference(weights, X))
    assert_close(pylstm.load(module)(X), oracle.run_reference(weights, X))


def test_paddle_export_matches_paddle_file():
    stored = pylstm.read_tensors(get_source_path("paddle3_gru"))
    expected = {name.removeprefix("net.lower."): stored[name] for name in stored if name.startswith("net.lower.")}
    actual = pylstm.read(get_source_path("paddle3_gru"), "lower").export("paddle")
    assert actual.keys() == expected.keys()
    assert_identical([actual[name] for name in expected], list(expected.values()))


def test_reads_cudnn_vector_from_keras():
    golden, sizes = np.load(GOLDEN / "cudnn_gru.npz"), {"input_size": 5, "hidden_size": 4}
    gru = pylstm.load(golden["vector"], format="cudnn", kind="gru", **sizes)
    assert_close(gru(golden["x"], time_major=False)[0], golden["y"])
    assert_identical(gru.weights.export("cudnn"), golden["vector"])
    assert_rejected(golden["vector"], "kind='lstm'.*176 values, but the vector has 132", format="cudnn", **sizes)
    assert_rejected(golden["vector"], "not supported for the anakin format", format="anakin", kind="gru", **sizes)


def test_native_version_depends_on_kind(tmp_path):
    other_form = models.make_cell(5, 4, kind="gru", reset_after=False, activation="relu", gate_clip=2.0)
    for weights, version in ((models.make_cell(5, 4), b"1"), (other_form, b"2")):
        weights.save(path := tmp_path / "m.safetensors")
        assert b'"pylstm_format_version":"%s"' % version in path.read_bytes()
        assert_same_weights(pylstm.read(path), weights)
    assert [(entry.name, entry.options["reset_after"]) for entry in pylstm.inspect(path)] == [("gru", False)]


@pytest.mark.parametrize("format", ["torch", "paddle", "cudnn"])
def test_rejects_export_of_reset_before_gru(format):
    with pytest.raises(pylstm.FormatError, match="reset_after=False"):
        models.make_cell(5, 4, kind="gru", reset_after=False).export(format)


@pytest.mark.parametrize("format", ["mxnet", "anakin"])
def test_rejects_gru_export_to_lstm_only_formats(format):
    with pytest.raises(pylstm.FormatError, match="no GRU"):
        models.make_cell(5, 4, kind="gru").export(format)


def test_mixed_kinds_require_name():
    lstm = models.make_cell(8, 3)
    source = make_state_dict(rnn1=GRU, rnn2=lstm, rnn3=GRU)
    assert [entry.kind for entry in pylstm.inspect(source)] == ["gru", "lstm", "gru"]
    for name in (None, "rnn"):
        assert_rejected(source, "2 GRUs and 1 LSTM: 'rnn1', 'rnn2', 'rnn3'", name=name)
    assert_same_weights(pylstm.read(source, "rnn2"), lstm)
    assert_same_weights(pylstm.read(source, "rnn3"), GRU)
    assert_rejected(source, "of one kind", name=["rnn1", "rnn2"])
    assert_rejected(make_state_dict(a=GRU, b=GRU), "2 GRUs: 'a', 'b'")


@pytest.mark.parametrize("case", ["paddle2_gru_inference", "paddle3_gru_inference"])
def test_shared_gru_is_one_entry_separate_from_lstm(case):
    assert get_entry_names(get_source_path(case)) == ["gru_cell_0", "lstm_cell_0"]
    assert pylstm.inspect(get_source_path(case))[0].outside[0] == "rnn"


def test_options_of_each_kind():
    arrays = GRU.export("torch")
    assert pylstm.read(arrays, reset_after=False, activation="relu").options == {
        "activation": "relu",
        "reset_after": False,
    }
    assert_rejected(arrays, "forget_bias does not apply", forget_bias=1)
    assert_rejected(models.make_cell(5, 4).export("torch"), "reset_after does not apply", reset_after=False)


def test_unsupported_gru_beside_lstm_requires_name():
    gru = {"encoder_l0_i2h_weight": np.ones((12, 5)), "encoder_l0_h2h_weight": np.ones((12, 4))}
    source = gru | {f"decoder_{name}": array for name, array in models.make_cell(4, 3).export("mxnet").items()}
    assert_rejected(source, "1 LSTM: 'decoder'. Also, 'encoder' is a GRU.*Pass name=")
    assert pylstm.read(source, "decoder").hidden_size == 3
